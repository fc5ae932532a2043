"""Cache recent selections, so that a chat keeps its shots and a sequence of tool calls keeps its evidence."""

import hashlib
from dataclasses import replace

from cachetools import LRUCache

from treeshot.concurrency import gather_or_cancel
from treeshot.pipeline import Pipeline, ResolvedOptions, Selection, Trace
from treeshot.plugins import registry
from treeshot.prompts.question_parser import ParsedQuestion
from treeshot.settings.defaults import EXAMPLES_SOURCE, NO_RERANKER


class SelectionCache:
    def __init__(self, pipeline: Pipeline, capacity_mb: float) -> None:
        self._pipeline = pipeline
        self._entries: LRUCache[bytes, Selection] = LRUCache(capacity_mb * 2**20, _estimate_bytes)

    async def get_or_select(
        self, ask: ParsedQuestion, options: ResolvedOptions, is_follow_up: bool
    ) -> Selection:
        """A follow-up reuses even a degraded selection, but a new question retries.

        A new question also retrieves evidence again, because the collection's revision does not cover the web.
        """
        key = _compute_key(ask, options)
        cached = self._entries.get(key)
        if cached and (is_follow_up or not (cached.trace.fallbacks or options.evidence_sources)):
            return cached
        selection = await self._pipeline.select(ask, options)
        entry = Selection(
            selection.rerank,
            hits=selection.hits,
            shot_format=selection.shot_format,
            evidence=selection.evidence,
            trace=Trace(selection.trace.fallbacks),
        )
        if _is_cacheable(entry, options) and _estimate_bytes(entry) <= self._entries.maxsize:
            self._entries[key] = entry
        return selection

    async def select_for_chat(
        self, first: ParsedQuestion, latest: ParsedQuestion, options: ResolvedOptions, is_follow_up: bool
    ) -> Selection:
        """Return the shots for `first`, the question that introduced the images, and evidence for `latest`.

        There are no shots if `latest` is not about the images.
        """

        async def filter_shots(shots: Selection) -> Selection:
            return await self._pipeline.filter_for_later_turn(shots, latest.turn.text, options)

        if not options.evidence_sources:
            return await filter_shots(await self.get_or_select(first, options, True))
        evidence_options = replace(options, sources=options.evidence_sources)
        if (shots := self._entries.get(_compute_key(first, options))) and shots.hits:
            fallbacks = [fallback for fallback in shots.trace.fallbacks if fallback.stage == "rerank"]
            if not registry.get_evidence_judge(options.rerank):  # reranked examples would be discarded
                evidence_options = replace(evidence_options, rerank=NO_RERANKER)
            shots = await filter_shots(replace(shots, trace=Trace(fallbacks)))
            return (await self.get_or_select(latest, evidence_options, is_follow_up)).with_shots_of(shots)
        if EXAMPLES_SOURCE not in options.sources:
            return await self.get_or_select(latest, evidence_options, is_follow_up)

        async def select_shots() -> Selection:
            shot_options = replace(options, sources=(EXAMPLES_SOURCE,))
            return await filter_shots(await self.get_or_select(first, shot_options, True))

        shots, evidence = await gather_or_cancel(
            [select_shots(), self.get_or_select(latest, evidence_options, is_follow_up)]
        )
        return evidence.with_shots_of(shots)


def _compute_key(ask: ParsedQuestion, options: ResolvedOptions) -> bytes:
    """The revision counts changes, but not their embedding or calibration, so those are included too."""
    state = options.state
    spaces = [(space.waiting, space.calibration) for space in state.spaces.values()]
    inputs = (
        (state.name, state.revision, state.defaults, spaces),
        (options.rerank, options.shots, options.shot_format, options.sources, options.requested),
        (ask.turn, ask.system, ask.strict_format, ask.reply_tokens, ask.output, ask.problem.schema),
    )
    return hashlib.sha256(ascii(inputs).encode()).digest()


def _is_cacheable(selection: Selection, options: ResolvedOptions) -> bool:
    """An empty selection is cached if it has no fallback, or if evidence sources, which are slow, found nothing."""
    return not selection.is_empty or not any(
        fallback.retryable or not options.evidence_sources for fallback in selection.trace.fallbacks
    )


def _estimate_bytes(selection: Selection) -> int:
    items = [*selection.examples, *selection.evidence]
    images = [image for example in selection.examples for image in example.problem.images]
    images += [image for item in selection.evidence for image in item.images]
    return 2048 * (1 + len(items)) + len(repr(items)) + sum(len(image.data) for image in images)
