"""The kNN vote for each field of a structured answer, and which fields it can predict.

A vendor recurs among similar images and can be predicted. A date does not, and must be read from the image.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from pydantic import BaseModel, ConfigDict

from treeshot.text.answer_matching import normalise_answer, normalise_field
from treeshot.text.json_answers import FieldPath, flatten_fields, parse_json_answer
from treeshot.text.schema_validation import get_allowed_values
from treeshot.types import Example, Hit, Problem

MIN_CONFIDENCE = 0.7
"""The probability at which a field is predicted if the request's schema does not enumerate its values."""

_MAX_FIELD_COUNT = 100
_MIN_PROBE_COUNT = 8
_MIN_Z_SCORE = 2.5
_MIN_CONFIDENT_ACCURACY = 0.7
_UNSEEN_VALUE_WEIGHT = 0.25
"""The weight of a simulated query whose value is not in the collection, relative to a real probe."""

_Weights = tuple[float, float, float]


@dataclass(frozen=True, slots=True)
class _Vote:
    """One hit's vote on one field."""

    value: str
    """Normalised."""
    score: float
    support: float
    """0 if an earlier hit has the same answer, because `Similarity.support` covers all its examples."""


class FieldModel(BaseModel):
    """The reliability of the vote on one field. Each regression has two weights and an intercept."""

    model_config = ConfigDict(frozen=True)

    path: FieldPath
    is_predictable: bool
    vote_weights: _Weights
    """For the winner's margin and its best score."""
    novelty_weights: _Weights
    """For the winner's best score and its lead over other values. Also fitted to simulated unseen values."""
    default_runner_up_score: float
    """Replaces the best score of another value if all hits agree."""


@dataclass(frozen=True, slots=True)
class FieldPrediction:
    shares: dict[str, float]
    """The vote share of each normalised value, in descending order."""
    confidence: float | None
    """The probability that `value` is correct, or None if the field is not calibrated."""
    is_enumerated: bool
    """Whether the request's schema lists the field's values."""

    @property
    def value(self) -> str:
        return next(iter(self.shares))


def parse_fields(answer: str) -> dict[FieldPath, str]:
    """Return the normalised fields of `answer`. A plain answer has none."""
    fields = flatten_fields(parse_json_answer(answer) or {})
    return {path: normalise_field(value) for path, value in fields.items()}


def predict_fields(
    models: Sequence[FieldModel], problem: Problem, hits: Sequence[Hit]
) -> dict[FieldPath, FieldPrediction]:
    """Return the fields that `hits` predict. All others must be read from the query.

    A field whose values `problem.schema` enumerates needs no minimum confidence, because its value cannot be
    new. It is omitted only if calibration showed that neighbours do not predict it.
    """
    models_by_path = {model.path: model for model in models}
    predictions = {}
    for path, all_votes in list(_collect_votes(hits).items())[:_MAX_FIELD_COUNT]:
        model = models_by_path.get(path)
        allowed_values = get_allowed_values(problem.schema, path)
        is_enumerated = allowed_values is not None
        allowed_keys = set(map(normalise_field, allowed_values or ()))
        votes = [vote for vote in all_votes if not is_enumerated or vote.value in allowed_keys]
        if not votes or not (model.is_predictable if model else is_enumerated):
            continue
        confidence = _estimate_confidence(model, votes, is_enumerated) if model else None
        if is_enumerated or (confidence or 0) >= MIN_CONFIDENCE:
            predictions[path] = FieldPrediction(_tally_votes(votes), confidence, is_enumerated)
    return predictions


def restrict_fields(models: Sequence[FieldModel], problem: Problem, hits: Sequence[Hit]) -> list[Hit]:
    """Return `hits` with `visible_fields` set, so that no reranker can show a field that must be read.

    A predicted field is visible in the hits that agree with the prediction, or in all if it is enumerated.
    Hits without a visible field come last, and only vote. If there are no others, the result is empty.
    """
    predictions = predict_fields(models, problem, hits)

    def restrict_hit(hit: Hit) -> Hit:
        if hit.example.problem.is_duplicate_of(problem):
            return hit
        paths = [
            path
            for path, value in parse_fields(hit.example.answer).items()
            if path in predictions and (predictions[path].is_enumerated or predictions[path].value == value)
        ]
        return with_visible_fields(hit, paths)

    restricted_hits = sorted(map(restrict_hit, hits), key=lambda hit: hit.visible_fields == ())
    return restricted_hits if any(hit.visible_fields != () for hit in restricted_hits) else []


def with_visible_fields(hit: Hit, paths: Collection[FieldPath]) -> Hit:
    is_complete = parse_fields(hit.example.answer).keys() <= set(paths)
    return replace(hit, visible_fields=None if is_complete else tuple(paths))


def fit_field_models(probes: Sequence[tuple[Example, Sequence[Hit]]]) -> tuple[FieldModel, ...]:
    """Fit a model for each of the most frequent fields. `probes` pairs examples with their neighbours."""
    observations: dict[FieldPath, list[tuple[str, list[_Vote]]]] = defaultdict(list)
    for example, hits in probes:
        if fields := parse_fields(example.answer):
            votes = _collect_votes(hits)
            for path in fields.keys() & votes.keys():
                observations[path].append((fields[path], votes[path]))
    paths = sorted(observations, key=lambda path: (-len(observations[path]), path))[:_MAX_FIELD_COUNT]
    return tuple(
        _fit_field_model(path, observations[path])
        for path in paths
        if len(observations[path]) >= _MIN_PROBE_COUNT
    )


def _collect_votes(hits: Sequence[Hit]) -> dict[FieldPath, list[_Vote]]:
    votes = defaultdict(list)
    counted_answers = set()
    for hit in hits:
        answer = normalise_answer(hit.example.answer)
        support = 0 if answer in counted_answers else hit.similarity.support
        counted_answers.add(answer)
        for path, value in parse_fields(hit.example.answer).items():
            votes[path].append(_Vote(value, hit.similarity.score, support))
    return votes


def _tally_votes(votes: Sequence[_Vote]) -> dict[str, float]:
    shares: dict[str, float] = defaultdict(float)
    for vote in votes:
        shares[vote.value] += vote.support
    total = max(1.0, sum(max(0.0, share) for share in shares.values()))
    return {value: max(0.0, shares[value]) / total for value in sorted(shares, key=lambda key: -shares[key])}


def _get_winner(votes: Sequence[_Vote]) -> str:
    return next(iter(_tally_votes(votes)))


def _compute_vote_features(votes: Sequence[_Vote]) -> tuple[float, float]:
    (winner, winner_share), *runners_up = _tally_votes(votes).items()
    margin = winner_share - (runners_up[0][1] if runners_up else 0)
    return margin, max(vote.score for vote in votes if vote.value == winner)


def _compute_novelty_features(votes: Sequence[_Vote], default_runner_up_score: float) -> tuple[float, float]:
    """Return features without vote shares, which cannot be recomputed for a simulated unseen value."""
    winner = _get_winner(votes)
    score = max(vote.score for vote in votes if vote.value == winner)
    other_scores = [vote.score for vote in votes if vote.value != winner]
    return score, score - max(other_scores, default=default_runner_up_score)


def _estimate_confidence(model: FieldModel, votes: Sequence[_Vote], is_enumerated: bool) -> float:
    confidence = _apply_regression(model.vote_weights, _compute_vote_features(votes))
    if is_enumerated:
        return confidence
    features = _compute_novelty_features(votes, model.default_runner_up_score)
    return min(confidence, _apply_regression(model.novelty_weights, features))


def _fit_field_model(path: FieldPath, observations: Sequence[tuple[str, list[_Vote]]]) -> FieldModel:
    winners = [_get_winner(votes) for _, votes in observations]
    values = [value for value, _ in observations]
    labels = [winner == value for winner, value in zip(winners, values, strict=True)]
    vote_features = [_compute_vote_features(votes) for _, votes in observations]
    vote_weights = _fit_regression(vote_features, labels, [1.0] * len(labels))
    # If every value recurs, no probe shows what an unknown vendor looks like. Removing its examples does.
    unseen_votes = [
        other_votes
        for value, votes in observations
        if (other_votes := [vote for vote in votes if vote.value != value])
    ]
    runner_up_scores = [max(vote.score for vote in votes) for votes in unseen_votes]
    default_score = float(np.median(runner_up_scores)) if runner_up_scores else 0.0
    novelty_weights = _fit_regression(
        [
            _compute_novelty_features(votes, default_score)
            for votes in [*(votes for _, votes in observations), *unseen_votes]
        ],
        labels + [False] * len(unseen_votes),
        [1.0] * len(labels) + [_UNSEEN_VALUE_WEIGHT] * len(unseen_votes),
    )
    confidences = [_apply_regression(vote_weights, features) for features in vote_features]
    confident_quartile = np.argsort(confidences)[-max(_MIN_PROBE_COUNT, len(labels) // 4) :]
    confident_accuracy = float(np.mean(np.array(labels)[confident_quartile]))
    return FieldModel(
        path=path,
        is_predictable=confident_accuracy >= _MIN_CONFIDENT_ACCURACY and _exceeds_chance(winners, values),
        vote_weights=vote_weights,
        novelty_weights=novelty_weights,
        default_runner_up_score=default_score,
    )


def _exceeds_chance(winners: Sequence[str], values: Sequence[str]) -> bool:
    """Return whether `winners` match `values` always, or significantly more often than if shuffled."""
    count = len(values)
    correct_count = sum(winner == value for winner, value in zip(winners, values, strict=True))
    value_counts = Counter(values)
    chance = sum(value_counts[winner] for winner in winners) / count**2
    standard_error = math.sqrt(count * chance * (1 - chance))
    return correct_count == count or correct_count - count * chance > _MIN_Z_SCORE * standard_error


def _fit_regression(
    features: Sequence[tuple[float, float]], labels: Sequence[bool], sample_weights: Sequence[float]
) -> _Weights:
    from sklearn.linear_model import LogisticRegression

    mean = np.mean(features, axis=0)
    scale = np.maximum(np.std(features, axis=0), 1e-3)
    # One positive and one negative pseudo-observation bound the confidence for a small or error-free collection.
    model = LogisticRegression().fit(
        (np.array([*features, mean, mean]) - mean) / scale, [*labels, True, False], [*sample_weights, 1, 1]
    )
    weights = model.coef_[0] / scale
    return float(weights[0]), float(weights[1]), float(model.intercept_[0] - weights @ mean)


def _apply_regression(weights: _Weights, features: tuple[float, float]) -> float:
    return (1 + math.tanh(float(np.dot(weights, [*features, 1])) / 2)) / 2
