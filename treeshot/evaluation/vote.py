"""The `vote` baseline, which answers from the neighbours without a model."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from treeshot.ranking import knn_vote
from treeshot.text.answer_matching import ANSWER_PREFIX, normalise_answer, normalise_field
from treeshot.text.json_answers import format_json_answer, parse_json_answer
from treeshot.types import Hit, Problem

type _WeightedValue = tuple[Any, float]


def vote_on_candidates(problem: Problem, candidates: Sequence[Hit]) -> tuple[str, list[Hit]]:
    """Return the reply and the candidates that voted. JSON answers are voted on field by field."""
    winner = next(iter(knn_vote.tally_votes(problem, candidates)), None)
    voters = [hit for hit in candidates if normalise_answer(hit.example.answer) == winner]
    if not voters:
        return "", []
    if parse_json_answer(voters[0].example.answer) is None:
        return f"{ANSWER_PREFIX} {voters[0].example.answer}", voters
    voters = [hit for hit in candidates if parse_json_answer(hit.example.answer) is not None]
    # `support` is the total weight of an answer, so each distinct answer counts once.
    hits_by_answer = {normalise_answer(hit.example.answer): hit for hit in voters}
    votes = [
        (parse_json_answer(hit.example.answer), hit.similarity.support) for hit in hits_by_answer.values()
    ]
    return format_json_answer(_vote_on_value(votes)), voters


def _vote_on_value(votes: Sequence[_WeightedValue]) -> Any:
    groups: dict[str | None, list[_WeightedValue]] = defaultdict(list)
    for value, weight in votes:
        groups[None if isinstance(value, dict) else normalise_field(value)].append((value, weight))
    winners = max(groups.values(), key=lambda group: sum(weight for _, weight in group))
    if not isinstance(winners[0][0], dict):
        return winners[0][0]
    names = dict.fromkeys(name for value, _ in winners for name in value)
    return {name: _vote_on_value([(value.get(name), weight) for value, weight in winners]) for name in names}
