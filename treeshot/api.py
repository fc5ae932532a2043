"""The Python API: manage examples, and add shots and evidence to messages without a proxy."""

import asyncio
import threading
import warnings
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import PIL.Image

from treeshot.augmentation.augmenter import Augmenter
from treeshot.errors import BadInput, TreeshotError
from treeshot.evidence import Evidence, Reference, list_references, sort_evidence
from treeshot.isolation.worker_processes import stop_workers
from treeshot.kb_builder.examples.choices import AnswerForm
from treeshot.kb_builder.examples.image_resolver import ImageResolver
from treeshot.kb_builder.examples.service import (
    MAX_PAGE_SIZE,
    ExampleConflict,
    ExampleService,
    UnknownExample,
)
from treeshot.net import image_fetch
from treeshot.pipeline import RequestOptions, Trace
from treeshot.runtime import Runtime
from treeshot.settings import load_settings
from treeshot.settings.selection import ShotFormat, parse_source_names
from treeshot.text.json_answers import parse_json_answer
from treeshot.types import Example

__all__ = [
    "Augmented",
    "BadInput",
    "Evidence",
    "Example",
    "ExampleConflict",
    "Reference",
    "Treeshot",
    "TreeshotError",
    "UnknownExample",
    "parse_json_answer",
]

ImageInput = str | Path | bytes | PIL.Image.Image
"""A string is a path, a data URL or an http(s) link."""


class ExampleFields(TypedDict, total=False):
    image: ImageInput
    images: Sequence[ImageInput]
    question: str
    choices: Sequence[str]
    hint: str
    system: str
    schema: str | Mapping[str, Any]
    answer: str | int | float | Mapping[str, Any]
    answers: Sequence[str | Mapping[str, Any]]
    answer_form: AnswerForm
    reasoning: str
    metadata: Mapping[str, Any]


class AugmentOptions(TypedDict, total=False):
    """Per-request options, equivalent to the proxy's request headers, and the fields that define the output format."""

    collection: str
    rerank: str
    shots: int
    shot_format: ShotFormat
    sources: Sequence[str]
    deadline_ms: int
    response_format: Mapping[str, Any]
    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    extra_body: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Augmented:
    messages: list[Any]
    """The input messages, with the shots inserted and the evidence before the last question."""
    examples: list[Example]
    rerank: str
    """The reranker whose result was used."""
    fallbacks: list[str]
    """Each skipped stage and its cause."""
    evidence: list[Evidence]
    """In the order of the numbers in `messages`, which start at 1."""
    citations: list[Reference]


class Treeshot:
    """Keywords are settings, which override `TREESHOT_*` variables and the `config` file.

    Safe to share between threads and event loops. Models load on first use, so keep one and close it.
    """

    def __init__(
        self, config: Path | str | None = None, *, runtime: Runtime | None = None, **settings: Any
    ) -> None:
        self._runtime = runtime = runtime or Runtime(
            load_settings(Path(config) if config else None, **settings)
        )
        self._augmenter = Augmenter(runtime)
        self._background_tasks = self._augmenter.background_tasks
        image_resolver = ImageResolver(
            Path(),
            lambda url: self._submit_coroutine(image_fetch.fetch_image(url, runtime.settings.links)).result(),
        )
        self._example_service = ExampleService(
            runtime.database, runtime.encoder, runtime.settings.retrieval, image_resolver
        )
        # Connections to models belong to one event loop, and callers may have none or several.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="treeshot", daemon=True)
        self._thread.start()

    def augment(
        self, messages: Sequence[Any], *, model: str = "", **options: Unpack[AugmentOptions]
    ) -> Augmented:
        """Return `messages` with shots and evidence. A retrieval or search error is listed in `fallbacks`.

        `model` selects the matching entry of the `budgets` setting.
        """
        return self._submit_coroutine(self._augment_messages(messages, model, options)).result()

    async def aaugment(
        self, messages: Sequence[Any], *, model: str = "", **options: Unpack[AugmentOptions]
    ) -> Augmented:
        """The asynchronous form of `augment`. Cancellation stops the search."""
        return await asyncio.wrap_future(
            self._submit_coroutine(self._augment_messages(messages, model, options))
        )

    def add(
        self,
        *,
        id: str | None = None,
        collection: str | None = None,
        replace: bool = False,
        **fields: Unpack[ExampleFields],
    ) -> str:
        """Store and embed an example, and return its id.

        Unless `replace` is set, it raises ExampleConflict if the id belongs to another problem, and it
        warns instead of reverting a correction made since an identical `add`.
        """
        [(id, outcome)] = self._example_service.add_examples(
            self._resolve_collection(collection), [{"id": id, **fields}], overwrite=replace
        )
        if outcome == "kept":
            warnings.warn(f"kept the corrected example {id!r}; replace=True overwrites it", stacklevel=2)
        self._background_tasks.record_change()
        return id

    def correct(self, id: str, *, collection: str | None = None, **fields: Unpack[ExampleFields]) -> Example:
        """Update only `fields` and return the example. Raise UnknownExample if `id` does not exist."""
        record = self._example_service.correct_example(self._resolve_collection(collection), id, fields)
        self._background_tasks.record_change()
        return record.example

    def get(self, id: str, *, collection: str | None = None) -> Example:
        """Return the example with its image data. Raise UnknownExample if `id` does not exist."""
        return self._example_service.get_example(self._resolve_collection(collection), id).example

    def examples(self, search: str = "", *, collection: str | None = None) -> Iterator[Example]:
        """Yield the examples that match every word of `search`, by id. Only `get` loads image data."""
        after = ""
        while page := self._example_service.list_examples(
            self._resolve_collection(collection), search, after, MAX_PAGE_SIZE
        ):
            yield from (record.example for record in page)
            after = page[-1].example.id

    def delete(self, id: str, *, collection: str | None = None) -> None:
        """Delete the example. Raise UnknownExample if `id` does not exist."""
        self._example_service.delete_example(self._resolve_collection(collection), id)

    def close(self) -> None:
        if not self._loop.is_closed():
            self._submit_coroutine(self._shut_down()).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            stop_workers()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    async def _augment_messages(
        self, messages: Sequence[Any], model: str, requested_options: AugmentOptions
    ) -> Augmented:
        values: dict[str, Any] = {
            **requested_options,
            "sources": parse_source_names(requested_options.get("sources")),
        }
        request_fields = {
            name: value
            for name in ("response_format", "tools", "tool_choice")
            if (value := values.pop(name, None)) is not None
        } | dict(values.pop("extra_body", None) or {})
        options = RequestOptions(**values)
        self._runtime.pipeline.validate_options(options)
        # A history often mixes the OpenAI client's message objects with dicts.
        message_dicts = [
            message.model_dump(exclude_none=True) if hasattr(message, "model_dump") else message
            for message in messages
        ]
        if options.shots != 0:
            await self._background_tasks.apply_pending_changes()
            await self._warm_up(options)
        augmentation = await self._augmenter.augment_mapping(
            {**request_fields, "model": model, "messages": message_dicts}, options
        )
        selection = augmentation.selection
        return Augmented(
            augmentation.build_messages(messages),
            selection.examples,
            selection.rerank,
            augmentation.trace.messages,
            sort_evidence(selection.evidence),
            list_references(selection.evidence),
        )

    async def _warm_up(self, options: RequestOptions) -> None:
        """Load the encoder before the deadline starts, or the first call would always time out."""
        settings = self._runtime.settings
        with Trace().catch_errors("start-up"):  # the request raises the same error, and reports it
            if not (options.sources or settings.sources):
                async with asyncio.timeout(settings.retrieval_timeout_ms / 1000):
                    await self._background_tasks.default_sources.refresh_sources()
            if self._augmenter.may_augment(options):
                await self._background_tasks.load_encoder(self._resolve_collection(options.collection))

    async def _shut_down(self) -> None:
        """Close the runtime and cancel other threads' calls, which would block on a stopped loop."""
        await self._background_tasks.aclose()
        await self._runtime.__aexit__()
        other_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in other_tasks:
            task.cancel()
        await asyncio.gather(*other_tasks, return_exceptions=True)

    def _resolve_collection(self, collection: str | None) -> str:
        return collection or self._runtime.settings.collection

    def _submit_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        if self._loop.is_closed():
            coroutine.close()
            raise TreeshotError("this Treeshot is closed")
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)
