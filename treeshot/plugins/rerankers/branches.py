"""Functions shared by the `mcts` and `rcts` rerankers. A branch is an ordered set of hits."""

import asyncio
import random
from collections.abc import Sequence
from statistics import fmean

from treeshot.plugins.contract import Query
from treeshot.plugins.tree_search import Node, compute_uct
from treeshot.text import answer_matching
from treeshot.types import Hit, Problem

Branch = tuple[Hit, ...]


def create_rng(query: Query) -> random.Random:
    """Return a generator seeded by the query and the `seed` setting, so that searches are reproducible."""
    problem = query.ask.problem
    return random.Random(
        repr((query.settings.seed, problem.stem, [image.digest for image in problem.images]))
    )


def rank_expandable_nodes(
    root: Node[Branch], max_depth: int, max_children: int, exploration: float
) -> list[Node[Branch]]:
    """Return the nodes that are not fully expanded, highest UCT first."""
    expandable_nodes = [
        node
        for node in root.walk_subtree()
        if len(node.state) < max_depth and len(node.children) < max_children
    ]
    return sorted(expandable_nodes, key=lambda node: -compute_uct(node, exploration))


def sample_hit(rng: random.Random, hits: Sequence[Hit]) -> Hit:
    """Sample one of `hits` with probability proportional to its similarity score."""
    return rng.choices(hits, [max(hit.similarity.score, 1e-6) for hit in hits])[0]


async def compute_accuracy(
    predictions: Sequence[str], expected_answers: Sequence[str], problem: Problem
) -> float:
    """Return the mean score of `predictions` against `expected_answers`.

    Scoring runs in a thread, because comparing mathematical expressions is CPU-bound.
    """
    return await asyncio.to_thread(
        fmean,
        (
            prediction in expected_answers
            or answer_matching.score_reply(prediction, expected_answers, question=problem.stem)
            for prediction in predictions
        ),
    )


def describe_node(node: Node[Branch], selected_branch: Sequence[Hit] | None) -> dict[str, object]:
    example_id = node.state[-1].example.id if node.state else None
    return {"example": example_id} | ({"chosen": True} if node.state == selected_branch else {})
