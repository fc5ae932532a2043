"""The `hmrag` source: split the question, query each source with each part, and vote (arXiv 2504.12330)."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from treeshot.concurrency import gather_or_cancel
from treeshot.evidence import Evidence
from treeshot.plugins.contract import Query
from treeshot.plugins.sources.deadlines import compute_stage_deadline
from treeshot.plugins.sources.hmrag import conclusions, decomposition
from treeshot.plugins.sources.hmrag.decision import Decision, QuestionRole, decide_question
from treeshot.plugins.sources.web import source
from treeshot.prompts.question_parser import ParsedQuestion
from treeshot.text import segmentation
from treeshot.types import Problem, Turn

_DECOMPOSITION_TIME_FRACTION = 0.3
_FALLBACK_TIME_FRACTION = 0.25
"""The fraction of one step's time reserved for querying with the original question if the steps fail."""


async def retrieve(query: Query) -> Sequence[Evidence]:
    question = query.ask.problem.question
    if len(question) <= decomposition.MAX_DECOMPOSABLE_CHARACTERS:
        subject_sentences = segmentation.strip_reply_instructions(question)
        if subject_sentences != segmentation.split_sentences(question):
            query = replace(
                query,
                ask=await query.services.call(
                    _build_sub_question, query.ask, " ".join(subject_sentences), is_last=True
                ),
            )
    sub_questions = await _generate_sub_questions(query)
    sources = _select_sources(query)
    decisions = await _answer_sub_questions(query, sub_questions, sources)
    final_decisions = decisions
    if (
        not sub_questions
        or len(decisions) < len(sub_questions)
        or not all(decision.answers for decision in decisions)
    ):
        final_decisions = [await decide_question(query, _exclude_failed_sources(sources, decisions))]
        decisions = [*final_decisions, *decisions]
    query.workings["hmrag"] = {
        "sub_questions": sub_questions,
        "steps": [decision.build_trace() for decision in decisions],
    }
    return await query.services.call(_build_evidence, query.ask, sub_questions, decisions, final_decisions)


def _build_evidence(
    ask: ParsedQuestion,
    sub_questions: Sequence[str],
    decisions: Sequence[Decision],
    final_decisions: Sequence[Decision],
) -> list[Evidence]:
    """Return the conclusion of `final_decisions`, if it has an answer, and the evidence of all `decisions`."""
    evidence = _deduplicate_evidence([item for decision in decisions for item in decision.evidence])
    if not final_decisions[-1].answers:
        return evidence
    if len(final_decisions) == 1 or decomposition.find_dependencies(sub_questions[-1]):
        conclusion = conclusions.summarise_chain(ask, final_decisions)
    else:
        conclusion = conclusions.summarise_parts(final_decisions)
    return [conclusion, *evidence]


def _select_sources(query: Query) -> Sequence[str]:
    settings = query.settings
    uses_web = settings.web.is_configured and source.is_allowed(query) and settings.allows_source("web")
    return settings.hmrag.sources or ("vector", "graph", *["web"] * uses_web)


def _is_public(decision: Decision) -> bool:
    """Return whether the search service's own results contain the answer, so that sending it reveals no document."""
    result = decision.source_results.get("web")
    return (
        any(segmentation.contains_phrase(item.text, decision.answers[0]) for item in result.evidence)
        if result
        else False
    )


def _exclude_failed_sources(sources: Sequence[str], decisions: Sequence[Decision]) -> list[str]:
    """Return the `sources` that did not fail or time out in any of `decisions`."""
    return [name for name in sources if not any(name in decision.failed_sources for decision in decisions)]


async def _generate_sub_questions(query: Query) -> list[str]:
    sub_questions: list[str] = []
    if query.settings.hmrag.decompose:
        with query.stage("hmrag.decompose"):
            async with asyncio.timeout_at(compute_stage_deadline(query, _DECOMPOSITION_TIME_FRACTION)):
                sub_questions = await decomposition.decompose_question(
                    query.scorer, query.ask.problem.question
                )
    return sub_questions


async def _answer_sub_questions(
    query: Query, sub_questions: Sequence[str], sources: Sequence[str]
) -> list[Decision]:
    """Decide `sub_questions` in dependency order, concurrently where possible, skipping those missing an answer."""
    dependencies = {
        number: decomposition.find_dependencies(sub_question)
        for number, sub_question in enumerate(sub_questions, 1)
    }
    link_numbers = {number for dependency in dependencies.values() for number in dependency}
    decisions: dict[int, Decision] = {}
    known_answers: dict[int, str] = {}
    while ready_numbers := [
        number
        for number in dependencies
        if number not in decisions and dependencies[number] <= known_answers.keys()
    ]:
        deadline = compute_stage_deadline(
            query, 1 / (1 + len(dependencies) - len(decisions) - len(ready_numbers) + _FALLBACK_TIME_FRACTION)
        )
        healthy_sources = _exclude_failed_sources(sources, list(decisions.values()))
        calls = []
        for number in ready_numbers:
            question = decomposition.substitute_answers(sub_questions[number - 1], known_answers)
            is_last = number == len(sub_questions) and bool(dependencies[number])
            ask = await query.services.call(_build_sub_question, query.ask, question, is_last)
            is_public = all(
                [
                    await query.services.call(_is_public, decisions[dependency])
                    for dependency in dependencies[number]
                ]
            )
            permitted_sources = [name for name in healthy_sources if name != "web" or is_public]
            role: QuestionRole = "link" if number in link_numbers else "part"
            calls.append(
                partial(decide_question, replace(query, ask=ask, deadline=deadline), permitted_sources, role)
            )
        decisions |= zip(ready_numbers, await gather_or_cancel(call() for call in calls), strict=True)
        known_answers = {
            number: decision.answers[0] for number, decision in decisions.items() if decision.answers
        }
    return [decisions[number] for number in sorted(decisions)]


def _build_sub_question(original: ParsedQuestion, question: str, is_last: bool) -> ParsedQuestion:
    """Return `original` with `question` as its text. The choices are kept only if `is_last` in a chain."""
    problem = Problem(
        question, original.problem.images, original.problem.choices if is_last else (), original.problem.hint
    )
    return ParsedQuestion(
        Turn("user", (*problem.images, original.layout.format_problem(problem))), problem, original.layout
    )


def _deduplicate_evidence(items: Sequence[Evidence]) -> list[Evidence]:
    """Return `items` without those whose sentences all occur in another item of the same origin."""
    sentences = [
        {tuple(segmentation.split_words(line)) for line in segmentation.split_sentences(item.text)}
        for item in items
    ]
    citations = [set(item.citations) for item in items]

    def is_superset(index: int, other_index: int) -> bool:
        same_origin = (
            items[index].images == items[other_index].images and citations[index] >= citations[other_index]
        )
        return same_origin and sentences[index] >= sentences[other_index]

    unique_indexes: list[int] = []
    for index in range(len(items)):
        if not any(is_superset(other_index, index) for other_index in unique_indexes):
            slot = next(
                (
                    position
                    for position, other_index in enumerate(unique_indexes)
                    if is_superset(index, other_index)
                ),
                len(unique_indexes),
            )
            unique_indexes[slot : slot + 1] = [index]
    return [items[index] for index in unique_indexes]
