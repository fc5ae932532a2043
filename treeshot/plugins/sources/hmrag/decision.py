"""Query all sources concurrently with one question, and vote on their answers."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any, Literal

from treeshot.evidence import Evidence
from treeshot.plugins import registry
from treeshot.plugins.contract import Query
from treeshot.plugins.fan_out import gather_until_deadline
from treeshot.plugins.sources.hmrag import answering, grounding, voting
from treeshot.text import segmentation
from treeshot.types import Problem

QuestionRole = Literal["whole", "part", "link"]
"""The original question, a sub-question, or a sub-question on whose answer a later one depends."""
_CONFIDENT_LOGPROB = math.log(0.9)


@dataclass(frozen=True, slots=True)
class SourceResult:
    evidence: Sequence[Evidence]
    answer: str = ""
    trace: Any = None
    logprob: float | None = None


@dataclass(frozen=True, slots=True)
class Decision:
    question: str
    source_results: dict[str, SourceResult]
    """Results of the sources that succeeded in time, by descending grounding score, which breaks tied votes."""
    answers: tuple[str, ...] = ()
    """The merged answer if the sources agree, otherwise all answers by descending support."""
    agreement: float | None = None
    failed_sources: frozenset[str] = frozenset()
    """The sources that were queried and failed or timed out."""

    @property
    def has_consensus(self) -> bool:
        return len(self.answers) == 1

    @property
    def evidence(self) -> list[Evidence]:
        """The sources' evidence, interleaved by rank. On consensus, only items that contain the answer, if any."""
        ranks = zip_longest(*(result.evidence for result in self.source_results.values()))
        items = [item for rank in ranks for item in rank if item]
        supporting_items = [
            item
            for item in items
            if self.has_consensus and segmentation.contains_phrase(item.text, self.answers[0])
        ]
        return supporting_items or items

    def build_trace(self) -> dict[str, Any]:
        sources = {
            name: {"answer": result.answer, "evidence": len(result.evidence), "working": result.trace}
            for name, result in self.source_results.items()
        }
        return {
            "question": self.question,
            "sources": sources,
            "agreement": self.agreement,
            "agreed": self.has_consensus,
            "answers": list(self.answers),
        }


async def decide_question(query: Query, sources: Sequence[str], role: QuestionRole = "whole") -> Decision:
    settings = query.settings.hmrag
    problem = query.ask.problem
    results_by_stage = await gather_until_deadline(
        query, {f"hmrag.{name}": partial(_query_source, name, role) for name in sources}
    )
    results_by_stage = (
        await _filter_ungrounded(query, results_by_stage) if problem.choices else results_by_stage
    )
    source_results = await query.services.call(_rank_results, problem.question, results_by_stage)
    failed_sources = frozenset(sources) - source_results.keys()
    if not (source_answers := [result.answer for result in source_results.values() if result.answer]):
        return Decision(problem.question, source_results, failed_sources=failed_sources)
    agreement, answers = await query.services.call(voting.rank_answers, source_answers, problem, settings)
    if agreement >= settings.threshold and len(answers) > 1 and not problem.choices:
        answers = [await _merge_agreeing_answers(query, answers)]
    return Decision(problem.question, source_results, tuple(answers), agreement, failed_sources)


def _rank_results(question: str, results_by_stage: dict[str, SourceResult]) -> dict[str, SourceResult]:
    """Return the results keyed by source name, by descending grounding score."""
    ranked_results = sorted(
        results_by_stage.items(),
        key=lambda item: -grounding.score_grounding(item[1].answer, question, item[1].evidence),
    )
    return {stage.removeprefix("hmrag."): result for stage, result in ranked_results}


async def _query_source(name: str, role: QuestionRole, query: Query) -> SourceResult:
    """Return the evidence and answer of source `name`. The evidence is kept if the scorer fails or times out."""
    source_query = replace(query, workings={})
    evidence = [item for item in await registry.load_source(name)(source_query) if isinstance(item, Evidence)]
    if role != "whole":
        evidence = await query.services.call(_filter_by_names, query.ask.problem.question, evidence)
    source_answer = answering.SourceAnswer()
    if evidence:
        with query.stage(f"hmrag.{name}.answer"):
            async with asyncio.timeout_at(query.deadline):
                source_answer = await answering.generate_answer(query, evidence, role == "link")
    return SourceResult(evidence, source_answer.text, source_query.workings.get(name), source_answer.logprob)


async def _filter_ungrounded(
    query: Query, results_by_stage: dict[str, SourceResult]
) -> dict[str, SourceResult]:
    """Compare each choice whose evidence supports no single option with a baseline made without evidence.

    The model picks an option for any input. Such evidence is kept only if it raises the log-probability of
    the baseline's choice or confidently changes that choice, and its answer votes only in the second case.
    """
    ungrounded_logprobs = await query.services.call(_find_ungrounded, query.ask.problem, results_by_stage)
    baseline = answering.SourceAnswer()
    filtered_results = dict(results_by_stage)
    if any(logprob is not None for logprob in ungrounded_logprobs.values()):
        with query.stage("hmrag.unaided"):
            async with asyncio.timeout_at(query.deadline):
                baseline = await answering.choose_option(query, ())
    for stage, logprob in ungrounded_logprobs.items():
        if logprob is None:  # Without log-probabilities, a guess is indistinguishable from an inference.
            filtered_results[stage] = replace(results_by_stage[stage], answer="")
            continue
        is_no_more_confident = baseline.logprob is not None and logprob <= baseline.logprob
        has_changed = baseline.text not in ("", results_by_stage[stage].answer)
        if is_no_more_confident or (has_changed and logprob < _CONFIDENT_LOGPROB):
            filtered_results[stage] = replace(results_by_stage[stage], evidence=(), answer="")
        elif not has_changed:
            filtered_results[stage] = replace(results_by_stage[stage], answer="")
    return filtered_results


def _find_ungrounded(problem: Problem, results_by_stage: dict[str, SourceResult]) -> dict[str, float | None]:
    """Return the log-probability of each choice whose evidence supports no single option, keyed by stage."""
    return {
        stage: result.logprob
        for stage, result in results_by_stage.items()
        if result.answer and not grounding.supports_one_option(problem, result.evidence)
    }


async def _merge_agreeing_answers(query: Query, answers: Sequence[str]) -> str:
    """Return one answer for `answers`, without a model call if the longest contains all the others."""
    settings = query.settings.hmrag
    longest_answer = max(answers, key=len)
    if all(segmentation.contains_phrase(longest_answer, other) for other in answers):
        return longest_answer
    if settings.merge:
        with query.stage("hmrag.merge"):
            async with asyncio.timeout_at(query.deadline):
                return await answering.merge_answers(
                    query.scorer, query.ask.problem.question, answers, settings.answer_tokens
                )
    return answers[0]


def _filter_by_names(question: str, evidence: list[Evidence]) -> list[Evidence]:
    """Return the items that have images or contain a name from `question`, or all if no text item matches.

    A sub-question needs one fact, so items about other entities can only mislead the scorer.
    """
    names = [name.text for name in segmentation.find_proper_names(question)]
    matching_items = [
        item for item in evidence if item.images or any(map(segmentation.compile_matcher(item.text), names))
    ]
    return matching_items if any(not item.images for item in matching_items) else evidence
