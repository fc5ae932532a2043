"""Combine the kNN vote and the scorer's replies into one probability per answer."""

from collections.abc import Mapping, Sequence

from treeshot.plugins.rerankers.mcts.answer_distribution import AnswerDistribution

_OPEN_ANSWER_COUNT = 5
"""The assumed number of plausible answers to an open-ended question."""
_SMOOTHING = 0.1
"""Added to the scorer's probabilities, because models are overconfident."""


def compute_belief(
    choices: Sequence[str],
    vote: Mapping[str, float],
    weighted_distributions: Sequence[tuple[AnswerDistribution, float]],
    scorer_weight: float,
) -> dict[str, float]:
    """Return the normalised probability of each answer, in descending order.

    P(a) ∝ vote(a) · (smoothing + p(a))^scorer_weight, where p is the mean of `weighted_distributions`.
    """
    candidates = list(
        dict.fromkeys(
            choices
            or [
                *vote,
                *(
                    answer
                    for distribution, _ in weighted_distributions
                    for answer in distribution.probabilities
                ),
            ]
        )
    )
    # The probability mass that the vote leaves unassigned is divided among the answers other than its winner.
    alternative_count = (len(candidates) if choices else _OPEN_ANSWER_COUNT) - bool(vote)
    winner = next(iter(vote), None)
    residual_probability = max(0, 1 - sum(vote.values())) / max(1, alternative_count)
    total_weight = sum(weight for _, weight in weighted_distributions) or 1

    def compute_weight(answer: str) -> float:
        mean_probability = (
            sum(
                weight * distribution.probabilities.get(answer, 0)
                for distribution, weight in weighted_distributions
            )
            / total_weight
        )
        return float(
            (vote.get(answer, 0) + (answer != winner) * residual_probability)
            * (_SMOOTHING + mean_probability) ** scorer_weight
        )

    weights = {answer: compute_weight(answer) for answer in candidates}
    total = sum(weights.values()) or 1
    return {
        answer: weights[answer] / total for answer in sorted(candidates, key=lambda answer: -weights[answer])
    }
