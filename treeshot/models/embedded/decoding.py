"""Sample the next token of a sequence and detokenise it incrementally."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal

import llguidance.hf
import torch
from transformers import TopPLogitsWarper

from treeshot.models.contract import ModelError, Sampling, Token, Usage
from treeshot.models.embedded.chat import ChatEncoder
from treeshot.models.embedded.stream_chunks import StreamChunk
from treeshot.text.json_answers import parse_json_answer
from treeshot.text.schema_validation import MAX_SCHEMA_CHARACTERS


@dataclass(slots=True)
class SequenceState:
    """The state of one sequence during decoding."""

    index: int
    matcher: Any
    """The llguidance matcher for `Sampling.regex` or `Sampling.json_schema`, or None."""
    ids: list[int] = field(default_factory=list)
    emitted_length: int = 0


class Decoder:
    def __init__(self, chat: ChatEncoder, tokenizer: Any, stop_token_ids: Collection[int]) -> None:
        self._chat = chat
        self._tokenizer = tokenizer
        self.stop_token_ids = stop_token_ids
        self._vocabulary: Any = None

    def create_matcher(self, sampling: Sampling) -> Any:
        if sampling.json_schema is not None:
            grammar = _build_json_grammar(sampling.json_schema)
        elif sampling.pattern is not None:
            grammar = llguidance.LLMatcher.grammar_from_regex(sampling.pattern)
        else:
            return None
        if self._vocabulary is None:
            self._vocabulary = llguidance.hf.from_tokenizer(
                self._tokenizer, eos_token=sorted(self.stop_token_ids)
            )
        return _check_matcher(llguidance.LLMatcher(self._vocabulary, grammar, log_level=0))

    def decode_step(
        self, sequence: SequenceState, logprobs: Any, sampling: Sampling, generator: Any
    ) -> StreamChunk:
        """Sample one token from `logprobs`, append it to `sequence` and return it as a stream chunk."""
        token_id = _sample_token(_mask_logprobs(logprobs, sequence.matcher), sampling, generator)
        finish_reason: Literal["stop", "length"] | None = "stop"
        if token_id not in self.stop_token_ids:
            sequence.ids.append(token_id)
            finish_reason = "length" if len(sequence.ids) == sampling.max_tokens else None
            if sequence.matcher:
                sequence.matcher.consume_token(token_id)
                finish_reason = "stop" if _check_matcher(sequence.matcher).is_stopped() else finish_reason
        text = self._chat.decode(sequence.ids)
        new_text = (text if finish_reason else text.rstrip("\N{REPLACEMENT CHARACTER}"))[
            sequence.emitted_length :
        ]
        sequence.emitted_length += len(new_text)
        token_logprobs = (
            self._build_token(token_id, logprobs, sampling.top_logprobs) if sampling.top_logprobs else None
        )
        return StreamChunk(sequence.index, new_text, token_logprobs, finish_reason, Usage())

    def _build_token(self, token_id: int, logprobs: Any, count: int) -> Token:
        values, ids = logprobs.topk(count)
        top: dict[str, float] = {}
        for candidate_id, logprob in zip(ids.tolist(), values.tolist(), strict=True):
            top.setdefault(self._chat.decode([candidate_id], keep_control_tokens=True), logprob)
        return Token(self._chat.decode([token_id], keep_control_tokens=True), logprobs[token_id].item(), top)


def _build_json_grammar(schema: str) -> str:
    """Return a grammar for one line of JSON, after the optional space with which many models begin a reply.

    Whitespace is fixed, because a small model may otherwise emit it until `max_tokens`.
    """
    root = parse_json_answer(schema) if len(schema) <= MAX_SCHEMA_CHARACTERS else None
    if root is None:
        raise ModelError(f"the JSON Schema must be an object of at most {MAX_SCHEMA_CHARACTERS:,} characters")
    options = {
        "whitespace_flexible": False,
        "item_separator": ", ",
        "key_separator": ": ",
        "coerce_one_of": True,
    }
    return llguidance.LLMatcher.grammar_from_lark(
        f'start: " "? reply\nreply: %json {json.dumps(root | {"x-guidance": options})}'
    )


def _check_matcher(matcher: Any) -> Any:
    if matcher.is_error():
        raise ModelError("the embedded model cannot enforce the requested regular expression or JSON Schema")
    return matcher


def _mask_logprobs(logprobs: Any, matcher: Any) -> Any:
    """Mask the tokens that `matcher` forbids, and drop the padding entries beyond the vocabulary."""
    if matcher is None:
        return logprobs
    allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)[: len(logprobs)]
    _check_matcher(matcher)
    return logprobs[: len(allowed)].cpu().masked_fill(allowed == 0, -torch.inf)


def _sample_token(logprobs: Any, sampling: Sampling, generator: Any) -> int:
    if sampling.temperature < 1e-5:
        return int(logprobs.argmax())
    scores = logprobs[None] / sampling.temperature
    if sampling.top_p < 1:
        scores = TopPLogitsWarper(sampling.top_p)(None, scores)
    return int(torch.multinomial(scores.softmax(dim=-1).cpu(), 1, generator=generator))
