import asyncio
import base64
import re
from email.utils import formatdate
from urllib.parse import parse_qs

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import harness
from tests.support.documents import make_photo
from tests.support.fakes import ColourEncoder
from tests.support.pipeline import run_pipeline
from treeshot.errors import BadInput
from treeshot.evidence import Citation
from treeshot.images import normalise
from treeshot.pipeline import RequestOptions
from treeshot.plugins.sources.web.source import MAX_QUERY_CHARACTERS, build_search_query
from treeshot.prompts.question_parser import build_question
from treeshot.runtime import Runtime
from treeshot.settings import Settings, load_settings
from treeshot.store import collections
from treeshot.types import Problem

QUESTION = "Who built the Tay Bridge?"
LINK = "https://example.com/tay"
ORGANIC_RESULTS = {"organic": [{"title": "Tay Bridge", "link": LINK, "snippet": "By Bouch.", "position": 1}]}
PERMISSION = {"allowed_sources": ["web"]}
EMPTY_RESULTS = {"query": "q", "results": [], "answers": [], "infoboxes": [], "unresponsive_engines": []}


def create_response(body, status=200, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    if isinstance(body, str):
        return web.Response(text=body, status=status, headers=headers)
    return web.json_response(body, status=status, headers=headers)


@pytest.fixture
async def service():
    """A search server that sends its `responses` in order, and then hangs."""

    async def handle_request(_request, _record):
        return server.responses.pop(0) if server.responses else await asyncio.sleep(600)

    async with harness.run_upstream() as server:
        server.handler = handle_request
        server.responses = []
        yield server


@pytest.fixture
async def run_search(service, database_url, sql):
    sql("INSERT INTO treeshot.collections VALUES ('default')")
    runtimes = {}
    services = {
        "serper": {"serper_api_key": "secret-key\n", "serper_url": f"{service.url}/search"},
        "searxng": {"searxng_url": service.url.replace("//", "//me:secret@") + "/searx/"},
        "none": {"serper_url": f"{service.url}/search"},
    }

    async def run_search(name, *responses, question=QUESTION, permission=PERMISSION, **overrides):
        service.responses += responses
        if name not in runtimes:
            runtime_settings = Settings(database=database_url, web=services[name] | overrides, **permission)
            runtimes[name] = Runtime(runtime_settings, encoder=ColourEncoder())
        problem = Problem(question, (normalise(make_photo()),))
        return await run_pipeline(runtimes[name], build_question(problem), RequestOptions(sources=("web",)))

    yield run_search
    for runtime in runtimes.values():
        await runtime.__aexit__()


async def test_web_source_unconfigured_sends_nothing(run_search, service):
    [fallback] = (await run_search("none", create_response(ORGANIC_RESULTS))).trace.messages
    assert fallback == "web: it is off until the operator sets web.serper_api_key or web.searxng_url"
    assert service.requests == []


@pytest.mark.parametrize("permission", [{}, {"allowed_sources": ["hmrag"], "sources": ["vector"]}])
async def test_web_configured_but_not_listed_sends_nothing(run_search, service, permission):
    [fallback] = (
        await run_search("searxng", create_response(EMPTY_RESULTS), permission=permission)
    ).trace.messages
    assert "until the operator lists web in allowed_sources" in fallback
    assert service.requests == []


async def test_web_listed_in_sources_is_searched(run_search):
    assert (
        await run_search("serper", create_response(ORGANIC_RESULTS), permission={"sources": "examples,web"})
    ).evidence


async def test_web_listed_in_collection_defaults_is_searched(run_search, database):
    collections.set_defaults(database, "default", {"sources": "vector,web"})
    assert (await run_search("serper", create_response(ORGANIC_RESULTS), permission={})).evidence


def test_web_settings_two_services_are_rejected_without_leaking_secrets(monkeypatch):
    monkeypatch.setenv("TREESHOT_WEB__SERPER_API_KEY", "secret")
    assert "secret" not in repr(load_settings())
    monkeypatch.setenv("TREESHOT_WEB__SEARXNG_URL", "http://me:secret@localhost")
    with pytest.raises(BadInput, match="not both") as error:
        load_settings()
    assert "secret" not in str(error.value)


async def test_web_source_serper_receives_only_text_and_returns_cited_snippets(run_search, service):
    body = {
        "answerBox": {"title": "Opened", "answer": 1878},
        "knowledgeGraph": {"title": "Tay", "description": "A bridge.", "descriptionLink": f"{LINK}/wiki"},
        "organic": [
            {"title": "No snippet", "link": LINK},
            *ORGANIC_RESULTS["organic"] * 2,
            {"title": "Not a page", "link": "mailto:a@example.com", "snippet": "Write\nto us."},
            {"title": "Too many", "link": LINK, "snippet": "More."},
        ],
    }
    evidence = (await run_search("serper", create_response(body), results=4, language="en")).evidence
    [request] = service.requests
    assert (request.request_line, request.headers["X-API-KEY"]) == ("POST /search", "secret-key")
    assert request.json == {"q": QUESTION, "hl": "en"}
    assert [(item.text, *item.citations) for item in evidence] == [
        ("Opened\n1878", Citation("Opened")),
        ("Tay\nA bridge.", Citation("Tay", url=f"{LINK}/wiki")),
        ("Tay Bridge\nBy Bouch.", Citation("Tay Bridge", url=LINK)),
        ("Not a page\nWrite to us.", Citation("Not a page")),
    ]


async def test_web_source_searxng_unresponsive_engine_returns_other_results(run_search, service):
    body = EMPTY_RESULTS | {
        "results": [
            {"url": LINK, "title": "泰桥", "content": "鲍奇设计。", "publishedDate": None, "score": 1.0}
        ],
        "answers": [{"answer": "Your IP is 127.0.0.1"}],
        "unresponsive_engines": [["brave", "timeout"]],
    }
    selection = await run_search("searxng", create_response(body), question="谁设计了泰桥？ a&b=c")
    [request] = service.requests
    assert request.request_line == "POST /searx/search"
    assert request.headers["Authorization"] == f"Basic {base64.b64encode(b'me:secret').decode()}"
    assert parse_qs(request.body.decode()) == {"q": ["谁设计了泰桥？ a&b=c"], "format": ["json"]}
    assert ([item.text for item in selection.evidence], selection.trace.messages) == (
        ["泰桥\n鲍奇设计。"],
        [],
    )
    assert selection.source_details["web"]["unresponsive"] == ["brave: timeout"]


@pytest.mark.parametrize(
    ("name", "status", "body", "cause"),
    [
        ("serper", 200, {"searchParameters": {}, "organic": [], "credits": 1}, "no evidence found"),
        ("serper", 403, {"message": "Unauthorized.", "statusCode": 403}, "rejected the API key"),
        ("serper", 400, {"message": "Not enough credits", "statusCode": 400}, "no credits left"),
        ("serper", 400, {"message": "Query pattern not allowed for free accounts."}, "HTTP 400"),
        ("serper", 500, "secret-key broke it", "HTTP 500"),
        ("serper", 200, "x" * (5 << 20), "over 4 MB"),
        ("serper", 307, "", "HTTP 307"),
        ("searxng", 200, EMPTY_RESULTS, "no evidence found"),
        (
            "searxng",
            200,
            EMPTY_RESULTS | {"unresponsive_engines": [["google", "CAPTCHA"]]},
            "google: CAPTCHA",
        ),
        ("searxng", 403, "<h1>Forbidden</h1>", "add json to search.formats"),
        ("searxng", 500, {"error": "search error"}, "HTTP 500"),
        ("searxng", 200, "<h1>Sign in</h1>", "not its JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_web_source_empty_or_failed_response_is_reported_without_retry(
    run_search, service, name, status, body, cause
):
    selection = await run_search(name, create_response(body, status, Location=f"{service.url}/elsewhere"))
    [fallback] = selection.trace.messages
    assert cause in fallback
    assert "secret" not in fallback
    assert (list(selection.evidence), len(service.requests)) == ([], 1)


@pytest.mark.parametrize("retry_after", ["0.01", formatdate(0, usegmt=True)])
async def test_web_source_short_retry_after_retries_once(run_search, service, retry_after):
    assert (
        await run_search(
            "serper", create_response({}, 429, Retry_After=retry_after), create_response(ORGANIC_RESULTS)
        )
    ).evidence
    selection = await run_search(
        "serper", *(create_response({}, 429, Retry_After=retry_after) for _ in range(3))
    )
    assert (selection.trace.messages, len(service.requests)) == (
        ["web: Serper answered HTTP 429: its rate limit is reached"],
        4,
    )


async def test_web_source_long_retry_after_suspends_later_requests(run_search, service):
    await run_search("searxng", create_response("Too Many Requests", 429, Retry_After="600"))
    [fallback] = (await run_search("searxng", create_response(EMPTY_RESULTS))).trace.messages
    assert re.search(r"pass_ip.*not asked for another \d+ s", fallback)
    assert len(service.requests) == 1


async def test_web_source_unresponsive_service_times_out(run_search):
    assert (await run_search("serper", timeout_ms=50)).trace.messages == [
        "web: Serper did not answer in time"
    ]


async def test_web_source_question_without_words_is_not_sent(run_search, service):
    assert (await run_search("serper", question=" ?! ")).trace.messages == ["retrieve: no evidence found"]
    assert service.requests == []


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ('!!g :fr site:example.com "exact" -not a OR b', "g fr site example.com exact not a or b"),
        ("Is -40 <3 at 10:30 in Stoke-on-Trent?", "Is −40 < 3 at 10:30 in Stoke-on-Trent?"),
    ],
)
def test_search_query_operators_become_plain_text(question, expected):
    assert build_search_query(question) == expected


def test_search_query_long_text_keeps_question():
    query = build_search_query("Some history. " * 500 + QUESTION + " Be brief." * 500)
    assert query.endswith(QUESTION)
    assert len(query) <= MAX_QUERY_CHARACTERS


@settings(derandomize=True, deadline=None, database=None, max_examples=500)
@given(st.text('!:?<-"(3a \n\0', max_size=12))
def test_search_query_any_input_contains_no_operators(question):
    assert not re.search(r'(?:^| )(?:[!:?-]|<\d)|["\n\0]|a:\S', build_search_query(question))
