"""A model reached through LiteLLM, named as provider/model."""

import asyncio
from collections.abc import Sequence
from typing import Any

from treeshot.models.contract import ModelResult, ModelUnavailable, Sample, Sampling, Unsupported
from treeshot.models.remote.client import build_model_error
from treeshot.models.remote.completions import ChatCompletionSampler
from treeshot.models.remote.litellm_import import load_litellm
from treeshot.types import Prompt


class ProviderModel:
    def __init__(self, role: str, name: str, api_key: str | None, timeout: float) -> None:
        self.name = name
        self._role = role
        self._api_key = api_key
        self._timeout = timeout
        self._completions = ChatCompletionSampler(role, self._send_chat_request)
        self._litellm: Any = None

    async def warm_up(self) -> None:
        self._litellm = self._litellm or await asyncio.to_thread(load_litellm)

    async def sample(self, prompt: Prompt, sampling: Sampling) -> ModelResult[Sequence[Sample]]:
        return await self._completions.sample(prompt, sampling)

    async def logprob(self, prompt: Prompt, text: str) -> ModelResult[Sequence[float]]:
        raise Unsupported(f"{self.name} does not provide prompt log-probabilities")

    async def aclose(self) -> None:
        """Do nothing: LiteLLM keeps its clients for the lifetime of the process."""

    async def _send_chat_request(self, body: dict[str, Any]) -> bytes:
        await self.warm_up()
        from openai import OpenAIError  # the base of every error that LiteLLM raises

        try:
            completion = await self._litellm.acompletion(
                model=self.name,
                api_key=self._api_key,
                timeout=self._timeout,
                num_retries=0,
                max_retries=0,
                drop_params=True,
                **{name: value for name, value in body.items() if name != "regex"},
            )
        except OpenAIError as error:
            if "LLM Provider NOT provided" in str(error):
                raise ModelUnavailable(
                    f"the {self._role} is not a URL, a LiteLLM provider/model or 'embedded'"
                ) from None
            status = getattr(error, "status_code", 500)
            raise build_model_error(self._role, status, str(error), self._api_key) from None
        return str(completion.model_dump_json(warnings=False)).encode()
