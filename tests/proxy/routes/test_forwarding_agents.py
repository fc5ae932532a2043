"""Tool results, tool-call shots, cache breakpoints, `detail` and the added-token estimate, in each API."""

import io
import json
import random

import PIL.Image
import pytest

from tests.support import anthropic_api
from tests.support.anthropic_api import make_image_block, make_request, make_text_block
from tests.support.fakes import make_image
from tests.support.harness import (
    BLUE_IDS,
    QUESTION,
    RED_IDS,
    make_chat_request,
    make_data_url,
    make_image_part,
    make_user_message,
)
from tests.support.sources import FACT, MAP, install_sources, make_constant_source
from treeshot.augmentation.content_parts import InlineImage, inline_links

BREAKPOINT = {"cache_control": {"type": "ephemeral"}}
USER_QUESTION = {"role": "user", "content": QUESTION}
BLUE_URL = make_data_url(make_image("blue"))
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"type": "string", "enum": ["scarlet", "navy"]}},
    "required": ["colour"],
}
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "anthropic": "/v1/messages"}


def make_screenshot_exchange(kind, url=BLUE_URL):
    match kind:
        case "chat":
            call = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
            result = {"role": "tool", "tool_call_id": "c1", "content": [make_image_part(url)]}
            return [{"role": "assistant", "tool_calls": [call]}, result]
        case "function_call" | "computer_call":
            screenshot = {"type": "computer_screenshot", "image_url": url}
            output = screenshot if kind == "computer_call" else [{"type": "input_image", "image_url": url}]
            return [
                {"type": kind, "call_id": "c1"},
                {"type": f"{kind}_output", "call_id": "c1", "output": output},
            ]
    return make_anthropic_exchange(make_image_block(make_image("blue")))


def make_anthropic_exchange(image_block, *later_blocks, **result_fields):
    call = {"type": "tool_use", "id": "c1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [image_block], **result_fields}
    return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result, *later_blocks]}]


@pytest.fixture
def send(proxy, target, monkeypatch):
    """Post a request, and return the response with the conversation that the target accepted as `sent`."""
    install_sources(monkeypatch, facts=make_constant_source(FACT, MAP))
    target.handler = anthropic_api.handle_messages

    async def send_request(api_format, messages, fields=(), **options):
        field = "input" if api_format == "responses" else "messages"
        response = await proxy.post(
            {"model": "m", field: messages, **dict(fields)}, PATHS[api_format], **options
        )
        assert (response.status, response.fallback) == (200, "")
        response.sent = target.requests[-1].json[field]
        return response

    return send_request


@pytest.mark.parametrize(
    ("api_format", "kind"),
    [
        ("chat", "chat"),
        ("responses", "function_call"),
        ("responses", "computer_call"),
        ("anthropic", "anthropic"),
    ],
)
async def test_tool_result_screenshot_gets_shots_before_the_conversation(send, api_format, kind):
    messages = [USER_QUESTION, *make_screenshot_exchange(kind)]
    only_tool = {"tools": [{"name": "look", "parameters": {"type": "object"}}]}
    response = await send(api_format, messages, only_tool)
    assert (response.example_ids, response.sent[-3:]) == (BLUE_IDS, messages)
    assert '"look"' not in json.dumps(response.sent[:-3])


async def test_tool_result_screenshot_replaces_an_earlier_user_image(send):
    response = await send("chat", [make_user_message("red"), *make_screenshot_exchange("chat")])
    assert response.example_ids == BLUE_IDS


async def test_tool_result_large_escaped_screenshot_is_located(proxy, target):
    noise = random.Random(0).randbytes(400 * 400)
    buffer = io.BytesIO()
    channels = [PIL.Image.frombytes("L", (400, 400), noise).point(lambda value: value // 16)] * 2
    PIL.Image.merge("RGB", [*channels, PIL.Image.new("L", (400, 400), 255)]).save(buffer, "PNG")
    assert buffer.tell() > 64 * 1024
    request = make_request(USER_QUESTION, *make_anthropic_exchange(make_image_block(buffer.getvalue())))
    response = await proxy.post(json.dumps(request).replace("/", "\\/").encode(), "/v1/messages")
    assert response.example_ids == BLUE_IDS


async def test_tool_result_with_breakpoint_gets_additions_after_it(send):
    messages = [USER_QUESTION, *make_anthropic_exchange(make_image_block(), **BREAKPOINT)]
    response = await send("anthropic", messages, sources="examples,facts")
    result, *added_blocks = response.sent[2]["content"]
    assert (response.example_ids, response.sent[:2], [result]) == (
        RED_IDS,
        messages[:2],
        messages[2]["content"],
    )
    added_text = json.dumps(added_blocks)
    assert added_text.index("scarlet") < added_text.index("Zorb")
    assert added_blocks[-1]["text"].endswith(QUESTION)


async def test_tool_result_followed_by_text_keeps_the_result_first(send):
    exchange = make_anthropic_exchange(make_image_block(), make_text_block())
    response = await send(
        "anthropic", [{"role": "user", "content": "Look."}, *exchange], sources="examples,facts"
    )
    result, evidence, *_, question = response.sent[-1]["content"]
    assert (response.example_ids, [result, question]) == (RED_IDS, exchange[1]["content"])
    assert "Zorb" in evidence["text"]


async def test_tool_result_in_cached_chat_gets_one_user_message_after_all_results(send):
    messages = [USER_QUESTION | BREAKPOINT, *make_screenshot_exchange("chat")]
    messages.append({"role": "tool", "tool_call_id": "c2", "content": "42"})
    response = await send("chat", messages, sources="examples,facts")
    *prefix, added_message = response.sent
    assert (response.example_ids, prefix, added_message["role"]) == (BLUE_IDS, messages, "user")


@pytest.mark.parametrize(
    ("api_format", "marker"),
    [("anthropic", BREAKPOINT), ("chat", {"prompt_cache_breakpoint": {"mode": "explicit"}})],
)
async def test_breakpoint_in_history_keeps_the_prefix_and_shots_stay_when_it_moves(send, api_format, marker):
    def make_history(**fields):
        return [
            {"role": "user", "content": [make_text_block("A long manual.", **fields)]},
            {"role": "assistant", "content": "Read."},
        ]

    question = {"role": "user", "content": [make_image_block(), make_text_block()]}
    first = await send(api_format, [*make_history(**marker), question])
    assert (first.example_ids, first.sent[:2], first.sent[-1]) == (RED_IDS, make_history(**marker), question)
    follow_up = [
        {"role": "assistant", "content": "scarlet"},
        {"role": "user", "content": [make_text_block(**marker)]},
    ]
    second = await send(api_format, [*make_history(), question, *follow_up])
    assert second.sent == make_history() + first.sent[2:] + follow_up


async def test_breakpoint_inside_question_message_precedes_additions(send):
    blocks = [make_text_block(**BREAKPOINT), make_image_block() | BREAKPOINT]
    response = await send("anthropic", [{"role": "user", "content": blocks}], sources="examples,facts")
    [message] = response.sent
    assert (response.example_ids, [message["content"][0], message["content"][-1]]) == (RED_IDS, blocks)
    assert "scarlet" in json.dumps(message["content"][1:-1])


@pytest.mark.parametrize("api_format", ["chat", "responses"])
async def test_detail_of_query_image_is_copied_to_added_images(send, api_format):
    image = {"type": "image_url", "image_url": {"url": BLUE_URL, "detail": "low"}}
    if api_format == "responses":
        image = {"type": "input_image", "image_url": BLUE_URL, "detail": "low"}
    messages = [{"role": "user", "content": [image, make_text_block()]}]
    sent = json.dumps((await send(api_format, messages, sources="examples,facts")).sent)
    assert sent.count('"detail": "low"') == sent.count("data:image") == 5


async def test_forced_tool_shots_are_calls_with_results(send):
    arguments = {"colour": "scarlet"}
    definition = {"name": "record", "parameters": SCHEMA}
    fields = {"tools": [{"type": "function", "function": definition}], "tool_choice": "required"}
    sent = (await send("chat", [make_user_message()], fields)).sent
    assert [message["role"] for message in sent] == ["user", "assistant", "tool", "assistant"] * 3 + ["user"]
    calls = [message["tool_calls"][0] for message in sent[1::4]]
    assert [json.loads(call["function"]["arguments"]) for call in calls] == [arguments] * 3
    assert [call["id"] for call in calls] == [message["tool_call_id"] for message in sent[2::4]]
    assert len({call["id"] for call in calls}) == 3
    assert (await send("chat", [make_user_message()], fields)).sent == sent

    sent = (
        await send("responses", [make_user_message()], {"tools": [{"type": "function", **definition}]})
    ).sent
    assert [item.get("type") for item in sent[:3]] == [None, "function_call", "function_call_output"]
    assert (sent[1]["call_id"], json.loads(sent[1]["arguments"])) == (sent[2]["call_id"], arguments)

    fields = {"tools": [{"name": "record", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}}
    sent = (await send("anthropic", make_request()["messages"], fields)).sent
    assert [message["content"][0]["input"] for message in sent[1::4]] == [arguments] * 3


async def test_added_tokens_header_and_metric_count_the_additions(proxy):
    responses = [await proxy.post(shots=count) for count in (0, 1, 3)]
    responses.append(await proxy.post(make_chat_request(USER_QUESTION)))
    no_shots, one_shot, three_shots, text_only = (
        int(response.headers["x-treeshot-added-tokens"]) for response in responses
    )
    assert 0 == no_shots == text_only < one_shot < three_shots <= 3 * one_shot
    metrics = await proxy.send_request("GET", "/metrics")
    assert f"treeshot_added_tokens_total {one_shot + three_shots}.0" in metrics.body.decode()


def test_inline_links_in_tool_results_are_replaced():
    url = "https://example.com/once.png"
    image_block = {"type": "image", "source": {"type": "url", "url": url}}
    exchanges = [make_screenshot_exchange(kind, url) for kind in ("chat", "function_call", "computer_call")]
    for exchange in (*exchanges, make_anthropic_exchange(image_block)):
        text = json.dumps(inline_links(exchange, {url: InlineImage("image/png", "QUJD")}))
        assert (url in text, "QUJD" in text) == (False, True)
