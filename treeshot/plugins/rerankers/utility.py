"""The `utility` reranker: a surrogate model scores the helpfulness of each candidate (arXiv 2605.13277)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from treeshot.concurrency import gather_or_cancel
from treeshot.evidence import Evidence
from treeshot.images import Image
from treeshot.models.contract import Model, get_next_token_logprobs
from treeshot.plugins.contract import Hooks, Query
from treeshot.prompts.question_parser import ChoiceLayout, ParsedQuestion
from treeshot.types import Hit, Turn


async def select_helpful_evidence(query: Query, evidence: Sequence[Evidence], k: int) -> list[Evidence]:
    """Return the `k` most helpful items, each with `score` set to its log-odds."""
    scores = await gather_or_cancel(
        score_helpfulness(query.surrogate, query.ask, [*item.images, item.text]) for item in evidence
    )
    scored_items = [replace(item, score=score) for item, score in zip(evidence, scores, strict=True)]
    return sorted(scored_items, key=lambda item: -item.score)[:k]


@Hooks(judge_evidence=select_helpful_evidence)
async def rerank(query: Query, hits: Sequence[Hit], k: int) -> Sequence[Hit]:
    scores: dict[Hit, float] = {}
    query.explain = lambda: {hit.example.id: score for hit, score in scores.items()}

    async def score_hit(hit: Hit) -> None:
        problem = hit.example.problem
        example_text = f"{ChoiceLayout().format_problem(problem)}\nAnswer: {hit.example.answer}"
        scores[hit] = await score_helpfulness(query.surrogate, query.ask, [*problem.images, example_text])
        query.best_so_far = sorted(hits, key=lambda hit: -scores.get(hit, -math.inf))[:k]

    await gather_or_cancel(map(score_hit, hits))
    return query.best_so_far or ()


async def score_helpfulness(
    model: Model, parsed_question: ParsedQuestion, material: Sequence[str | Image]
) -> float:
    """Return the log-odds that `material` (an example, passage or image) helps to answer the question."""
    # The query comes first, so that all its candidates share a cached prefix.
    parts = (
        *parsed_question.problem.images,
        f"Question: {ChoiceLayout().format_problem(parsed_question.problem)}\n\nReference material:\n",
        *material,
        "\n\nDoes the reference material help to answer the question? Reply True or False.",
    )
    top_logprobs = (await get_next_token_logprobs(model, (Turn("user", parts),))).value
    return _sum_word_logprobs(top_logprobs, "true") - _sum_word_logprobs(top_logprobs, "false")


def _sum_word_logprobs(top_logprobs: Mapping[str, float], word: str) -> float:
    """Return the log-probability of `word`, summed over case and whitespace variants.

    If `word` is not in `top_logprobs`, return the smallest listed value, which is an upper bound.
    """
    logprobs = [logprob for token, logprob in top_logprobs.items() if token.strip().casefold() == word]
    if not logprobs:
        return min(top_logprobs.values())
    return max(logprobs) + math.log(sum(math.exp(logprob - max(logprobs)) for logprob in logprobs))
