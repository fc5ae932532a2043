"""Confidence intervals, at 95%."""

import math
from collections.abc import Sequence

import numpy as np

_Z_SCORE_95 = 1.959964


def compute_wilson_interval(scores: Sequence[float]) -> tuple[float, float]:
    """Return the Wilson interval for the mean of `scores`, each between 0 and 1."""
    count = len(scores)
    mean = sum(scores) / len(scores)
    centre = mean + _Z_SCORE_95**2 / (2 * count)
    half_width = _Z_SCORE_95 * math.sqrt(mean * (1 - mean) / count + _Z_SCORE_95**2 / (4 * count * count))
    return max(0.0, (centre - half_width) / (1 + _Z_SCORE_95**2 / count)), min(
        1.0, (centre + half_width) / (1 + _Z_SCORE_95**2 / count)
    )


def compute_paired_interval(scores: Sequence[float], baseline: Sequence[float]) -> tuple[float, float]:
    """Return the interval for the mean gain of `scores` over `baseline` (Agresti and Min, 2005).

    A pseudo-count of 0.5 in each of the four cells prevents a zero-width interval when all pairs agree.
    """
    gains = np.array([*np.subtract(scores, baseline), 1, -1, 0, 0])
    weights = np.array([*np.ones(len(scores)), 0.5, 0.5, 0.5, 0.5])
    mean = float(np.average(gains, weights=weights))
    half_width = _Z_SCORE_95 * math.sqrt(np.average((gains - mean) ** 2, weights=weights) / weights.sum())
    return max(-1.0, mean - half_width), min(1.0, mean + half_width)
