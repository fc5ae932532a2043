"""Fast MCTS (arXiv 2502.13428): selection, backpropagation, stopping and the final vote."""

import math
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any

from treeshot.plugins.sources.kbqa.search_state import Proposer, SearchState
from treeshot.plugins.tree_search import Node, compute_uct, search_tree
from treeshot.settings.kbqa import KbqaSettings

_SCORE_SCALE = 10
"""The score, in nats, that raises a reward from 1 to about 1.5."""
_FAILURE_REWARD = -0.1
_MAX_EXPANSION_ATTEMPTS = 2
_AFTER_FAILURE_DISCOUNT = 0.85
_MAX_UNDISCOUNTED_DEPTH = 5
_DEPTH_DECAY = 0.9


class KbqaSearchTree[M: SearchState]:
    """An anytime search: `get_best_node` is valid after cancellation. `score` rates a new node in nats."""

    def __init__(
        self, proposer: Proposer[M], score: Callable[[Node[M]], Awaitable[float]], settings: KbqaSettings
    ) -> None:
        self.root = Node(proposer.root)
        self.scores: dict[Node[M], float] = {}
        self._proposer = proposer
        self._score_node = score
        self._settings = settings
        self._failure_counts: Counter[Node[M]] = Counter()
        self._expansion_count = 0

    async def run_search(self) -> None:
        while self._select_nodes(self.root):  # `search` ends when an expansion fails
            evaluations = search_tree(
                self.root,
                select=self._select_nodes,
                expand=self._expand_node,
                evaluate=self._evaluate_node,
                backup=self._backpropagate_reward,
            )
            async with aclosing(evaluations):
                async for _ in evaluations:
                    pass

    def get_best_node(self) -> Node[M] | None:
        """Return the best node for the result with the most votes. Nodes vote exp(score); the earliest wins ties."""
        if not (terminal_nodes := self._list_terminal_nodes()):
            return self._complete_best_node()
        best_score = max(self.scores[node] for node in terminal_nodes)
        votes: dict[object, float] = defaultdict(float)
        for node in terminal_nodes:
            votes[frozenset(node.state.results)] += math.exp(self.scores[node] - best_score)
        return max(terminal_nodes, key=lambda node: (votes[frozenset(node.state.results)], self.scores[node]))

    def describe(self, chosen_node: Node[M] | None) -> dict[str, Any]:
        def describe_node(node: Node[M]) -> dict[str, Any]:
            state = node.state
            fields = {
                "action": state.action,
                "observation": state.observation,
                "score": self.scores.get(node),
            }
            failures = {"failed_expansions": self._failure_counts[node]} if self._failure_counts[node] else {}
            return fields | failures | ({"chosen": True} if node is chosen_node else {})

        return self.root.describe(describe_node)

    def _list_terminal_nodes(self) -> list[Node[M]]:
        return [node for node in self.root.walk_subtree() if node.state.results and node in self.scores]

    def _complete_best_node(self) -> Node[M] | None:
        ranked_nodes = sorted(self.root.walk_subtree(), key=lambda node: -self.scores.get(node, -math.inf))
        return next(
            (
                node.add_child(terminal_state)
                for node in ranked_nodes
                if (terminal_state := self._proposer.get_terminal_state(node.state))
            ),
            None,
        )

    def _is_expandable(self, node: Node[M]) -> bool:
        if node.children:
            return any(map(self._is_expandable, node.children))
        return not node.state.results and self._failure_counts[node] < _MAX_EXPANSION_ATTEMPTS

    def _select_nodes(self, node: Node[M]) -> Sequence[Node[M]]:
        settings = self._settings
        if (
            self._expansion_count >= settings.iterations
            or len(self._list_terminal_nodes()) >= settings.finished
        ):
            return []
        while children := list(filter(self._is_expandable, node.children)):
            node = max(children, key=lambda child: compute_uct(child, settings.exploration))
        return [node] if self._is_expandable(node) else []

    async def _expand_node(self, node: Node[M]) -> Sequence[Node[M]]:
        self._expansion_count += 1
        if not (states := await self._proposer.propose_states(node.state)):
            self._failure_counts[node] += 1
            self._backpropagate_reward(node, _FAILURE_REWARD)
        return [node.add_child(state) for state in states]

    async def _evaluate_node(self, node: Node[M]) -> float | None:
        """Return 2·sigmoid(score / 10), or None for a non-terminal only child, whose score affects no choice."""
        if node.parent and len(node.parent.children) == 1 and not node.state.results:
            return None
        score = self.scores[node] = await self._score_node(node)
        return (1 + math.tanh(score / _SCORE_SCALE / 2)) * (
            _AFTER_FAILURE_DISCOUNT if node.state.follows_failure else 1
        )

    def _backpropagate_reward(self, node: Node[M], reward: float) -> None:
        path = node.get_path()
        reward *= _DEPTH_DECAY ** max(len(path) - 1 - _MAX_UNDISCOUNTED_DEPTH, 0)
        for ancestor in reversed(path):
            ancestor.visits += 1
            ancestor.value += (reward - ancestor.value) / ancestor.visits
            reward *= self._settings.decay
