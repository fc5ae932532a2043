"""Run one request's sources and reranker. Examples are reranked while the other sources are still running."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import zip_longest

from treeshot.concurrency import gather_or_cancel
from treeshot.evidence import Evidence, merge_evidence
from treeshot.models.contract import ModelError, Usage
from treeshot.models.usage_tracking import UsageTrackingModel
from treeshot.pipeline.options import ResolvedOptions
from treeshot.pipeline.selection import Selection
from treeshot.pipeline.trace import Trace
from treeshot.plugins import registry
from treeshot.plugins.contract import EvidenceJudge, NoExamplesError, Query
from treeshot.plugins.fan_out import gather_until_deadline
from treeshot.settings.defaults import DEFAULT_SHOTS, EXAMPLES_SOURCE
from treeshot.store.retrieval import require_collection
from treeshot.types import Hit

_JUDGING_SHARE = 0.25
"""The share of the remaining time that is reserved for a reranker that judges evidence."""


class Selector:
    def __init__(self, query: Query, options: ResolvedOptions, trace: Trace) -> None:
        self._query = query
        self._options = options
        self._trace = trace
        self._selection = Selection(source_details=query.workings, trace=trace)
        self._stage_usage: dict[str, Usage] = {}
        self._candidates: dict[str, list[Hit]] = {name: [] for name in options.sources}
        self._rerank_tasks: list[asyncio.Task[None]] = []

    async def run(self) -> Selection:
        try:
            await gather_or_cancel([self._retrieve_examples(), self._retrieve_evidence()])
            if self._rerank_tasks:
                await self._rerank_tasks[-1]
        finally:
            for task in self._rerank_tasks:
                task.cancel()
            await asyncio.gather(*self._rerank_tasks, return_exceptions=True)
        return replace(self._selection, stage_usage=self._stage_usage)

    async def _retrieve_examples(self) -> None:
        if EXAMPLES_SOURCE not in self._options.sources:
            return
        with self._trace.run_stage("retrieve"):
            cause = "no related examples"
            try:
                async with (
                    asyncio.timeout_at(self._query.deadline),
                    asyncio.timeout(self._query.settings.retrieval_timeout_ms / 1000),
                ):
                    await self._call_source(EXAMPLES_SOURCE, self._query)
            except NoExamplesError as error:
                cause = str(error)
            if not self._candidates[EXAMPLES_SOURCE]:
                self._trace.add_fallback("retrieve", cause, retryable=False)

    async def _retrieve_evidence(self) -> None:
        if not (names := self._options.evidence_sources):
            return
        query = self._query
        max_evidence = query.settings.max_evidence
        judge = registry.get_evidence_judge(self._options.rerank)
        reserved = _JUDGING_SHARE * (query.deadline - asyncio.get_running_loop().time()) if judge else 0
        calls = {name: partial(self._call_source, name) for name in names}
        results = await gather_until_deadline(replace(query, deadline=query.deadline - reserved), calls)
        evidence: list[Evidence] = []
        with self._trace.catch_errors("retrieve"):
            # Interleaved by rank, because the scores of different sources are not comparable.
            evidence = merge_evidence(
                item for rank in zip_longest(*results.values()) for item in rank if item
            )
        conclusions = [item for item in evidence if item.answers]
        others = [item for item in evidence if not item.answers]
        if judge and others:
            others = await self._judge_evidence(judge, others[:max_evidence])
        self._selection = replace(self._selection, evidence=[*conclusions, *others][:max_evidence])
        if results and not evidence and not any(self._candidates[name] for name in names):
            with self._trace.catch_errors("retrieve"):
                require_collection(query.state)
                self._trace.add_fallback("retrieve", "no evidence found", retryable=False)

    async def _call_source(self, name: str, query: Query) -> list[Evidence]:
        with self._track_usage(name, query) as tracked_query:
            items = list(await registry.load_source(name)(tracked_query))
        if self._options.shots and (hits := [item for item in items if isinstance(item, Hit)]):
            self._candidates[name] = hits
            self._restart_reranking()
        return [item for item in items if isinstance(item, Evidence) and (item.text.strip() or item.images)]

    def _restart_reranking(self) -> None:
        """Any source may return examples, so reranking restarts whenever one does."""
        candidates = [hit for hits in self._candidates.values() for hit in hits]
        self._selection = replace(
            self._selection,
            candidates=candidates,
            hits=candidates[: self._options.shots],
            shot_format=self._options.shot_format,
        )
        if self._rerank_tasks:
            self._rerank_tasks[-1].cancel()
        self._rerank_tasks.append(asyncio.create_task(self._rerank_candidates()))

    async def _rerank_candidates(self) -> None:
        options = self._options
        with self._trace.run_stage("rerank"), self._track_usage("rerank", self._query) as query:
            rerank = registry.load_reranker(options.rerank)
            if get_deadline_ms := registry.get_hooks(rerank).get_deadline_ms:
                query.deadline = options.requested.get_deadline(get_deadline_ms(query.settings))
            try:
                async with asyncio.timeout_at(query.deadline):
                    hits = await rerank(query, self._selection.candidates, options.shots)
            except (TimeoutError, ModelError) as error:
                if query.best_so_far is not None:
                    self._set_hits(query, query.best_so_far)
                if isinstance(error, ModelError):
                    raise
                result = "similarity order" if query.best_so_far is None else "the best so far"
                self._trace.add_fallback("rerank", f"deadline reached, used {result}")
            else:
                self._set_hits(query, hits)

    def _set_hits(self, query: Query, hits: Sequence[Hit]) -> None:
        self._selection = replace(
            self._selection, hits=hits[: self._options.shots], rerank=self._options.rerank
        )
        with self._trace.catch_errors("rerank"):
            self._selection = replace(self._selection, reranker_details=query.explain and query.explain())

    async def _judge_evidence(self, judge: EvidenceJudge, evidence: list[Evidence]) -> list[Evidence]:
        """If `judge` fails or times out, return `evidence` unchanged."""
        name = self._options.rerank
        with self._trace.run_stage(name), self._track_usage(name, self._query) as query:
            async with asyncio.timeout_at(query.deadline):
                evidence = list(await judge(query, evidence, self._options.shots or DEFAULT_SHOTS))
            self._selection = replace(self._selection, rerank=name)
        return evidence

    @contextmanager
    def _track_usage(self, stage: str, query: Query) -> Iterator[Query]:
        scorer = UsageTrackingModel(query.scorer)
        surrogate = UsageTrackingModel(query.surrogate)
        try:
            yield replace(query, scorer=scorer, surrogate=surrogate)
        finally:
            if (usage := scorer.usage + surrogate.usage).requests:
                self._stage_usage[stage] = self._stage_usage.get(stage, Usage()) + usage
