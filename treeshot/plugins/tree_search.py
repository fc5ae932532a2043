"""Domain-independent Monte Carlo tree search, parameterised by the four callbacks of `search_tree`."""

import asyncio
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from treeshot.concurrency import cancel_and_wait, gather_or_cancel


@dataclass(eq=False, slots=True)
class Node[S]:
    state: S
    parent: Node[S] | None = field(default=None, repr=False)
    children: list[Node[S]] = field(default_factory=list)
    visits: int = 0
    value: float = 0.0

    def add_child(self, state: S) -> Node[S]:
        self.children.append(Node(state, self))
        return self.children[-1]

    def get_path(self) -> list[Node[S]]:
        """Return the nodes from the root to this node."""
        return [*self.parent.get_path(), self] if self.parent else [self]

    def walk_subtree(self) -> Iterator[Node[S]]:
        """Yield this node and its descendants in pre-order, children in insertion order."""
        yield self
        for child in self.children:
            yield from child.walk_subtree()

    def describe(self, get_fields: Callable[[Node[S]], dict[str, Any]]) -> dict[str, Any]:
        children = [child.describe(get_fields) for child in self.children]
        return {**get_fields(self), "visits": self.visits, "value": self.value, "children": children}


def compute_uct[S](node: Node[S], exploration: float) -> float:
    """Return Q + exploration·sqrt(ln(parent visits + 1) / visits). The root is treated as its own parent."""
    if not node.visits:
        return math.inf
    return node.value + exploration * math.sqrt(math.log((node.parent or node).visits + 1) / node.visits)


async def search_tree[S](
    root: Node[S],
    *,
    select: Callable[[Node[S]], Sequence[Node[S]]],
    expand: Callable[[Node[S]], Awaitable[Sequence[Node[S]]]],
    evaluate: Callable[[Node[S]], Awaitable[float | None]],
    backup: Callable[[Node[S], float], None],
) -> AsyncGenerator[Node[S]]:
    """Grow the tree in waves, yielding each evaluated node, until a wave produces no new node.

    The nodes returned by `select` are expanded concurrently, then all new nodes are evaluated concurrently.
    If `evaluate` returns None, the node stays in the tree and `backup` is not called. The calling code
    enforces the budget and deadline; closing the generator cancels pending evaluations.
    """

    async def evaluate_node(node: Node[S]) -> tuple[Node[S], float | None]:
        return node, await evaluate(node)

    while new_nodes := [
        node for nodes in await gather_or_cancel(map(expand, select(root))) for node in nodes
    ]:
        tasks = [asyncio.ensure_future(evaluate_node(node)) for node in new_nodes]
        try:
            for next_done in asyncio.as_completed(tasks):
                node, reward = await next_done
                if reward is not None:
                    backup(node, reward)
                    yield node
        finally:
            await cancel_and_wait(tasks)
