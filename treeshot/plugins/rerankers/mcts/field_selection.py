"""`mcts` for structured answers: predict each field, and select the hits that state the prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from treeshot.models.contract import Sampling
from treeshot.plugins.contract import Query
from treeshot.plugins.rerankers.mcts.answer_distribution import AnswerDistribution
from treeshot.plugins.rerankers.mcts.belief import compute_belief
from treeshot.prompts.structured_answers import get_reply_schema
from treeshot.ranking.field_vote import parse_fields, predict_fields, with_visible_fields
from treeshot.text.json_answers import FieldPath
from treeshot.types import Hit

_WEAK_CONFIDENCE = 0.5
"""Below this, the vote on a field is more probably wrong than right, and the scorer is consulted."""


async def select_by_field(query: Query, hits: Sequence[Hit], k: int) -> Sequence[Hit]:
    """Return at most `k` hits whose visible fields are the predicted values. Make at most one scorer call."""
    problem = query.ask.problem
    if duplicates := [hit for hit in hits if hit.example.problem.is_duplicate_of(problem)]:
        values = parse_fields(max(duplicates, key=lambda hit: hit.serial).example.answer)
        return _select_supporting_hits(query, duplicates, values, k)
    predictions = predict_fields(query.calibration.fields, problem, hits)
    if any(prediction.confidence is None for prediction in predictions.values()):
        return [hit for hit in hits if hit.visible_fields != ()][:k]
    values = {path: prediction.value for path, prediction in predictions.items()}
    query.explain = lambda: {
        "fields": {
            ".".join(path): {
                "vote": prediction.shares,
                "confidence": prediction.confidence,
                "value": values[path],
            }
            for path, prediction in predictions.items()
        }
    }
    query.best_so_far = _select_supporting_hits(query, hits, values, k)
    weak_paths = [
        path for path, prediction in predictions.items() if (prediction.confidence or 0) < _WEAK_CONFIDENCE
    ]
    if not weak_paths:
        return query.best_so_far
    sampling = Sampling(query.settings.reply_tokens, json_schema=get_reply_schema(query.ask))
    reply = (await query.scorer.sample(query.prompt(()), sampling)).value[0].text
    reply_values = parse_fields(reply)
    for path in filter(reply_values.__contains__, weak_paths):
        shares = predictions[path].shares
        total = sum(shares.values()) or 1
        belief = compute_belief(
            list(shares),
            {value: share / total for value, share in shares.items()},
            [(AnswerDistribution(reply, reply_values[path], {reply_values[path]: 1.0}), 1.0)],
            query.settings.mcts.scorer_weight,
        )
        values[path] = next(iter(belief))
    return _select_supporting_hits(query, hits, values, k)


def _select_supporting_hits(
    query: Query, hits: Sequence[Hit], values: Mapping[FieldPath, str], k: int
) -> list[Hit]:
    """Return the nearest hits that have all of `values`, or else a greedy cover of `values`."""
    matching_paths = [
        [path for path, value in parse_fields(hit.example.answer).items() if values.get(path) == value]
        for hit in hits
    ]
    indices = [index for index, paths in enumerate(matching_paths) if paths and len(paths) == len(values)]
    missing_paths = set() if indices else set(values)
    while missing_paths and len(indices) < k:
        counts = [len(missing_paths.intersection(paths)) for paths in matching_paths]
        indices.append(counts.index(max(counts)))
        missing_paths.difference_update(matching_paths[indices[-1]])
    return [
        replace(with_visible_fields(hits[index], matching_paths[index]), stressed=query.settings.mcts.stress)
        for index in indices[:k]
    ]
