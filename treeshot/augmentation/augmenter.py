"""Add shots and evidence to a request. The proxy, the gateway, the Python API and `eval` all call this."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cachetools import TTLCache

from treeshot.augmentation.additions import InsertionPoint
from treeshot.augmentation.admission import AdmissionController, AdmissionTicket
from treeshot.augmentation.api_formats import ApiFormat
from treeshot.augmentation.augmented_request import Augmentation
from treeshot.augmentation.background_tasks import BackgroundTasks
from treeshot.augmentation.budget import classify_request_size, get_budget
from treeshot.augmentation.content_parts import filter_images
from treeshot.augmentation.image_loader import ImageLoader, SingleUseLinks
from treeshot.augmentation.learned_limits import LearnedLimits
from treeshot.augmentation.question_location import MAX_OPTIONS, QuestionLocation, find_question
from treeshot.augmentation.selection_cache import SelectionCache
from treeshot.errors import TreeshotError
from treeshot.isolation.payload import MAX_SMALL_BYTES, Payload
from treeshot.isolation.spool import Spool
from treeshot.pipeline import RequestOptions, ResolvedOptions, Selection, Trace
from treeshot.plugins.batching import is_large_request
from treeshot.prompts import question_parser
from treeshot.prompts.question_parser import ParsedQuestion
from treeshot.runtime import Runtime
from treeshot.settings.defaults import EXAMPLES_SOURCE
from treeshot.store.retrieval import require_collection
from treeshot.types import Turn

_LEARNED_LIMITS_TTL_SECONDS = 600
_LARGE_IMAGE_SECONDS = 1
"""A request whose images took longer to load yields the encoder to others, as one with a large body does."""


@dataclass(frozen=True, slots=True)
class RequestView:
    """What the augmenter needs from a request body, whether that is a mapping or still bytes."""

    find_question: Callable[[bool], Awaitable[QuestionLocation | None]]
    """The argument says whether a request without images has a question too."""
    links: SingleUseLinks
    """Receives the fetched images that the caller must inline."""
    payload: Payload | None = None
    """The bytes that the question's spans refer to."""
    decoded_turn: Turn | None = None
    """The question, if the caller has decoded it. Decoding a normalised image again changes its digest."""


class Augmenter:
    """Create one for each runtime, because it caches selections and learned limits."""

    def __init__(self, runtime: Runtime) -> None:
        settings = self._settings = runtime.settings
        self._pipeline = runtime.pipeline
        self.background_tasks = BackgroundTasks(runtime)
        self.spool = Spool(settings.spool_memory_mb, settings.spool_disk_mb, settings.data_dir)
        self.image_loader = ImageLoader(settings.links, self.spool)
        self._admission = AdmissionController(settings.max_augmenting)
        self._cache = SelectionCache(runtime.pipeline, settings.shot_cache_mb)
        self._learned_limits: TTLCache[int, LearnedLimits] = TTLCache(1024, _LEARNED_LIMITS_TTL_SECONDS)

    def may_augment(self, options: RequestOptions, may_have_images: bool = True) -> bool:
        """Return False if the request is certain to be left unchanged, so that it need not be parsed."""
        return self._expects_evidence(options) or (may_have_images and self._expects_shots(options))

    async def augment_mapping(
        self,
        request: Mapping[str, Any],
        options: RequestOptions,
        api_format: ApiFormat = "chat",
        *,
        decoded_turn: Turn | None = None,
        selection: Selection | None = None,
    ) -> Augmentation:
        """Call `augment_request` for a decoded body such as `{"messages": [...]}`, which is not modified."""

        async def find_in_mapping(allow_text_only: bool) -> QuestionLocation | None:
            return find_question(request, api_format, allow_text_only)

        with SingleUseLinks(self.spool) as links:
            view = RequestView(find_in_mapping, links, decoded_turn=decoded_turn)
            result = await self.augment_request(view, options, selection=selection)
            result.inline_images = await links.encode_images()
        return result

    async def augment_request(
        self,
        request: RequestView,
        options: RequestOptions,
        *,
        bypass_cache: bool = False,
        selection: Selection | None = None,
    ) -> Augmentation:
        """Never raises: a stage that fails adds a fallback to the result's trace.

        With `bypass_cache`, the selection has its candidates and the plugins' diagnostics. A `selection` that
        is passed replaces the pipeline's.
        """
        result = Augmentation()
        trace = result.trace
        allow_text_only = self._expects_evidence(options) or not options.requires_image
        if not self.may_augment(options):
            return result
        options = options.start_clock()
        question = None
        with trace.run_stage("parse"):
            async with asyncio.timeout_at(options.get_deadline(self._settings.deadline_ms)):
                question = await request.find_question(allow_text_only)
        if question is None:
            return result
        with self._admission.open_ticket() as ticket:
            ask = await self._read_question(question, request, options, ticket, trace)
            if ask is None:
                return result
            with trace.catch_errors("overload"):
                ticket.acquire_slot(len(ask.problem.images))
            resolved = None if trace.fallbacks else await self._resolve_options(options, trace)
            if resolved and (resolved.evidence_sources or ask.problem.images or not options.requires_image):
                # An evaluation, which sets `held_out`, times every query.
                cache = SelectionCache(self._pipeline, 0) if bypass_cache or options.held_out else self._cache
                is_large = trace.seconds["image"] > _LARGE_IMAGE_SECONDS or (
                    request.payload is not None and request.payload.size > MAX_SMALL_BYTES
                )
                with is_large_request.set(is_large), trace.catch_errors("parse"):
                    result.selection = selection or await _select_for_question(cache, ask, question, resolved)
                trace.merge_trace(result.selection.trace)
        result.parsed_question = _drop_image_data(ask)
        result.question = question
        if result.has_additions:
            self._inject_selection(result, options)
        return result

    def _expects_shots(self, options: RequestOptions) -> bool:
        return (self._settings.shots if options.shots is None else options.shots) != 0

    def _expects_evidence(self, options: RequestOptions) -> bool:
        """Uses cached defaults, so that a request without images needs no database call."""
        settings = self._settings
        defaults = self.background_tasks.default_sources
        names = (
            options.sources
            or settings.sources
            or defaults.get_sources(options.collection or settings.collection)
        )
        return options.shots != 0 and names not in ((), (EXAMPLES_SOURCE,))

    async def _read_question(
        self,
        question: QuestionLocation,
        request: RequestView,
        options: RequestOptions,
        ticket: AdmissionTicket,
        trace: Trace,
    ) -> ParsedQuestion | None:
        turn = None
        with trace.run_stage("image"):
            if len(filter_images(question.parts)) > self._settings.max_query_images:
                raise TreeshotError(f"the question has more than {self._settings.max_query_images} images")
            async with asyncio.timeout_at(options.get_deadline(self._settings.deadline_ms)):
                turn = request.decoded_turn or await self.image_loader.load_turn(
                    "user", question.parts, request.payload, ticket.reserve_image_bytes, request.links
                )
        with trace.catch_errors("parse"):
            return _parse_turn(turn, question) if turn else None
        return None

    async def _resolve_options(self, options: RequestOptions, trace: Trace) -> ResolvedOptions | None:
        if not self.background_tasks.ready.is_set():
            with trace.run_stage("startup"):
                await self.background_tasks.wait_until_ready()
            if trace.fallbacks:
                return None
            assert options.started_at is not None
            # The wait for start-up has its own limit, `startup_wait_ms`.
            options = replace(options, started_at=options.started_at + trace.seconds["startup"])
        with trace.run_stage("lookup"):
            resolved = await self._pipeline.resolve_options(options)
            if not resolved.evidence_sources:  # an external source needs no collection
                require_collection(resolved.state)
            return resolved
        return None

    def _inject_selection(self, result: Augmentation, options: RequestOptions) -> None:
        question = result.question
        selection = result.selection
        assert question and result.parsed_question
        with result.trace.run_stage("inject"):
            # A note on the next image is correct only directly before the question.
            if question.shot_point != InsertionPoint(question.start):
                hits = [replace(hit, stressed=False) for hit in selection.hits]
                result.selection = replace(selection, hits=hits)
            # Sizes are comparable only among similar requests: rejected passages say nothing about shots.
            key = (
                (options.client, question.user, question.model, question.api_format, options.collection),
                (
                    bool(selection.evidence),
                    question.image_count,
                    classify_request_size(question, result.parsed_question),
                ),
            )
            limits = self._learned_limits.setdefault(hash(key), LearnedLimits())
            result.apply_limits(get_budget(question.model, self._settings), limits)
            return
        result.remove_additions()


def _select_for_question(
    cache: SelectionCache, ask: ParsedQuestion, question: QuestionLocation, options: ResolvedOptions
) -> Awaitable[Selection]:
    last = question.last_turn
    if last.text:
        latest = _parse_turn(Turn("user", (*ask.problem.images, last.text)), question)
        return cache.select_for_chat(ask, latest, options, last.is_follow_up)
    return cache.get_or_select(ask, options, question.is_follow_up)


def _drop_image_data(ask: ParsedQuestion) -> ParsedQuestion:
    """The result is kept until the target has responded, and rendering shots needs only the images' sizes."""
    parts = tuple(part if isinstance(part, str) else replace(part, data=b"") for part in ask.turn.parts)
    turn = replace(ask.turn, parts=parts)
    return replace(ask, turn=turn, problem=replace(ask.problem, images=turn.images))


def _parse_turn(turn: Turn, question: QuestionLocation) -> ParsedQuestion:
    ask = question_parser.parse_question(
        turn, question.system, strict_format=question.strict_format, reply_tokens=question.reply_tokens
    )
    if len(ask.problem.choices) > MAX_OPTIONS:
        raise TreeshotError(f"the question has more than {MAX_OPTIONS:,} options")
    schema = question.output.schema if question.output else ""
    problem = replace(ask.problem, system=question.system, schema=schema)
    return replace(ask, problem=problem, output=question.output)
