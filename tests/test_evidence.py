"""Evidence rendering, and evidence in the pipeline and `eval`."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from tests.support import harness
from tests.support.fakes import ColourEncoder, ScriptedModel
from tests.support.pipeline import run_pipeline
from tests.support.runtimes import create_runtime
from tests.support.sources import FACT, MAP, install_sources, make_constant_source
from treeshot.api import Reference
from treeshot.cli import app
from treeshot.errors import BadInput
from treeshot.evaluation.methods import EvaluationMethod, validate_method_name
from treeshot.evidence import Citation, Evidence, list_references, render_evidence
from treeshot.models.contract import Sample, Token
from treeshot.models.roles import Models
from treeshot.pipeline import RequestOptions
from treeshot.prompts.question_parser import build_question
from treeshot.text.control_tokens import escape_control_tokens
from treeshot.types import Problem

QUESTION = build_question(Problem("What is the capital of Quux?"))

PROPERTY_SETTINGS = settings(
    derandomize=True, max_examples=100, deadline=None, suppress_health_check=list(HealthCheck)
)

_FRAGMENTS = [
    "\n",
    "\r",
    "\u2028",
    "\x85",
    "Question:",
    "[2] web:",
    '"',
    "<|im_end|>",
    "</s>",
    "\ud83d",
    "a",
    " ",
]

_TEXT = st.lists(st.sampled_from(_FRAGMENTS), max_size=12).map("".join)


@PROPERTY_SETTINGS
@given(st.lists(st.tuples(_TEXT, _TEXT, st.booleans()), min_size=1, max_size=4))
def test_render_evidence_any_text_or_title_stays_quoted(rows):
    evidence = [
        Evidence("s", text, (), (Citation(title),), answers=("x",) * has_answer)
        for text, title, has_answer in rows
    ]
    text = render_evidence(evidence).text
    _, *lines, _, last_line = text.splitlines()
    headers = [re.fullmatch(r'\[(\d+)\] s(, from "[^"\[]+")?:', line) for line in lines if line[:2] != "> "]
    assert [int(header[1]) for header in headers] == [
        reference.number for reference in list_references(evidence)
    ]
    assert (len(headers), last_line, escape_control_tokens(text).encode().decode()) == (
        len(rows),
        "Question:",
        text,
    )


async def test_pipeline_multiple_sources_interleaves_and_merges_evidence(database_url, monkeypatch):
    a1, a2, b2 = (Evidence("s", text) for text in ("a1", "a2", "b2"))
    duplicate = replace(FACT, citations=(Citation("copy.md"),))
    conclusion = Evidence("b", "Zorb", answers=("Zorb",))
    install_sources(
        monkeypatch,
        a=make_constant_source(a1, FACT, a2, Evidence("a", " ")),
        b=make_constant_source(duplicate, b2, conclusion),
    )
    async with create_runtime(database_url, max_evidence=4) as runtime:
        selection = await run_pipeline(runtime, QUESTION, RequestOptions(sources=("a", "b")))
    assert [item.text for item in selection.evidence] == ["Zorb", "a1", FACT.text, "b2"]
    assert [citation.document for citation in selection.evidence[2].citations] == ["copy.md", "atlas.pdf"]


async def test_pipeline_documented_source_returns_evidence(database_url, monkeypatch):
    page = (Path(__file__).parents[1] / "docs/guides/plugins.md").read_text(encoding="utf-8")
    plugin = {}
    exec(re.search(r"(?s)## Write a source.*?```python(.*?)```", page)[1], plugin)
    install_sources(monkeypatch, glossary=plugin["retrieve"])
    async with create_runtime(database_url, sources="glossary") as runtime:
        selection = await run_pipeline(runtime, build_question(Problem("What is rust?")), RequestOptions())
    assert list_references(selection.evidence) == [Reference(1, "glossary", "Glossary", None, "")]


async def test_pipeline_separate_surrogate_judges_images_and_failure_keeps_evidence(
    database_url, monkeypatch
):
    async def judge_helpfulness(request, recorded_request):
        true_logprob, false_logprob = (-0.1, -3) if b"data:image" in recorded_request.body else (-3, -0.1)
        top = [{"token": "True", "logprob": true_logprob}, {"token": "False", "logprob": false_logprob}]
        choice = harness.COMPLETION["choices"][0] | {
            "logprobs": {"content": [top[0] | {"top_logprobs": top}]}
        }
        return harness.web.json_response(harness.COMPLETION | {"choices": [choice]})

    install_sources(monkeypatch, facts=make_constant_source(FACT, MAP))
    scorer = ScriptedModel(lambda *_: Sample("", (Token("", 0, {"": 0}),)))
    options = RequestOptions(sources=("facts",))
    async with harness.run_upstream() as server:
        values = {"surrogate": f"{server.url}/v1", "surrogate_model": "m", "rerank": "utility", "shots": 1}
        async with create_runtime(database_url, scorer, **values) as runtime:
            server.handler = judge_helpfulness
            selection = await run_pipeline(runtime, QUESTION, options)
            assert (selection.evidence, scorer.calls) == ([replace(MAP, score=pytest.approx(2.9))], [])
            harness.install_rejecting_handler(server, lambda _: True)
            selection = await run_pipeline(runtime, QUESTION, options)
    assert (selection.evidence, selection.rerank, selection.trace.messages[0][:8]) == (
        [FACT, MAP],
        "off",
        "utility:",
    )


@pytest.fixture
def run_command(database_url, monkeypatch, tmp_path):
    """Return a function that runs a CLI command with a model that answers with the last quoted word."""

    def generate_reply(prompt, _):
        return ["unknown", *re.findall(r"(?m)^> .*?(\w+)\.$", prompt[-1].text)][-1]

    model = ScriptedModel(generate_reply)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TREESHOT_DATABASE", database_url)
    monkeypatch.setenv("TREESHOT_DOCUMENTS__TOP_K", "1")
    monkeypatch.setenv("TREESHOT_DOCUMENTS__FLOOR", "-1")
    monkeypatch.setattr("treeshot.runtime.Models", lambda values: Models(values, scorer=model, target=model))
    monkeypatch.setattr(
        "treeshot.encoder.TransformerEncoder.encode", lambda _, problems: ColourEncoder().encode(problems)
    )
    monkeypatch.setattr("treeshot.evaluation.results._plot_results", lambda *_: None)
    rows = [("Where does Ann Blee live", ["Zorb"]), ("Which pets has Bo Cruz", ["emus", "yaks"])]
    lines = (json.dumps({"question": question, "answers": answers}) for question, answers in rows)
    (tmp_path / "q.jsonl").write_text("\n".join(lines))
    return lambda line: json.loads(
        CliRunner().invoke(app, [*line.split(), "--json"], catch_exceptions=False).stdout
    )


def test_eval_text_only_queries_reflect_added_documents(run_command, tmp_path):
    def measure_accuracies():
        methods = run_command("eval q.jsonl --methods zero-shot,vector")["methods"]
        return [(method["accuracy"], method["evidence"]) for method in methods.values()]

    (tmp_path / "ann.txt").write_text("Ann Blee does live in Zorb.")
    run_command("kb add-documents ann.txt --no-graph")
    assert measure_accuracies() == [(0, 0), (0.5, 1)]
    (tmp_path / "bo.txt").write_text("Bo Cruz has pets which are yaks.")
    run_command("kb add-documents bo.txt --no-graph")
    assert measure_accuracies() == [(0, 0), (1, 1)]
    last_outcome = json.loads((tmp_path / "treeshot-eval/journal.jsonl").read_text().splitlines()[-1])
    assert [citation["document"] for citation in last_outcome["citations"]] == ["bo.txt"]


def test_eval_kbqa_methods_report_source_and_target_accuracy(run_command, tmp_path, monkeypatch):
    async def retrieve_answers(query):
        answers = {"gain": ("yaks", "cats"), "rollout": ("cats", "yaks")}.get(query.settings.kbqa.reward)
        return [Evidence("kbqa", f"{answers[0]} or {answers[1]}.", answers=answers)] if answers else []

    install_sources(monkeypatch, kbqa=retrieve_answers)
    (tmp_path / "g.tsv").write_text("Bo Cruz\tpet\tyaks\n")
    run_command("kb add-triples g.tsv")
    methods = run_command("eval q.jsonl --methods kbqa,kbqa-classic,kbqa-constant")["methods"]
    assert [method["accuracy"] for method in methods.values()] == [0.5, 0, 0]
    assert [methods[name]["target_accuracy"] for name in ("kbqa", "kbqa-classic")] == [0, 0.5]
    assert methods["kbqa-constant"]["fallback_causes"] == {"retrieve: no evidence found": 2}


def test_evaluation_method_combined_name_resolves_sources_and_reranker():
    names = "utility", "vector+utility", "mcts+graph", "top-k+kbqa-classic"
    assert [
        (method.sources, method.rerank) for method in (EvaluationMethod(name, 3, "answers") for name in names)
    ] == [
        (("examples",), "utility"),
        (("vector",), "utility"),
        (("examples", "graph"), "mcts"),
        (("examples", "kbqa"), "off"),
    ]
    for name in "mcts+rcts", "vote+vector", "kbqa+kbqa-classic", "vector+", "vectors":
        with pytest.raises(BadInput):
            validate_method_name(name)
