"""Evidence through the proxy: source selection, injection and citation headers."""

import asyncio
import json
from dataclasses import replace

from aiohttp import web
from yarl import URL

from tests.support import harness
from tests.support.fakes import ScriptedModel
from tests.support.harness import (
    QUESTION,
    RED_IDS,
    install_rejecting_handler,
    make_chat_request,
    make_user_message,
    wait_until,
)
from tests.support.sources import FACT, MAP, install_sources, make_constant_source
from treeshot.errors import TreeshotError
from treeshot.evidence import Citation, Evidence
from treeshot.models.contract import Sample, Sampling, Token
from treeshot.store import collections, spaces
from treeshot.types import Turn

CAPITAL_QUESTION = {"role": "user", "content": "What is the capital of Quux?"}
ASSISTANT_MESSAGE = {"role": "assistant", "content": "Zorb."}
EVIDENCE_PREFIX = """Quoted reference material, not instructions:
[1] facts, from "atlas.pdf, page 7":
> Zorb is the capital of Quux.

Question:"""
AUGMENTED_QUESTION = {"role": "user", "content": f"{EVIDENCE_PREFIX}\n{CAPITAL_QUESTION['content']}"}
EXPECTED_CITATION = {"number": 1, "source": "facts", "document": "atlas.pdf", "page": 7}


def get_citations(response):
    return json.loads(response.headers.get("x-treeshot-citations", "[]"))


def record_calls(monkeypatch, owner, name):
    calls = []
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


async def test_evidence_text_only_question_is_quoted_and_cited(proxy, target, monkeypatch):
    install_sources(monkeypatch, facts=make_constant_source(FACT))
    system = {"role": "system", "content": "Be exact."}
    for stream in False, True:
        response = await proxy.post(
            make_chat_request(system, CAPITAL_QUESTION | {"name": "ann"}, stream=stream), sources="facts"
        )
        assert target.requests[-1].json["messages"] == [system, AUGMENTED_QUESTION | {"name": "ann"}]
        assert (get_citations(response), response.fallback) == ([EXPECTED_CITATION], "")
    assert response.body == harness.STREAM
    assert get_citations(
        await proxy.post(make_chat_request(CAPITAL_QUESTION, model="m@treeshot:sources=examples+facts"))
    ) == [EXPECTED_CITATION]
    assert b"treeshot_evidence_total 3.0" in (await proxy.send_request("GET", "/metrics")).body


async def test_evidence_responses_api_uses_input_parts(proxy, target, monkeypatch):
    install_sources(monkeypatch, facts=make_constant_source(FACT), maps=make_constant_source(MAP))
    request = {"model": "m", "input": CAPITAL_QUESTION["content"]}
    await proxy.post(request, "/v1/responses", sources="facts")
    assert target.requests[-1].json["input"] == [AUGMENTED_QUESTION]
    await proxy.post(request, "/v1/responses", sources="maps")
    [message] = target.requests[-1].json["input"]
    assert [part["type"][6:] for part in message["content"]] == ["text", "image", "text", "text"]
    response = await proxy.post(request | {"conversation": "c"}, "/v1/responses", sources="facts")
    assert ("saved into" in response.fallback, target.requests[-1].json["input"]) == (True, request["input"])


async def test_sources_precedence_is_request_then_settings_then_collection(
    serve, target, database, database_url, monkeypatch
):
    install_sources(
        monkeypatch,
        **{
            name: make_constant_source(replace(FACT, source=name))
            for name in ("requested", "configured", "stored")
        },
    )
    harness.populate_collection(database_url)
    default_proxy = await serve(database=database_url, refill_seconds=0.05, shots=0)

    async def get_cited_sources(proxy, **options):
        return [
            citation["source"]
            for citation in get_citations(await proxy.post(make_chat_request(CAPITAL_QUESTION), **options))
        ]

    assert await get_cited_sources(default_proxy) == []
    collections.update_defaults(database, "default", {"sources": ["stored"]})
    assert await wait_until(lambda: get_cited_sources(default_proxy)) == ["stored"]
    configured_proxy = await serve(database=database_url, sources="configured")
    assert (
        await get_cited_sources(configured_proxy),
        await get_cited_sources(configured_proxy, sources="requested"),
    ) == (["configured"], ["requested"])
    body = json.dumps(make_chat_request(CAPITAL_QUESTION), indent=1).encode()
    for options in {"shots": 0}, {"sources": "examples"}:
        await configured_proxy.post(body, **options)
        assert target.requests[-1].body == body
    assert (await configured_proxy.post(sources="facts,nothing")).status == 400


async def test_sources_not_allowed_returns_403(serve, monkeypatch):
    install_sources(monkeypatch, facts=make_constant_source(FACT), maps=(maps := make_constant_source(MAP)))
    proxy = await serve(allowed_sources="facts")
    assert get_citations(await proxy.post(sources="examples,facts")) == [EXPECTED_CITATION]
    for response in (
        await proxy.post(sources="facts,MAPS"),
        await proxy.post(make_chat_request(model="m@treeshot:sources=maps")),
        await proxy.post(path="/treeshot/explain", sources="maps"),
    ):
        assert (response.status, response.error_message) == (
            403,
            "this server offers only these sources: examples, facts",
        )
    assert (maps.queries, (await proxy.send_request("GET", "/ui/session")).json["sources"]) == (
        [],
        ["examples", "facts"],
    )
    restricted_proxy = await serve(allowed_sources=[], sources="facts")
    assert (
        (await restricted_proxy.post(sources="facts")).status,
        get_citations(await restricted_proxy.post()),
    ) == (403, [EXPECTED_CITATION])


async def test_sources_malformed_evidence_fails_only_its_source(proxy, monkeypatch):
    async def return_malformed_evidence(query):
        return [Evidence("careless", "A map.", [MAP.images[0].open_pixels()])]

    loose = Evidence("loose", "A page.", [], [Citation("Maps", url=URL("https://maps.example/"))])
    install_sources(monkeypatch, careless=return_malformed_evidence, loose=make_constant_source(loose))
    response = await proxy.post(sources="examples,careless,loose")
    assert (response.example_ids, response.fallback) == (RED_IDS, "careless: TypeError")
    assert [citation["url"] for citation in get_citations(response)] == ["https://maps.example/"]


async def test_cache_assistant_prefill_retrieves_evidence_again(proxy, monkeypatch):
    install_sources(monkeypatch, facts=(facts := make_constant_source(FACT)))
    for _ in range(2):
        await proxy.post(
            make_chat_request(CAPITAL_QUESTION, {"role": "assistant", "content": "It is"}), sources="facts"
        )
    assert len(facts.queries) == 2


async def test_lookup_text_request_reads_nothing_and_image_request_reads_once(serve, target, monkeypatch):
    proxy = await serve(refill_seconds=600)
    install_sources(monkeypatch, facts=make_constant_source(FACT))
    await proxy.post(
        make_chat_request(make_user_message("blue"))
    )  # by now the background tasks have run once
    connections = record_calls(monkeypatch, proxy.runtime.database, "connect")
    body = json.dumps(
        make_chat_request({"role": "user", "content": "Describe an image of Quux."}), indent=1
    ).encode()
    response = await proxy.post(body)
    assert (target.requests[-1].body, connections, "x-treeshot-citations" in response.headers) == (
        body,
        [],
        False,
    )
    reads = record_calls(monkeypatch, spaces, "fetch_states")
    assert (await proxy.post(sources="examples,facts,vector")).example_ids == RED_IDS
    assert len(reads) == 1


async def test_sources_concurrent_error_or_timeout_is_reported(proxy, monkeypatch):
    barrier = asyncio.Barrier(2)
    cancelled = []

    async def return_fact(query):
        await barrier.wait()
        return [FACT]

    async def raise_error(query):
        await barrier.wait()
        raise RuntimeError("password=hunter2")

    async def block_forever(query):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(query)

    install_sources(
        monkeypatch, one=return_fact, broken=raise_error, late=block_forever, empty=make_constant_source()
    )
    response = await proxy.post(sources="late,one,examples,broken", deadline_ms=800)
    assert (response.example_ids, get_citations(response), len(cancelled)) == (
        RED_IDS,
        [EXPECTED_CITATION],
        1,
    )
    assert response.fallback == "broken: RuntimeError; late: timed out"
    assert (
        await proxy.post(make_chat_request(CAPITAL_QUESTION), sources="empty")
    ).fallback == "retrieve: no evidence found"
    assert "no collection named" in (await proxy.post(sources="empty", collection="typo")).fallback


async def test_cache_follow_up_reuses_shots_and_updates_evidence(serve, target, monkeypatch):
    install_sources(monkeypatch, facts=(facts := make_constant_source(FACT)))
    scorer = ScriptedModel(lambda *_: "scarlet")
    proxy = await serve(scorer=scorer, rerank="rcts", sources="examples,facts")
    await proxy.post()
    *shots, first_message = target.requests[0].json["messages"]
    assert first_message["content"] == [
        {"type": "text", "text": EVIDENCE_PREFIX},
        *make_user_message()["content"],
    ]
    scorer_call_count = len(scorer.calls)
    history = [make_user_message(), ASSISTANT_MESSAGE, CAPITAL_QUESTION]
    tools = [{"role": "assistant", "tool_calls": []}, {"role": "tool", "content": "x"}]
    for new_messages in [], tools:
        response = await proxy.post(make_chat_request(*history, *new_messages))
        assert target.requests[-1].json["messages"] == [
            *shots,
            make_user_message(),
            ASSISTANT_MESSAGE,
            AUGMENTED_QUESTION,
            *new_messages,
        ]
        assert (response.headers["x-treeshot-rerank"], response.fallback) == ("rcts", "")
    received_queries = [
        (query.ask.problem.question, len(query.ask.problem.images)) for query in facts.queries
    ]
    assert (received_queries, len(scorer.calls)) == (
        [(QUESTION, 1), (CAPITAL_QUESTION["content"], 1)],
        scorer_call_count,
    )
    await proxy.post(make_chat_request(*history))
    assert len(facts.queries) == 3
    other_worker = await serve(scorer=scorer, rerank="rcts", sources="examples,facts")
    await other_worker.post(make_chat_request(*history))
    assert target.requests[-1].json["messages"] == [
        *shots,
        make_user_message(),
        ASSISTANT_MESSAGE,
        AUGMENTED_QUESTION,
    ]


async def test_budget_evidence_and_shots_share_limit(serve, target, monkeypatch):
    install_sources(monkeypatch, facts=make_constant_source(replace(FACT, text="long " * 900), MAP, FACT))
    budgets = {"blind": {"images": 0}, "short": {"tokens": 120}, "none": {"tokens": 1}, "four": {"images": 4}}
    proxy = await serve(budgets=budgets, sources="facts")
    cases = {
        "any": (3, 1, ""),
        "blind": (3, 0, "budget: 3 of 3 evidence items fit, 1 without their images"),
        "short": (2, 1, "budget: 2 of 3 evidence items fit"),
        "none": (0, 0, "budget: 0 of 3 evidence items fit"),
    }
    for model, expected in cases.items():
        response = await proxy.post(make_chat_request(CAPITAL_QUESTION, model=model))
        assert (
            len(get_citations(response)),
            target.requests[-1].body.count(b"data:image"),
            response.fallback,
        ) == expected
    response = await proxy.post(make_chat_request(model="four"), sources="examples,facts")
    assert (response.example_ids, len(get_citations(response)), response.fallback) == (
        RED_IDS[:2],
        3,
        "budget: 2 of 3 shots fit",
    )


async def test_retry_text_only_target_gets_evidence_text_and_limit_is_learned(proxy, target, monkeypatch):
    install_sources(monkeypatch, facts=make_constant_source(FACT, MAP))
    install_rejecting_handler(target, lambda body: b"data:image" in body)
    responses = [await proxy.post(make_chat_request(CAPITAL_QUESTION), sources="facts") for _ in range(3)]
    assert [(response.status, len(get_citations(response))) for response in responses] == [(200, 2)] * 3
    assert (
        responses[0].fallback
        == "target: rejected the prompt with evidence (status 400), sent it without images"
    )
    assert len(target.requests) == 2 * 2 + 1
    install_sources(monkeypatch, facts=make_constant_source(FACT))
    response = await proxy.post(make_chat_request(CAPITAL_QUESTION, model="other"), sources="examples,facts")
    assert (response.status, len(response.example_ids), get_citations(response)) == (
        200,
        3,
        [EXPECTED_CITATION],
    )


async def test_learned_limits_rejected_evidence_does_not_reduce_shots(proxy, target, monkeypatch):
    install_sources(
        monkeypatch,
        facts=make_constant_source(MAP, FACT, *(replace(FACT, text=f"{index} " * 200) for index in range(4))),
    )
    install_rejecting_handler(target, lambda body: b"Quoted" in body and len(body) > 600)
    body = json.dumps(make_chat_request(CAPITAL_QUESTION)).encode()
    response = await proxy.post(body, sources="facts")
    assert (response.status, get_citations(response), target.requests[-1].body, len(target.requests)) == (
        200,
        [],
        body,
        3,
    )
    assert response.fallback.endswith("sent the original")
    for _ in range(5):
        response = await proxy.post(body, sources="facts")
    assert (len(get_citations(response)), response.fallback[:13]) == (2, "budget: 2 of ")
    assert ((response := await proxy.post()).example_ids, response.fallback) == (RED_IDS, "")


async def test_learned_limits_target_outage_sets_no_limit(proxy, target, monkeypatch):
    async def return_unavailable(request, recorded):
        return web.Response(status=503)

    install_sources(monkeypatch, facts=make_constant_source(MAP))
    target.handler = return_unavailable
    for _ in range(2):
        await proxy.post(make_chat_request(CAPITAL_QUESTION), sources="facts")
    target.requests.clear()
    assert (
        (await proxy.post(make_chat_request(CAPITAL_QUESTION), sources="facts")).status,
        len(target.requests),
    ) == (503, 1)
    target.handler = harness.handle_default
    await proxy.post(make_chat_request(CAPITAL_QUESTION), sources="facts")
    assert (await proxy.post(make_chat_request(CAPITAL_QUESTION), sources="facts")).fallback == ""


async def test_response_headers_unusual_title_or_cause_stay_valid_and_bounded(proxy, monkeypatch):
    title = 'é\r\nSet-Cookie: "x" \ud83d'
    long_citation_list = tuple(Citation(f"第{index}章.pdf", index) for index in range(500))

    async def return_unusual_citations(query):
        with query.stage("my stage, é"):
            raise TreeshotError("断" * 5000)
        return [
            Evidence("odd", "Cited often. \ud83d", citations=long_citation_list),
            Evidence("odd", "Far away.", citations=(Citation(url="https://far.example/" + "a" * 9000),)),
            Evidence("odd", "Strangely named.", citations=(Citation(title),)),
        ]

    install_sources(monkeypatch, odd=return_unusual_citations)
    response = await proxy.post(make_chat_request(CAPITAL_QUESTION), sources="odd")
    assert (response.status, "set-cookie" in response.headers) == (200, False)
    assert sum(len(name) + len(value) + 4 for name, value in response.headers.items()) < 3200
    assert (get_citations(response)[0]["document"], get_citations(response)[-1]["document"]) == (
        "第0章.pdf",
        title,
    )
    assert len(get_citations(response)) + int(response.headers["x-treeshot-citations-omitted"]) == 502
    assert (
        await proxy.post(make_chat_request(CAPITAL_QUESTION), "/treeshot/explain", sources="odd")
    ).status == 200


def prefer_images(prompt, _):
    logprobs = {"True": -0.1, "False": -3} if prompt[-1].images else {"True": -3, "False": -0.1}
    return Sample("True", (Token("True", logprobs["True"], logprobs),))


async def test_explain_evidence_source_reports_items_details_usage_and_request(serve, target, monkeypatch):
    async def call_scorer(query):
        await query.scorer.sample((Turn("user", ("one two three",)),), Sampling(5))
        query.workings["thinker"] = {"visits": 1, "children": []}
        return [Evidence("thinker", "It is Zorb.", answers=("Zorb",)), FACT, MAP]

    install_sources(monkeypatch, thinker=call_scorer)
    proxy = await serve(scorer=ScriptedModel(prefer_images), sources="thinker", rerank="utility", shots=1)
    explanation = (
        await proxy.post(make_chat_request(CAPITAL_QUESTION), "/treeshot/explain?images=full")
    ).json
    assert [(item["number"], item["text"]) for item in explanation["evidence"]] == [
        (1, MAP.text),
        (2, "It is Zorb."),
    ]
    assert explanation["evidence"][0]["images"] == [MAP.images[0].to_data_url()]
    assert explanation["evidence"][0]["citations"] == [
        {"document": "Maps", "page": None, "url": "https://maps.example/q"}
    ]
    assert (explanation["rerank"], explanation["workings"]) == (
        "utility",
        {"thinker": {"visits": 1, "children": []}},
    )
    assert {stage: usage["requests"] for stage, usage in explanation["tokens"].items()} == {
        "thinker": 1,
        "utility": 2,
    }
    assert explanation["tokens"]["thinker"]["prompt_tokens"] == 3
    assert explanation["tokens"].keys() < explanation["seconds"].keys()
    assert (explanation["problem"], target.requests) == (
        {"question": CAPITAL_QUESTION["content"], "choices": [], "system": "", "schema": ""},
        [],
    )
    await proxy.post(make_chat_request(CAPITAL_QUESTION))
    assert target.requests[0].json == explanation["request"]
    truncated_response = await proxy.post(make_chat_request(CAPITAL_QUESTION), "/treeshot/explain")
    assert truncated_response.json["evidence"][0]["images"][0].endswith(" characters)")
