import asyncio
from contextlib import AsyncExitStack

import pytest

from tests.support import model_servers
from tests.support.sglang import MODEL, sglang, sglang_native, sglang_router  # noqa: F401
from treeshot.models.embedded import EmbeddedModel
from treeshot.models.roles import Models
from treeshot.settings.models import ModelSettings


@pytest.fixture(scope="package")
def smolvlm():
    model = EmbeddedModel(ModelSettings(embedded_model=MODEL, device="cpu", precision="float32"))
    yield model
    asyncio.run(model.aclose())


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack):
    return lambda *model, **options: stack.enter_async_context(
        model_servers.run_chat_server(*model, **options)
    )


@pytest.fixture
def roles(stack):
    def create_models(scorer_instance=None, **settings):
        models = Models(ModelSettings(**settings), scorer=scorer_instance)
        stack.push_async_callback(models.aclose)
        return models

    return create_models


@pytest.fixture
def provider(monkeypatch):
    """A function that returns the LiteLLM model name for a loopback server."""

    def get_model_name(server):
        monkeypatch.setenv("HOSTED_VLLM_API_BASE", f"{server.url}/v1")
        return "hosted_vllm/m"

    return get_model_name
