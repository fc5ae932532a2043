"""Tune a collection's method, K and shot format by coordinate search on held-out rows."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, get_args

from treeshot.errors import TreeshotError
from treeshot.evaluation.methods import EvaluationMethod
from treeshot.evaluation.outcome import Outcome
from treeshot.settings.selection import ShotFormat

_ZERO_SHOT_METHOD = EvaluationMethod("zero-shot", 0, "reasoned")


def format_label(method: EvaluationMethod) -> str:
    return (
        method.name if method == _ZERO_SHOT_METHOD else f"{method.name} K={method.shots} {method.shot_format}"
    )


def build_defaults(method: EvaluationMethod) -> dict[str, Any]:
    if method == _ZERO_SHOT_METHOD:
        return {"shots": 0}
    return {"rerank": method.rerank, "shots": method.shots, "shot_format": method.shot_format}


async def tune_collection(
    run: Callable[[EvaluationMethod], Awaitable[Sequence[Outcome]]],
    methods: Sequence[str],
    shots: Sequence[int],
) -> tuple[EvaluationMethod, dict[EvaluationMethod, Sequence[Outcome]]]:
    """Return the best method and all trials. Ties in accuracy go to the lowest token count."""
    trials: dict[EvaluationMethod, Sequence[Outcome]] = {}

    def score_method(method: EvaluationMethod) -> tuple[float, int]:
        rows = trials[method]
        return round(sum(map(_get_partial_score, rows)), 6), -sum(
            row.scorer_tokens + row.target_tokens for row in rows
        )

    async def select_best(candidates: Sequence[EvaluationMethod]) -> EvaluationMethod:
        for method in candidates:
            if method not in trials:
                trials[method] = _require_few_failures(method, await run(method))
        return max(candidates, key=score_method)

    await select_best([_ZERO_SHOT_METHOD])
    best = await select_best([EvaluationMethod(name, shots[len(shots) // 2], "reasoned") for name in methods])
    best = await select_best([replace(best, shots=shot_count) for shot_count in shots])
    best = await select_best([replace(best, shot_format=shot_format) for shot_format in get_args(ShotFormat)])
    return await select_best([best, _ZERO_SHOT_METHOD]), trials


def _get_partial_score(outcome: Outcome) -> float:
    """Give credit for each field of a JSON answer, because no method may get whole answers right."""
    return fmean(outcome.field_scores.values()) if outcome.field_scores else outcome.score


def _require_few_failures(method: EvaluationMethod, outcomes: Sequence[Outcome]) -> Sequence[Outcome]:
    failures = [outcome.retryable_fallbacks[0] for outcome in outcomes if outcome.retryable_fallbacks]
    if len(failures) > len(outcomes) / 10:
        raise TreeshotError(
            f"{format_label(method)} fell back on {len(failures)} of {len(outcomes)} queries "
            f"({failures[0]}), so nothing was "
            "stored. Fix the cause, or exclude it with --methods or --shot-counts, and run again"
        )
    return outcomes
