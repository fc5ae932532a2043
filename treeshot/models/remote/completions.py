"""Sample through the chat completions API, omitting the options that a server rejects."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

import msgspec
from cachetools import TTLCache

from treeshot.models.contract import ModelError, ModelResult, ModelUnavailable, Sample, Sampling, Token, Usage
from treeshot.types import Prompt, Turn

type SendRequest = Callable[[dict[str, Any]], Awaitable[bytes]]
"""Adds the model name to a chat request, posts it and returns the JSON response body.

The request may contain the non-standard `regex`, which must be translated for the server or dropped.
"""

PROBE_GREETING = (Turn("user", ("Hi",)),)
MIN_LOGPROB = -9999.0
"""Replaces a logprob of minus infinity, which JSON encodes as null."""
_FALLBACK_TOP_LOGPROBS = 5
_MAX_TOP_LOGPROBS = 20
CAPABILITY_TTL_SECONDS = 600
"""How long the result of probing a server's options is cached."""
_PROBE_VALUES = {"seed": 1, "regex": " ?(Hi)", "json_schema": '{"type": "object", "properties": {}}'}
"""These options differ from call to call, so one fixed value is probed for all of them."""


class _Token(msgspec.Struct):
    token: str
    logprob: float | None
    top_logprobs: list[_Token] | None = None


class _Logprobs(msgspec.Struct):
    content: list[_Token] | None = None


class _Message(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    message: _Message
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _PromptTokensDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptTokensDetails | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]
    usage: _Usage | None = None


def decode_response[T](role: str, response_body: bytes, response_type: type[T]) -> T:
    try:
        return msgspec.json.decode(response_body, type=response_type)
    except msgspec.DecodeError, UnicodeDecodeError:
        raise ModelUnavailable(f"the {role}'s response does not match its API schema") from None


class ChatCompletionSampler:
    def __init__(self, role: str, send: SendRequest) -> None:
        self._role = role
        self._send = send
        self._length_field = "max_tokens"
        # Keyed by option and value, so that one caller's invalid value does not remove the option for others.
        # A replacement of None omits the option.
        self._replacements: TTLCache[tuple[str, Any], int | None] = TTLCache(1024, CAPABILITY_TTL_SECONDS)
        self._probed_options: TTLCache[str, bool] = TTLCache(64, CAPABILITY_TTL_SECONDS)
        self._probe_lock = asyncio.Lock()

    async def sample(self, prompt: Prompt, sampling: Sampling) -> ModelResult[Sequence[Sample]]:
        """Return `sampling.n` samples. Missing samples are requested sequentially, one request at a time."""
        required_count = sampling.n if sampling.temperature else 1  # greedy samples are identical
        samples: list[Sample] = []
        usage = Usage()
        while len(samples) < required_count:
            seed = None if sampling.seed is None else sampling.seed + len(samples)
            reply = await self._complete_with_fallback(
                prompt, replace(sampling, n=required_count - len(samples), seed=seed)
            )
            samples += reply.value
            usage += reply.usage
        return ModelResult(samples[:required_count] * (sampling.n // required_count), usage)

    async def _complete_with_fallback(
        self, prompt: Prompt, sampling: Sampling
    ) -> ModelResult[Sequence[Sample]]:
        options = self._build_options(sampling)
        try:
            return await self._request_completion(prompt, options)
        except ModelUnavailable:
            raise
        except ModelError:
            async with self._probe_lock:
                await self._probe_capabilities(sampling)
            if options == self._build_options(sampling):
                raise
        return await self._request_completion(prompt, self._build_options(sampling))

    def _build_options(self, sampling: Sampling) -> dict[str, Any]:
        options = {
            self._length_field: sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p if sampling.top_p < 1 else None,
            "seed": sampling.seed,
            "top_logprobs": min(sampling.top_logprobs, _MAX_TOP_LOGPROBS) or None,
            "regex": sampling.pattern,
            "json_schema": sampling.json_schema,
            "n": sampling.n if sampling.n > 1 else None,
        }
        replaced = {
            name: self._replacements.get((name, _PROBE_VALUES.get(name, value)), value)
            for name, value in options.items()
            if value is not None
        }
        return {name: value for name, value in replaced.items() if value is not None}

    async def _probe_capabilities(self, sampling: Sampling) -> None:
        """Detect the rejected options by sending them with a minimal prompt, as error texts are not standardised.

        An invalid prompt therefore never disables an option for later calls.
        """
        sampling = replace(sampling, max_tokens=16)
        options = self._get_probe_options(sampling)
        if repr(options) in self._probed_options:
            return
        if not await self._is_accepted(options):
            for field in ("max_tokens", "max_completion_tokens"):
                if await self._is_accepted({field: sampling.max_tokens}):
                    self._length_field = field
                    await self._probe_each_option(self._get_probe_options(sampling))
                    break
        self._probed_options[repr(self._get_probe_options(sampling))] = True

    def _get_probe_options(self, sampling: Sampling) -> dict[str, Any]:
        return {name: _PROBE_VALUES.get(name, value) for name, value in self._build_options(sampling).items()}

    async def _probe_each_option(self, options: dict[str, Any]) -> None:
        accepted_options = {self._length_field: options.pop(self._length_field)}
        for name, value in options.items():
            if await self._is_accepted(accepted_options | {name: value}):
                accepted_options[name] = value
            elif name == "top_logprobs" and await self._is_accepted(
                accepted_options | {name: _FALLBACK_TOP_LOGPROBS}
            ):
                self._replacements[name, value] = _FALLBACK_TOP_LOGPROBS
            else:
                self._replacements[name, value] = None

    async def _is_accepted(self, options: dict[str, Any]) -> bool:
        try:
            await self._request_completion(PROBE_GREETING, options)
        except ModelUnavailable:
            raise
        except ModelError:
            return False
        return True

    async def _request_completion(
        self, prompt: Prompt, options: dict[str, Any]
    ) -> ModelResult[Sequence[Sample]]:
        body: dict[str, Any] = {"messages": [turn.to_openai() for turn in prompt], **options}
        if "top_logprobs" in options:
            body["logprobs"] = True
        if schema := body.pop("json_schema", None):
            body["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "answer", "schema": msgspec.json.decode(schema)},
            }
        completion = decode_response(self._role, await self._send(body), _Completion)
        if not completion.choices:
            raise ModelError(f"the {self._role} returned no choices")
        return ModelResult(
            [_convert_choice(choice) for choice in completion.choices],
            _convert_usage(completion.usage or _Usage()),
        )


def _convert_choice(choice: _Choice) -> Sample:
    tokens = (choice.logprobs and choice.logprobs.content) or ()
    return Sample(
        choice.message.content or "", tuple(map(_convert_token, tokens)), choice.finish_reason == "length"
    )


def _convert_token(token: _Token) -> Token:
    top: dict[str, float] = {}
    for candidate in sorted([*(token.top_logprobs or [token])], key=_get_logprob, reverse=True):
        top.setdefault(candidate.token, _get_logprob(candidate))
    return Token(token.token, _get_logprob(token), top)


def _get_logprob(token: _Token) -> float:
    return MIN_LOGPROB if token.logprob is None else token.logprob


def _convert_usage(usage: _Usage) -> Usage:
    cached = (usage.prompt_tokens_details or _PromptTokensDetails()).cached_tokens
    return Usage(1, usage.prompt_tokens or 0, usage.completion_tokens or 0, cached or 0)
