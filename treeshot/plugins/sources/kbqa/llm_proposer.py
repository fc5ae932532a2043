"""Actions that the model writes, with the paper's four tools."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from treeshot.concurrency import gather_or_cancel
from treeshot.graphs.graph import Graph
from treeshot.graphs.types import Node, Observation
from treeshot.models.contract import Model, Sampling
from treeshot.plugins.sources.kbqa import actions
from treeshot.plugins.sources.kbqa.actions import Action
from treeshot.plugins.sources.kbqa.search_state import DONE, Finding, Move
from treeshot.plugins.sources.kbqa.solved_questions import Precedent
from treeshot.settings import Settings
from treeshot.types import Prompt, Turn

_RECOVER = (
    "These are the steps that someone took in a knowledge graph. Write the question that they were asked."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Called(Move):
    turns: Prompt
    """All that the model is shown."""
    taken: tuple[Action, ...] = ()
    found: tuple[Node, ...] = ()
    """The results of the last action, if it was a query."""


class Written:
    def __init__(
        self,
        graph: Graph,
        model: Model,
        question: str,
        shots: Sequence[Precedent],
        settings: Settings,
    ) -> None:
        self._graph, self._model, self._settings, self._seed = graph, model, settings.kbqa, settings.seed
        self._max_rows = settings.sparql.max_rows
        self._failed: dict[Called, Prompt] = {}
        solved = [(shot.question, self._brief(shot.path.sparql)) for shot in reversed(shots)]
        self.root = Called(question=question, turns=actions.opening(question, solved))

    def recovery(self, history: str) -> Prompt:
        return (Turn("user", (_RECOVER, history or "(none yet)")),)

    async def propose(self, move: Called) -> Sequence[Called]:
        """If every action fails, the next try is shown one of the failures."""
        tried = await self._try(move, self._settings.samples)
        if not (useful := [child for child, worked in tried if worked]) and tried:
            self._failed[move] = tried[0][0].turns
        return useful

    async def act(self, move: Called) -> Called | None:
        return next((child for child, _ in await self._try(move, 1)), None)

    def finish(self, move: Called) -> Called | None:
        return replace(move, action=DONE, results=move.found, recovering=False) if move.found else None

    async def conclude(self, done: Called) -> Finding:
        sparql = done.taken[-1].argument
        complete = len(done.results) < self._max_rows
        return Finding(
            done.results, complete, await self._graph.checkable(sparql), await self._graph.support(sparql)
        )

    async def _try(self, move: Called, samples: int) -> list[tuple[Called, bool]]:
        if len(move.taken) >= self._settings.depth - 1:
            return [(done, True)] if (done := self.finish(move)) else []
        turns = self._failed.get(move, move.turns)
        self._seed += 1
        pattern = actions.pattern(may_finish=bool(move.found))
        sampling = Sampling(actions.TOKENS, samples, temperature=1, seed=self._seed, regex=pattern)
        replies = (await self._model.sample(turns, sampling)).value
        read = dict.fromkeys(filter(None, (actions.read(reply.text) for reply in replies)))
        return await gather_or_cancel(self._take(move, turns, action) for action in read)

    async def _take(self, move: Called, turns: Prompt, action: Action) -> tuple[Called, bool]:
        if action.tool == DONE and (done := self.finish(move)):
            return done, True
        seen = await self._observe(action, move.taken)
        taken = (*move.taken, action)
        child = Called(
            action=str(action),
            observation=seen.text,
            question=move.question,
            history="\n".join([*(each.sanitised for each in taken), f"Observation: {seen.text}"]),
            recovering=turns is not move.turns,
            turns=(*turns, *actions.exchange(action, seen.text)),
            taken=taken,
            found=seen.results if action.tool == actions.EXECUTE else (),
        )
        return child, bool(seen.results)

    async def _observe(self, action: Action, taken: Sequence[Action]) -> Observation:
        if action.tool == DONE:
            return Observation(
                f"Error: {DONE} must follow an {actions.EXECUTE} that gave results.", error=True
            )
        if action in taken:
            return Observation("Error: that was done already.", error=True)
        if action.tool == actions.NODES:
            return await self._graph.search_nodes(action.argument)
        if action.tool == actions.PATTERNS:
            return await self._graph.search_patterns(action.argument, action.hint)
        return await self._graph.execute(action.argument)

    def _brief(self, sparql: str) -> str:
        return re.sub(r"<[^<>\s]*>", lambda term: self._graph.short(term[0]), sparql)
