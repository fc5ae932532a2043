"""Prompt logprobs on SGLang. Only `/generate` returns them, and it applies no chat template."""

import asyncio
from collections.abc import Sequence
from typing import Any

import msgspec
from cachetools import LRUCache

from treeshot.models.contract import ModelResult, Unsupported, Usage
from treeshot.models.remote.client import ModelServerClient, ServerIdentity
from treeshot.models.remote.completions import MIN_LOGPROB, decode_response
from treeshot.models.tokens import PROBE_CONVERSATION, PROBE_PROMPT, common_prefix_length, get_reply_prefix
from treeshot.text.control_tokens import escape_control_tokens
from treeshot.types import Prompt


class _TokenizeResponse(msgspec.Struct):
    tokens: list[int]


class _BatchTokenizeResponse(msgspec.Struct):
    tokens: tuple[list[int], list[int]]


class _DetokenizeResponse(msgspec.Struct):
    text: str


class _GenerateMetadata(msgspec.Struct):
    prompt_tokens: int
    cached_tokens: int = 0
    input_token_logprobs: list[tuple[float | None, int, str | None]] = []


class _GenerateResponse(msgspec.Struct):
    meta_info: _GenerateMetadata


class SGLangTextScorer:
    """Implements `logprob` for one model on one server."""

    def __init__(self, server: ModelServerClient, identity: ServerIdentity, model: str) -> None:
        self._server = server
        self.identity = identity
        self._model = model
        self._reply_prefix: str | None = None
        self._extra_image_tokens: LRUCache[tuple[tuple[int, int], ...], int] = LRUCache(1024)
        self._tokenizer_task: asyncio.Task[Any] | None = None

    async def logprob(self, prompt: Prompt, text: str) -> ModelResult[Sequence[float]]:
        prompt_text = await self._render_prompt(prompt)
        full_text = (
            prompt_text + await self._fetch_reply_prefix() + escape_control_tokens(text)
            if text
            else prompt_text
        )
        body = {"prompt": [prompt_text, full_text], "add_special_tokens": False}
        prompt_ids, ids = (await self._post_json("tokenize", body, _BatchTokenizeResponse)).tokens
        start = common_prefix_length(prompt_ids, ids)
        images = [image for turn in prompt for image in turn.images]
        # Some SGLang image processors accept only text. Otherwise ids are sent, so that no token is added.
        image_fields = {"image_data": [image.to_data_url() for image in images]}
        sizes = tuple(image.size for image in images)
        usage = Usage()
        extra_image_tokens = self._extra_image_tokens.get(sizes) if images else 0
        if extra_image_tokens is None:  # positions include image tokens, whose count only the server knows
            prompt_metadata = await self._post_generate({"text": prompt_text, **image_fields})
            self._extra_image_tokens[sizes] = extra_image_tokens = prompt_metadata.prompt_tokens - len(
                prompt_ids
            )
            usage = Usage(1, prompt_metadata.prompt_tokens, 0, prompt_metadata.cached_tokens)
        # The first position has no logprob, and all earlier positions may come from the prefix cache.
        logprob_fields = {"return_logprob": True, "logprob_start_len": start + extra_image_tokens - 1}
        metadata = await self._post_generate(
            logprob_fields | ({"text": full_text, **image_fields} if images else {"input_ids": ids})
        )
        positions = metadata.input_token_logprobs[1:]
        if [token for _, token, _ in positions] != ids[start:]:
            self._extra_image_tokens.clear()
            raise Unsupported(
                f"the {self._server.role} returned logprobs for tokens that do not match the text"
            )
        logprobs = [MIN_LOGPROB if logprob is None else logprob for logprob, _, _ in positions]
        return ModelResult(logprobs, usage + Usage(1, metadata.prompt_tokens, 0, metadata.cached_tokens))

    async def _fetch_reply_prefix(self) -> str:
        if self._reply_prefix is None:
            self._reply_prefix = get_reply_prefix(
                await self._render_prompt(PROBE_PROMPT), await self._render_prompt(PROBE_CONVERSATION)
            )
        return self._reply_prefix

    async def _render_prompt(self, prompt: Prompt) -> str:
        if self.identity.kind == "sglang-router":  # a router applies the template only to chat requests
            self._tokenizer_task = self._tokenizer_task or asyncio.create_task(
                asyncio.to_thread(self._load_tokenizer)
            )
            tokenizer = await asyncio.shield(self._tokenizer_task)
            if tokenizer is None:
                raise Unsupported(
                    f"the {self._server.role} is a router, which does not render prompts, and the model's"
                    " chat template cannot be loaded here by its name or the workers' tokenizer path"
                )
            messages = _build_messages(prompt, {"type": "image"})
            return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        messages = _build_messages(prompt, {"type": "image_url", "image_url": {"url": "data:,"}})
        ids = (await self._post_json("tokenize", {"messages": messages}, _TokenizeResponse)).tokens
        return (
            await self._post_json(
                "detokenize", {"tokens": ids, "skip_special_tokens": False}, _DetokenizeResponse
            )
        ).text

    def _load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer, ProcessorMixin

        for source in filter(None, (self.identity.tokenizer, self._model)):
            try:
                tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
                processor, _ = ProcessorMixin.get_processor_dict(source)
            except OSError, ValueError:
                continue
            tokenizer.chat_template = processor.get("chat_template") or tokenizer.chat_template
            if tokenizer.chat_template:
                return tokenizer
        return None

    async def _post_generate(self, body: dict[str, Any]) -> _GenerateMetadata:
        body = body | {"sampling_params": {"max_new_tokens": 0, "temperature": 0}}
        return (await self._post_json("../generate", body, _GenerateResponse)).meta_info

    async def _post_json[T](self, route: str, body: dict[str, Any], response_type: type[T]) -> T:
        return decode_response(
            self._server.role,
            await self._server.post_json(route, {"model": self._model, **body}),
            response_type,
        )


def _build_messages(prompt: Prompt, image_placeholder: dict[str, Any]) -> list[dict[str, Any]]:
    """Return OpenAI messages with `image_placeholder` for each image: a template needs only its position."""
    messages = [turn.to_openai() for turn in prompt]
    for message in messages:
        if isinstance(message["content"], list):
            message["content"] = [
                part if part["type"] == "text" else image_placeholder for part in message["content"]
            ]
    return messages
