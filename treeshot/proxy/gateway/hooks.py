"""Connect treeshot to the gateway's request lifecycle.

LiteLLM has no hook that can repeat a deployment call, and its router treats every error as the deployment's: it
starts a cooldown and moves on to another model. So the callback wraps `litellm.acompletion`,
`litellm.aresponses` and `litellm.anthropic_messages`, which the router calls once per attempt, after the pre-call
guardrails have run.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import replace
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

import litellm
from litellm.integrations.custom_logger import CustomLogger

from treeshot.augmentation.augmenter import Augmenter
from treeshot.models.roles import Models
from treeshot.pipeline import RequestOptions
from treeshot.proxy.auth import identify_client
from treeshot.proxy.gateway.keys import can_strip_suffix, get_permissions
from treeshot.proxy.gateway.request import API_FORMAT_BY_CALL_TYPE, Endpoint, GatewayRequest
from treeshot.proxy.protocol.request_options import MODEL_SUFFIX_MARKER, read_options
from treeshot.proxy.protocol.response_headers import build_response_headers
from treeshot.runtime import Runtime
from treeshot.settings import Settings

_in_deployment_call = ContextVar("treeshot_in_deployment_call", default=False)
"""True while LiteLLM serves a call, which it may do through nested calls whose prompt is already augmented."""


class GatewayCallback(CustomLogger):  # type: ignore[misc]
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        # The gateway's deployments are the target, so no embedded target model is loaded.
        models = Models(settings.model_copy(update={"target": settings.target or settings.scorer}))
        self._runtime = Runtime(settings, models=models)
        self._augmenter = Augmenter(self._runtime)
        # Keyed by LiteLLM's logging object, which every hook receives and which has the request's lifetime.
        self._requests: WeakKeyDictionary[Any, GatewayRequest] = WeakKeyDictionary()
        self._augmenter.background_tasks.start()
        for call_type in API_FORMAT_BY_CALL_TYPE:
            setattr(litellm, call_type, self._wrap_endpoint(call_type))

    async def async_pre_call_hook(
        self, user_api_key_dict: Any, cache: Any, data: dict[str, Any], call_type: str
    ) -> dict[str, Any]:
        if call_type not in API_FORMAT_BY_CALL_TYPE:
            return data
        request = GatewayRequest(call_type, user_api_key_dict, self._augmenter, self._runtime.settings)
        with request.augmentation.trace.run_stage("options"):
            self._requests[data["litellm_logging_obj"]] = request
            model, _, suffix = str(data.get("model")).partition(MODEL_SUFFIX_MARKER)
            if suffix and can_strip_suffix(user_api_key_dict, data["model"]):
                data["model"] = model
            request.options = self._read_options(user_api_key_dict, data, suffix)
        return data

    async def async_post_call_response_headers_hook(
        self, data: dict[str, Any], **_: Any
    ) -> dict[str, str] | None:
        request = self._get_request(data)
        return build_response_headers(request.augmentation) if request else None

    def _read_options(self, key: Any, data: Mapping[str, Any], suffix: str) -> RequestOptions:
        settings = self._runtime.settings
        headers = data["proxy_server_request"]["headers"]
        raw_headers = {name.lower().encode(): value.encode() for name, value in headers.items()}
        options = read_options(self._runtime, raw_headers, suffix)
        # LiteLLM redacts credential headers, so the authenticated key replaces them.
        credentials = {b"authorization": ascii((key.token, key.user_id, key.team_id)).encode()}
        metadata = data.get("litellm_metadata") or data.get("metadata") or {}
        options = replace(options, client=identify_client(credentials, metadata.get("requester_ip_address")))
        return get_permissions(key, settings).restrict_options(options, settings.collection)

    def _wrap_endpoint(self, call_type: str) -> Endpoint:
        endpoint: Endpoint = getattr(litellm, call_type)

        @wraps(endpoint)
        async def call_endpoint(*args: Any, **kwargs: Any) -> Any:
            request = self._get_request(kwargs)
            if request is None or request.call_type != call_type or _in_deployment_call.get():
                return await endpoint(*args, **kwargs)
            with _in_deployment_call.set(True):
                return await request.call_deployment(partial(endpoint, *args), kwargs)

        return call_endpoint

    def _get_request(self, data: Mapping[str, Any]) -> GatewayRequest | None:
        logging_object = data.get("litellm_logging_obj")
        return None if logging_object is None else self._requests.get(logging_object)
