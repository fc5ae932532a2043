"""A model behind an OpenAI-compatible URL. On SGLang and vLLM it also supports `logprob`."""

from collections.abc import Sequence
from typing import Any

from treeshot.models.contract import ModelResult, ModelUnavailable, Sample, Sampling, Unsupported
from treeshot.models.remote import vllm
from treeshot.models.remote.client import ModelServerClient
from treeshot.models.remote.completions import ChatCompletionSampler
from treeshot.models.remote.sglang import SGLangTextScorer
from treeshot.types import Prompt


class OpenAICompatibleModel:
    def __init__(self, server: ModelServerClient, model_name: str | None) -> None:
        self.server = server
        self._model_name = model_name
        self.name = model_name or f"the {server.role}"
        self._completions = ChatCompletionSampler(server.role, self._send_chat_request)
        self._sglang_scorer: SGLangTextScorer | None = None

    async def sample(self, prompt: Prompt, sampling: Sampling) -> ModelResult[Sequence[Sample]]:
        return await self._completions.sample(prompt, sampling)

    async def logprob(self, prompt: Prompt, text: str) -> ModelResult[Sequence[float]]:
        identity = await self.server.identify_server()
        if identity.has_generate_route:
            model_name = await self.resolve_model_name()
            if (
                self._sglang_scorer is None or self._sglang_scorer.identity is not identity
            ):  # e.g. after a server restart
                self._sglang_scorer = SGLangTextScorer(self.server, identity, model_name)
            return await self._sglang_scorer.logprob(prompt, text)
        if identity.kind == "vllm":
            return await vllm.score_text(self.server.role, self._send_chat_request, prompt, text)
        raise Unsupported(f"{self.name} does not provide prompt log-probabilities")

    async def aclose(self) -> None:
        await self.server.aclose()

    async def _send_chat_request(self, body: dict[str, Any]) -> bytes:
        if "regex" in body:
            identity = await self.server.identify_server()
            body = dict(body)
            regex = {"regex": body.pop("regex")}
            if identity.is_sglang:
                body |= regex
            elif identity.kind == "vllm":
                body["structured_outputs"] = regex
        return await self.server.post_json(
            "chat/completions", {"model": await self.resolve_model_name(), **body}
        )

    async def resolve_model_name(self) -> str:
        if self._model_name:
            return self._model_name
        identity = await self.server.identify_server()
        role = self.server.role
        # SGLang and vLLM list the base model first, then its adapters. Other servers have no defined order.
        if len(identity.models) != 1 and (identity.kind == "other" or not identity.models):
            raise ModelUnavailable(
                f"the {role} lists {len(identity.models)} models; check its URL and key, or set {role}_model"
            )
        self.name = identity.models[0]
        return self.name
