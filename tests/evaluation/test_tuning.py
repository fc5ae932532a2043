import pytest

from tests.support.swatches import (
    LEARNABLE_EXAMPLES,
    QUERY_EXAMPLES,
    copy_last_shot,
    run_comparison,
)
from treeshot.errors import TreeshotError
from treeshot.evaluation import queries, tuning
from treeshot.evaluation.comparison import Comparison
from treeshot.evaluation.outcome import Journal
from treeshot.evaluation.queries import QuerySet
from treeshot.models.contract import ModelError


async def test_tune_retryable_fallbacks_raises_and_queries_are_rerun(start_runtime, tmp_path):
    def raise_model_error(*_):
        raise ModelError("no such model")

    runtime, model = start_runtime(LEARNABLE_EXAMPLES, raise_model_error)
    comparison = Comparison(runtime, QuerySet(QUERY_EXAMPLES), Journal(tmp_path / "journal.jsonl"))
    with pytest.raises(TreeshotError, match="no such model"):
        await tuning.tune_collection(lambda method: comparison.run(method, lambda *_: None), ["top-k"], [3])
    model.reply = copy_last_shot
    assert not any(
        row.fallbacks
        for row in (await run_comparison(runtime, QuerySet(QUERY_EXAMPLES), tmp_path, ["zero-shot"]))[
            "zero-shot"
        ]
    )


def require_five_shots(prompt, sampling):
    return copy_last_shot(prompt, sampling) if len(prompt) > 10 else "warm"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (require_five_shots, {"rerank": "off", "shots": 5, "shot_format": "reasoned"}),
        (lambda *_: "warm", {"shots": 0}),
    ],
)
async def test_tune_scripted_model_selects_best_defaults(start_runtime, tmp_path, reply, expected):
    runtime, _ = start_runtime(LEARNABLE_EXAMPLES, reply)
    comparison = Comparison(
        runtime, queries.hold_out_queries(runtime.database, "default", 10, 0), Journal(tmp_path / "j")
    )
    best, _ = await tuning.tune_collection(
        lambda method: comparison.run(method, lambda *_: None), ["top-k"], [1, 3, 5]
    )
    assert tuning.build_defaults(best) == expected
