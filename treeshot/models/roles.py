"""Assign a model to each role. No model is loaded or contacted before its first use."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager

from pydantic import SecretStr

from treeshot.models.circuit_breaker import (
    CircuitBreaker,
    CircuitBreakerModel,
    CircuitBreakerState,
    SearchSlots,
)
from treeshot.models.contract import Model, ModelError, ModelUnavailable
from treeshot.models.embedded import EmbeddedModel
from treeshot.models.remote.client import ModelServerClient, is_url, parse_api_base
from treeshot.models.remote.openai_compatible import OpenAICompatibleModel
from treeshot.models.remote.provider import ProviderModel
from treeshot.settings.models import ModelSettings

log = logging.getLogger(__name__)

EMBEDDED = "embedded"
EMBEDDED_MAX_SEARCHES = 2
"""Searches on the embedded model share one device, so more searches would only miss their deadlines."""
IDENTIFY_RETRY_TIMEOUT_SECONDS = 0.25
"""How long a search waits for the target to be identified after an earlier attempt failed."""


class Models:
    """The target, scorer and surrogate. The arguments override `settings`. Use from one event loop."""

    def __init__(
        self, settings: ModelSettings, *, scorer: Model | None = None, target: Model | None = None
    ) -> None:
        self._settings = settings
        self._remote_models: list[Model] = []
        self.embedded = EmbeddedModel(settings)
        self.target = target or self._create_model(
            "target", settings.target or EMBEDDED, settings.target_model, settings.target_api_key
        )
        self._breakers: dict[str, CircuitBreaker] = {}
        self._selection_task: asyncio.Task[None] | None = None
        self._selection_error = ""
        self._is_scorer_provisional = False
        if scorer:
            self._assign_role("scorer", scorer)
        elif settings.scorer:
            self._configure_role("scorer", settings.scorer, settings.scorer_model, settings.scorer_api_key)
        elif not isinstance(self.target, OpenAICompatibleModel):
            self._assign_role("scorer", self.embedded)
        if settings.surrogate:
            self._configure_role(
                "surrogate", settings.surrogate, settings.surrogate_model, settings.surrogate_api_key
            )
        # Outside a session, calls queue when the model is busy instead of being rejected.
        self.scorer = self._wrap_role("scorer", None)
        self.surrogate = self._wrap_role("surrogate", None)

    @contextmanager
    def open_session(self) -> Iterator[tuple[Model, Model]]:
        """Yield the scorer and surrogate for one search. Their calls raise ModelUnavailable if busy or down."""
        with closing(SearchSlots()) as slots:
            yield self._wrap_role("scorer", slots), self._wrap_role("surrogate", slots)

    def get_breaker_states(self) -> dict[str, CircuitBreakerState]:
        """Return the circuit breaker state by role. The surrogate is included only if it is configured."""
        return {"scorer": CircuitBreakerState()} | {
            role: breaker.state for role, breaker in self._breakers.items()
        }

    async def warm_up(self) -> None:
        """Load the in-process models. Only a target failure raises, because requests do not require a scorer."""
        await _preload_model(self.target)
        for role in ("scorer", "surrogate") if "surrogate" in self._breakers else ("scorer",):
            try:
                await _preload_model((await self._get_breaker(role)).model)
            except ModelError as error:
                log.warning("the %s is not ready: %s", role, error)

    async def aclose(self) -> None:
        if self._selection_task:
            self._selection_task.cancel()
            await asyncio.wait([self._selection_task])
        for breaker in self._breakers.values():
            await breaker.aclose()
        for model in self._remote_models:
            await model.aclose()
        await self.embedded.aclose()

    def _create_model(self, role: str, address: str, model: str | None, key: SecretStr | None) -> Model:
        if address == EMBEDDED:
            return self.embedded
        secret = key.get_secret_value() if key else None
        timeout = self._settings.model_timeout_ms / 1000
        if is_url(address):
            self._remote_models.append(
                OpenAICompatibleModel(ModelServerClient(role, address, secret, timeout), model)
            )
        else:
            self._remote_models.append(ProviderModel(role, address, secret, timeout))
        return self._remote_models[-1]

    def _configure_role(self, role: str, address: str, model: str | None, key: SecretStr | None) -> None:
        if _is_same_address(address, self._settings.target or EMBEDDED):
            model = model or self._settings.target_model
            key = key or self._settings.target_api_key
        self._assign_role(role, self._create_model(role, address, model, key))

    def _assign_role(self, role: str, model: Model) -> None:
        max_calls = self._settings.scorer_concurrency
        max_searches = self._settings.scorer_searches
        if model is self.embedded:  # it may be slow but cannot hang, so probes have no timeout
            breaker = CircuitBreaker(
                self.embedded.with_low_priority(),
                role,
                max_calls,
                max_searches or EMBEDDED_MAX_SEARCHES,
                None,
            )
        else:
            breaker = CircuitBreaker(
                model, role, max_calls, max_searches or max_calls, self._settings.scorer_probe_ms / 1000
            )
        self._breakers[role] = breaker

    def _wrap_role(self, role: str, slots: SearchSlots | None) -> Model:
        def get_name() -> str:
            breaker = self._breakers.get(role) or self._breakers.get("scorer")
            return breaker.model.name if breaker else "the scorer"

        return CircuitBreakerModel(get_name, lambda: self._get_breaker(role), slots)

    async def _get_breaker(self, role: str) -> CircuitBreaker:
        if role not in self._breakers and "scorer" not in self._breakers:
            await self._wait_for_scorer_selection()
        elif self._is_scorer_provisional:
            self._start_scorer_selection()
        return self._breakers.get(role) or self._breakers["scorer"]

    def _start_scorer_selection(self) -> asyncio.Task[None]:
        if self._selection_task is None or self._selection_task.done():
            self._selection_task = asyncio.create_task(self._select_scorer())
        return self._selection_task

    async def _wait_for_scorer_selection(self) -> None:
        await asyncio.wait(
            [self._start_scorer_selection()],
            timeout=IDENTIFY_RETRY_TIMEOUT_SECONDS if self._selection_error else None,
        )
        if "scorer" not in self._breakers:
            raise ModelUnavailable(
                f"no scorer is selected until the target responds: {self._selection_error}"
            )

    async def _select_scorer(self) -> None:
        """Select the target as scorer if it is SGLang, else the embedded model; nothing while it is down."""
        assert isinstance(self.target, OpenAICompatibleModel)
        try:
            async with asyncio.timeout(self._settings.scorer_probe_ms / 1000):
                identity = await self.target.server.identify_server()
        except (ModelError, TimeoutError) as error:
            self._selection_error = str(error) or "the request timed out"
        else:
            # A router whose workers are down is indistinguishable from a generic server until they recover.
            self._is_scorer_provisional = not (identity.is_sglang or identity.is_conclusive)
            previous_breaker = self._breakers.get("scorer")
            if identity.is_sglang or previous_breaker is None:
                self._assign_role("scorer", self.target if identity.is_sglang else self.embedded)
                if previous_breaker:
                    await previous_breaker.aclose()


def _is_same_address(address: str, other: str) -> bool:
    return (
        parse_api_base(address) == parse_api_base(other)
        if is_url(address) and is_url(other)
        else address == other
    )


async def _preload_model(model: Model) -> None:
    if isinstance(model, EmbeddedModel | ProviderModel):
        await model.warm_up()
