"""The example service, through the HTTP API of a running proxy and through the Python API."""

import asyncio
import copy
import io
import json
from urllib.parse import quote

import PIL.Image
import pytest

from tests.support import harness
from tests.support.fakes import ColourEncoder, ScriptedModel, make_image
from treeshot.api import BadInput, ExampleConflict, Treeshot, TreeshotError, UnknownExample, parse_json_answer
from treeshot.kb_builder.examples.image_resolver import ImageResolver
from treeshot.kb_builder.examples.service import ExampleService
from treeshot.models.roles import Models
from treeshot.runtime import Runtime
from treeshot.settings import Settings

EXAMPLES_PATH = "/treeshot/examples"
KEYS = [
    {"key": "writer-key", "write": ["default"]},
    {"key": "reader-key", "read": ["default"]},
    {"key": "other-key", "write": ["other"]},
]
RED_ROW = {
    "image": harness.make_data_url(make_image("red")),
    "question": harness.QUESTION,
    "answer": "scarlet",
}


@pytest.fixture
async def proxy(database_url):
    # Background embedding is delayed, so that only the request itself can make a new example retrievable.
    async with (
        harness.run_upstream() as target,
        harness.run_proxy(
            database=database_url,
            target=f"{target.url}/v1",
            keys=KEYS,
            refill_seconds=3600,
            **harness.RETRIEVAL_ONLY,
        ) as client,
    ):

        async def request_examples(method, path="", body=None, key="writer-key"):
            return await client.send_request(
                method, EXAMPLES_PATH + path, json=body, headers={"authorization": f"Bearer {key}"}
            )

        async def get_shot_answers():
            """Return the shot answers that the target receives for a red image."""
            await client.post(headers={"authorization": "Bearer reader-key"})
            return [
                message["content"]
                for message in target.requests[-1].json["messages"]
                if message["role"] == "assistant"
            ]

        client.request_examples = request_examples
        client.get_shot_answers = get_shot_answers
        yield client


async def test_examples_route_each_change_applies_to_next_request(proxy):
    add_response = await proxy.request_examples("POST", body=RED_ROW | {"id": "a/b, é"})
    assert (add_response.status, add_response.json) == (201, {"id": "a/b, é", "outcome": "added"})
    assert await proxy.get_shot_answers() == ["scarlet"]
    path = "/" + quote("a/b, é", safe="")
    assert (await proxy.request_examples("PATCH", path, {"answer": "crimson"})).json["answer"] == "crimson"
    assert await proxy.get_shot_answers() == ["crimson"]
    await proxy.request_examples(
        "PATCH", path, {"image": harness.make_data_url(make_image((250, 0, 0))), "answer": "ruby"}
    )
    assert await proxy.get_shot_answers() == ["ruby"]
    await proxy.request_examples("PATCH", path, {"image": RED_ROW["image"]})
    assert (await proxy.request_examples("GET", f"{path}?images=full")).json["images"] == [RED_ROW["image"]]
    assert (await proxy.request_examples("DELETE", path)).status == 204
    assert await proxy.get_shot_answers() == []
    for method in ("GET", "PATCH", "DELETE"):
        assert (await proxy.request_examples(method, path, {"answer": "x"})).status == 404


async def test_post_with_id_of_another_problem_is_rejected_unless_replace(proxy, sql):
    await proxy.request_examples("POST", body=RED_ROW | {"id": "a"})
    body = [RED_ROW | {"id": "b"}, RED_ROW | {"id": "a", "question": "Another?"}]
    error_response = await proxy.request_examples("POST", body=body)
    assert error_response.status == 409 and "`replace`" in error_response.error_message
    assert sql("SELECT id, question FROM treeshot.examples") == [("a", harness.QUESTION)]
    assert (await proxy.request_examples("POST", "?replace=yes", body)).status == 400
    replace_response = await proxy.request_examples("POST", "?replace=true", body)
    assert [result["outcome"] for result in replace_response.json] == ["added", "updated"]


async def test_list_with_limit_or_search_returns_matching_page(proxy):
    await proxy.request_examples(
        "POST",
        body=[
            RED_ROW | {"id": f"{index}", "answer": answer}
            for index, answer in enumerate(["50%", "Ruby", "ruby"])
        ],
    )

    async def list_page(query):
        page = (await proxy.request_examples("GET", query)).json
        return [example["id"] for example in page["examples"]], page["next"]

    assert await list_page("?limit=2") == (["0", "1"], "1")
    assert await list_page("?limit=2&after=1") == (["2"], None)
    assert await list_page("?search=RUBY+colour") == (["1", "2"], None)
    assert await list_page("?search=%25") == (["0"], None)
    for limit in ("0", "x", "1001"):
        assert (await proxy.request_examples("GET", f"?limit={limit}")).status == 400


async def test_examples_route_without_write_permission_is_rejected(proxy, database_url):
    await proxy.request_examples("POST", body=RED_ROW | {"id": "a"})
    for method, path in [("GET", ""), ("POST", ""), ("GET", "/a"), ("PATCH", "/a"), ("DELETE", "/a")]:
        for key, status in [("wrong-key", 401), ("reader-key", 403), ("other-key", 403)]:
            assert (await proxy.request_examples(method, path, RED_ROW, key)).status == status
    assert (await proxy.request_examples("GET", "?collection=other", key="other-key")).status == 404
    assert (await proxy.request_examples("POST", "?collection=other", RED_ROW, "other-key")).status == 201
    async with harness.run_proxy(
        database=database_url, target=proxy.runtime.settings.target
    ) as keyless_client:
        error_response = await keyless_client.send_request("POST", EXAMPLES_PATH, json=RED_ROW)
    assert error_response.status == 403 and "write key" in error_response.error_message


async def test_post_invalid_body_reports_cause_and_stores_nothing(proxy, image_directory, sql):
    local_path = str(image_directory / "red.png")
    for body, cause in [
        (RED_ROW | {"image": local_path}, "cannot be read from here"),
        (RED_ROW | {"image": {"path": local_path}}, "cannot be read from here"),
        (RED_ROW | {"image": f"file://{local_path}"}, "cannot be read from here"),
        (RED_ROW | {"image": f"{proxy.url}/health"}, "private address"),
        ([RED_ROW, RED_ROW | {"id": "b", "answer": ""}], "example 2: the answer is missing"),
        ([RED_ROW, RED_ROW], "also has the id"),
        ([RED_ROW] * 101, "1 to 100"),
        ("text", "must be an object"),
    ]:
        response = await proxy.request_examples("POST", body=body)
        assert response.status == 400 and cause in response.error_message
    malformed_response = await proxy.send_request(
        "POST", EXAMPLES_PATH, data=b"{", headers={"x-treeshot-key": "writer-key"}
    )
    assert malformed_response.status == 400 and "not valid JSON" in malformed_response.error_message
    assert sql("SELECT count(*) FROM treeshot.examples") == [(0,)]


@pytest.fixture
def treeshot(database_url):
    settings = Settings(database=database_url, floor=False)
    models = Models(settings, scorer=ScriptedModel(lambda *_: "scarlet"))
    with Treeshot(runtime=Runtime(settings, encoder=ColourEncoder(), models=models)) as treeshot:
        yield treeshot


def test_add_repeated_defers_calibration_until_augment_or_close(treeshot, sql, monkeypatch):
    def get_calibrated_size():
        return sql("SELECT calibrated_size FROM treeshot.spaces")[0][0]

    monkeypatch.setattr("treeshot.augmentation.background_tasks._MAX_RECALIBRATION_SHARE", 1e-9)
    for id in "abc":
        treeshot.add(id=id, **RED_ROW)
    assert get_calibrated_size() == 1
    treeshot.augment([harness.make_user_message()], rerank="off")
    assert get_calibrated_size() == 3
    treeshot.add(id="d", **RED_ROW)
    treeshot.close()
    assert get_calibrated_size() == 4


def test_augment_after_python_api_changes_uses_current_examples(treeshot, image_directory):
    messages = [{"role": "system", "content": "Be kind."}, harness.make_user_message()]
    original_messages = copy.deepcopy(messages)
    empty_result = treeshot.augment(messages)
    assert empty_result.messages == messages and "no collection" in empty_result.fallbacks[0]
    images = {
        "scarlet": make_image("red"),
        "navy": image_directory / "blue.png",
        "moss": PIL.Image.open(io.BytesIO(make_image("green"))),
    }
    ids = [
        treeshot.add(image=image, question=harness.QUESTION, answer=answer, system="Be kind.")
        for answer, image in images.items()
    ]
    treeshot.correct(ids[0], answer="crimson")
    result = treeshot.augment(messages, shots=1, rerank="off")
    assert [message["role"] for message in result.messages] == ["system", "user", "assistant", "user"]
    assert (result.messages[2]["content"], result.examples[0].id, result.fallbacks) == ("crimson", ids[0], [])
    assert messages == original_messages
    for _ in range(2):  # each run is a new event loop
        search_result = asyncio.run(treeshot.aaugment(messages, shots=2, rerank="rcts"))
        assert (search_result.rerank, search_result.fallbacks) == ("rcts", [])
    assert [example.id for example in treeshot.examples("navy")] == [ids[1]]
    treeshot.delete(ids[0])
    with pytest.raises(UnknownExample):
        treeshot.get(ids[0])
    with pytest.raises(BadInput):
        treeshot.augment(messages, rerank="typo")
    treeshot.close()
    with pytest.raises(TreeshotError, match="closed"):
        treeshot.augment(messages)


def test_add_repeated_after_a_correction_keeps_the_correction(treeshot):
    treeshot.add(id="a", **RED_ROW)
    treeshot.correct("a", answer="crimson")
    with pytest.warns(UserWarning, match="replace=True"):
        treeshot.add(id="a", **RED_ROW)
    assert treeshot.get("a").answer == "crimson"
    with pytest.raises(ExampleConflict):
        treeshot.add(id="a", **RED_ROW | {"image": make_image("blue")})
    treeshot.add(id="a", **RED_ROW, replace=True)
    assert treeshot.get("a").answer == "scarlet"


@pytest.mark.parametrize("is_purged", [False, True])
@pytest.mark.parametrize("is_imported", [False, True])
def test_add_with_the_answer_before_a_correction_keeps_the_correction(
    treeshot, kb, write_jsonl, is_imported, is_purged
):
    if is_imported:
        kb("import", write_jsonl(RED_ROW | {"id": "a"}))
    else:
        treeshot.add(id="a", **RED_ROW, metadata={"run": 1})
    treeshot.correct("a", answer="crimson")
    if is_purged:
        kb("purge", "--all", "--yes")
    with pytest.warns(UserWarning, match="replace=True"):
        treeshot.add(id="a", **RED_ROW, metadata={"run": 2})
    assert treeshot.get("a").answer == "crimson"
    for answer in ("ruby", "scarlet"):
        treeshot.add(id="a", **RED_ROW | {"answer": answer})
        assert treeshot.get("a").answer == answer


def test_add_with_a_new_answer_keeps_omitted_reasoning_and_metadata(treeshot, sql):
    treeshot.add(id="a", **RED_ROW, reasoning="It is warm.", metadata={"by": "us"})
    treeshot.add(id="a", **RED_ROW | {"answer": "ruby"})
    assert sql("SELECT answer, reasoning, reasoning_stale, metadata FROM treeshot.examples") == [
        ("ruby", "It is warm.", True, {"by": "us"})
    ]


def test_correct_one_field_retains_other_valid_fields(treeshot, sql):
    treeshot.add(
        id="a", **RED_ROW, choices=["scarlet", "navy"], reasoning="It is warm.", metadata={"by": "us"}
    )
    with_hint = treeshot.correct("a", hint="Look.")
    assert (with_hint.reasoning, with_hint.answer, with_hint.metadata) == (
        "It is warm.",
        "scarlet",
        {"by": "us"},
    )
    with_new_answer = treeshot.correct("a", answer="B")
    assert (with_new_answer.answer, with_new_answer.reasoning, with_new_answer.problem) == (
        "navy",
        "",
        with_hint.problem,
    )
    treeshot.correct("a", hint="Look again.")
    assert sql("SELECT reasoning, reasoning_stale FROM treeshot.examples") == [("It is warm.", True)]
    assert treeshot.correct("a", reasoning="It is warm.").reasoning == "It is warm."
    sql("UPDATE treeshot.examples SET reasoning = 'Generated.', reasoning_model = 'm', reasoning_score = 1")
    assert treeshot.correct("a", metadata={}).reasoning == "Generated."
    assert treeshot.correct("a", reasoning="").reasoning == ""
    for changes in ({"anwser": "navy"}, {}, {"choices": ["x", "y"]}):
        with pytest.raises(BadInput):
            treeshot.correct("a", **changes)


@pytest.mark.parametrize("question", ["", "<image> Which? "])
def test_correct_row_inserted_by_sql_leaves_other_fields_verbatim(database, sql, question):
    sql(
        """INSERT INTO treeshot.examples (id, images, question, choices, answer)
        VALUES (' a', ARRAY[treeshot.image(%s)], %s, '{A. thaliana,B. rapa}', 'A. thaliana')""",
        make_image(),
        question,
    )
    service = ExampleService(database, ColourEncoder(), Settings().retrieval, ImageResolver())
    service.correct_example("default", " a", {"metadata": {"seen": True}})
    service.correct_example("default", " a", {"answer": "B. rapa"})
    assert sql("SELECT id, question, choices, answers, metadata FROM treeshot.examples") == [
        (" a", question, ["A. thaliana", "B. rapa"], ["B. rapa"], {"seen": True})
    ]


async def test_examples_route_structured_answer_is_validated_and_returned_as_text_and_object(proxy):
    schema = {"properties": {"shade": {"enum": ["ruby", "scarlet"]}}}
    row = RED_ROW | {"id": "a", "answer": {"shade": "ruby"}, "system": "Be exact.", "schema": schema}
    assert (await proxy.request_examples("POST", body=row)).status == 201
    assert (await proxy.request_examples("POST", body=row | {"system": "Other."})).status == 409
    for patch in ({"answer": {"shade": "navy"}}, {"schema": {"required": ["size"]}}):
        assert "violates the schema" in (await proxy.request_examples("PATCH", "/a", patch)).error_message
    example = (await proxy.request_examples("PATCH", "/a", {"answer": {"shade": "scarlet"}})).json
    assert (example["answer"], example["answer_object"]) == ('{"shade": "scarlet"}', {"shade": "scarlet"})
    assert (example["system"], json.loads(example["schema"])) == ("Be exact.", schema)
    example = (await proxy.request_examples("PATCH", "/a", {"answer": '{"a": NaN}', "schema": ""})).json
    assert (example["answer_object"], example["schema"]) == (None, "")


def test_augment_with_tools_renders_structured_example_as_tool_call(treeshot):
    schema = {"type": "object", "properties": {"shade": {"enum": ["ruby", "navy"]}}, "required": ["shade"]}
    id = treeshot.add(**RED_ROW | {"answer": {"shade": "navy"}}, schema=schema)
    assert parse_json_answer(treeshot.correct(id, answer={"shade": "ruby"}).answer) == {"shade": "ruby"}
    tool = {"type": "function", "function": {"name": "save", "parameters": schema}}
    result = treeshot.augment(
        [harness.make_user_message()], rerank="off", tools=[tool], tool_choice="required"
    )
    assert result.messages[1]["tool_calls"][0]["function"] == {
        "name": "save",
        "arguments": '{"shade": "ruby"}',
    }
