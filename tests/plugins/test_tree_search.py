import asyncio
import math
from contextlib import aclosing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treeshot.concurrency import gather_or_cancel
from treeshot.plugins.rerankers.rcts import backpropagate_reward, find_best_branch
from treeshot.plugins.tree_search import Node, compute_uct, search_tree


def serialize_tree(node):
    return (node.state, node.visits, round(node.value, 6), [serialize_tree(child) for child in node.children])


def backup_mean(node, reward):
    for ancestor in node.get_path():
        ancestor.visits += 1
        ancestor.value += (reward - ancestor.value) / ancestor.visits


def select_by_uct(root):
    node = root
    while node.children:
        node = max(node.children, key=lambda child: compute_uct(child, 0.5))
    return [node] if len(node.state) < 2 else []


async def expand_bits(node):
    return [node.add_child(node.state + bit) for bit in "01"]


async def test_search_tree_known_rewards_builds_expected_tree():
    async def score_ones(node):
        return node.state.count("1") / 2

    root = Node("")
    evaluated_states = [
        node.state
        async for node in search_tree(
            root, select=select_by_uct, expand=expand_bits, evaluate=score_ones, backup=backup_mean
        )
    ]
    # "1" leads after the first wave. Then UCT is 0.667 + 0.5·sqrt(ln 5 / 3) = 1.03 for it, against 0.63 for "0".
    assert sorted(evaluated_states) == ["0", "1", "10", "11"]
    assert serialize_tree(root) == (
        "",
        4,
        0.5,
        [("0", 1, 0, []), ("1", 3, 0.666667, [("10", 1, 0.5, []), ("11", 1, 1, [])])],
    )


async def test_search_tree_none_reward_keeps_node_without_backup():
    async def score_leaves(node):
        return 1.0 if len(node.state) == 2 else None

    root = Node("")
    steps = search_tree(
        root, select=select_by_uct, expand=expand_bits, evaluate=score_leaves, backup=backup_mean
    )
    assert sorted([node.state async for node in steps]) == ["00", "01", "10", "11"]
    assert root.visits == 4


async def test_search_tree_closed_cancels_pending_evaluations():
    cancelled = []

    async def score_or_block(node):
        try:
            return 1.0 if node.state == "1" else await asyncio.Event().wait()
        except asyncio.CancelledError:
            cancelled.append(node.state)
            raise

    async with aclosing(
        search_tree(
            Node(""), select=select_by_uct, expand=expand_bits, evaluate=score_or_block, backup=backup_mean
        )
    ) as steps:
        assert (await anext(steps)).state == "1"
    assert cancelled == ["0"]


async def test_gather_or_cancel_one_failure_cancels_siblings():
    async def raise_key_error():
        raise KeyError

    pending_task = asyncio.ensure_future(asyncio.Event().wait())
    with pytest.raises(KeyError):
        await gather_or_cancel([pending_task, raise_key_error()])
    assert pending_task.cancelled()


def test_compute_uct_known_values_matches_formula():
    child = Node("", visits=6).add_child("a")
    assert compute_uct(child, 0.5) == math.inf
    child.visits = 2
    child.value = 0.4
    assert compute_uct(child, 0.5) == pytest.approx(0.8931924)  # 0.4 + 0.5·sqrt(1.9459101 / 2)


def test_backpropagate_reward_known_rewards_matches_paper_formula():
    root = Node("")
    node_a = root.add_child("a")
    backpropagate_reward(node_a.add_child("ab"), 0.8)
    assert (node_a.value, root.value) == pytest.approx((0.8, 0.8))

    backpropagate_reward(node_a.add_child("ac"), 0.2)
    # a: ½·[(0.8 + 0.2)/2 + 0.8] = 0.65. Root: ½·[(0.8 + 0.65)/2 + 0.65] = 0.6875.
    assert (node_a.value, root.value) == pytest.approx((0.65, 0.6875))

    node_d = root.add_child("d")
    backpropagate_reward(node_d.add_child("de"), 0.7)
    # Root: ½·[(2·0.6875 + 0.7)/3 + 0.7] = 0.695833.
    assert (node_d.value, root.value) == pytest.approx((0.7, 0.6958333))
    assert (root.visits, node_a.visits, node_d.visits) == (3, 2, 1)
    assert find_best_branch(root) == "ab"  # 0.65 + 0.8 against 0.7 + 0.7


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(
        st.tuples(st.text("abc", min_size=3, max_size=3), st.floats(0, 1)),
        min_size=1,
        unique_by=lambda rollout: rollout[0],
    )
)
def test_backpropagate_reward_any_rewards_bounds_values_by_subtree(rollouts):
    root = Node("")
    for path, reward in rollouts:
        node = root
        for depth in (1, 2, 3):
            node = next(
                (child for child in node.children if child.state == path[:depth]), None
            ) or node.add_child(path[:depth])
        backpropagate_reward(node, reward)
    for node in root.walk_subtree():
        subtree_rewards = [reward for path, reward in rollouts if path.startswith(node.state)]
        assert node.visits == len(subtree_rewards)
        assert min(subtree_rewards) - 1e-9 <= node.value <= max(subtree_rewards) + 1e-9
