"""A proposer whose actions are enumerated from the graph: a start entity, a forward or backward step, or Done."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from string import ascii_uppercase

from treeshot.graphs.graph import Graph
from treeshot.graphs.types import Fact, GraphPath, GraphStep, Mention
from treeshot.models.contract import Model, Sampling
from treeshot.plugins.sources.kbqa.beam_search import CandidatePath
from treeshot.plugins.sources.kbqa.search_state import (
    DONE,
    KbqaResult,
    SearchState,
    format_name,
    preview_names,
)
from treeshot.plugins.sources.kbqa.verbalization import SUBJECT_PLACEHOLDER, verbalise_relation
from treeshot.types import Prompt, Turn

_RECONSTRUCTION_PROMPT = "Write the question that this path through a knowledge graph answers."
_SHOTS = (
    ("X > manufacturer > headquarters", "Where is the maker of X based?"),
    ("X > teacher", "who is X's tutor?"),
    ("X < architect", "Which buildings did X design?"),
    ("X > owner > neighbour > salary", "what is the pay of the neighbour of X's owner?"),
    ("X > supplier > size", "how big is X's vendor?"),
)


@dataclass(frozen=True, eq=False, kw_only=True)
class PathState(SearchState):
    candidates: Mapping[int, CandidatePath]
    """The candidate paths that share this prefix, keyed by rank."""
    depth: int = -1
    """The number of steps taken, or -1 before a start entity is chosen."""


class PathProposer:
    """Propose steps along `candidates`, which are sorted best first. `priors` are their scores in nats."""

    def __init__(
        self,
        graph: Graph,
        model: Model,
        candidates: Sequence[CandidatePath],
        priors: Sequence[float],
        mentions: Sequence[Mention],
        seed: int,
    ) -> None:
        self._graph = graph
        self._model = model
        self._priors = priors
        self._seed = seed
        self._mentions = mentions
        self.root = PathState(candidates=dict(enumerate(candidates)))

    def build_reconstruction_prompt(self, history: str) -> Prompt:
        turns = [Turn("system", (_RECONSTRUCTION_PROMPT,))]
        for path, question in _SHOTS:
            turns += [Turn("user", (path,)), Turn("assistant", (question,))]
        return (*turns, Turn("user", (history or SUBJECT_PLACEHOLDER,)))

    async def propose_states(self, state: PathState) -> Sequence[PathState]:
        depth = state.depth + 1
        branches: dict[object, dict[int, CandidatePath]] = {}
        for rank, candidate in state.candidates.items():
            has_ended = len(candidate.path.steps) < depth
            branch = (candidate.path.start, candidate.aligner, candidate.path.steps[:depth], has_ended)
            branches.setdefault(branch, {})[rank] = candidate
        return [self._build_state(candidates, state.depth) for candidates in branches.values()]

    async def sample_next_state(self, state: PathState) -> PathState:
        options = dict(zip(ascii_uppercase, await self.propose_states(state), strict=False))
        if len(options) == 1:
            return options["A"]
        text = "\n".join(
            [
                "Choose the next step through a knowledge graph. Reply with its letter.",
                f"Question: {state.question}\nSo far: {state.history or SUBJECT_PLACEHOLDER}",
                *(f"{letter}. {option.action}" for letter, option in options.items()),
            ]
        )
        self._seed += 1
        pattern = f"[{''.join(options)}]"
        sampling = Sampling(max_tokens=4, temperature=1, seed=self._seed, regex=pattern)
        [reply] = (await self._model.sample((Turn("user", (text,)),), sampling)).value
        return options[letter_match[0] if (letter_match := re.search(rf"\b{pattern}\b", reply.text)) else "A"]

    def get_terminal_state(self, state: PathState) -> PathState:
        rank = min(state.candidates)
        return self._build_state({rank: state.candidates[rank]}, len(state.candidates[rank].path.steps))

    async def build_result(self, terminal_state: PathState) -> KbqaResult:
        [candidate] = terminal_state.candidates.values()
        path = await self._graph.complete_path(candidate.path)
        # The start entity is listed last: in "the children of X's mother", X is the least useful result.
        path = replace(path, trails=tuple(sorted(path.trails, key=lambda trail: trail[-1] == path.start)))
        facts = [*await self._graph.list_path_facts(path), *await self._find_constraints(path)]
        return KbqaResult(path.end_nodes, path.is_complete, path.sparql, list(dict.fromkeys(facts)))

    async def _find_constraints(self, path: GraphPath) -> list[Fact]:
        """Return the triples that link the ends of `path` to the question's other entities, which a chain omits."""
        start = next(mention for mention in self._mentions if mention.node == path.start)
        other_entities = [
            mention.node
            for mention in self._mentions
            if mention.end <= start.start or start.end <= mention.start
        ]
        return (
            await self._graph.find_links(other_entities, path.end_nodes)
            if other_entities and len(path.trails) > 1
            else []
        )

    def _build_state(self, candidates: Mapping[int, CandidatePath], previous_depth: int) -> PathState:
        """Return the state after `previous_depth`. A single remaining candidate is completed in one action."""
        candidate = candidates[min(candidates)]
        depth = (
            max(previous_depth + 1, len(candidate.path.steps))
            if len(candidates) == 1 and previous_depth >= 0
            else previous_depth + 1
        )
        path = candidate.path
        steps = candidate.path.steps[:depth]
        state = PathState(
            action=format_name(path.start),
            question=candidate.aligner.masked_question.text,
            history=" ".join([SUBJECT_PLACEHOLDER, *map(_format_step, steps)]) if steps else "",
            prior=self._priors[min(candidates)],
            step_count=len(steps),
            candidates=candidates,
            depth=depth,
        )
        if depth > len(steps):
            return replace(
                state, action=DONE, observation=preview_names(path.end_nodes), results=path.end_nodes
            )
        if not steps:
            return state
        reached_nodes = list(dict.fromkeys(trail[depth - 1] for trail in path.trails))
        names = (
            format_name(step.predicate) + " (backwards)" * (not step.is_forward)
            for step in steps[previous_depth:]
        )
        return replace(state, action=", then ".join(names), observation=preview_names(reached_nodes))


def _format_step(step: GraphStep) -> str:
    return f"{'>' if step.is_forward else '<'} {verbalise_relation(step.predicate.name)[0]}"
