"""Construct the components from the settings. Models and connections are opened lazily."""

import asyncio
import io
import logging
from copy import copy

import PIL.Image

from treeshot.encoder import Encoder, TransformerEncoder
from treeshot.images import Image, normalise
from treeshot.models.roles import Models
from treeshot.pipeline import Pipeline, Trace
from treeshot.plugins import registry
from treeshot.plugins.services import Services
from treeshot.settings import Settings
from treeshot.store.database import Database
from treeshot.store.retrieval import ExampleIndex
from treeshot.types import Problem

log = logging.getLogger(__name__)


class Runtime:
    def __init__(
        self, settings: Settings, *, encoder: Encoder | None = None, models: Models | None = None
    ) -> None:
        self.settings = settings
        self.database = Database(settings)
        self.encoder = encoder or TransformerEncoder(settings.encoder, settings.device)
        self.index = ExampleIndex(self.database, self.encoder.name)
        self.models = models or Models(settings)
        self.services = Services(settings, self.database, self.encoder)
        self.pipeline = Pipeline(settings, self.services, self.index, self.models)

    def with_settings(self, settings: Settings) -> Runtime:
        """Return a runtime that shares this one's resources, and whose pipeline uses `settings`.

        Close only its `pipeline`.
        """
        runtime = copy(self)
        runtime.settings = settings
        runtime.pipeline = Pipeline(settings, self.services, self.index, self.models)
        return runtime

    async def warm_up(self, *, models: bool = True, load_image_tower: bool = True) -> None:
        """Load the plugins, the encoder and, if `models` is set, the models before the first request."""
        await self._warm_plugins()
        images = (_create_warm_up_image(),) if load_image_tower else ()
        await asyncio.to_thread(self.encoder.encode, [Problem("Ready?", images)])
        if models:
            await self.models.warm_up()

    async def clear_caches(self) -> None:
        """Clear the results of earlier queries, so that the next is timed with cold caches."""
        if isinstance(self.encoder, TransformerEncoder):
            self.encoder.clear_cache()
        self.services.clear_caches()
        await self.models.embedded.clear_caches()

    async def __aenter__(self) -> Runtime:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.pipeline.aclose()
        await self.services.aclose()
        await self.models.aclose()
        self.database.close()

    async def _warm_plugins(self) -> None:
        """A broken plugin affects only the requests that use it."""
        trace = Trace()
        for kind in "source", "reranker":
            for name, entry_point in registry.get_entry_points(kind).items():
                with trace.catch_errors(name):
                    if warm_up := registry.get_hooks(await asyncio.to_thread(entry_point.load)).warm_up:
                        await warm_up(self.services)
        for message in trace.messages:
            log.warning("start-up: %s", message)


def _create_warm_up_image() -> Image:
    file = io.BytesIO()
    PIL.Image.new("RGB", (8, 8)).save(file, "PNG")
    return normalise(file.getvalue())
