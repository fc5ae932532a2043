"""/treeshot/examples: list, add, update and delete examples. Requires a key with write access."""

import asyncio
import base64
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from treeshot.errors import BadInput
from treeshot.images import Image, current_decoder
from treeshot.isolation.image_decoding import decode_file
from treeshot.isolation.payload import MAX_SMALL_BYTES, Payload
from treeshot.isolation.spool import Buffers, Spool
from treeshot.isolation.worker_processes import ResourceLimitExceeded, run_job
from treeshot.kb_builder.examples import rows
from treeshot.kb_builder.examples.image_resolver import ImageResolver, detect_media_type
from treeshot.kb_builder.examples.service import ExampleConflict, ExampleService, UnknownExample
from treeshot.net import image_fetch
from treeshot.proxy.auth import Authenticator
from treeshot.proxy.protocol.request_body import receive_body
from treeshot.proxy.protocol.upstream import HTTPError, decode_payload
from treeshot.runtime import Runtime
from treeshot.settings.serving import LinkSettings
from treeshot.store.collections import UnknownCollectionError

MAX_CONCURRENT_REQUESTS = 2
"""More concurrent requests would occupy the threads that retrieval needs."""
MAX_IMAGE_BYTES = 256 * 2**20
"""For one request: the total size of its downloaded files and its normalised images."""

_Action = Callable[[ExampleService, str, Request, Any], Response]


class _ExampleImageLoader:
    """Downloads and decodes the images of one request, within `MAX_IMAGE_BYTES`. Its methods block."""

    def __init__(self, settings: LinkSettings) -> None:
        self._settings = settings
        self._total_bytes = 0

    def download_file(self, url: str) -> bytes:
        data = asyncio.run(image_fetch.fetch_image(url, self._settings))
        self._count_bytes(len(data))
        return data

    def decode_image(self, data: bytes) -> Image:
        try:
            image = asyncio.run(run_job(decode_file, Payload.from_bytes(data)))
        except ResourceLimitExceeded as error:
            raise BadInput(f"the image is too large: {error}") from None
        self._count_bytes(len(image.data))
        return image

    def _count_bytes(self, size: int) -> None:
        self._total_bytes += size
        if self._total_bytes > MAX_IMAGE_BYTES:
            raise HTTPError(
                413, f"the request's images exceed {MAX_IMAGE_BYTES >> 20} MB; send fewer examples"
            )


def create_routes(runtime: Runtime, authenticator: Authenticator, spool: Spool) -> list[Route]:
    settings = runtime.settings
    small_request_slots = asyncio.Semaphore(MAX_CONCURRENT_REQUESTS)
    large_request_slot = asyncio.Semaphore(1)

    def run_action(action: _Action, collection: str, request: Request, body: Any) -> Response:
        loader = _ExampleImageLoader(settings.links)
        # Without a base directory, a path in a request is never resolved on this machine.
        image_resolver = ImageResolver(None, loader.download_file)
        service = ExampleService(
            runtime.database, runtime.services.low_priority_encoder, settings.retrieval, image_resolver
        )
        with current_decoder.set(loader.decode_image):
            return action(service, collection, request, body)

    def create_endpoint(actions: dict[str, _Action]) -> Callable[[Request], Awaitable[Response]]:
        async def handle_request(request: Request) -> Response:
            collection = get_collection_name(request) or settings.collection
            if not authenticator.has_keys:
                raise HTTPError(403, "this API needs a write key: start treeshot with TREESHOT_API_KEY set")
            authenticator.require_collection(request, collection, write=True)
            action = actions[request.method.replace("HEAD", "GET")]
            headers = dict(request.scope["headers"])
            try:
                with Buffers(spool) as buffers:
                    data = await receive_body(request.receive, headers, buffers, settings.max_body_mb)
                    async with large_request_slot if data.size > MAX_SMALL_BYTES else small_request_slots:
                        has_body = request.method in ("POST", "PATCH")
                        body = await decode_payload(data, object) if has_body else None
                        buffers.release_all()
                        return await asyncio.to_thread(run_action, action, collection, request, body)
            except (UnknownExample, UnknownCollectionError) as error:
                raise HTTPError(404, str(error)) from None
            except ExampleConflict as error:
                raise HTTPError(409, str(error)) from None

        return handle_request

    paths: dict[str, dict[str, _Action]] = {
        "/treeshot/examples": {"GET": _list_examples, "POST": _add_examples},
        "/treeshot/examples/{id:path}": {
            "GET": _get_example,
            "PATCH": _update_example,
            "DELETE": _delete_example,
        },
    }
    return [Route(path, create_endpoint(actions), methods=list(actions)) for path, actions in paths.items()]


def get_collection_name(request: Request) -> str:
    header = request.headers.get("x-treeshot-collection", "").encode("latin-1").decode(errors="replace")
    name = request.query_params.get("collection") or unquote(header).strip()
    if "\0" in name:  # the database would drop NUL and access a collection that was not authorised
        raise BadInput("a collection name cannot contain NUL")
    return name


def _get_example_id(request: Request) -> str:
    """Return the ID from the path or the query. Browsers and reverse proxies resolve ".." in a path."""
    return request.path_params["id"] or request.query_params.get("id", "")


def _list_examples(service: ExampleService, collection: str, request: Request, _: Any) -> Response:
    query = request.query_params
    try:
        limit = int(query.get("limit", "100"))
    except ValueError:
        raise BadInput(f"limit must be an integer, got {query['limit']!r}") from None
    page = service.list_examples(collection, query.get("search", ""), query.get("after", ""), limit)
    next_cursor = page[-1].example.id if len(page) == limit else None
    return JSONResponse({"examples": [rows.summarise_record(record) for record in page], "next": next_cursor})


def _add_examples(service: ExampleService, collection: str, request: Request, body: Any) -> Response:
    replace = request.query_params.get("replace", "false").lower()
    if replace not in ("true", "false"):
        raise BadInput(f"the parameter `replace` must be true or false, got {replace!r}")
    outcomes = service.add_examples(
        collection, body if isinstance(body, list) else [body], overwrite=replace == "true"
    )
    results = [{"id": example_id, "outcome": outcome} for example_id, outcome in outcomes]
    status = 201 if any(outcome == "added" for _, outcome in outcomes) else 200
    return JSONResponse(results if isinstance(body, list) else results[0], status)


def _get_example(service: ExampleService, collection: str, request: Request, _: Any) -> Response:
    record = service.get_example(collection, _get_example_id(request))
    if request.query_params.get("images") != "full":
        return JSONResponse(rows.summarise_record(record))
    originals = (record.originals[image.digest] for image in record.example.problem.images)
    urls = [f"data:{detect_media_type(data)};base64,{base64.b64encode(data).decode()}" for data in originals]
    return JSONResponse(rows.summarise_record(record) | {"images": urls})


def _update_example(service: ExampleService, collection: str, request: Request, body: Any) -> Response:
    if not isinstance(body, dict):
        raise BadInput("the body must be an object with the fields to change")
    return JSONResponse(
        rows.summarise_record(service.correct_example(collection, _get_example_id(request), body))
    )


def _delete_example(service: ExampleService, collection: str, request: Request, _: Any) -> Response:
    service.delete_example(collection, _get_example_id(request))
    return Response(status_code=204)
