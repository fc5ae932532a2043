"""The `mcts` reranker: estimates the most probable answer and selects shots that elicit it.

A branch's reward is the probability, under the current belief, that the scorer's reply to it is correct.
"""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace

from treeshot.plugins.contract import Query
from treeshot.plugins.rerankers.branches import (
    Branch,
    create_rng,
    describe_node,
    rank_expandable_nodes,
    sample_hit,
)
from treeshot.plugins.rerankers.mcts.answer_distribution import AnswerDistribution, sample_distribution
from treeshot.plugins.rerankers.mcts.belief import compute_belief
from treeshot.plugins.rerankers.mcts.field_selection import select_by_field
from treeshot.plugins.rerankers.mcts.trials import TrialStats, TrialStatsCache
from treeshot.plugins.tree_search import Node, search_tree
from treeshot.prompts import few_shot
from treeshot.text.answer_matching import normalise_answer
from treeshot.text.json_answers import parse_json_answer
from treeshot.types import Hit


async def rerank(query: Query, hits: Sequence[Hit], k: int) -> Sequence[Hit]:
    if hits and parse_json_answer(hits[0].example.answer):
        return await select_by_field(query, hits, k)
    trial_stats = query.services.cache(TrialStatsCache).get_stats(query, k)
    tree = _ShotSearch(query, hits, min(k, len(hits)), trial_stats)
    query.explain = tree.to_dict
    if (answer := tree.get_confident_answer()) is not None:
        query.best_so_far = tree.get_or_add_node(tree.build_supporting_branch(answer)).state
        return query.best_so_far
    if query.settings.mcts.trials and not any(map(tree.has_strong_vote, tree.vote)):
        query.best_so_far = () if trial_stats.zero_shot_odds > 1 else None
        await trial_stats.run_trial(query, hits, k)
        query.best_so_far = () if trial_stats.zero_shot_odds > 1 else None
        if trial_stats.is_harmful:
            return ()
    steps = search_tree(
        tree.root,
        select=tree.select_nodes,
        expand=tree.expand_node,
        evaluate=tree.evaluate_node,
        backup=tree.backpropagate_reward,
    )
    async with aclosing(steps):
        async for _ in steps:
            if tree.top_k_branch in tree.distributions:
                query.best_so_far = tree.get_best_branch()
    query.best_so_far = tree.get_best_branch()
    return query.best_so_far


class _ShotSearch:
    def __init__(self, query: Query, hits: Sequence[Hit], depth: int, trial_stats: TrialStats) -> None:
        self._query = query
        self._hits = hits
        self._depth = depth
        self._trial_stats = trial_stats
        self._settings = query.settings.mcts
        self._rng = create_rng(query)
        self.root: Node[Branch] = Node(())
        self.top_k_branch: Branch = tuple(hits[:depth])
        problem = query.ask.problem
        duplicates = (hit for hit in hits if hit.example.problem.is_duplicate_of(problem))
        newest_duplicate = max(duplicates, key=lambda hit: hit.serial, default=None)
        self.vote = (
            {normalise_answer(newest_duplicate.example.answer): 1.0}
            if newest_duplicate
            else query.calibration.estimate_probabilities(problem, hits)
        )
        self.distributions: dict[Branch, AnswerDistribution] = {}
        self._requested_branches: set[Branch] = set()
        self._novelty: dict[Branch, float] = {self.top_k_branch: 1.0}
        self._wave_count = 0
        self._rollout_count = 0

    def get_confident_answer(self) -> str | None:
        """Return the answer whose vote reaches the `sure` setting, or None.

        If the query is a stored example, the newest duplicate's answer has a vote of 1.
        """
        return next(
            (answer for answer, probability in self.vote.items() if probability >= self._settings.sure), None
        )

    def has_strong_vote(self, answer: str) -> bool:
        """Return whether the vote for `answer` is at least halfway between chance level and 1."""
        choice_count = len(self._query.ask.problem.choices)
        return self.vote.get(answer, 0) >= (1 + (1 / choice_count if choice_count else 0)) / 2

    def get_belief(self) -> dict[str, float]:
        # A reply's weight is its fraction of new shots. Shots selected for their answer have weight 0.
        weights = self._novelty | {(): self._trial_stats.zero_shot_odds}
        weighted_distributions = [
            (distribution, weights.get(branch, 0)) for branch, distribution in self.distributions.items()
        ]
        choices = [normalise_answer(choice) for choice in self._query.ask.problem.choices]
        return compute_belief(choices, self.vote, weighted_distributions, self._settings.scorer_weight)

    def get_best_branch(self) -> Branch:
        """Return the branch with the highest reward. Ties go to top-k, then to the most confident reply."""
        belief = self.get_belief()

        def get_sort_key(branch: Branch) -> tuple[float, bool, float]:
            distribution = self.distributions[branch]
            return (
                belief.get(distribution.answer, 0),
                branch == self.top_k_branch,
                distribution.probabilities.get(distribution.answer, 0),
            )

        return max(self.distributions, key=get_sort_key)

    def build_supporting_branch(self, answer: str) -> Branch:
        """Return the nearest hits whose normalised answer is `answer`."""
        query = self._query
        supporting_hits = [hit for hit in self._hits if normalise_answer(hit.example.answer) == answer][
            : self._depth
        ]
        stressed = (
            self._settings.stress
            and self.has_strong_vote(answer)
            and few_shot.needs_stress([hit.example for hit in supporting_hits], query.ask, query.shot_format)
        )
        return tuple(replace(hit, stressed=stressed) for hit in supporting_hits)

    def get_or_add_node(self, branch: Branch) -> Node[Branch]:
        node = self.root
        for depth in range(1, len(branch) + 1):
            matching_children = [child for child in node.children if child.state == branch[:depth]]
            node = matching_children[0] if matching_children else node.add_child(branch[:depth])
        return node

    def select_nodes(self, root: Node[Branch]) -> Sequence[Node[Branch]]:
        self._wave_count += 1
        if self._wave_count == 1:
            return [root]
        if self._wave_count > self._settings.waves or self._has_converged():
            return []
        nodes = rank_expandable_nodes(root, self._depth, self._settings.children, self._settings.exploration)
        return [root, *(node for node in nodes if node is not root)][: self._settings.width]

    async def expand_node(self, node: Node[Branch]) -> Sequence[Node[Branch]]:
        branches = (
            [self.top_k_branch, ()]
            if self._wave_count == 1
            else [self._propose_supporting_branch() or self._sample_rollout(node)]
        )
        new_branches = [branch for branch in branches if branch not in self._requested_branches]
        self._requested_branches.update(new_branches)
        return [self.get_or_add_node(branch) for branch in new_branches]

    async def evaluate_node(self, node: Node[Branch]) -> float:
        query = self._query
        distribution = await sample_distribution(
            query.scorer, query.prompt(node.state), query.ask, query.settings.reply_tokens
        )
        self.distributions[node.state] = distribution
        return self.get_belief().get(distribution.answer, 0)

    def backpropagate_reward(self, evaluated_node: Node[Branch], _reward: float) -> None:
        """Set each Q to the maximum reward in its subtree. Each reply changes the belief, so recompute all."""
        for node in evaluated_node.get_path():
            node.visits += 1
        belief = self.get_belief()
        rewards = {
            branch: belief.get(distribution.answer, 0) for branch, distribution in self.distributions.items()
        }
        for node in self.root.walk_subtree():
            node.value = max(rewards.get(descendant.state, 0) for descendant in node.walk_subtree())

    def to_dict(self) -> dict[str, object]:
        def describe_reply(node: Node[Branch]) -> dict[str, object]:
            distribution = self.distributions.get(node.state)
            reply_fields = (
                {"reply": distribution.reply, "chances": distribution.probabilities} if distribution else {}
            )
            return describe_node(node, self._query.best_so_far) | reply_fields

        state = {"vote": self.vote, "belief": self.get_belief(), "record": self._trial_stats.to_dict()}
        return state | self.root.describe(describe_reply)

    def _has_converged(self) -> bool:
        """Return whether a branch yields the most probable answer, unanimously or with enough probability."""
        predicted_answers = {distribution.answer for distribution in self.distributions.values()}
        winner, probability = next(iter(self.get_belief().items()), (None, 0.0))
        return winner in predicted_answers and (
            probability >= self._settings.settled or len(predicted_answers) == 1
        )

    def _propose_supporting_branch(self) -> Branch:
        """Return untried shots that support the most probable answer, or () if a branch already yields it."""
        winner = next(iter(self.get_belief()), "")
        branch = self.build_supporting_branch(winner)
        is_predicted = any(distribution.answer == winner for distribution in self.distributions.values())
        return () if is_predicted or branch in self._requested_branches else branch

    def _sample_rollout(self, node: Node[Branch]) -> Branch:
        """Extend `node`, preferring examples that no branch has used, so that the reply is new evidence."""
        if (
            self._rollout_count >= self._settings.rollouts
            or self._trial_stats.harmed_count > self._trial_stats.helped_count
        ):
            return ()
        self._rollout_count += 1
        branch = node.state
        used_examples = {
            hit.example for requested_branch in self._requested_branches for hit in requested_branch
        }
        while len(branch) < self._depth:
            unused_hits = [
                hit
                for hit in self._hits
                if all(hit.example is not branch_hit.example for branch_hit in branch)
            ]
            candidates = ([hit for hit in unused_hits if hit.example not in used_examples] or unused_hits)[
                : self._depth
            ]
            branch = (*branch, sample_hit(self._rng, candidates))
        self._novelty.setdefault(
            branch, sum(hit.example not in used_examples for hit in branch) / len(branch)
        )
        return branch
