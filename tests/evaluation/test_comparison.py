import io
from dataclasses import replace

import PIL.Image
import pytest
from aiohttp import web

from tests.support import harness, sources
from tests.support.pipeline import run_pipeline
from tests.support.swatches import CHOICES, LEARNABLE_EXAMPLES, QUERY_EXAMPLES, copy_last_shot, run_comparison
from treeshot.evaluation import queries, results
from treeshot.evaluation.comparison import compute_code_digest
from treeshot.evaluation.queries import QuerySet
from treeshot.images import normalise
from treeshot.models.contract import ModelError, ModelUnavailable
from treeshot.pipeline import RequestOptions
from treeshot.prompts import few_shot, question_parser
from treeshot.prompts.question_parser import build_question
from treeshot.store import examples


async def test_eval_all_methods_reports_each(start_runtime, tmp_path):
    runtime, _ = start_runtime(LEARNABLE_EXAMPLES)
    names = ["zero-shot", "random", "vote", "top-k", "utility", "rcts", "mcts"]
    summary = results.summarise_outcomes(
        await run_comparison(runtime, QuerySet(QUERY_EXAMPLES), tmp_path, names)
    )
    methods = summary["methods"]
    assert [methods[name]["accuracy"] for name in ("zero-shot", "vote", "top-k", "rcts", "mcts")] == [
        0.5,
        1,
        1,
        1,
        1,
    ]
    assert methods["random"]["accuracy"] < 1
    assert methods["mcts"]["gain_interval"][0] > 0
    assert methods["rcts"]["scorer_tokens"] > methods["top-k"]["scorer_tokens"] == 0
    # The scripted model has no log-probabilities, so utility cannot run, and that must show.
    assert methods["utility"]["fallbacks"] == 10
    assert "log-probabilities" in results.format_table(summary)
    results.write_results(summary, tmp_path)
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


async def test_eval_held_out_query_excludes_duplicates_and_held_out_rows(start_runtime, tmp_path):
    copies = [
        replace(row, id=f"copy-{row.id}", problem=replace(row.problem, choices=CHOICES[::-1]))
        for row in LEARNABLE_EXAMPLES
    ]
    runtime, _ = start_runtime(LEARNABLE_EXAMPLES + copies)
    query_set = queries.hold_out_queries(runtime.database, "default", 12, seed=0)
    for rows in (await run_comparison(runtime, query_set, tmp_path, ["top-k", "random"])).values():
        for row in rows:
            assert len(row.examples) == 3
            assert not query_set.excluded_ids & set(row.examples)
            assert row.query.removeprefix("copy-") not in [id.removeprefix("copy-") for id in row.examples]


async def test_eval_journal_resumes_after_outage_and_reruns_after_data_change(start_runtime, tmp_path):
    def fail_fourth_call(prompt, sampling):
        if len(model.calls) == 4:
            raise ModelUnavailable("down")
        return copy_last_shot(prompt, sampling)

    runtime, model = start_runtime(LEARNABLE_EXAMPLES, fail_fourth_call)
    with pytest.raises(ModelUnavailable):
        await run_comparison(runtime, QuerySet(QUERY_EXAMPLES), tmp_path, ["top-k"])
    with (tmp_path / "journal.jsonl").open("a") as journal:
        journal.write('{"key": "cut sho')
    assert len((await run_comparison(runtime, QuerySet(QUERY_EXAMPLES), tmp_path, ["top-k"]))["top-k"]) == 10
    assert len(model.calls) == 11
    examples.delete_examples(runtime.database, "default", ["s0"])
    await run_comparison(runtime, QuerySet(QUERY_EXAMPLES), tmp_path, ["top-k"])
    assert len(model.calls) == 21


async def test_eval_code_change_reruns_queries(start_runtime, tmp_path, monkeypatch):
    runtime, model = start_runtime(LEARNABLE_EXAMPLES)
    package = tmp_path / "treeshot"
    (package / "plugins").mkdir(parents=True)
    monkeypatch.setattr("treeshot.__file__", str(package / "__init__.py"))
    for code, calls in ("old", 10), ("old", 10), ("new", 20):
        (package / "plugins" / "search.py").write_text(code)
        compute_code_digest.cache_clear()  # as in a new process
        await run_comparison(runtime, QuerySet(QUERY_EXAMPLES), tmp_path, ["top-k"])
        assert len(model.calls) == calls


async def test_eval_rejected_shots_counts_fallback_and_scores_original(start_runtime, tmp_path):
    def accept_one_image(prompt, _):
        if len(prompt) > 1:
            raise ModelError("one image a request")
        return "warm"

    runtime, _ = start_runtime(LEARNABLE_EXAMPLES, accept_one_image)
    row = results.summarise_outcomes(
        await run_comparison(runtime, QuerySet(QUERY_EXAMPLES), tmp_path, ["top-k"])
    )["methods"]["top-k"]
    assert (row["accuracy"], row["fallbacks"], row["shots"]) == (0.5, 10, 0)


async def test_eval_rejected_evidence_image_sends_evidence_text(start_runtime, tmp_path, monkeypatch):
    def accept_one_image(prompt, _):
        if len(prompt[-1].images) > 1:
            raise ModelError("one image a request")
        return "warm"

    sources.install_sources(monkeypatch, maps=sources.make_constant_source(sources.MAP))
    runtime, model = start_runtime(LEARNABLE_EXAMPLES, accept_one_image)
    [outcome] = (await run_comparison(runtime, QuerySet(QUERY_EXAMPLES[:1]), tmp_path, ["maps"]))["maps"]
    assert (outcome.evidence, sources.MAP.text in model.calls[-1][0][-1].text) == (1, True)
    assert outcome.fallbacks[0].endswith("(one image a request), sent it without images")


async def test_eval_budget_limits_shots_and_outcome_is_reused(start_runtime, tmp_path):
    runtime, model = start_runtime(LEARNABLE_EXAMPLES, budgets={"*": {"images": 2}})
    for _ in range(2):
        [outcome] = (await run_comparison(runtime, QuerySet(QUERY_EXAMPLES[:1]), tmp_path, ["top-k"]))[
            "top-k"
        ]
        assert (outcome.shots, outcome.fallbacks) == (1, ("budget: 1 of 3 shots fit",))
    assert len(model.calls) == 1


@pytest.mark.parametrize(
    "query",
    [QUERY_EXAMPLES[1], replace(QUERY_EXAMPLES[1], problem=replace(QUERY_EXAMPLES[1].problem, images=()))],
)
async def test_eval_prompt_equals_pipeline_prompt(start_runtime, tmp_path, query):
    runtime, model = start_runtime(LEARNABLE_EXAMPLES, floor=False)
    await run_comparison(runtime, QuerySet([query]), tmp_path, ["top-k"])
    ask = question_parser.parse_question(build_question(query.problem).turn)
    selection = await run_pipeline(runtime, ask, RequestOptions(rerank="off"))
    assert len(selection.hits) == 3
    assert model.calls[0][0] == ask.build_prompt(
        few_shot.render_shots(selection.hits, ask, selection.shot_format)
    )


async def test_eval_web_method_needs_no_other_permission(start_runtime, tmp_path):
    async def handle_search(*_):
        return web.json_response(
            {"results": [{"url": "https://a.example", "title": "A", "content": "Warm."}]}
        )

    async with harness.run_upstream() as service:
        service.handler = handle_search
        runtime, _ = start_runtime(LEARNABLE_EXAMPLES, web={"searxng_url": service.url})
        [outcome] = (await run_comparison(runtime, QuerySet(QUERY_EXAMPLES[:1]), tmp_path, ["web"]))["web"]
    assert (outcome.evidence, outcome.fallbacks) == (1, ())


async def test_journal_line_from_another_version_is_ignored(start_runtime, tmp_path):
    (tmp_path / "journal.jsonl").write_text('{"key": "old", "method": "top-k"}\n')
    runtime, _ = start_runtime(LEARNABLE_EXAMPLES)
    assert (
        len((await run_comparison(runtime, QuerySet(QUERY_EXAMPLES[:1]), tmp_path, ["top-k"]))["top-k"]) == 1
    )


async def test_eval_resized_image_keeps_its_digest(start_runtime, tmp_path, monkeypatch):
    file = io.BytesIO()
    PIL.Image.new("RGB", (3000, 20), "green").save(file, "BMP")
    problem = replace(QUERY_EXAMPLES[1].problem, images=(normalise(file.getvalue()),))
    source = sources.make_constant_source(sources.FACT)
    sources.install_sources(monkeypatch, facts=source)
    runtime, _ = start_runtime(LEARNABLE_EXAMPLES)
    await run_comparison(
        runtime, QuerySet([replace(QUERY_EXAMPLES[1], problem=problem)]), tmp_path, ["facts"]
    )
    assert source.queries[0].ask.problem.images == problem.images
