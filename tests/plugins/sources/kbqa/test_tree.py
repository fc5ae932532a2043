import random

import pytest

from treeshot.graphs.types import GraphNode
from treeshot.plugins.sources.kbqa.search_state import SearchState
from treeshot.plugins.sources.kbqa.tree import KbqaSearchTree
from treeshot.settings.kbqa import KbqaSettings


class Given:
    """A proposer that looks up each state's successors by action in `children`."""

    def __init__(self, children):
        self.root = SearchState()
        self.children = children
        self.expanded_actions = []

    async def propose_states(self, state):
        self.expanded_actions.append(state.action)
        return self.children.get(state.action, [])

    def get_terminal_state(self, _):
        return None


def create_terminal_state(action, prior, result):
    return SearchState(action=action, prior=prior, results=(GraphNode(result, result),))


async def run_search(children, **settings):
    async def score(node):
        return node.state.prior

    tree = KbqaSearchTree(proposer := Given(children), score, KbqaSettings(**settings))
    await tree.run_search()
    return tree, proposer


async def test_tree_two_paths_to_one_result_outvote_only_slightly_better_path():
    for competing_score, expected_action in ((5.3, "b"), (7, "c")):
        tree, _ = await run_search(
            {
                "": [
                    create_terminal_state("a", 4.9, "x"),
                    create_terminal_state("b", 5, "x"),
                    create_terminal_state("c", competing_score, "y"),
                ]
            }
        )
        assert tree.get_best_node().state.action == expected_action


async def test_tree_backpropagated_reward_decays_per_level():
    tree, _ = await run_search(
        {
            "": [SearchState(action="a"), create_terminal_state("c", 0, "y")],
            "a": [create_terminal_state("b", 0, "x")],
        },
        decay=0.5,
    )
    assert [node.value for node in tree.root.walk_subtree()] == pytest.approx(
        [(0.5 + 0.5 + 0.25) / 3, 0.75, 1, 1]
    )


async def test_tree_expands_best_sibling_first_and_abandons_node_after_two_failures():
    root_children = [
        SearchState(action="poor", prior=-9),
        SearchState(action="fair", prior=1),
        SearchState(action="dead", prior=30),
    ]
    tree, proposer = await run_search(
        {
            "": root_children,
            "fair": [create_terminal_state("f", 0, "x")],
            "poor": [create_terminal_state("p", 9, "y")],
        },
        finished=1,
    )
    assert proposer.expanded_actions[:2] == ["", "dead"]
    assert ("poor" in proposer.expanded_actions, tree.get_best_node().state.action) == (False, "f")
    tree, proposer = await run_search({"": root_children})
    assert (proposer.expanded_actions.count("dead"), tree.get_best_node()) == (2, None)


@pytest.mark.parametrize("seed", range(30))
async def test_tree_random_tree_finds_optimum_and_respects_iteration_limit(seed):
    rng = random.Random(seed)
    children = {}
    terminal_states = []

    def build_subtree(action):
        if len(action) == 7 or (action and rng.random() < 0.4):
            terminal_states.append(create_terminal_state(action, rng.uniform(-20, 20), action))
            return terminal_states[-1]
        children[action] = [build_subtree(action + letter) for letter in "abc"[: rng.randint(1, 3)]]
        return SearchState(action=action, prior=rng.uniform(-20, 20))

    build_subtree("")
    tree, proposer = await run_search(children, finished=10_000, iterations=10_000)
    assert tree.get_best_node().state is max(terminal_states, key=lambda state: state.prior)
    assert sorted(proposer.expanded_actions) == sorted(children)
    _, proposer = await run_search(children, finished=10_000, iterations=3)
    assert len(proposer.expanded_actions) == min(3, len(children))
