import math

import pytest

from tests.support.fakes import ScriptedModel
from tests.support.rerankers import (
    CHOICES,
    make_neighbours,
    make_query,
    make_token,
)
from treeshot.models.contract import Sample
from treeshot.plugins.rerankers import utility


async def test_utility_scored_hits_are_ranked_by_log_odds():
    odds = {
        "0": {"True": 0.5, "False": 0.5},
        "1": {"True": 0.2, "_true": 0.2, "False": 0.05},
        "2": {"No": 0.01, "False": 0.9},
    }

    def judge_helpfulness(prompt, _):
        return Sample("", (make_token("", **odds[prompt[0].text.rpartition("animal ")[2][0]]),))

    hits = make_neighbours(CHOICES)
    query = make_query(ScriptedModel(judge_helpfulness))
    assert list(await utility.rerank(query, hits, 2)) == [hits[1], hits[0]]
    assert query.explain() == pytest.approx({"e0": 0, "e1": math.log(8), "e2": math.log(1 / 90)})
    assert query.scorer.rounds == 1
