"""A minimal chat server process, used as the target or scorer in load tests.

A stream has X-Chunks chunks (default 200), X-Gap-Ms apart (default 3). Under /vllm/v1 it identifies as vLLM,
so it also receives `prompt_logprobs` requests.
"""

import asyncio
import json
import sys

import uvloop
from aiohttp import web

COMPLETION_FIELDS = {"id": "c1", "created": 1, "model": "m"}
TOKEN = {"token": "True", "logprob": -0.1}
CHOICE = {
    "index": 0,
    "message": {"role": "assistant", "content": "True"},
    "finish_reason": "stop",
}
LOGPROBS = {"content": [TOKEN | {"top_logprobs": [TOKEN, {"token": "False", "logprob": -2.4}]}]}
USAGE = {"prompt_tokens": 5, "completion_tokens": 1, "total_tokens": 6}


def encode_event(delta, finish=None):
    choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
    return (
        b"data: %b\n\n"
        % json.dumps(COMPLETION_FIELDS | {"object": "chat.completion.chunk", "choices": choices}).encode()
    )


async def handle_completion(request):
    body = await request.json()
    if not body.get("stream"):
        choice = CHOICE | ({"logprobs": LOGPROBS} if body.get("logprobs") else {})
        choices = [choice | {"index": index} for index in range(body.get("n", 1))]
        prompt_logprobs = (
            {"prompt_logprobs": [{"1": {"logprob": -1}}] * 8} if "prompt_logprobs" in body else {}
        )
        return web.json_response(
            COMPLETION_FIELDS
            | {"object": "chat.completion", "choices": choices, "usage": USAGE}
            | prompt_logprobs
        )
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for chunk_index in range(int(request.headers.get("x-chunks", 200))):
        await response.write(encode_event({"content": f"word{chunk_index} "}))
        await asyncio.sleep(int(request.headers.get("x-gap-ms", 3)) / 1000)
    await response.write(encode_event({}, "stop") + b"data: [DONE]\n\n")
    return response


async def list_models(request):
    model_card = {"id": "m", "object": "model", "owned_by": request.match_info["owner"].strip("/")}
    return web.json_response({"object": "list", "data": [model_card]})


if __name__ == "__main__":
    app = web.Application(client_max_size=2**26)
    base = "/{owner:(?:vllm/)?}v1"
    app.add_routes(
        [web.post(f"{base}/chat/completions", handle_completion), web.get(f"{base}/models", list_models)]
    )
    options = {"access_log": None, "backlog": 2048, "shutdown_timeout": 1, "loop": uvloop.new_event_loop()}
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[-1]), **options)
