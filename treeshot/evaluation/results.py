"""Summarise outcomes as JSON, a table and a plot of accuracy against cost."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from treeshot.evaluation.outcome import Outcome
from treeshot.evaluation.statistics import compute_paired_interval, compute_wilson_interval

_AVERAGED_FIELDS = {
    "seconds_per_query": "seconds",
    "rerank_seconds": "rerank_seconds",
    "source_seconds": "source_seconds",
    "scorer_requests": "scorer_requests",
    "scorer_tokens": "scorer_tokens",
    "scorer_rounds": "scorer_rounds",
    "target_tokens": "target_tokens",
    "shots": "shots",
    "evidence": "evidence",
}


def summarise_outcomes(outcomes: Mapping[str, Sequence[Outcome]]) -> dict[str, Any]:
    """Return each method's metrics. Gains are paired, relative to `zero-shot` or else the first method."""
    baseline = "zero-shot" if "zero-shot" in outcomes else next(iter(outcomes))
    methods = {}
    for name, rows in outcomes.items():
        scores = [row.score for row in rows]
        paired_count = min(len(rows), len(outcomes[baseline]))
        method_scores = scores[:paired_count]
        baseline_scores = [row.score for row in outcomes[baseline][:paired_count]]
        methods[name] = {
            "queries": len(rows),
            "accuracy": fmean(scores),
            "accuracy_interval": compute_wilson_interval(scores),
            **_compute_field_accuracy(rows),
            "gain": fmean(method_scores) - fmean(baseline_scores),
            "gain_interval": (0.0, 0.0)
            if name == baseline
            else compute_paired_interval(method_scores, baseline_scores),
            **{
                key: _compute_mean([getattr(row, field) for row in rows])
                for key, field in _AVERAGED_FIELDS.items()
            },
            **_compute_source_and_target_accuracy(rows),
            "most_scorer_rounds": max(row.scorer_rounds for row in rows),
            "fallbacks": sum(bool(row.fallbacks) for row in rows),
            "fallback_causes": dict(Counter(cause for row in rows for cause in row.fallbacks)),
        }
    return {"baseline": baseline, "methods": methods}


def _compute_mean(values: Sequence[Any]) -> float | None:
    return None if None in values else fmean(values)


def _compute_field_accuracy(rows: Sequence[Outcome]) -> dict[str, dict[str, float]]:
    """Return `field_accuracy` if any answer is JSON: each field's mean over the queries that have it."""
    scores_by_field = defaultdict(list)
    for row in rows:
        for name, score in row.field_scores.items():
            scores_by_field[name].append(score)
    accuracies = {name: fmean(scores) for name, scores in scores_by_field.items()}
    return {"field_accuracy": accuracies} if accuracies else {}


def _compute_source_and_target_accuracy(rows: Sequence[Outcome]) -> dict[str, float]:
    """Return source and target accuracy if the source gives answers. A missing answer scores 0."""
    if all(row.source_answer is None and row.target_score == row.score for row in rows):
        return {}
    return {
        "source_accuracy": fmean(row.source_score for row in rows),
        "target_accuracy": fmean(row.target_score for row in rows),
    }


def format_table(summary: Mapping[str, Any]) -> str:
    rows = [
        [
            *("method", "queries", "accuracy % (95%)", f"gain over {summary['baseline']} (95%)"),
            *("s/query", "rerank s", "scorer requests", "scorer tokens", "rounds", "fallbacks"),
        ]
    ]
    notes = []
    for name, metrics in summary["methods"].items():
        low, high = (100 * bound for bound in metrics["accuracy_interval"])
        gain_low, gain_high = (100 * bound for bound in metrics["gain_interval"])
        gain = (
            ""
            if name == summary["baseline"]
            else f"{100 * metrics['gain']:+.1f} ({gain_low:+.0f} to {gain_high:+.0f})"
        )
        rows.append(
            [
                *(
                    name,
                    str(metrics["queries"]),
                    f"{100 * metrics['accuracy']:.1f} ({low:.0f} to {high:.0f})",
                    gain,
                ),
                *(
                    _format_seconds(metrics["seconds_per_query"]),
                    _format_seconds(metrics["rerank_seconds"]),
                    f"{metrics['scorer_requests']:.1f}",
                ),
                *(
                    f"{metrics['scorer_tokens']:,.0f}",
                    f"{metrics['scorer_rounds']:.1f}",
                    str(metrics["fallbacks"]),
                ),
            ]
        )
        notes += [
            f"- {name}, {count} of {metrics['queries']}: {cause}"
            for cause, count in metrics["fallback_causes"].items()
        ]
    if any("source_accuracy" in metrics for metrics in summary["methods"].values()):
        rows[0][4:4] = "source's answer %", "target's reply %"
        for row, metrics in zip(rows[1:], summary["methods"].values(), strict=True):
            accuracies = metrics.get("source_accuracy"), metrics.get("target_accuracy", metrics["accuracy"])
            row[4:4] = ("" if accuracy is None else f"{100 * accuracy:.1f}" for accuracy in accuracies)
    sections = _format_rows(rows), _format_field_table(summary["methods"]), notes and ["Fallbacks:", *notes]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _format_field_table(methods: Mapping[str, Any]) -> list[str]:
    columns = [metrics.get("field_accuracy", {}) for metrics in methods.values()]
    rows = [
        [name, *(f"{100 * column[name]:.1f}" if name in column else "" for column in columns)]
        for name in dict.fromkeys(name for column in columns for name in column)
    ]
    return _format_rows([["field accuracy %", *methods], *rows]) if rows else []


def _format_rows(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return ["| " + " | ".join(map(str.ljust, row, widths, strict=False)) + " |" for row in rows]


def _format_seconds(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def write_results(summary: Mapping[str, Any], output_directory: Path) -> None:
    (output_directory / "results.json").write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
    (output_directory / "results.md").write_text(format_table(summary) + "\n", encoding="utf-8")
    _plot_results(summary["methods"], output_directory / "results.png")


def _plot_results(methods: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), dpi=130, layout="constrained")
    axes = figure.subplots()
    for name, metrics in methods.items():
        low, high = metrics["accuracy_interval"]
        error_bars = [[100 * max(0, metrics["accuracy"] - low)], [100 * max(0, high - metrics["accuracy"])]]
        cost = metrics["scorer_tokens"] + metrics["target_tokens"]
        axes.errorbar(cost, 100 * metrics["accuracy"], yerr=error_bars, fmt="o", capsize=4, label=name)
    axes.set_xscale("symlog", linthresh=100)
    axes.set(xlabel="tokens a query, scorer and target together", ylabel="accuracy % (95% interval)")
    axes.set_xlim(-10, 1.5 * max(100, axes.get_xlim()[1]))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    figure.savefig(path)
