"""Similarity thresholds and kNN vote weights, fitted to a collection by leave-one-out validation."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from treeshot.ranking.field_vote import FieldModel, fit_field_models
from treeshot.ranking.knn_vote import tally_votes
from treeshot.text.answer_matching import normalise_answer
from treeshot.types import Example, Hit, Problem

PROBE_COUNT = 400
"""The number of leave-one-out probes."""

_MIN_PROBE_COUNT = 8
_THRESHOLD_FACTOR = 0.83
"""Lowers the thresholds, because real queries are further from the examples than other examples are."""
_PARAPHRASE_SIMILARITY = 0.3
_UNCALIBRATED_IMAGE_FLOORS = {"google/siglip-base-patch16-224": 0.66}
"""By image model, because the cosine of unrelated images depends on it."""


class Calibration(BaseModel):
    """The defaults represent an uncalibrated collection: no thresholds and no vote."""

    model_config = ConfigDict(frozen=True)

    image_alike: float = -1.0
    """The image similarity at which a hit is related regardless of its text similarity."""
    image_floor: float = -1.0
    text_floor: float = -1.0
    trust: tuple[float, float, float] | None = None
    """Logistic regression weights: the winning answer's margin, its best score, and the intercept."""
    fields: tuple[FieldModel, ...] = ()
    """The vote's reliability for each field of the collection's structured answers."""

    def is_related(self, problem: Problem, hit: Hit) -> bool:
        image_similarity = hit.similarity.image
        is_text_similar = hit.similarity.text >= self.text_floor
        if not (problem.images and hit.example.problem.images):
            return is_text_similar
        return image_similarity >= self.image_alike or (
            image_similarity >= self.image_floor and (is_text_similar or not problem.stem)
        )

    def estimate_probabilities(self, problem: Problem, hits: Sequence[Hit]) -> dict[str, float]:
        """Return each answer's probability of being correct, from `hits` alone. The sum is at most 1."""
        shares = tally_votes(problem, hits)
        if not shares or self.trust is None:
            return {}
        winner, *other_answers = shares
        probability = 1 / (1 + math.exp(-float(np.dot(self.trust, [*_compute_features(shares, hits), 1]))))
        return {winner: probability} | {
            answer: (1 - probability) * shares[answer] for answer in other_answers
        }


def load_calibration(stored_values: Mapping[str, Any], encoder_name: str) -> Calibration:
    """Return the stored calibration. If it has no image threshold, use the image model's, where one is known."""
    calibration = Calibration.model_validate(stored_values)
    floor = _UNCALIBRATED_IMAGE_FLOORS.get(encoder_name.partition("+")[0])
    if floor is None or calibration.image_floor > -1:
        return calibration
    return calibration.model_copy(update={"image_alike": floor, "image_floor": floor})


def is_outdated(stored_values: Mapping[str, Any]) -> bool:
    """Return whether a fitted calibration lacks a value that this version fits."""
    return bool(stored_values) and not Calibration.model_fields.keys() <= stored_values.keys()


def fit_calibration(probes: Sequence[tuple[Example, Sequence[Hit]]]) -> Calibration:
    """Fit a calibration to `probes`: pairs of an example and its neighbours, excluding its duplicates."""
    probes = [(example, hits) for example, hits in probes if hits]
    if len(probes) < _MIN_PROBE_COUNT:
        return Calibration()
    image_similarities = [hits[0].similarity.image for example, hits in probes if example.problem.images]
    return Calibration(
        image_alike=_compute_threshold(image_similarities, 0.5),
        image_floor=_compute_threshold(image_similarities, 0.05),
        # If all examples share one question, their similarities do not predict the score of a paraphrase.
        text_floor=min(
            _PARAPHRASE_SIMILARITY, _compute_threshold([hits[0].similarity.text for _, hits in probes], 0.05)
        ),
        trust=_fit_vote_weights(probes),
        fields=fit_field_models(probes),
    )


def _compute_threshold(similarities: Sequence[float], quantile: float) -> float:
    return _THRESHOLD_FACTOR * float(np.quantile(similarities, quantile)) if similarities else -1.0


def _compute_features(shares: dict[str, float], hits: Sequence[Hit]) -> tuple[float, float]:
    """Return the winner's margin and its nearest example's score, each scaled to a range of about 1."""
    winner = next(iter(shares))
    winner_similarities = [hit.similarity for hit in hits if normalise_answer(hit.example.answer) == winner]
    # Answers outside the query's choices also compete, because the choices may have been parsed incorrectly.
    runner_up_support = max(
        [0, *(hit.similarity.support for hit in hits if normalise_answer(hit.example.answer) != winner)]
    )
    return 5 * (shares[winner] - min(runner_up_support, 1)), 10 * (
        max(similarity.score for similarity in winner_similarities) - 1
    )


def _fit_vote_weights(probes: Sequence[tuple[Example, Sequence[Hit]]]) -> tuple[float, float, float] | None:
    from sklearn.linear_model import LogisticRegression

    features = []
    labels = []
    for example, hits in probes:
        if shares := tally_votes(example.problem, hits):
            features.append(_compute_features(shares, hits))
            labels.append(next(iter(shares)) in map(normalise_answer, example.answers))
    if len(labels) < _MIN_PROBE_COUNT:
        return None
    # One positive and one negative pseudo-observation bound the confidence for a small or error-free collection.
    mean_features = np.mean(features, axis=0)
    model = LogisticRegression().fit([*features, mean_features, mean_features], [*labels, True, False])
    return float(model.coef_[0, 0]), float(model.coef_[0, 1]), float(model.intercept_[0])
