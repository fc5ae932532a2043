import asyncio
import threading
from dataclasses import replace

from tests.support import harness
from tests.support.fakes import make_example
from tests.support.pipeline import run_pipeline
from tests.support.swatches import (
    CHOICES,
    LEARNABLE_EXAMPLES,
    NOISY_EXAMPLES,
    PARSED_QUESTION,
    make_swatch,
)
from treeshot.kb_builder.embedding import embed_collection
from treeshot.models.contract import ModelError
from treeshot.pipeline import RequestOptions
from treeshot.prompts import few_shot
from treeshot.prompts.question_parser import build_question
from treeshot.store import collections, examples


async def test_pipeline_vote_is_trusted_only_if_leave_one_out_is_accurate(start_runtime):
    runtime, _ = start_runtime(LEARNABLE_EXAMPLES)
    selection = await run_pipeline(runtime, PARSED_QUESTION, RequestOptions())
    assert (selection.rerank, selection.usage.requests) == ("mcts", 0)
    assert [row.answer for row in selection.examples] == ["fresh"] * 3

    runtime, _ = start_runtime(NOISY_EXAMPLES)
    assert (await run_pipeline(runtime, PARSED_QUESTION, RequestOptions())).usage.requests >= 2


async def test_pipeline_unrelated_image_gets_no_shots_and_reworded_question_does(start_runtime):
    runtime, _ = start_runtime(LEARNABLE_EXAMPLES)
    blue = await run_pipeline(
        runtime,
        build_question(make_example("q", "blue", question="How does it feel?").problem),
        RequestOptions(),
    )
    assert (blue.examples, blue.trace.messages) == ([], ["retrieve: no related examples"])
    reworded = build_question(replace(PARSED_QUESTION.problem, question="So how does it feel?", choices=()))
    assert len((await run_pipeline(runtime, reworded, RequestOptions())).examples) == 3


async def test_pipeline_scorer_error_uses_similarity_order_and_hides_message(start_runtime):
    def raise_error(*_):
        raise RuntimeError("password=hunter2")

    runtime, _ = start_runtime(NOISY_EXAMPLES, raise_error)
    selection = await run_pipeline(runtime, PARSED_QUESTION, RequestOptions())
    assert (selection.rerank, selection.trace.messages) == ("off", ["rerank: RuntimeError"])
    assert list(selection.hits) == list(selection.candidates[:3])


async def test_pipeline_deadline_reached_uses_best_so_far(start_runtime):
    runtime, model = start_runtime(
        NOISY_EXAMPLES, lambda prompt, _: CHOICES[len(prompt) > 1], mcts={"settled": 1, "trials": False}
    )
    original_sample = model.sample

    async def hang_after_first_wave(prompt, sampling):
        return await (original_sample(prompt, sampling) if len(model.calls) < 2 else asyncio.Event().wait())

    model.sample = hang_after_first_wave
    selection = await run_pipeline(runtime, PARSED_QUESTION, RequestOptions(deadline_ms=1500))
    assert (selection.rerank, selection.trace.messages) == (
        "mcts",
        ["rerank: deadline reached, used the best so far"],
    )
    selection = await run_pipeline(runtime, PARSED_QUESTION, RequestOptions(deadline_ms=1000))
    assert (selection.rerank, len(selection.hits)) == ("off", 3)


async def test_pipeline_scorer_fails_during_search_uses_best_so_far(start_runtime):
    def fail_after_first_wave(prompt, _):
        if len(model.calls) > 2:
            raise ModelError("it broke")
        return "fresh" if len(prompt) > 1 else "warm"

    runtime, model = start_runtime(
        NOISY_EXAMPLES, fail_after_first_wave, mcts={"settled": 1, "trials": False}
    )
    selection = await run_pipeline(runtime, PARSED_QUESTION, RequestOptions())
    assert (selection.rerank, selection.trace.messages) == ("mcts", ["rerank: it broke"])
    assert PARSED_QUESTION.build_prompt(
        few_shot.render_shots(selection.hits, PARSED_QUESTION, selection.shot_format)
    ) in [prompt for prompt, _ in model.calls[:2]]


async def test_pipeline_duplicates_of_query_selects_newest(start_runtime):
    runtime, _ = start_runtime(LEARNABLE_EXAMPLES)
    for id, answer in ("z", "warm"), ("a", "fresh"), ("m", "warm"):
        examples.upsert_examples(
            runtime.database,
            "default",
            [replace(make_swatch(0, answer), id=id, problem=PARSED_QUESTION.problem)],
        )
        embed_collection(runtime.database, runtime.encoder, "default", runtime.settings.retrieval)
        assert {
            shot.answer for shot in (await run_pipeline(runtime, PARSED_QUESTION, RequestOptions())).examples
        } == {answer}


async def test_pipeline_option_precedence_is_request_then_settings_then_collection(start_runtime):
    runtime, _ = start_runtime(LEARNABLE_EXAMPLES, rerank="off")
    collections.set_defaults(runtime.database, "default", {"rerank": "rcts", "shots": 5})
    default_selection = await run_pipeline(runtime, PARSED_QUESTION, RequestOptions())
    request_selection = await run_pipeline(runtime, PARSED_QUESTION, RequestOptions(rerank="mcts", shots=1))
    assert [
        (selection.rerank, len(selection.hits)) for selection in (default_selection, request_selection)
    ] == [("off", 5), ("mcts", 1)]


async def test_runtime_close_stops_its_threads(start_runtime):
    other_threads = set(threading.enumerate())
    runtime, _ = start_runtime(LEARNABLE_EXAMPLES)
    async with runtime:
        await run_pipeline(runtime, PARSED_QUESTION, RequestOptions())
        threads = [
            thread for thread in set(threading.enumerate()) - other_threads if "treeshot" in thread.name
        ]
        assert len(threads) >= 3
    await harness.wait_until(lambda: not any(thread.is_alive() for thread in threads))
