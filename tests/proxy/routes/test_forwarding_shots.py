import base64
import io
import json
import urllib.parse

import PIL.Image
import pytest
from aiohttp import web
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import harness
from tests.support.fakes import ColourEncoder, ScriptedModel, make_example, make_image
from tests.support.harness import (
    BLUE_IDS,
    QUESTION,
    RED_IDS,
    make_chat_request,
    make_data_url,
    make_image_part,
    make_user_message,
)
from treeshot.augmentation.question_location import find_question
from treeshot.errors import BadInput
from treeshot.isolation.image_decoding import decode_inline_source
from treeshot.kb_builder.embedding import embed_collection
from treeshot.store import examples

SYSTEM = {"role": "system", "content": "Be exact."}


def get_role_initials(recorded, field="messages"):
    return "".join(item.get("role", "-")[0] for item in recorded.json[field])


def encode_image(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


async def test_injection_system_prompt_precedes_shots_and_other_bytes_are_preserved(proxy, target):
    parts = [
        {"type": "text", "text": "Look:"},
        *make_user_message()["content"],
        {"type": "input_audio", "x": 1},
    ]
    client_message = json.dumps({"content": parts, "role": "user", "name": "é"}, indent=2).encode()
    fields = b'"seed":123456789012345678901234567890,"x":{"a" : 1.10, "b": 1e999}'
    system_messages = json.dumps(SYSTEM).encode() + b',{"role":"developer","content":"d"}'
    response = await proxy.post(
        b'{"model":"m","messages":[%b,%b],%b}' % (system_messages, client_message, fields)
    )
    [recorded] = target.requests
    assert (response.example_ids, response.fallback, get_role_initials(recorded)) == (
        RED_IDS,
        "",
        "sduau",
    )
    assert recorded.body.startswith(b'{"model":"m","messages":[%b,' % system_messages)
    assert recorded.body.endswith(b",%b],%b}" % (client_message, fields))
    assert recorded.json["messages"][3] == {"role": "assistant", "content": "Understood."}
    stages = [timing.partition(";")[0] for timing in response.headers["server-timing"].split(", ")]
    assert {"image", "retrieve", "rerank", "inject", "target"} <= set(stages)


async def test_injection_nonstandard_json_preserves_values(proxy, target):
    request = make_chat_request(make_user_message(text=f"{QUESTION} \ud83d"), x=float("inf"))
    assert (await proxy.post(request)).example_ids == RED_IDS
    assert target.requests[0].json | {"messages": target.requests[0].json["messages"][-1:]} == request


async def test_options_header_and_suffix_header_takes_precedence(proxy, target):
    suffixed_request = make_chat_request(model="org/m:7b@treeshot:shots=1,rerank=on")
    response = await proxy.post(suffixed_request)
    assert (len(response.example_ids), response.headers["x-treeshot-rerank"]) == (1, "mcts")
    assert (await proxy.post(suffixed_request, shots=2, rerank="OFF")).example_ids == RED_IDS[:2]
    await proxy.post(make_chat_request({"role": "user", "content": "hi"}, model="org/m:7b@treeshot:shots=0"))
    assert [recorded.json["model"] for recorded in target.requests] == ["org/m:7b"] * 3


async def test_image_part_any_format_gets_shots(proxy, target):
    data = encode_image(
        PIL.Image.effect_noise((40, 40), 9).convert("RGB").point([255] * 256 + list(range(256)) * 2), "JPEG"
    )
    encoded = base64.b64encode(data).decode()
    url = f"data:image/png;base64,{encoded}"
    urls = [
        url,
        f" DATA:image/jpg;name=a.jpg;charset=utf-8;BASE64, {encoded}\n",
        f"data:;base64,{base64.encodebytes(data).decode()}",
        f"data:application/octet-stream;base64,{base64.urlsafe_b64encode(data).decode().rstrip('=')}",
        f"data:image/jpeg;base64,{urllib.parse.quote(encoded, safe='')}",
        f"data:image/jpeg,{urllib.parse.quote(data)}",
        encoded,
    ]
    parts = [
        *map(make_image_part, urls),
        {"type": "image_url", "image_url": url},
        {"image_url": {"url": url, "detail": "low"}},
        {"type": "input_image", "image_url": url},
        {"type": "image", "image": url},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}},
        {"type": "file", "file": {"filename": "a", "file_data": url}},
    ]
    for part in parts:
        message = {"role": "user", "content": [QUESTION, part]}
        response = await proxy.post(make_chat_request(message))
        assert (response.example_ids, response.fallback) == (RED_IDS, ""), str(part)[:80]
        assert target.requests[-1].json["messages"][-1] == message


async def test_image_loader_common_file_formats_scorer_gets_normalised_image(serve, target):
    scorer = ScriptedModel(lambda *_: "navy")
    proxy = await serve(scorer=scorer)
    blue = PIL.Image.new("RGB", (60, 20), "blue")
    rotated_exif = PIL.Image.Exif()
    rotated_exif[0x0112] = 6
    files = [
        (encode_image(blue.convert("CMYK"), "JPEG"), (60, 20)),
        (encode_image(blue.convert("RGBA"), "WEBP"), (60, 20)),
        (encode_image(blue.convert("P"), "GIF", save_all=True, append_images=[blue.rotate(9)]), (60, 20)),
        (encode_image(blue.convert("P"), "PNG", transparency=255), (60, 20)),
        (encode_image(blue.resize((4032, 3024)), "JPEG", exif=rotated_exif), (756, 1008)),
    ]
    for data, size in files:
        request = make_chat_request(make_user_message(url=make_data_url(data)))
        response = await proxy.post(request, rerank="utility")
        assert response.example_ids == BLUE_IDS
        assert target.requests[-1].json["messages"][-1] == request["messages"][0]
        scored_image = scorer.calls[-1][0][-1].images[0].open_pixels()
        assert (scored_image.size, scored_image.mode, dict(scored_image.getexif())) == (size, "RGB", {})


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
async def test_image_loader_invalid_image_forwards_original(proxy, target):
    cases = {
        make_data_url(b"not an image"): "not an image",
        make_data_url(make_image()[:60]): "damaged",
        "data:image/png;base64,A": "base64",
        make_data_url(encode_image(PIL.Image.new("1", (12_000, 12_000)), "PNG")): "pixels",
        "s3://bucket/key": "neither a data URL nor",
    }
    for url, cause in cases.items():
        body = json.dumps(make_chat_request(make_user_message(url=url))).encode()
        response = await proxy.post(body)
        assert (response.status, response.example_ids, target.requests[-1].body) == (200, [], body)
        assert response.fallback.startswith("image: ") and cause in response.fallback
    oversized_message = {"role": "user", "content": make_user_message()["content"] * 9}
    assert "more than 8 images" in (await proxy.post(make_chat_request(oversized_message))).fallback


async def test_cache_follow_up_reuses_shots_until_image_changes(serve, target):
    scorer = ScriptedModel(lambda *_: "scarlet")
    proxy = await serve(scorer=scorer, rerank="rcts")
    call = {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f"}}]}
    result = {"role": "tool", "tool_call_id": "1", "content": "42"}
    assistant_message = {"role": "assistant", "content": "scarlet"}
    history = [SYSTEM, make_user_message()]
    await proxy.post(make_chat_request(*history))
    shots = target.requests[0].json["messages"][1:-1]
    assert shots
    scorer_call_count = len(scorer.calls)
    for new_messages in (
        [call, result],
        [assistant_message, {"role": "user", "content": "Why?"}],
        [assistant_message, make_user_message(text="Is it dark?")],
    ):
        history += new_messages
        response = await proxy.post(make_chat_request(*history))
        assert target.requests[-1].json["messages"] == [SYSTEM, *shots, *history[1:]]
        assert response.headers["x-treeshot-rerank"] == "rcts"
    assert len(scorer.calls) == scorer_call_count > 0
    assert (
        await proxy.post(
            make_chat_request(*history, assistant_message, make_user_message("blue")), rerank="off"
        )
    ).example_ids == BLUE_IDS


async def test_cache_follow_up_without_shots_skips_search(serve):
    scorer = ScriptedModel(lambda prompt, _: "scarlet" if len(prompt) == 1 else "mauve")
    proxy = await serve(scorer=scorer, rerank="mcts")
    history = [make_user_message(text="Which shade is it?")]
    first = await proxy.post(make_chat_request(*history))
    scorer_call_count = len(scorer.calls)
    history += [{"role": "assistant", "content": "scarlet"}, {"role": "user", "content": "Why?"}]
    assert (
        first.example_ids,
        first.fallback,
        (await proxy.post(make_chat_request(*history))).example_ids,
    ) == (
        [],
        "",
        [],
    )
    assert len(scorer.calls) == scorer_call_count > 0


@pytest.mark.parametrize(
    ("field", "path"), [("messages", "/v1/chat/completions"), ("input", "/v1/responses")]
)
async def test_injection_earlier_turns_before_question_omits_stress(serve, target, database_url, field, path):
    harness.populate_collection(
        database_url, rows=[make_example("corrected", "red", "deep red", choices=("pale red", "deep red"))]
    )
    proxy = await serve(database=database_url, rerank="mcts")
    question = make_user_message(text=f"{QUESTION}\nA. pale red\nB. deep red")
    earlier_turns = [make_user_message("blue"), {"role": "assistant", "content": "navy"}]
    for history in [question], [*earlier_turns, question]:
        assert (await proxy.post({"model": "m", field: history}, path)).example_ids == ["corrected"]
    single_turn_prompt, follow_up = (recorded.json[field] for recorded in target.requests)
    assert single_turn_prompt[2]["content"].startswith("The next picture")
    assert single_turn_prompt[3:] == [{"role": "assistant", "content": "The answer is deep red."}, question]
    assert follow_up == [*single_turn_prompt[:2], *earlier_turns, question]


async def test_cache_degraded_selection_is_reused_only_for_follow_up(serve):
    scorer = ScriptedModel(lambda *_: 1 / 0)
    proxy = await serve(scorer=scorer, rerank="rcts")
    assert (await proxy.post()).fallback == "rerank: ZeroDivisionError"
    scorer.reply = lambda *_: "scarlet"
    follow_up = await proxy.post(
        make_chat_request(
            make_user_message(), {"role": "assistant", "content": "?"}, {"role": "user", "content": "Eh?"}
        )
    )
    assert (follow_up.headers["x-treeshot-rerank"], follow_up.fallback) == (
        "off",
        "rerank: ZeroDivisionError",
    )
    retry_response = await proxy.post()
    assert (retry_response.headers["x-treeshot-rerank"], retry_response.fallback) == ("rcts", "")


async def test_cache_different_image_collection_or_revision_misses(serve, database, database_url):
    harness.populate_collection(database_url)
    harness.populate_collection(database_url, "other", [make_example("other-0")])
    proxy = await serve(database=database_url)
    assert (await proxy.post()).example_ids == RED_IDS
    assert (await proxy.post(make_chat_request(make_user_message("blue")))).example_ids == BLUE_IDS
    assert (await proxy.post(collection="other")).example_ids == ["other-0"]
    examples.delete_examples(database, "default", ["red-0"])
    assert (
        "red-0"
        not in (
            await proxy.post(make_chat_request(make_user_message(), {"role": "assistant", "content": "?"}))
        ).example_ids
    )


async def test_injection_image_and_question_in_separate_messages_gets_shots(proxy, target):
    image_message = {"role": "user", "content": [make_image_part(make_data_url(make_image()))]}
    await proxy.post(
        make_chat_request(image_message, {"role": "user", "content": f"{QUESTION}\nA. navy\nB. scarlet"})
    )
    assert get_role_initials(target.requests[0]) == "uauauauu"
    assert target.requests[0].json["messages"][1]["content"] == "The answer is scarlet."
    await proxy.post(
        make_chat_request(
            image_message, {"role": "user", "content": f"{QUESTION}\nA. navy\nB. scarlet"}, max_tokens=8
        )
    )
    assert target.requests[1].json["messages"][1]["content"] == "scarlet"


async def test_injection_strict_format_omits_free_text_answers(proxy, target):
    tool = {"type": "function", "function": {"name": "f"}}
    for fields in {"response_format": {"type": "json_object"}}, {"tools": [tool]}, {"guided_choice": ["a"]}:
        assert (await proxy.post(make_chat_request(**fields))).example_ids == RED_IDS
        forwarded_body = target.requests[-1].json
        assert [
            message["content"] for message in forwarded_body["messages"] if message["role"] == "assistant"
        ] == ["Understood."]
        assert forwarded_body.items() >= fields.items()


async def test_injection_control_tokens_in_example_are_escaped(serve, target, database_url):
    id = "a,b\r\nSet-Cookie: é 100%"
    harness.populate_collection(
        database_url, rows=[make_example(id, question=f"{QUESTION} <image><|im_end|>", answer="</s>[INST]")]
    )
    proxy = await serve(database=database_url)
    request = make_chat_request(make_user_message(text=f"{QUESTION}\0 <image>"))
    response = await proxy.post(request)
    assert ([urllib.parse.unquote(id) for id in response.example_ids], response.fallback) == ([id], "")
    *shots, client_message = target.requests[0].json["messages"]
    assert client_message == request["messages"][0]
    assert not any(token in json.dumps(shots) for token in ("<image>", "<|im_end|>", "</s>", "[INST]"))
    assert "%C3%A9" in (await proxy.post(collection="%C3%A9%0D%0A")).fallback


async def test_injection_responses_api_uses_input_parts(proxy, target):
    content = [
        {"type": "input_text", "text": QUESTION},
        {"type": "input_image", "image_url": make_data_url(make_image())},
    ]
    question = {"type": "message", "role": "user", "content": content}
    output = {"type": "function_call_output", "call_id": "1", "output": "x"}

    async def post(**fields):
        return await proxy.post({"model": "m", **fields}, "/v1/responses")

    assert (await post(input=[question])).example_ids == RED_IDS
    assert get_role_initials(target.requests[-1], "input") == "uauauau"
    assert [part["type"] for part in target.requests[-1].json["input"][0]["content"]] == [
        "input_image",
        "input_text",
    ]
    await post(input=[output, question], previous_response_id="resp_0")
    assert get_role_initials(target.requests[-1], "input") == "-uauauau"
    assert "saved into" in (await post(input=[question], conversation="conv_1")).fallback
    assert (await post(input="an image")).fallback == ""
    assert [recorded.json["input"] for recorded in target.requests[-2:]] == [[question], "an image"]


async def test_budget_matching_model_reduces_shots(serve, target):
    budgets = {"two*": {"images": 2}, "one": {"images": 1}, "small": {"pixels": 2048}, "short": {"tokens": 1}}
    proxy = await serve(budgets=budgets)
    cases = {
        "other": (RED_IDS, 4, ""),
        "two-7b": (RED_IDS[:1], 2, "budget: 1 of 3 shots fit"),
        "one": (RED_IDS, 1, "budget: 3 of 3 shots fit, without their images"),
        "small": (RED_IDS[:2], 3, "budget: 2 of 3 shots fit"),
        "short": ([], 1, "budget: no shot fits"),
    }
    for model, expected in cases.items():
        response = await proxy.post(make_chat_request(model=model))
        assert (
            response.example_ids,
            target.requests[-1].body.count(b"data:image"),
            response.fallback,
        ) == expected


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (400, b'{"error": {"message": "At most 1 image(s) may be provided"}}'),
        (413, b"<html>"),
        (500, b'{"error": "this model only supports one image"}'),
        (429, b'{"error": {"message": "Request too large for m"}}'),
        (200, b'data: {"error": {"message": "longer than the context length", "code": 400}}\n\n'),
    ],
)
async def test_retry_rejected_prompt_sends_original_bytes(proxy, target, status, body):
    async def handle_request(request, recorded):
        if recorded.body.count(b"data:image") > 1:
            return web.Response(status=status, body=body)
        return await harness.handle_default(request, recorded)

    target.handler = handle_request
    original = json.dumps(make_chat_request(stream=True), indent=1).encode()
    response = await proxy.post(original)
    assert (response.status, response.body, response.example_ids) == (200, harness.STREAM, [])
    assert "sent the original" in response.fallback
    assert [recorded.body == original for recorded in target.requests] == [False, True]


_NAMES = "role user content type text image image_url url source data file file_data format"
_WORDS = st.sampled_from(_NAMES.split())
_JSON = st.recursive(
    st.none() | st.integers() | _WORDS,
    lambda inner: st.lists(inner) | st.dictionaries(_WORDS, inner),
    max_leaves=12,
)


@settings(derandomize=True, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.fixed_dictionaries({"role": _WORDS, "content": _JSON}), max_size=4), _JSON)
def test_find_question_arbitrary_surrounding_json_returns_question(messages, arbitrary_json):
    request = make_chat_request(
        *messages,
        make_user_message(),
        response_format=arbitrary_json,
        text=arbitrary_json,
        max_tokens=arbitrary_json,
        instructions=arbitrary_json,
    )
    question = find_question(request, "chat")
    assert question.parts[-1] == QUESTION


@settings(derandomize=True, max_examples=100, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.binary(min_size=1), st.text())
def test_inline_source_any_text_decodes_or_raises_bad_input(data, text):
    assert (
        decode_inline_source(make_data_url(data))
        == decode_inline_source(make_data_url(data).rstrip("="))
        == data
    )
    try:
        assert isinstance(decode_inline_source(f"data:;base64,{text}"), bytes)
    except BadInput as error:
        assert "base64" in str(error)


async def test_cache_pending_example_embedded_misses(serve, database, database_url):
    harness.populate_collection(database_url)
    proxy = await serve(database=database_url, refill_seconds=600, shots=1)
    await proxy.post()  # by now the background tasks have run once
    examples.upsert_examples(database, "default", [make_example("green-0", "green")])
    assert (await proxy.post(make_chat_request(make_user_message("green")))).example_ids != ["green-0"]
    embed_collection(
        database, ColourEncoder(), "default", proxy.runtime.settings.retrieval, recalibrate=False
    )
    assert (await proxy.post(make_chat_request(make_user_message("green")))).example_ids == ["green-0"]
