"""Resolve a request's options against its collection, and run the plugins that they name."""

import asyncio
from dataclasses import replace

from treeshot.errors import BadInput
from treeshot.models.roles import Models
from treeshot.models.usage_tracking import UsageTrackingModel
from treeshot.pipeline.collection_lookup import CollectionLookup
from treeshot.pipeline.example_search import ExampleSearch
from treeshot.pipeline.options import RequestOptions, ResolvedOptions, resolve_options
from treeshot.pipeline.selection import Selection
from treeshot.pipeline.selector import Selector
from treeshot.pipeline.sentence_encoder import SentenceEncoder
from treeshot.pipeline.trace import Trace
from treeshot.plugins import registry
from treeshot.plugins.contract import Query
from treeshot.plugins.services import Services
from treeshot.prompts.question_parser import ParsedQuestion
from treeshot.ranking.calibration import load_calibration
from treeshot.ranking.subjects import refers_to_image
from treeshot.settings import Settings
from treeshot.store.retrieval import ExampleIndex


class Pipeline:
    def __init__(self, settings: Settings, services: Services, index: ExampleIndex, models: Models) -> None:
        self._settings = settings
        self._services = services
        self._index = index
        self._models = models
        self._lookup = CollectionLookup(index, settings.retrieval_timeout_ms / 1000)
        self._encode_sentences = SentenceEncoder(services)

    def validate_options(self, options: RequestOptions) -> None:
        """Raise BadInput for a plugin that is not installed, or a value that exceeds the server's limit."""
        if options.rerank is not None:
            registry.require_installed("reranker", options.rerank)
        for name in options.sources or ():
            registry.require_installed("source", name)
        if not 0 <= (options.shots or 0) <= self._settings.max_shots:
            raise BadInput(
                f"shots must be between 0 and max_shots ({self._settings.max_shots}), got {options.shots}"
            )

    async def resolve_options(self, options: RequestOptions) -> ResolvedOptions:
        """Read the collection and apply its defaults. Raises if the database fails or the deadline passes."""
        options = options.start_clock()
        async with asyncio.timeout_at(options.get_deadline(self._settings.deadline_ms)):
            state = await self._lookup.get_state(options.collection or self._settings.collection)
        return resolve_options(options, self._settings, state)

    async def select(self, ask: ParsedQuestion, options: ResolvedOptions) -> Selection:
        """Never raises: a failed reranker gives similarity order, and a failed source gives nothing."""
        trace = Trace()
        selection = Selection(trace=trace)
        space = options.state.spaces.get(self._services.encoder.name)
        with self._models.open_session() as models:
            scorer, surrogate = map(UsageTrackingModel, models)
            with trace.catch_errors("lookup"):  # the stored calibration may be invalid
                calibration = load_calibration(
                    space.calibration if space else {}, self._services.encoder.name
                )
                search = ExampleSearch(
                    ask.problem,
                    options,
                    calibration,
                    self._settings,
                    self._services,
                    self._index,
                    self._encode_sentences,
                )
                query = Query(
                    ask,
                    options.state.name,
                    self._settings,
                    calibration,
                    options.shot_format,
                    scorer,
                    surrogate,
                    search.find_neighbours,
                    self._services,
                    options.requested.get_deadline(self._settings.deadline_ms),
                    trace.run_stage,
                    state=options.state,
                    task_search=search,
                )
                selection = await Selector(query, options, trace).run()
        return replace(
            selection, usage=scorer.usage + surrogate.usage, rounds=scorer.rounds + surrogate.rounds
        )

    async def filter_for_later_turn(self, shots: Selection, text: str, options: ResolvedOptions) -> Selection:
        """Return `shots` if the later turn `text` is still about their image, and else an empty selection."""
        if not (shots.hits and self._settings.floor):
            return shots
        trace = Trace()
        with trace.catch_errors("retrieve"):
            async with asyncio.timeout_at(options.requested.get_deadline(self._settings.deadline_ms)):
                if await refers_to_image(text, shots.examples, self._encode_sentences):
                    return shots
            trace.add_fallback("retrieve", "the last turn is not about the image", retryable=False)
        return Selection(usage=shots.usage, stage_usage=shots.stage_usage, rounds=shots.rounds, trace=trace)

    async def aclose(self) -> None:
        await self._lookup.aclose()
