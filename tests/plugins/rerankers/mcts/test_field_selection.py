import json
import math
from dataclasses import replace

import pytest

from tests.support.fakes import ScriptedModel
from tests.support.rerankers import make_neighbours, make_query
from treeshot.plugins.rerankers import rcts
from treeshot.plugins.rerankers.mcts import reranker
from treeshot.ranking.calibration import Calibration
from treeshot.ranking.field_vote import FieldModel
from treeshot.types import OutputFormat

PROPERTIES = {"animal": {"enum": ["cat", "dog"]}, "coat": {"enum": ["dark", "pale"]}}
SCHEMA = json.dumps({"properties": PROPERTIES, "required": list(PROPERTIES)})


def make_json_query(model, confidence, schema=SCHEMA):
    weights = (0, 0, math.log(confidence / (1 - confidence)))
    field_models = tuple(
        FieldModel(
            path=(name,),
            is_predictable=True,
            vote_weights=weights,
            novelty_weights=weights,
            default_runner_up_score=0,
        )
        for name in PROPERTIES
    )
    query = make_query(model, (), Calibration(fields=field_models))
    problem = replace(query.ask.problem, schema=schema)
    query.ask = replace(query.ask, problem=problem, output=OutputFormat(schema, "record"))
    return query


def make_json_hits(pairs, **other_fields):
    answers = [json.dumps({"animal": animal, "coat": coat} | other_fields) for animal, coat in pairs]
    return make_neighbours(answers, ())


async def test_mcts_confident_fields_states_each_winner_without_scorer_call():
    model = ScriptedModel(lambda *_: "")
    query = make_json_query(model, 0.9)
    hits = make_json_hits([("cat", "dark")] * 3 + [("dog", "dark")] * 2 + [("dog", "pale")] * 2)
    _, reply, _ = query.prompt(await reranker.rerank(query, hits, 3))
    assert (json.loads(reply.text), reply.tool_name) == ({"animal": "dog", "coat": "dark"}, "record")
    assert model.calls == []


async def test_mcts_weak_fields_scorer_gets_schema_and_decides_close_vote():
    model = ScriptedModel(lambda *_: '{"animal": "dog", "coat": "pale"}')
    query = make_json_query(model, 0.4)
    hits = make_json_hits([("cat", "dark")] * 5 + [("dog", "dark")] * 3 + [("cat", "pale")])
    _, reply, _ = query.prompt(await reranker.rerank(query, hits, 3))
    assert json.loads(reply.text) == {"animal": "dog", "coat": "dark"}
    assert [sampling.json_schema for _, sampling in model.calls] == [SCHEMA]


async def test_mcts_unpredicted_field_is_absent_from_prompt():
    query = make_json_query(None, 0.9)
    prompt = query.prompt(await reranker.rerank(query, make_json_hits([("cat", "dark")] * 3, age=71), 3))
    assert '{"animal": "cat", "coat": "dark"}' in prompt[0].text
    assert not any("71" in turn.text or turn.tool_name or turn.images for turn in prompt[:-1])


@pytest.mark.parametrize("rerank", [reranker.rerank, rcts.rerank])
async def test_rerank_plain_labels_under_enum_schema_scorer_gets_schema_and_json_shots(rerank):
    schema = json.dumps({"properties": {"animal": PROPERTIES["animal"]}})
    model = ScriptedModel(lambda *_: '{"animal": "dog"}')
    query = make_json_query(model, 0.9, schema)
    await rerank(query, make_neighbours(["dog", "cat"] * 3, ()), 2)
    assert {sampling.json_schema for _, sampling in model.calls} == {schema}
    assert {turn.text for prompt, _ in model.calls for turn in prompt if turn.role == "assistant"} == {
        '{"animal": "dog"}',
        '{"animal": "cat"}',
    }
