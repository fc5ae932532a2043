"""The callback in real LiteLLM gateways: the latest release and the oldest supported one."""

import json
import re
from contextlib import ExitStack
from uuid import uuid4

import pytest
from aiohttp import web

from tests.support import anthropic_api, harness, processes
from tests.support.fakes import make_image
from tests.support.harness import BLUE_IDS, QUESTION, RED_IDS, make_chat_request, make_user_message
from tests.support.links import LOOPBACK_LINKS, serve_once
from treeshot.settings import Settings
from treeshot.store import collections
from treeshot.store.database import Database

TEXT_QUESTION = {"role": "user", "content": "Where?"}
GUARDRAILS = {
    "mask": ("MaskingGuardrail", "pre_call"),
    "block": ("BlockingGuardrail", "pre_call"),
    "moderate": ("BlockingGuardrail", "during_call"),
    "reroute": ("ReroutingGuardrail", "pre_call"),
}


@pytest.fixture(scope="module")
def atlas_collection(colours):
    """A collection whose requests get evidence by default."""
    harness.populate_collection(colours, "atlas")
    with Database(Settings(database=colours)) as database:
        collections.update_defaults(database, "atlas", {"sources": ["facts"]})
        yield
        collections.delete_collection(database, "atlas")


def build_config(target_url, has_guardrails):
    def build_deployment(name, model=None, **parameters):
        connection = {"model": model or f"openai/{name}", "api_base": target_url, "api_key": "k"}
        return {"model_name": name, "litellm_params": connection | parameters}

    config = {
        "model_list": [
            build_deployment("m"),
            build_deployment("fallback"),
            build_deployment("single"),
            build_deployment("linked"),
            build_deployment("claude", "anthropic/claude", api_base=target_url.removesuffix("/v1")),
            build_deployment("vllm", "hosted_vllm/vllm"),
            build_deployment("listed@treeshot:*", "openai/listed"),
            build_deployment("bridged", use_chat_completions_api=True),
            build_deployment("pool", "openai/pool-1", cooldown_time=600),
            build_deployment("pool", "openai/pool-2", cooldown_time=600),
        ],
        "router_settings": {
            "num_retries": 0,
            "fallbacks": [{"m": ["fallback"]}],
            "cooldown_time": 0,
            "allowed_fails": 0,
        },
        "general_settings": {"custom_auth": "tests.support.gateway_keys.authenticate_key"},
        "litellm_settings": {
            "post_call_rules": "tests.support.gateway_keys.accept",
            "callbacks": "treeshot.proxy.gateway.callback",
        },
    }
    if has_guardrails:
        config["model_list"].append(build_deployment("guarded", guardrails=["mask"]))
        config["guardrails"] = [
            {
                "guardrail_name": name,
                "litellm_params": {
                    "guardrail": f"tests.support.gateway_guardrails.{class_name}",
                    "mode": mode,
                },
            }
            for name, (class_name, mode) in GUARDRAILS.items()
        ]
    return config


@pytest.fixture(scope="module", params=processes.GATEWAY_VERSIONS)
def gateways(request, colours, atlas_collection, tmp_path_factory):
    """The target's port, and a gateway without and with guardrails, which change how suffixes are routed."""
    target_port = processes.find_free_port()
    target_url = f"http://127.0.0.1:{target_port}/v1"
    settings = {"database": colours, "rerank": "off", "floor": False, "scorer": target_url}
    settings["gateway_readers"] = json.dumps({"secret": ["team:auditors"]})
    settings["links"] = json.dumps(LOOPBACK_LINKS)
    with ExitStack() as stack:
        servers = {}
        for has_guardrails in False, True:
            config = build_config(target_url, has_guardrails)
            directory = tmp_path_factory.mktemp("gateway")
            servers[has_guardrails] = stack.enter_context(
                processes.run_gateway(directory, config, request.param, **settings)
            )
        for server in servers.values():
            server.wait_until_ready("/health/liveliness")
        yield target_port, servers


@pytest.fixture
async def target(gateways):
    async with harness.run_upstream(port=gateways[0]) as server:
        yield server


@pytest.fixture
async def post(gateways, target):
    """Send a request. Each test is a separate end user, so learned limits do not carry over between tests."""
    user = uuid4().hex
    async with harness.create_client_session() as session:

        async def send_request(body=None, key="sk-admin", **options):
            target.requests.clear()
            body = (body or make_chat_request()) | {"user": user}
            server = gateways[1]["guardrails" in body or body["model"] == "guarded"]
            path = "/v1/responses" if "input" in body else "/v1/chat/completions"
            headers = {"Authorization": f"Bearer {key}"}
            response = await harness.ProxyClient(server.url, session).post(body, path, headers, **options)
            response.sent = [recorded.json for recorded in target.requests if recorded.body]
            response.calls = [(sent["model"], len(get_prompt(sent))) for sent in response.sent]
            return response

        yield send_request


def get_prompt(body):
    return body.get("messages") or body["input"]


def build_responses_request(model="m", **fields):
    content = [
        {"type": "input_image", "image_url": harness.make_data_url(make_image())},
        {"type": "input_text", "text": QUESTION},
    ]
    return {"model": model, "input": [{"role": "user", "content": content}], **fields}


def has_shot_images(request):
    return request.body.count(b"data:image") > 1


def fail_when(target, condition, status=400, message="failed", headers=None):
    """Make `target` fail each request that meets `condition`. Status 200 sends the error as a stream event."""

    async def handle_request(request, recorded):
        if condition(recorded) and status == 200:
            event = harness.encode_sse({"error": {"message": message, "code": 400}})
            return web.Response(body=event, content_type="text/event-stream")
        if condition(recorded):
            return web.json_response({"error": {"message": message}}, status=status, headers=headers)
        if recorded.json.get("stream") and "input" in recorded.json:
            delta = {"item_id": "msg_1", "output_index": 0, "content_index": 0, "delta": "ok"}
            events = harness.encode_sse(
                {"type": "response.output_text.delta", **delta},
                {"type": "response.completed", "response": harness.RESPONSE},
            )
            return web.Response(body=events, content_type="text/event-stream")
        return await harness.handle_default(request, recorded)

    target.handler = handle_request


def read_stream_text(response):
    lines = response.body.splitlines()
    events = [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {")]
    texts = [event["delta"] for event in events if event.get("type") == "response.output_text.delta"]
    texts += [choice["delta"].get("content") or "" for event in events for choice in event.get("choices", ())]
    return "".join(texts)


def test_gateway_environment_missing_names_install_command(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"\./run test"):
        processes.run_gateway(tmp_path, {}, "missing")


async def test_callback_image_request_matches_proxy(post, serve, target):
    request = make_chat_request({"role": "system", "content": "Be exact."}, make_user_message("blue"))
    await (await serve()).post(request)
    expected = target.requests[-1].json["messages"]
    for stream in False, True:
        response = await post(request | {"stream": stream})
        assert (response.status, response.example_ids, response.fallback) == (200, BLUE_IDS, "")
        assert "inject;dur=" in response.headers["server-timing"]
        assert [sent["messages"] for sent in response.sent] == [expected]
    assert read_stream_text(response) == "ok"


async def test_options_in_header_or_suffix_are_applied(post):
    assert (await post(shots=1)).example_ids == ["red-0"]
    assert (await post(shots=0)).sent[0]["messages"] == make_chat_request()["messages"]
    response = await post(make_chat_request(model="m@treeshot:shots=2"))
    assert (response.example_ids, response.sent[0]["model"]) == (RED_IDS[:2], "m")
    response = await post(make_chat_request(model="listed@treeshot:shots=1"), key="sk-plain")
    assert (response.example_ids, response.sent[0]["model"]) == (RED_IDS[:1], "listed")


async def test_suffix_on_unlisted_model_bypasses_no_limit_or_guardrail(post):
    response = await post(make_chat_request(model="single@treeshot:shots=1"), key="sk-plain")
    assert (response.status, response.sent) == (400, [])
    response = await post(make_chat_request(model="guarded@treeshot:shots=1", guardrails=[]))
    assert (response.status, response.sent) == (400, [])


async def test_key_without_grant_cannot_read_collection(post):
    assert (await post(key="sk-team", collection="secret")).example_ids == ["secret-0"]
    assert (await post(key="sk-plain")).example_ids == RED_IDS
    response = await post(key="sk-plain", collection="secret")
    assert (response.status, response.example_ids) == (200, [])
    assert "may not read" in response.fallback
    assert response.sent[0]["messages"] == make_chat_request()["messages"]


async def test_callback_augmentation_error_sends_original(post):
    corrupt = make_chat_request(make_user_message(url=harness.make_data_url(b"not an image")))
    for request, options in (
        (make_chat_request(), {"rerank": "best"}),
        (make_chat_request(), {"collection": "none"}),
        (corrupt, {}),
    ):
        response = await post(request, **options)
        assert (response.status, response.example_ids, bool(response.fallback)) == (200, [], True)
        assert [sent["messages"] for sent in response.sent] == [request["messages"]]


@pytest.mark.parametrize(("model", "field"), [("m", "input"), ("bridged", "messages")])
async def test_callback_responses_request_gets_shots_once(post, model, field):
    response = await post(build_responses_request(model))
    assert (response.status, response.example_ids) == (200, RED_IDS)
    assert len(response.sent[0][field]) == 7


@pytest.mark.parametrize("stream", [False, True])
async def test_callback_text_request_gets_evidence_and_citations(post, stream):
    request = make_chat_request(TEXT_QUESTION, stream=stream)
    await post()  # waits until start-up has loaded the collection defaults
    assert (await post(request)).sent[0]["messages"] == request["messages"]
    response = await post(request, collection="atlas")
    [[message]] = [sent["messages"] for sent in response.sent]
    assert [part["type"] for part in message["content"]] == ["text", "image_url", "text", "text"]
    assert "> Zorb is the capital" in message["content"][0]["text"]
    first, second = json.loads(response.headers["x-treeshot-citations"])
    assert (first["document"], first["page"], second["url"]) == ("atlas.pdf", 7, "https://maps.example/q")
    response = await post({"model": "m", "input": "Where?"}, sources="facts")
    assert response.sent[0]["input"][0]["content"][-1] == {"type": "input_text", "text": "Where?"}


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "At most 1 image(s) may be provided"),
        (400, "This model's maximum context length is 9"),
        (429, "Request too large"),
        *((status, "failed") for status in (402, 403, 413, 500, 503)),
    ],
)
async def test_retry_rejected_prompt_sends_original_to_same_model(post, target, status, message):
    fail_when(target, has_shot_images, status, message)
    for stream in False, True:
        response = await post(make_chat_request(stream=stream))
        assert (response.status, response.example_ids, response.calls) == (200, [], [("m", 7), ("m", 1)])
        assert "sent the original" in response.fallback
        assert response.sent[1]["messages"] == make_chat_request()["messages"]


@pytest.mark.parametrize("fields", [{"disable_fallbacks": True}, {"model": "single"}])
async def test_retry_without_router_fallbacks_sends_original(post, target, fields):
    fail_when(target, has_shot_images)
    for request in make_chat_request(**fields), build_responses_request(**fields):
        response = await post(request)
        assert (response.status, response.calls) == (200, [(request["model"], 7), (request["model"], 1)])


@pytest.mark.parametrize("status", [400, 200])
@pytest.mark.parametrize(
    "body",
    [
        make_chat_request(),
        make_chat_request(model="vllm"),
        build_responses_request(),
        build_responses_request("bridged"),
    ],
    ids=["chat", "vllm", "responses", "bridged"],
)
async def test_retry_rejected_stream_relays_whole_second_stream(post, target, body, status):
    fail_when(target, has_shot_images, status)
    response = await post(body | {"stream": True})
    assert (response.status, response.calls) == (200, [(body["model"], 7), (body["model"], 1)])
    assert (read_stream_text(response), response.example_ids) == ("ok", [])


async def test_retry_responses_stream_failing_after_created_sends_original(post, target):
    created = {
        "type": "response.created",
        "response": harness.RESPONSE | {"status": "in_progress", "output": []},
    }
    failed = {"type": "response.failed", "response": harness.RESPONSE | {"status": "failed", "output": []}}
    completed = {"type": "response.completed", "response": harness.RESPONSE}

    async def handle_request(request, recorded):
        events = harness.encode_sse(created, failed if has_shot_images(recorded) else completed)
        return web.Response(body=events, content_type="text/event-stream")

    target.handler = handle_request
    response = await post(build_responses_request(stream=True))
    assert response.calls == [("m", 7), ("m", 1)]
    assert re.findall(rb'"type": ?"response\.(\w+)"', response.body) == [b"created", b"completed"]


async def test_retry_stream_error_on_original_reaches_router(post, target):
    fail_when(target, lambda recorded: True, 200, "invalid temperature")
    response = await post(make_chat_request(model="single", stream=True))
    assert response.calls == [("single", 7), ("single", 1)]
    assert b"invalid temperature" in response.body


async def test_retry_rejected_prompt_starts_no_cooldown(post, target):
    fail_when(target, has_shot_images, 500)
    for key in "sk-admin", "sk-team", "sk-plain":  # one more request than the pool has deployments
        response = await post(make_chat_request(model="pool"), key=key)
        [(deployment, _), retry] = response.calls
        assert (response.status, retry) == (200, (deployment, 1))


@pytest.mark.parametrize(("status", "message"), [(429, "Request too large for images"), (503, "failed")])
@pytest.mark.parametrize(
    "body",
    [
        make_chat_request(model="single"),
        make_chat_request(model="vllm", stream=True),
        build_responses_request("single"),
    ],
    ids=["chat", "vllm", "responses"],
)
async def test_retry_error_with_retry_after_is_relayed(post, target, body, status, message):
    fail_when(target, has_shot_images, status, message, {"Retry-After": "30"})
    response = await post(body)
    assert (response.status, response.calls) == (status, [(body["model"], 7)])


async def test_retry_unavailable_deployment_gets_one_call_until_recovery(post, target):
    request = make_chat_request(model="single")
    fail_when(target, lambda recorded: True, 503)
    responses = [await post(request) for _ in range(4)]
    assert [(response.status, len(response.sent)) for response in responses] == [(503, 2)] * 2 + [
        (503, 1)
    ] * 2
    target.handler = harness.handle_default
    assert [(await post(request)).example_ids for _ in range(2)] == [[], RED_IDS]


async def test_learned_limit_applies_only_to_same_key(post, target):
    fail_when(target, has_shot_images)
    responses = [await post(make_chat_request(stream=index % 2 == 1)) for index in range(5)]
    assert [(len(response.sent), response.example_ids) for response in responses] == [(2, [])] * 4 + [
        (1, RED_IDS)
    ]
    target.handler = harness.handle_default
    assert str((await post()).sent).count("data:image") == 1
    assert str((await post(key="sk-plain")).sent).count("data:image") == 4


@pytest.mark.parametrize("status", [400, 503])
async def test_router_fallback_after_original_fails_gets_shots(post, target, status):
    fail_when(target, lambda recorded: recorded.json["model"] == "m", status)
    response = await post()
    assert (response.status, response.example_ids) == (200, RED_IDS)
    assert response.calls == [("m", 7), ("m", 1), ("fallback", 7)]


async def test_router_fallback_with_own_messages_keeps_them(post, target):
    fail_when(target, lambda recorded: recorded.json["model"] == "single", 503)
    messages = [{"role": "user", "content": "Apologise."}]
    response = await post(
        make_chat_request(model="single", fallbacks=[{"model": "fallback", "messages": messages}])
    )
    assert (response.status, response.sent[-1]["messages"], response.example_ids) == (200, messages, [])


@pytest.mark.parametrize(("rejected", "call_count"), [(b"Quoted", 3), (b"data:image", 2)])
async def test_retry_rejected_evidence_drops_images_then_text(post, target, rejected, call_count):
    fail_when(target, lambda recorded: rejected in recorded.body)
    response = await post(make_chat_request(TEXT_QUESTION), sources="facts")
    assert (response.status, len(response.sent)) == (200, call_count)
    assert ("x-treeshot-citations" in response.headers) == (call_count == 2)
    assert response.sent[1]["messages"][0]["content"].endswith("> A map of Quux.\n\nQuestion:\nWhere?")


@pytest.mark.parametrize("fields", [{"guardrails": ["mask"]}, {"model": "guarded"}], ids=["request", "model"])
@pytest.mark.parametrize("build_request", [make_chat_request, build_responses_request])
async def test_guardrail_masks_shots_and_evidence(post, build_request, fields):
    unmasked = await post(build_request(guardrails=[]), sources="examples,facts")
    response = await post(build_request(**fields), sources="examples,facts")
    assert (response.status, response.example_ids, response.fallback) == (200, RED_IDS, "")
    expected = json.dumps(get_prompt(unmasked.sent[0]))
    for word in "scarlet", "Zorb":
        assert word in expected
        expected = expected.replace(word, "[MASKED]")
    assert [get_prompt(sent) for sent in response.sent] == [json.loads(expected)]


async def test_guardrail_masks_smaller_prompt_after_rejection(post, target):
    fail_when(target, lambda recorded: b"data:image" in recorded.body)
    response = await post(make_chat_request(TEXT_QUESTION, guardrails=["mask"]), sources="facts")
    assert (response.status, len(response.sent)) == (200, 2)
    assert "> [MASKED] is the capital" in response.sent[1]["messages"][0]["content"]


async def test_guardrail_masks_client_text_once_before_treeshot_reads_it(post):
    response = await post(
        make_chat_request({"role": "user", "content": "Find Alice!"}, guardrails=["mask"]), sources="echo"
    )
    content = response.sent[0]["messages"][0]["content"]
    assert content.endswith("\nFind [MASKED]!!")
    assert "]DEKSAM[" in content
    assert "ecilA" not in content


@pytest.mark.parametrize("guardrail", ["block", "moderate"])
@pytest.mark.parametrize("sources", ["examples", "facts"])
async def test_guardrail_blocking_additions_sends_original(post, guardrail, sources):
    fields = {"guardrails": [guardrail]}
    for request in (
        make_chat_request(**fields),
        make_chat_request(stream=True, **fields),
        build_responses_request(**fields),
    ):
        response = await post(request, sources=sources)
        assert (response.status, response.example_ids) == (200, [])
        assert [get_prompt(sent) for sent in response.sent] == [get_prompt(request)]
        assert response.fallback == "guardrail: blocked the additions (HTTPException), sent the original"
        assert "x-treeshot-citations" not in response.headers


async def test_guardrail_rerouting_additions_sends_original_to_same_model(post):
    response = await post(make_chat_request(guardrails=["reroute"]))
    assert (response.status, response.calls) == (200, [("m", 1)])
    assert response.fallback.startswith("guardrail: rerouted")


async def test_guardrail_blocking_client_text_fails_request(post):
    response = await post(make_chat_request(make_user_message(text="Is it scarlet?"), guardrails=["block"]))
    assert (response.status, response.sent) == (400, [])


async def test_single_use_link_is_inlined_for_retry_and_fallback_model(post, target):
    """It has its own deployment, because other tests leave theirs in a cooldown."""
    fail_when(target, lambda recorded: recorded.json["model"] == "linked")
    async with serve_once(make_image()) as url:
        response = await post(
            make_chat_request(make_user_message(url=url), model="linked", fallbacks=["fallback"])
        )
    assert (response.status, response.calls) == (200, [("linked", 7), ("linked", 1), ("fallback", 7)])
    assert [sent["messages"][-1] for sent in response.sent] == [make_user_message()] * 3


async def test_callback_anthropic_request_is_augmented_and_retried(gateways, target):
    request = anthropic_api.make_request(model="claude", metadata={"user_id": uuid4().hex})
    target.handler = anthropic_api.handle_messages
    async with anthropic_api.create_client(gateways[1][False], "sk-admin") as client:
        response = await client.messages.with_raw_response.create(**request)
        assert sorted(response.headers["x-treeshot-examples"].split(",")) == RED_IDS
        assert int(response.headers["x-treeshot-added-tokens"]) > 0
        assert len(target.requests[-1].json["messages"]) == 7

        target.requests.clear()
        await client.messages.create(**request | {"model": "bridged"})
        assert [recorded.body.count(b"data:image") for recorded in target.requests] == [4]

        target.requests.clear()
        target.handler = anthropic_api.reject_shots
        async with client.messages.stream(**request) as stream:
            assert await stream.get_final_text() == "ok"
            assert stream.response.headers["x-treeshot-added-tokens"] == "0"
        assert [len(recorded.json["messages"]) for recorded in target.requests] == [7, 1]


async def test_guardrail_anthropic_additions_are_masked(gateways, target):
    target.handler = anthropic_api.handle_messages
    async with anthropic_api.create_client(gateways[1][True], "sk-admin") as client:
        await client.messages.create(
            **anthropic_api.make_request(model="claude"),
            extra_body={"guardrails": ["mask"]},
            extra_headers={"x-treeshot-sources": "examples,facts"},
        )
    body = target.requests[-1].body
    assert (b"scarlet" in body, b"Zorb" in body, b"[MASKED] is the capital" in body) == (False, False, True)
    assert len(target.requests[-1].json["messages"]) == 7
