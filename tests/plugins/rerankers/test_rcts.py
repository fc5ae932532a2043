import pytest

from tests.support.fakes import ScriptedModel
from tests.support.rerankers import (
    CHOICES,
    get_answers,
    make_neighbours,
    make_query,
    reply_with_majority_shot,
)
from treeshot.plugins.rerankers import rcts


async def test_rcts_unanimous_replies_stops_after_three_requests():
    hits = make_neighbours(["cat"] * 20)
    query = make_query(ScriptedModel(lambda *_: "cat"))
    assert list(await rcts.rerank(query, hits, 3)) == hits[:3]
    assert (query.scorer.usage.requests, query.scorer.rounds) == (3, 1)


async def test_rcts_full_search_matches_paper_request_count():
    model = ScriptedModel(reply_with_majority_shot)
    query = make_query(model, rcts={"mutual_samples": 5})
    selected_hits = await rcts.rerank(
        query, make_neighbours(["cat", "dog"] * 10, reasoning="It has ears."), 3
    )
    assert len(set(selected_hits)) == 3
    assert (query.scorer.usage.requests, query.scorer.rounds) == (71, 18)
    assert sum(sampling.n for _, sampling in model.calls) == 311


@pytest.mark.parametrize("choices", [CHOICES, ()])
async def test_rcts_mutual_reward_prefers_reply_that_solves_neighbours(choices):
    hits = make_neighbours(["dog", "dog", "cat", "cat", "cat"] + ["cat"] * 15, choices)
    selected_hits = await rcts.rerank(make_query(ScriptedModel(reply_with_majority_shot), choices), hits, 3)
    assert get_answers(selected_hits).count("cat") >= 2


async def test_rcts_tied_rewards_selects_top_k():
    hits = make_neighbours(["cat"] * 20)
    query = make_query(ScriptedModel(lambda *_: "cat"), rcts={"early_stop": False})
    assert list(await rcts.rerank(query, hits, 3)) == hits[:3]
    assert query.explain()["visits"] == 10
