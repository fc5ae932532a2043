"""An OpenAI-compatible loopback server that serves any `Model` and can simulate missing features."""

import base64
from contextlib import asynccontextmanager

from aiohttp import web

from tests.support import harness
from tests.support.fakes import ScriptedModel
from treeshot.images import normalise
from treeshot.models.contract import ModelError, Sample, Sampling, Token
from treeshot.types import Turn


def create_seed_echo_model():
    """Return a model that replies with its seed, with logprobs if they are requested."""

    def echo_seed(_, sampling):
        tokens = (Token("a", -0.5, {"a": -0.5, "b": -1.0}),) if sampling.top_logprobs else ()
        return Sample(f"seed {sampling.seed}", tokens)

    return ScriptedModel(echo_seed)


def build_error_response(status, message):
    return web.json_response({"error": {"message": message}}, status=status)


@asynccontextmanager
async def run_chat_server(
    model=None, *, names=("m",), owner="me", rejects=lambda _: False, ignored_fields=(), port=0
):
    model = model or create_seed_echo_model()

    async def handle_request(request, recorded):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": name, "owned_by": owner} for name in names]})
        if request.path != "/v1/chat/completions":
            return web.Response(status=404, text="<h1>Not found</h1>")
        body = {name: value for name, value in recorded.json.items() if name not in ignored_fields}
        if rejects(body):
            return build_error_response(400, "no")
        try:
            return web.json_response(_build_completion(await model.sample(*_parse_request(body))))
        except ModelError as model_error:
            return build_error_response(400, str(model_error))

    async with harness.run_upstream(port=port) as server:
        server.handler = handle_request
        yield server


def get_post_bodies(server):
    return [recorded.json for recorded in server.requests if recorded.request_line.startswith("POST")]


def _parse_request(body):
    def parse_part(part):
        if part["type"] == "text":
            return part["text"]
        return normalise(base64.b64decode(part["image_url"]["url"].partition(",")[2]))

    prompt = tuple(
        Turn(
            message["role"],
            (message["content"],)
            if isinstance(message["content"], str)
            else tuple(map(parse_part, message["content"])),
        )
        for message in body["messages"]
    )
    fields = {
        name: body[name] for name in ("n", "temperature", "top_p", "seed", "top_logprobs") if name in body
    }
    return prompt, Sampling(body.get("max_tokens") or body["max_completion_tokens"], **fields)


def _build_completion(reply):
    def format_token(token):
        top = [{"token": text, "logprob": logprob, "bytes": None} for text, logprob in token.top.items()]
        return {"token": token.text, "logprob": token.logprob, "bytes": None, "top_logprobs": top}

    choices = [
        {
            "index": index,
            "message": {"role": "assistant", "content": sample.text},
            "logprobs": {"content": list(map(format_token, sample.tokens))} if sample.tokens else None,
            "finish_reason": "length" if sample.truncated else "stop",
        }
        for index, sample in enumerate(reply.value)
    ]
    usage = {
        "prompt_tokens": reply.usage.prompt_tokens,
        "completion_tokens": reply.usage.generated_tokens,
        "total_tokens": reply.usage.tokens,
        "prompt_tokens_details": {"cached_tokens": reply.usage.cached_tokens},
    }
    return harness.COMPLETION | {"choices": choices, "usage": usage}
