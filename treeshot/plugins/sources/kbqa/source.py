"""The `kbqa` source: search a knowledge graph for the query that answers a question (arXiv 2502.13428)."""

import asyncio
import math
import random
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from treeshot.errors import TreeshotError
from treeshot.evidence import Evidence
from treeshot.graphs.graph import Graph, GraphRegistry
from treeshot.models.contract import ModelError, Unsupported
from treeshot.plugins.contract import Hooks, Query
from treeshot.plugins.sources.deadlines import compute_stage_deadline
from treeshot.plugins.sources.kbqa import solved_questions
from treeshot.plugins.sources.kbqa.beam_search import PathBeamSearch, PhraseVectorCache
from treeshot.plugins.sources.kbqa.llm_proposer import LLMProposer
from treeshot.plugins.sources.kbqa.path_proposer import PathProposer
from treeshot.plugins.sources.kbqa.rewards import REWARDS
from treeshot.plugins.sources.kbqa.search_state import KbqaResult, Proposer, format_name
from treeshot.plugins.sources.kbqa.solved_questions import SolvedQuestion, SolvedQuestionCache
from treeshot.plugins.sources.kbqa.tree import KbqaSearchTree
from treeshot.plugins.sources.kbqa.verbalization import MAX_QUESTION_LENGTH, MaskedQuestion

SOURCE_NAME = "kbqa"
_SOLVED_QUESTIONS_TIME_FRACTION = 0.4
_SEARCH_TIME_FRACTION = 0.95
"""Like the fraction above, relative to the time that remains when the stage starts."""
_MIN_ALIGNMENT_SCORE = -0.3
"""Paths with a lower alignment score are dropped without calling the scorer."""
_MAX_LISTED_RESULTS = 50


@Hooks(warm_up=lambda services: services.shared(GraphRegistry).warm_up())
async def retrieve(query: Query) -> Sequence[Evidence]:
    graph = query.services.shared(GraphRegistry).get_graph(query.collection)
    if not (proposer := await _create_proposer(query, graph)):
        return []
    tree = await _run_search(query, proposer, query.settings.kbqa.reward)
    best_node = tree.get_best_node()
    score = tree.scores.get(best_node, best_node.state.prior) if best_node else -math.inf
    best_node = best_node if score >= query.settings.kbqa.floor else None
    query.workings[SOURCE_NAME] = tree.describe(best_node)
    if not best_node:
        return []
    result = await proposer.build_result(best_node.state)
    return [await graph.run_blocking(_build_evidence, result, score)] if result.results else []


async def _create_proposer(query: Query, graph: Graph) -> Proposer[Any] | None:
    settings = query.settings.kbqa
    question = query.ask.problem.stem[-MAX_QUESTION_LENGTH:]
    if not (mentions := await graph.link_entities(question)):
        return None
    beam_search = PathBeamSearch(graph, query.services.cache(PhraseVectorCache), settings)
    solved = list[SolvedQuestion]()
    if settings.solved:
        masked_question = MaskedQuestion.from_mention(question, mentions[0].start, mentions[0].end)
        with suppress(TimeoutError):
            async with asyncio.timeout_at(compute_stage_deadline(query, _SOLVED_QUESTIONS_TIME_FRACTION)):
                await query.services.cache(SolvedQuestionCache).collect_nearest(
                    query, beam_search, masked_question, solved
                )
    if settings.actions == "written":
        shots = solved[: settings.shots]
        return LLMProposer(graph, query.scorer, question, shots, query.settings)
    margin = settings.margin + solved_questions.MAX_SUPPORT / 2 * bool(solved)
    candidates = await beam_search.find_paths(
        question, mentions, solved_questions.build_lexicon(solved), margin
    )
    scores = await graph.run_blocking(
        lambda: {
            candidate: candidate.alignment.complete_score
            + solved_questions.compute_support(candidate, solved)
            for candidate in candidates
        }
    )
    threshold = max([_MIN_ALIGNMENT_SCORE, *(score - settings.margin for score in scores.values())])
    candidates = sorted(
        (candidate for candidate in candidates if scores[candidate] >= threshold),
        key=lambda candidate: -scores[candidate],
    )
    candidates = candidates[: settings.paths]
    if not settings.wording_weight:  # Otherwise the alignment order would still break ties.
        random.Random(f"{query.settings.seed} {question}").shuffle(candidates)
    priors = [settings.wording_weight * scores[candidate] for candidate in candidates]
    return (
        PathProposer(graph, query.scorer, candidates, priors, mentions, query.settings.seed)
        if candidates
        else None
    )


async def _run_search(query: Query, proposer: Proposer[Any], reward: str) -> KbqaSearchTree[Any]:
    tree = KbqaSearchTree(proposer, REWARDS[reward](query.scorer, proposer), query.settings.kbqa)
    try:
        async with asyncio.timeout_at(compute_stage_deadline(query, _SEARCH_TIME_FRACTION)):
            await tree.run_search()
    except (TimeoutError, ModelError) as error:
        if isinstance(error, Unsupported) and reward == "gain":
            return await _run_search(query, proposer, "rollout")
        cause = error.public if isinstance(error, ModelError) else "deadline reached"
        with query.stage(SOURCE_NAME):
            raise TreeshotError(f"{cause}, used the best so far") from error
    return tree


def _build_evidence(result: KbqaResult, score: float) -> Evidence:
    results = sorted(result.results, key=lambda node: node.is_opaque)
    names = list(dict.fromkeys(map(format_name, results[:_MAX_LISTED_RESULTS])))
    count = f"{len(results)}{'' if result.is_complete else ' or more'}"
    lines = [
        f"SPARQL: {result.sparql}",
        *(
            f"Triple: {' | '.join(map(format_name, (fact.subject, fact.predicate, fact.object)))}"
            for fact in result.facts
        ),
        f"Result{f's ({count})' * (count != '1')}: {'; '.join(names)}{'; ...' * (len(results) > _MAX_LISTED_RESULTS)}",
    ]
    citations = tuple(dict.fromkeys(citation for fact in result.facts for citation in fact.citations))
    return Evidence(SOURCE_NAME, "\n".join(lines), citations=citations, score=score, answers=tuple(names))
