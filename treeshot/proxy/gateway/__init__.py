"""treeshot inside a LiteLLM gateway: `callbacks: treeshot.proxy.gateway.callback`."""

from treeshot.proxy.gateway.hooks import GatewayCallback
from treeshot.settings import load_settings

callback = GatewayCallback(load_settings())
