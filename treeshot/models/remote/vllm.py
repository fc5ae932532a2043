"""Prompt logprobs on vLLM, through its `prompt_logprobs` extension to chat completions."""

from collections.abc import Sequence

import msgspec

from treeshot.models.contract import ModelResult, Unsupported, Usage
from treeshot.models.remote.completions import SendRequest, decode_response
from treeshot.types import Prompt, Turn


class _Logprob(msgspec.Struct):
    logprob: float


class _PromptUsage(msgspec.Struct):
    prompt_tokens: int


class _ScoringResponse(msgspec.Struct):
    usage: _PromptUsage
    prompt_logprobs: list[dict[str, _Logprob] | None] | None = None


async def score_text(role: str, send: SendRequest, prompt: Prompt, text: str) -> ModelResult[Sequence[float]]:
    """Return the logprobs of `text`. An extra request gets the token count of the prompt and its images."""
    messages = [turn.to_openai() for turn in prompt]
    prompt_length = decode_response(
        role, await send({"messages": messages, "max_tokens": 1}), _ScoringResponse
    ).usage.prompt_tokens
    body = {
        "messages": [*messages, Turn("assistant", (text,)).to_openai()],
        "max_tokens": 1,
        "prompt_logprobs": 0,  # no alternatives: each position lists only the actual token
        "continue_final_message": True,
        "add_generation_prompt": False,
    }
    response = decode_response(role, await send(body), _ScoringResponse)
    if not response.prompt_logprobs:
        raise Unsupported(f"the {role} does not provide prompt log-probabilities")
    logprobs = [
        token.logprob
        for position in response.prompt_logprobs[prompt_length:]
        for token in (position or {}).values()
    ]
    return ModelResult(logprobs, Usage(2, prompt_length + response.usage.prompt_tokens, 2))
