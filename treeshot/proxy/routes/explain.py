"""POST /treeshot/explain: what would be sent for a request, and why, without calling the target."""

from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from treeshot.augmentation.api_formats import ApiFormat
from treeshot.augmentation.augmented_request import Augmentation
from treeshot.augmentation.augmenter import Augmenter
from treeshot.augmentation.image_loader import SingleUseLinks
from treeshot.evidence import Evidence, sort_evidence
from treeshot.isolation.image_decoding import truncate_data_urls
from treeshot.isolation.payload import Payload
from treeshot.isolation.spool import Buffers
from treeshot.isolation.worker_processes import run_job
from treeshot.proxy.auth import Authenticator
from treeshot.proxy.protocol.request_body import RequestBody
from treeshot.proxy.protocol.response_headers import build_response_headers
from treeshot.proxy.routes.forwarding import CancelOnDisconnect, Forwarder
from treeshot.store.database import sanitize_text
from treeshot.types import Hit

_PROBLEM_FIELDS = "question", "choices", "system", "schema"


def build_route(authenticator: Authenticator, forwarder: Forwarder, augmenter: Augmenter) -> Route:
    async def explain_request(request: Request) -> Response:
        headers = dict(request.scope["headers"])
        permissions = authenticator.authenticate_request(headers)
        api_format: ApiFormat | None = "anthropic" if b"anthropic-version" in headers else None
        with ExitStack() as stack:
            buffers = stack.enter_context(Buffers(augmenter.spool))
            data = await forwarder.receive_payload(request.receive, headers, buffers)
            async with CancelOnDisconnect(request.receive):
                with SingleUseLinks(augmenter.spool) as links:
                    body, augmentation, _ = await forwarder.augment_payload(
                        data, api_format, headers, permissions, buffers, links, bypass_cache=True
                    )
                content = _build_explanation(body, augmentation)
                if request.query_params.get("images") != "full":
                    content = await buffers.store_bytes(await run_job(truncate_data_urls, content))
            return _PayloadResponse(content, build_response_headers(augmentation), stack.pop_all())

    return Route("/treeshot/explain", explain_request, methods=["POST"])


class _PayloadResponse(StreamingResponse):
    """Closes `stack`, which owns the storage of `content`, when it has been sent."""

    def __init__(self, content: Payload, headers: dict[str, str], stack: ExitStack) -> None:
        headers = headers | {"content-length": str(content.size)}
        super().__init__(content.stream_chunks(), headers=headers, media_type="application/json")
        self._stack = stack

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._stack:
            await super().__call__(scope, receive, send)


def _build_explanation(body: RequestBody, augmentation: Augmentation) -> Payload:
    selection = augmentation.selection
    problem = augmentation.parsed_question and augmentation.parsed_question.problem
    explanation = {
        "rerank": selection.rerank,
        "examples": [hit.example.id for hit in selection.hits],
        "fallbacks": augmentation.trace.messages,
        "seconds": augmentation.trace.seconds,
        "scorer": selection.usage,
        "tokens": selection.stage_usage,
        "problem": problem and {name: getattr(problem, name) for name in _PROBLEM_FIELDS},
        "candidates": [_serialize_candidate(hit) for hit in selection.candidates],
        "search": selection.reranker_details,
        "evidence": [
            _serialize_evidence(*numbered_item)
            for numbered_item in enumerate(sort_evidence(selection.evidence), 1)
        ],
        "workings": selection.source_details,
    }
    fields = msgspec.json.encode(sanitize_text(explanation), enc_hook=float)  # NumPy's numbers
    request = (
        body.build_augmented_payload(augmentation)
        if augmentation.has_additions
        else body.apply_edits(body.edits)
    )
    return request.with_segments([fields[:-1], b',"request":', *request.segments, b"}"])


def _serialize_candidate(hit: Hit) -> dict[str, Any]:
    example = hit.example
    return {
        "id": example.id,
        "question": example.problem.question,
        "answer": example.answer,
        "images": [image.digest for image in example.problem.images],
        "similarity": asdict(hit.similarity),
    }


def _serialize_evidence(number: int, item: Evidence) -> dict[str, Any]:
    return {
        "number": number,
        "source": item.source,
        "text": item.text,
        "answers": item.answers,
        "score": item.score,
        "images": [image.to_data_url() for image in item.images],
        "citations": [asdict(citation) for citation in dict.fromkeys(item.citations)],
    }
