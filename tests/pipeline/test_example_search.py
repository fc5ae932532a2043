"""Task matching through the augmenter. The fake encoder makes texts similar only if they share words."""

import json
from dataclasses import replace

import pytest

from tests.support.fakes import ColourEncoder, make_example
from tests.support.swatches import CHOICES, LEARNABLE_EXAMPLES, QUERY_EXAMPLES, make_swatch
from treeshot.augmentation.augmenter import Augmenter
from treeshot.kb_builder.embedding import embed_collection, embed_pending
from treeshot.pipeline import Fallback, RequestOptions
from treeshot.store import documents, spaces
from treeshot.store.documents import Document, Passage
from treeshot.types import Turn

QUESTION = "How does it feel?"
GREEN_IMAGES = QUERY_EXAMPLES[1].problem.images


def build_schema(**properties):
    return {"type": "object", "properties": properties}


async def augment(runtime, question, system="", schema=None, later_turn="", images=GREEN_IMAGES, **options):
    messages = [{"role": "system", "content": system}] if system else []
    messages.append(Turn("user", (*images, question) if question else images).to_openai())
    if later_turn:
        messages += [{"role": "assistant", "content": "fresh"}, {"role": "user", "content": later_turn}]
    request = {"messages": messages}
    if schema:
        request["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "reply", "schema": schema},
        }
    return await Augmenter(runtime).augment_mapping(request, RequestOptions(rerank="off", **options))


def change_task(example, id, answer, **changes):
    return replace(example, id=id, answers=(answer,), problem=replace(example.problem, choices=(), **changes))


def get_answers(result):
    return {hit.example.answer for hit in result.selection.candidates}


@pytest.mark.parametrize("example_count", [1, 40])
@pytest.mark.parametrize(
    ("request_fields", "cause"),
    [
        ({"question": "Is a hand visible?"}, "the question asks for something else"),
        ({"question": QUESTION, "system": "You are a privacy filter"}, "the system prompt sets another task"),
        (
            {"question": QUESTION, "schema": build_schema(describe_this_image={"type": "string"})},
            "the schema has other fields",
        ),
    ],
)
async def test_task_search_other_task_on_stored_image_adds_nothing_and_reports_cause(
    start_runtime, example_count, request_fields, cause
):
    runtime, _ = start_runtime(LEARNABLE_EXAMPLES[:example_count])
    result = await augment(runtime, images=LEARNABLE_EXAMPLES[0].problem.images, **request_fields)
    assert not result.has_additions
    assert result.trace.fallbacks == [Fallback("retrieve", f"no examples of this task ({cause})", False)]


@pytest.mark.parametrize(
    "request_fields",
    [
        {"question": QUESTION, "system": "You are a helpful assistant"},
        {"question": "So how does it feel?"},
        {"question": "感觉如何？\nA. warm\nB. fresh"},
        {"question": "感觉如何？warm、fresh"},
        {"question": "Wie wirkt es?", "schema": build_schema(wirkung={"enum": list(CHOICES)})},
        {"question": "", "system": QUESTION},
        {"question": ""},
    ],
)
async def test_task_search_same_task_in_other_form_adds_shots(start_runtime, request_fields):
    runtime, _ = start_runtime(LEARNABLE_EXAMPLES)
    result = await augment(runtime, **request_fields)
    assert (get_answers(result), result.trace.messages) == ({"fresh"}, [])


async def test_task_search_shared_yes_no_options_do_not_match(start_runtime):
    runtime, _ = start_runtime([make_example("a", "green", "yes", QUESTION, ("yes", "no"))])
    assert not (await augment(runtime, "Is a hand visible?\nA. yes\nB. no")).has_additions


async def test_task_search_floor_disabled_adds_shots_of_other_task(start_runtime):
    runtime, _ = start_runtime(LEARNABLE_EXAMPLES, floor=False)
    assert (
        await augment(runtime, "Is a hand visible?", later_turn="write an email about holidays")
    ).has_additions


@pytest.mark.parametrize("field", ["question", "system"])
async def test_task_search_image_with_two_tasks_returns_and_counts_only_requested_task(start_runtime, field):
    swatches = [make_swatch(index) for index in range(1, 20, 2)]
    statements = {"dark": "Name the shade", "light": "Name the shade of its border"}
    runtime, _ = start_runtime(
        [
            change_task(swatch, f"{answer}-{swatch.id}", answer, **{"question": "", field: statement})
            for swatch in swatches
            for answer, statement in statements.items()
        ]
    )
    for answer, statement in statements.items():
        result = await augment(runtime, **{"question": "", field: statement})
        assert get_answers(result) == {answer}
        assert result.selection.candidates[0].similarity.support == pytest.approx(1)


async def test_task_search_schema_with_other_fields_adds_nothing(start_runtime):
    answer = json.dumps({"vendor": "Acme", "total": "1"})
    runtime, _ = start_runtime([make_example("a", "green", answer, QUESTION)])
    result = await augment(runtime, QUESTION, schema=build_schema(width={}, height={}))
    assert result.trace.messages == ["retrieve: no examples of this task (the schema has other fields)"]


async def test_task_search_varied_questions_match_by_similarity(start_runtime):
    runtime, _ = start_runtime(
        [
            make_example(
                f"n{number}", "green", str(2 * number), f"A van has {number} rows of two seats in all"
            )
            for number in range(12)
        ]
    )
    images = make_example("query", "green").problem.images
    assert len(get_answers(await augment(runtime, "A bus has 50 rows of four seats", images=images))) == 12
    assert not (await augment(runtime, "Describe this image", images=images)).has_additions


async def test_task_search_uncalibrated_collection_drops_unrelated_image(start_runtime, monkeypatch):
    encoder_name = "google/siglip-base-patch16-224+words"
    monkeypatch.setattr("tests.support.swatches.ColourEncoder", lambda: ColourEncoder(encoder_name))
    runtime, _ = start_runtime([make_swatch(1)])
    assert (await augment(runtime, QUESTION)).has_additions
    result = await augment(runtime, QUESTION, images=make_example("query", "blue").problem.images)
    assert result.trace.messages == ["retrieve: no related examples"]


@pytest.mark.parametrize("sources", [("examples",), ("examples", "vector")])
async def test_task_search_later_turn_keeps_shots_only_if_about_image(start_runtime, sources):
    runtime, _ = start_runtime(LEARNABLE_EXAMPLES)
    for later_turn in ("Why?", "Are you sure about that?"):
        assert (await augment(runtime, QUESTION, later_turn=later_turn, sources=sources)).selection.hits
    result = await augment(runtime, QUESTION, later_turn="write an email about holidays", sources=sources)
    assert not result.has_additions
    assert Fallback("retrieve", "the last turn is not about the image", False) in result.trace.fallbacks


async def test_task_search_advice_question_adds_predicted_label_to_document_query(start_runtime):
    runtime, _ = start_runtime(LEARNABLE_EXAMPLES, documents={"top_k": 1})
    passages = [Passage("warm"), Passage("fresh")]
    documents.save_document(runtime.database, "default", Document("notes"), passages)
    embed_collection(runtime.database, runtime.encoder, "default", runtime.settings.retrieval)
    sources = ("examples", "vector")
    for example in QUERY_EXAMPLES[:2]:
        images = example.problem.images
        result = await augment(runtime, "How do I treat this?", images=images, sources=sources)
        assert not result.selection.hits
        assert [item.text for item in result.selection.evidence] == [example.answer]
        result = await augment(
            runtime, QUESTION, later_turn="How do I treat this?", images=images, sources=sources
        )
        assert [item.text for item in result.selection.evidence] == [example.answer]
    assert not (await augment(runtime, "How do I treat this?", sources=("vector",))).has_additions
    assert not (await augment(runtime, "Is a hand visible?", sources=sources)).has_additions


async def test_embed_pending_calibration_of_earlier_release_serves_and_is_refitted(start_runtime):
    runtime, _ = start_runtime(LEARNABLE_EXAMPLES)
    space = runtime.index.get_space_by_name("default")
    released_values = {name: value for name, value in space.calibration.items() if name != "fields"}
    spaces.save_calibration(runtime.database, space, released_values, space.calibrated_drift)
    assert (await augment(runtime, QUESTION)).has_additions
    embed_pending(runtime.database, runtime.encoder, runtime.settings.retrieval)
    assert runtime.index.get_space_by_name("default").calibration == space.calibration
