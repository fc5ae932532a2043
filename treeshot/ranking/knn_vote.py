"""Weighted k-nearest-neighbour vote on the answer. It makes no model calls."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from treeshot.text.answer_matching import normalise_answer
from treeshot.types import Hit, Problem

_LOCALITY_PENALTY = 0.1


def compute_support(
    query: NDArray[np.float32], neighbours: NDArray[np.float32], answers: Sequence[str]
) -> list[float]:
    """Return, for each neighbour, the fraction of the vote that its answer receives.

    The weights w sum to 1 and minimise |q − Σ wᵢ·xᵢ|² + 0.1·Σ wᵢ²·|q − xᵢ|², which reconstructs `query` from
    `neighbours`, favouring near ones. Unlike similarity weights, they divide one vote among near-duplicates
    and cancel features common to all answers, such as a background.
    """
    offsets = neighbours - query
    gram = (offsets @ offsets.T).astype(np.float64)
    weights = np.linalg.solve(gram + np.diag(_LOCALITY_PENALTY * gram.diagonal() + 1e-6), np.ones(len(gram)))
    normalised_answers = {answer: normalise_answer(answer) for answer in set(answers)}
    shares: dict[str, float] = defaultdict(float)
    for answer, weight in zip(answers, (weights / weights.sum()).tolist(), strict=True):
        shares[normalised_answers[answer]] += weight
    return [shares[normalised_answers[answer]] for answer in answers]


def tally_votes(problem: Problem, hits: Sequence[Hit]) -> dict[str, float]:
    """Return the vote share (0 to 1) of each normalised answer that `problem` allows, in descending order."""
    allowed_answers = {normalise_answer(choice) for choice in problem.choices}
    shares = {normalise_answer(hit.example.answer): hit.similarity.support for hit in hits}
    ranked_answers = sorted(
        (answer for answer in shares if not allowed_answers or answer in allowed_answers),
        key=lambda answer: -shares[answer],
    )
    total = max(1.0, sum(max(0.0, shares[answer]) for answer in ranked_answers))
    return {answer: max(0.0, shares[answer]) / total for answer in ranked_answers}
