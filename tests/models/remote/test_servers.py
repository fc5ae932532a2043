"""Servers that lack features, fail, or quote the request in their errors."""

import asyncio
import base64
from dataclasses import replace
from functools import partial

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fakes import make_image
from tests.support.harness import wait_until
from tests.support.model_servers import build_error_response, get_post_bodies
from treeshot.errors import BadInput
from treeshot.images import normalise
from treeshot.models.contract import (
    ModelError,
    ModelUnavailable,
    Sampling,
    Unsupported,
    get_next_token_logprobs,
)
from treeshot.models.remote import completions
from treeshot.models.remote.client import build_model_error, format_http_error, get_proxy_url, parse_api_base
from treeshot.types import Turn

PROMPT = (Turn("user", (normalise(make_image()), "What?")),)
ALL_OPTIONS = Sampling(5, n=3, temperature=0.5, top_p=0.9, seed=7, top_logprobs=10)


def set_response(server, response):
    async def handle_request(_, recorded):
        return response(recorded)

    server.handler = handle_request


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        *[(f"http://h:1{end}", "http://h:1/v1") for end in ("", "/", "/v1", "/v1/", "/v1/chat/completions")],
        ("https://h/openai/deployments/gpt", "https://h/openai/deployments/gpt"),
        ("https://h/v1beta/openai/", "https://h/v1beta/openai"),
        ("https://h/openai/v1?api-version=1", "https://h/openai/v1?api-version=1"),
    ],
)
def test_api_base_with_or_without_v1_is_normalised(address, expected):
    assert str(parse_api_base(address)) == expected


@pytest.mark.parametrize("url", ["http://", "http://me:hunter2@h:port"])
def test_api_base_invalid_url_is_rejected_without_password(roles, url):
    with pytest.raises(BadInput, match="needs a host") as raised:
        roles(scorer=url)
    assert "hunter2" not in str(raised.value)


def test_proxy_for_loopback_or_no_proxy_host_returns_none(monkeypatch):
    monkeypatch.setenv("http_proxy", "http://gate.test")
    monkeypatch.setenv("no_proxy", "near.test")
    hosts = "far.test", "near.test", "localhost", "[::1]"
    assert [get_proxy_url(parse_api_base(f"http://{host}")) for host in hosts] == [
        "http://gate.test",
        None,
        None,
        None,
    ]


@pytest.mark.parametrize(
    ("owner", "expected_fields"),
    [
        ("sglang", {"regex": " ?(a|b)"}),
        ("vllm", {"structured_outputs": {"regex": " ?(a|b)"}}),
        ("me", {}),
    ],
)
async def test_sample_regex_uses_server_specific_field(serve, roles, owner, expected_fields):
    server = await serve(owner=owner)
    await roles(scorer=server.url).scorer.sample(PROMPT, Sampling(5, regex="a|b"))
    [body] = get_post_bodies(server)
    assert {name: body[name] for name in ("regex", "structured_outputs") if name in body} == expected_fields


@pytest.mark.parametrize("is_rejected", [False, True])
async def test_sample_json_schema_is_sent_as_response_format_unless_rejected(serve, roles, is_rejected):
    server = await serve(rejects=lambda body: is_rejected and "response_format" in body)
    await roles(scorer=server.url).scorer.sample(PROMPT, Sampling(5, json_schema='{"required": ["a"]}'))
    expected = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"required": ["a"]}}}
    assert get_post_bodies(server)[-1].get("response_format") == (None if is_rejected else expected)


async def test_sample_regex_rejected_retries_without_it(serve, roles):
    server = await serve(owner="vllm", rejects=lambda body: "structured_outputs" in body)
    assert (await roles(scorer=server.url).scorer.sample(PROMPT, Sampling(5, regex="a|b"))).value


async def test_sample_no_model_name_uses_listed_model_only_if_unique(serve, roles):
    single_model_server = await serve(names=["only"])
    multi_model_server = await serve(names=["a", "b"])
    scorer = roles(scorer=single_model_server.url).scorer
    await get_next_token_logprobs(scorer, PROMPT)
    assert get_post_bodies(single_model_server)[0]["model"] == scorer.name == "only"
    with pytest.raises(ModelUnavailable, match=r"lists 2 models.*scorer_model"):
        await get_next_token_logprobs(roles(scorer=multi_model_server.url).scorer, PROMPT)
    await get_next_token_logprobs(roles(scorer=multi_model_server.url, scorer_model="b").scorer, PROMPT)
    assert [body["model"] for body in get_post_bodies(multi_model_server)] == ["b"]


@pytest.mark.parametrize("server_options", [{"ignored_fields": ["n"]}, {"rejects": lambda body: "n" in body}])
async def test_sample_n_unsupported_sends_one_request_per_seed(serve, roles, server_options):
    reply = await roles(scorer=(await serve(**server_options)).url).scorer.sample(PROMPT, ALL_OPTIONS)
    assert [sample.text for sample in reply.value] == ["seed 7", "seed 8", "seed 9"]
    assert reply.usage.requests == 3 and all(sample.tokens for sample in reply.value)


@pytest.mark.parametrize(
    ("rejects", "changed"),
    [
        (lambda body: "logprobs" in body, {"logprobs": None, "top_logprobs": None}),
        (lambda body: body.get("top_logprobs", 0) > 5, {"top_logprobs": 5}),
        (lambda body: "seed" in body, {"seed": None}),
        (lambda body: "top_p" in body and "temperature" in body, {"top_p": None}),
        (lambda body: "max_tokens" in body, {"max_tokens": None, "max_completion_tokens": 5}),
    ],
)
async def test_sample_option_rejected_omits_only_that_option_afterwards(serve, roles, rejects, changed):
    server = await serve(rejects=rejects)
    scorer = roles(scorer=server.url).scorer
    replies = await asyncio.gather(*(scorer.sample(PROMPT, ALL_OPTIONS) for _ in range(4)))
    assert [len(reply.value) for reply in replies] == [3] * 4
    first = get_post_bodies(server)[0]
    server.requests.clear()
    await scorer.sample(PROMPT, ALL_OPTIONS)
    assert get_post_bodies(server) == [
        {name: value for name, value in (first | changed).items() if value is not None}
    ]


async def test_next_token_no_logprobs_raises_unsupported(serve, roles):
    with pytest.raises(Unsupported):
        await get_next_token_logprobs(
            roles(scorer=(await serve(ignored_fields=["top_logprobs"])).url).scorer, PROMPT
        )


async def test_sample_prompt_rejected_probes_once_and_keeps_options(serve, roles):
    server = await serve(rejects=lambda body: "image_url" in str(body))
    scorer = roles(scorer=server.url).scorer
    for _ in range(3):
        with pytest.raises(ModelError, match="HTTP 400"):
            await scorer.sample(PROMPT, ALL_OPTIONS)
    assert len(get_post_bodies(server)) == 4 and get_post_bodies(server)[-1] == get_post_bodies(server)[0]


@pytest.mark.parametrize("through_litellm", [False, True])
@pytest.mark.parametrize("status", [400, 401, 429, 503])
async def test_sample_http_error_is_not_retried_and_omits_secrets(
    serve, roles, provider, status, through_litellm
):
    server = await serve()
    set_response(
        server,
        lambda recorded: build_error_response(
            status, f"sk-open at http://u:hunter2@h cannot do {recorded.body.decode()}"
        ),
    )
    address = provider(server) if through_litellm else server.url
    with pytest.raises(ModelError) as raised:
        await roles(target=address, target_model="m", target_api_key="sk-open").target.sample(
            PROMPT, Sampling(1)
        )
    assert isinstance(raised.value, ModelUnavailable) == (status != 400)
    assert str(status) in str(raised.value)
    assert not any(secret in raised.value.detail for secret in ("sk-open", "hunter2", "iVBOR"))
    assert sum("What?" in str(body) for body in get_post_bodies(server)) == 1


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text(), st.binary(min_size=60, max_size=3000), st.text())
def test_format_http_error_base64_data_returns_short_line_without_it(before, data, after):
    encoded = base64.b64encode(data).decode()
    message = str(format_http_error("scorer", 400, before + encoded + after))
    assert len(message) < 300 and "\n" not in message and encoded[:48] not in message


@pytest.mark.parametrize("body", [b"<html>", b"[]", b'{"choices": [{}]}', b'{"choices": "\xff"}'])
async def test_sample_malformed_response_raises_unavailable(serve, roles, body):
    set_response(server := await serve(), lambda _: web.Response(body=body))
    with pytest.raises(ModelUnavailable, match="does not match its API schema"):
        await roles(target=server.url, target_model="m").target.sample(PROMPT, Sampling(1))


async def test_sample_password_in_url_is_sent_and_redacted_from_errors(serve, roles):
    set_response(server := await serve(), lambda _: build_error_response(500, "hunter2 is wrong"))
    target = roles(target=server.url.replace("//", "//me:hunter2@"), target_model="m").target
    with pytest.raises(ModelUnavailable, match="500") as raised:
        await target.sample(PROMPT, Sampling(1))
    assert raised.value.detail.endswith("500: ... is wrong")
    assert server.requests[0].headers["Authorization"] == "Basic bWU6aHVudGVyMg=="


async def test_sample_unknown_provider_error_lists_valid_formats(roles):
    with pytest.raises(ModelUnavailable, match="not a URL, a LiteLLM provider/model or 'embedded'"):
        await roles(target="localhost:30000").target.sample(PROMPT, Sampling(1))


@pytest.mark.parametrize("through_litellm", [False, True])
async def test_sample_cancelled_closes_connection(serve, roles, provider, through_litellm):
    server = await serve()
    disconnected = asyncio.Event()

    async def block_forever(*_):
        try:
            await asyncio.Future()
        finally:
            disconnected.set()

    server.handler = block_forever
    target = roles(target=provider(server) if through_litellm else server.url, target_model="m").target
    call = asyncio.create_task(target.sample(PROMPT, Sampling(1)))
    await wait_until(lambda: server.requests)
    call.cancel()
    await wait_until(disconnected.is_set)


async def test_logprob_vllm_returns_tokens_after_prompt(serve, roles):
    server = await serve(owner="vllm")
    target = roles(target=server.url).target
    await target.sample(PROMPT, Sampling(1))
    positions = [None, *({str(i): {"logprob": -i, "rank": 1, "decoded_token": "x"}} for i in range(1, 5))]
    scored = {"usage": {"prompt_tokens": 5}, "prompt_logprobs": positions}
    unscored = {"usage": {"prompt_tokens": 3}, "prompt_logprobs": None}
    set_response(
        server, lambda recorded: web.json_response(scored if "prompt_logprobs" in recorded.json else unscored)
    )
    assert (await target.logprob(PROMPT, "Red.")).value == [-3, -4]
    assert get_post_bodies(server)[-1]["messages"][-1] == {"role": "assistant", "content": "Red."}


@pytest.mark.parametrize(
    ("server_text", "expected"),
    [
        (
            "The input (9001 tokens) is longer than the model's context length (8192 tokens).",
            "context length",
        ),
        ("The model `gpt-9` does not exist", "unknown model name"),
        ("At most 1 image(s) may be provided in one request.", "image input"),
        ("Your credit balance is too low", "quota or credit"),
    ],
)
def test_build_model_error_known_cause_uses_fixed_description(server_text, expected):
    model_error = build_model_error("scorer", 400, f"{server_text} Input: private question")
    assert expected in str(model_error)
    assert "private" not in str(model_error)
    assert server_text in model_error.detail


@pytest.mark.parametrize("invalid", [{"temperature": 9}, {"n": 20}, {"top_logprobs": -1}])
async def test_sample_invalid_option_value_keeps_option_for_other_calls(serve, roles, invalid):
    server = await serve(rejects=lambda body: invalid.items() <= body.items())
    scorer = roles(scorer=server.url).scorer
    await scorer.sample(PROMPT, ALL_OPTIONS)
    expected = get_post_bodies(server)[0]
    await scorer.sample(PROMPT, replace(ALL_OPTIONS, **invalid))
    server.requests.clear()
    await scorer.sample(PROMPT, ALL_OPTIONS)
    assert get_post_bodies(server) == [expected]


async def test_sample_rejection_expired_sends_option_again(serve, roles, monkeypatch):
    clock = [0]
    monkeypatch.setattr(completions, "TTLCache", partial(completions.TTLCache, timer=lambda: clock[0]))
    server = await serve(rejects=lambda body: "logprobs" in body and clock[0] == 0)
    scorer = roles(scorer=server.url).scorer
    with pytest.raises(Unsupported):
        await get_next_token_logprobs(scorer, PROMPT)
    clock[0] = completions.CAPABILITY_TTL_SECONDS + 1
    assert (await get_next_token_logprobs(scorer, PROMPT)).value
