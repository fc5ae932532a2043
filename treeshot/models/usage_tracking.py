"""Track the model usage of one query."""

from collections.abc import Awaitable, Sequence

from treeshot.models.contract import Model, ModelResult, Sample, Sampling, Usage
from treeshot.types import Prompt


class UsageTrackingModel:
    """Wraps a model. `usage` is the total of its calls; `rounds` is the longest chain of sequential calls."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.usage = Usage()
        self.rounds = 0

    @property
    def name(self) -> str:
        return self._model.name

    async def sample(self, prompt: Prompt, sampling: Sampling) -> ModelResult[Sequence[Sample]]:
        return await self._track_call(self._model.sample(prompt, sampling))

    async def logprob(self, prompt: Prompt, text: str) -> ModelResult[Sequence[float]]:
        return await self._track_call(self._model.logprob(prompt, text))

    async def aclose(self) -> None:
        """Do nothing: the wrapped model is owned by the caller."""

    async def _track_call[T](self, call: Awaitable[ModelResult[T]]) -> ModelResult[T]:
        depth = self.rounds + 1
        reply = await call
        self.usage += reply.usage
        self.rounds = max(self.rounds, depth)
        return reply
