"""Node scores in nats: information gain, rollout, or constant."""

import asyncio
import math
from collections.abc import Callable, Coroutine, Hashable
from typing import Any

from treeshot.concurrency import gather_or_cancel
from treeshot.models.contract import Model, Sampling
from treeshot.plugins.sources.kbqa.search_state import Proposer, SearchState, preview_names
from treeshot.plugins.tree_search import Node
from treeshot.types import Turn

_JUDGEMENT_WEIGHT = 5.0
"""The rollout score for a certain yes. A certain no scores its negative."""
_FAILED_ROLLOUT_SCORE = -20.0
_STEP_PENALTY = 1.5
"""Offsets the spurious gain of each step, whose extra words make any question more likely."""


class Reward[M: SearchState]:
    """The constant reward. Subclasses use its task cache to avoid duplicate model calls."""

    def __init__(self, model: Model, proposer: Proposer[M]) -> None:
        self._model = model
        self._proposer = proposer
        self._tasks: dict[Hashable, asyncio.Task[float]] = {}

    async def __call__(self, node: Node[M]) -> float:
        return 0.0

    def _get_or_create_task(
        self, call: Callable[[str, str], Coroutine[Any, Any, float]], *key: str
    ) -> asyncio.Task[float]:
        """Return the cached task for `call(*key)`, creating it if needed. Cancelling an awaiter cancels the task."""
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(call(*key))
        return self._tasks[key]


class InformationGainReward[M: SearchState](Reward[M]):
    """log P(question | history) − log P(question | nothing), plus the proposer's prior."""

    async def __call__(self, node: Node[M]) -> float:
        state = node.state
        if not state.history:
            return state.prior
        conditional, baseline = await gather_or_cancel(
            self._get_or_create_task(self._compute_log_likelihood, state.question, history)
            for history in (state.history, "")
        )
        return conditional - baseline - _STEP_PENALTY * state.step_count + state.prior

    async def _compute_log_likelihood(self, question: str, history: str) -> float:
        return sum(
            (await self._model.logprob(self._proposer.build_reconstruction_prompt(history), question)).value
        )


class RolloutReward[M: SearchState](Reward[M]):
    """Sample actions to a terminal state, then score the model's judgement of it plus the proposer's prior."""

    async def __call__(self, node: Node[M]) -> float:
        state: M | None = node.state
        while state and not state.results:
            state = await self._proposer.sample_next_state(state)
        if not state:
            return _FAILED_ROLLOUT_SCORE
        transcript = f"{state.history}\nResult: {preview_names(state.results)}"
        return (
            _JUDGEMENT_WEIGHT
            * (2 * await self._get_or_create_task(self._estimate_correctness, state.question, transcript) - 1)
            + state.prior
        )

    async def _estimate_correctness(self, question: str, transcript: str) -> float:
        text = (
            "Do these steps through a knowledge graph give what the question asks for? Reply Yes or No.\n"
            f"Question: {question}\nSteps: {transcript}"
        )
        sampling = Sampling(max_tokens=3, top_logprobs=5, regex="Yes|No")
        [reply] = (await self._model.sample((Turn("user", (text,)),), sampling)).value
        top_logprobs = reply.tokens[0].top if reply.tokens else {}
        yes_probability, no_probability = (
            sum(
                math.exp(logprob)
                for token, logprob in top_logprobs.items()
                if token.strip().casefold() == word
            )
            for word in ("yes", "no")
        )
        return (
            yes_probability / (yes_probability + no_probability)
            if yes_probability + no_probability
            else float("yes" in reply.text.casefold())
        )


REWARDS: dict[str, type[Reward[Any]]] = {
    "gain": InformationGainReward,
    "rollout": RolloutReward,
    "constant": Reward,
}
