"""Prefill and decode, written as generators that the scheduler drives."""

import math
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from treeshot.models import kernels
from treeshot.models.contract import ModelResult, Sampling, Usage
from treeshot.models.embedded import packing
from treeshot.models.embedded.chat import ChatEncoder, EncodedPrompt
from treeshot.models.embedded.decoding import Decoder, SequenceState
from treeshot.models.embedded.kv_cache import KVCache
from treeshot.models.embedded.prefix_cache import PrefixCache
from treeshot.models.embedded.scheduler import ForwardRequest, JobSteps, Reservation
from treeshot.models.embedded.vision import VisionEncoder
from treeshot.models.embedded.weights import LoadedModel
from treeshot.models.tokens import common_prefix_length
from treeshot.settings.models import ModelSettings
from treeshot.types import Prompt

MAX_CONTEXT_LENGTH = 16_384
_MIN_SAVED_TOKENS = 6
"""A call waits for an earlier call to cache their common prefix if that saves at least this many tokens."""


@dataclass(eq=False, slots=True)
class _PrefillState:
    keys: Sequence[Hashable]
    processed_length: float = 0
    cache: Any = None
    position: Any = None
    """The position id of the last token."""
    outputs: list[Any] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)


class InferenceEngine:
    """Owns the model and its caches. Not thread-safe."""

    def __init__(self, weights: LoadedModel, settings: ModelSettings) -> None:
        self.name = weights.name
        self._model = weights.model
        self._token_capacity = settings.batch_tokens
        self.chunk_size = 256 if self._model.device.type == "cpu" else 1024
        packing.install_attention(self._model)
        context_length = min(self._model.config.get_text_config().max_position_embeddings, MAX_CONTEXT_LENGTH)
        self._chat = ChatEncoder(weights.processor, context_length)
        self._vision = VisionEncoder(weights, settings)
        kernels.prepack_linear_layers(self._model, halved=settings.precision == "auto")
        self._prefix_cache = PrefixCache(settings.prefix_cache_mb << 20)
        self._active_prefills: list[_PrefillState] = []
        tokenizer = weights.processor.tokenizer
        stop_token_ids = self._model.generation_config.eos_token_id
        stop_token_ids = {
            tokenizer.eos_token_id,
            *(stop_token_ids if isinstance(stop_token_ids, list) else [stop_token_ids]),
        } - {None}
        self._decoder = Decoder(self._chat, tokenizer, stop_token_ids)

    def clear_caches(self) -> None:
        self._vision.clear()
        self._prefix_cache.clear()

    def forward(self, requests: Sequence[ForwardRequest]) -> Sequence[Any]:
        """Run one forward pass. On failure every KV cache is rolled back, so the requests can be retried."""
        lengths = [len(request.cache) for request in requests]
        try:
            outputs: Sequence[Any] = packing.forward(self._model, requests)
        except Exception:
            for request, length in zip(requests, lengths, strict=True):
                request.cache.truncate(length)
            raise
        return outputs

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def score_text(self, prompt: Prompt, text: str) -> JobSteps:
        encoded = self._chat.encode(prompt)
        reply = self._chat.encode_reply(text)
        self._chat.check_length(length := len(encoded.ids) + len(reply))
        yield Reservation(length)
        reply_ids = iter(reply)

        def select_outputs(rows: Any) -> list[float]:
            return [float(row[token]) for row, token in zip(rows, reply_ids, strict=False)]

        # The last token's prediction is not needed, so the token is not run.
        prefill = yield from self._run_prefill(
            replace(encoded, ids=encoded.ids + reply[:-1]), len(reply) or 1, select_outputs
        )
        yield ModelResult(prefill.outputs, replace(prefill.usage, prompt_tokens=length))

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def generate_samples(self, prompt: Prompt, sampling: Sampling) -> JobSteps:
        encoded = self._chat.encode(prompt)
        matcher = self._decoder.create_matcher(sampling)
        max_tokens = min(sampling.max_tokens, self._chat.context_length - len(encoded.ids))
        batch_size = min(max(self._token_capacity // (len(encoded.ids) + max_tokens), 1), sampling.n)
        yield Reservation(batch_size * (len(encoded.ids) + max_tokens))
        prefill = yield from self._run_prefill(encoded, 1, list)
        generator = torch.Generator()
        generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed % 2**64)
        for start in range(0, sampling.n, batch_size):
            sequences = [
                SequenceState(index, matcher and matcher.deep_copy())
                for index in range(sampling.n)[start : start + batch_size]
            ]
            yield from self._decode_sequences(
                prefill, sequences, replace(sampling, max_tokens=max_tokens), generator
            )

    def _run_prefill(
        self, encoded: EncodedPrompt, output_count: int, select_outputs: Callable[[Any], list[Any]]
    ) -> Generator[ForwardRequest | None, Any, _PrefillState]:
        """Run the uncached tokens. The last `output_count` always run; `select_outputs` gets their logprobs."""
        prefill = _PrefillState(encoded.get_cache_keys())
        earlier_prefills = [
            (other, common_prefix_length(other.keys, prefill.keys[:-output_count]))
            for other in self._active_prefills
        ]
        self._active_prefills.append(prefill)
        try:
            while any(
                other.processed_length + _MIN_SAVED_TOKENS <= common_length
                for other, common_length in earlier_prefills
            ):
                yield None
            yield from self._run_chunks(prefill, encoded, output_count, select_outputs)
        finally:
            prefill.processed_length = math.inf
            self._active_prefills.remove(prefill)
        return prefill

    def _run_chunks(
        self,
        prefill: _PrefillState,
        encoded: EncodedPrompt,
        output_count: int,
        select_outputs: Callable[[Any], list[Any]],
    ) -> Generator[ForwardRequest | None, Any]:
        keys = prefill.keys
        ids = torch.tensor([encoded.ids])
        positions = self._compute_positions(ids, encoded)
        states = self._prefix_cache.match_prefix(keys[:-output_count])
        cache = prefill.cache = KVCache(torch.cat(states, dim=-2) if states else ())
        prefill.processed_length = cached_length = len(cache)
        prefill.position = positions[..., -1:]
        prefill.usage = Usage(1, len(keys), 0, cached_length)
        for start in range(cached_length, len(keys), self.chunk_size):
            end = min(start + self.chunk_size, len(keys))
            features = []
            for span in encoded.images:
                if span.start < end and start < span.end:
                    yield None
                    image_features = self._vision.get_features(span.image)
                    features.append(image_features[:, max(start - span.start, 0) : end - span.start])
            chunk_output_count = max(end - max(start, len(keys) - output_count), 0)
            rows = yield ForwardRequest(
                ids[:, start:end], positions[..., start:end], cache, chunk_output_count, features
            )
            prefill.outputs += select_outputs(rows)
            self._prefix_cache.insert_prefix(keys[:end], cache.copy_range)
            prefill.processed_length = end

    def _decode_sequences(
        self, prefill: _PrefillState, sequences: list[SequenceState], sampling: Sampling, generator: Any
    ) -> JobSteps:
        cache = prefill.cache
        logprobs = prefill.outputs * len(sequences)
        for step in range(1, sampling.max_tokens + 1):
            active_rows = []
            for row, sequence in enumerate(sequences):
                chunk = self._decoder.decode_step(sequence, logprobs[row], sampling, generator)
                active_rows += [] if chunk.finish_reason else [row]
                prefill.usage += Usage(generated_tokens=1)
                yield replace(chunk, usage=prefill.usage)
            if not active_rows:
                return
            if step == 1 and sampling.n > 1:  # later batches reuse the prompt's cache
                cache = cache.select_rows([0] * len(active_rows))
            elif len(active_rows) < len(sequences):
                cache = cache.select_rows(active_rows)
            sequences = [sequences[row] for row in active_rows]
            position = (prefill.position + step).repeat_interleave(len(active_rows), dim=-2)
            logprobs = yield ForwardRequest(
                torch.tensor([sequence.ids[-1:] for sequence in sequences]), position, cache, 1
            )

    def _compute_positions(self, ids: Any, encoded: EncodedPrompt) -> Any:
        grids = [span.grid for span in encoded.images if span.grid is not None]
        if not grids:
            return torch.arange(ids.shape[1])[None]
        token_types = (ids == self._model.config.image_token_id).int()
        return self._model.model.get_rope_index(
            ids, mm_token_type_ids=token_types, image_grid_thw=torch.cat(grids)
        )[0]
