"""The `rcts` reranker: the tree search with self and mutual rewards of arXiv 2506.07785."""

from collections.abc import Sequence
from contextlib import aclosing
from statistics import fmean

from treeshot.concurrency import gather_or_cancel
from treeshot.models.contract import Sampling
from treeshot.plugins.contract import Hooks, Query
from treeshot.plugins.rerankers.branches import (
    Branch,
    compute_accuracy,
    create_rng,
    describe_node,
    rank_expandable_nodes,
    sample_hit,
)
from treeshot.plugins.tree_search import Node, search_tree
from treeshot.prompts import few_shot
from treeshot.prompts.question_parser import ParsedQuestion
from treeshot.prompts.structured_answers import extract_label, get_reply_schema
from treeshot.text import answer_matching
from treeshot.text.json_answers import parse_json_answer
from treeshot.types import Hit, Prompt, Turn

_ANSWER_TOKENS = 32


@Hooks(get_deadline_ms=lambda settings: settings.rcts.deadline_ms)
async def rerank(query: Query, hits: Sequence[Hit], k: int) -> Sequence[Hit]:
    tree = _RctsTree(query, hits, min(k, len(hits)))
    query.explain = tree.describe_tree
    steps = search_tree(
        tree.root,
        select=tree.select_nodes,
        expand=tree.expand_node,
        evaluate=tree.evaluate_leaf,
        backup=backpropagate_reward,
    )
    async with aclosing(steps):
        async for _ in steps:
            query.best_so_far = find_best_branch(tree.root)
    query.best_so_far = query.best_so_far or tuple(hits[:k])
    return query.best_so_far


def backpropagate_reward(leaf: Node[Branch], reward: float) -> None:
    """Q(p) ← ½·[(Q(p)·N(p) + Q(c)) / (N(p) + 1) + max over p's children of Q], for each ancestor p."""
    leaf.value = reward
    leaf.visits = 1
    child = leaf
    while parent := child.parent:
        mean = (parent.value * parent.visits + child.value) / (parent.visits + 1)
        parent.value = (mean + max(sibling.value for sibling in parent.children)) / 2
        parent.visits += 1
        child = parent


def find_best_branch(root: Node[Branch]) -> Branch:
    """Return the evaluated path with the largest sum of Q. The top-k branch is added first, so it wins ties."""
    leaves = (node for node in root.walk_subtree() if node.visits and not node.children)
    return max(leaves, key=lambda leaf: round(sum(node.value for node in leaf.get_path()), 9)).state


def _read_answer(reply: str, parsed_question: ParsedQuestion, hit: Hit) -> str:
    """Return the answer in `reply`, as a plain label if `hit`'s answer is one."""
    label = None if parse_json_answer(hit.example.answer) else extract_label(reply, parsed_question)
    return label or parsed_question.extract_answer(reply)


class _RctsTree:
    def __init__(self, query: Query, hits: Sequence[Hit], depth: int) -> None:
        self._query = query
        self._hits = hits
        self._depth = depth
        self._settings = query.settings.rcts
        self._schema = get_reply_schema(query.ask)
        self._rng = create_rng(query)
        self.root: Node[Branch] = Node(())
        self.replies: dict[Node[Branch], str] = {}
        self._rollout_count = 0

    def select_nodes(self, root: Node[Branch]) -> Sequence[Node[Branch]]:
        if self._rollout_count >= self._settings.rollouts:
            return []
        return rank_expandable_nodes(root, self._depth, self._settings.children, self._settings.exploration)[
            :1
        ]

    async def expand_node(self, node: Node[Branch]) -> Sequence[Node[Branch]]:
        if self._rollout_count:
            return await self._generate_answers([self._roll_out(node)])
        initial_leaves = [self._roll_out(node, use_top_k=True)]
        if min(self._settings.rollouts, self._settings.children) > 1:
            initial_leaves.append(self._roll_out(node))
        await self._generate_answers([self.root, *initial_leaves])
        zero_shot_answer, *leaf_answers = (
            self._query.ask.extract_answer(reply) for reply in self.replies.values()
        )
        is_unanimous = await compute_accuracy(leaf_answers, [zero_shot_answer], self._query.ask.problem) == 1
        return [] if is_unanimous and self._settings.early_stop else initial_leaves

    async def evaluate_leaf(self, leaf: Node[Branch]) -> float:
        reply = self.replies[leaf]
        mutual_hits = self._hits[: self._settings.mutual_questions]
        reasoning = answer_matching.split_reply(reply)[0]
        mutual_calls = [self._compute_mutual_reward(reply, hit) for hit in mutual_hits]
        if not reasoning or self._schema:
            return fmean(await gather_or_cancel(mutual_calls))
        self_reward, *mutual_rewards = await gather_or_cancel(
            [self._compute_self_reward(reasoning, self._query.ask.extract_answer(reply)), *mutual_calls]
        )
        return self._settings.alpha * self_reward + (1 - self._settings.alpha) * fmean(mutual_rewards)

    def describe_tree(self) -> dict[str, object]:
        selected_branch = self._query.best_so_far
        return self.root.describe(
            lambda node: describe_node(node, selected_branch) | {"reply": self.replies.get(node)}
        )

    def _roll_out(self, node: Node[Branch], *, use_top_k: bool = False) -> Node[Branch]:
        self._rollout_count += 1
        while len(node.state) < self._depth:
            unused_hits = [hit for hit in self._hits if hit not in node.state]
            node = node.add_child(
                (*node.state, unused_hits[0] if use_top_k else sample_hit(self._rng, unused_hits))
            )
        return node

    async def _generate_answers(self, nodes: Sequence[Node[Branch]]) -> Sequence[Node[Branch]]:
        greedy_sampling = Sampling(self._query.settings.reply_tokens, json_schema=self._schema)
        replies = await gather_or_cancel(
            self._query.scorer.sample(self._query.prompt(node.state), greedy_sampling) for node in nodes
        )
        self.replies |= {
            node: reply.value[0].text.strip() for node, reply in zip(nodes, replies, strict=True)
        }
        return nodes

    async def _compute_self_reward(self, reasoning: str, answer: str) -> float:
        """Return the fraction of answers sampled from the query and `reasoning` that equal `answer`."""
        parsed_question = self._query.ask
        turn = Turn(
            "user", (*parsed_question.turn.parts, f"Reasoning: {reasoning}\nGive only the final answer.")
        )
        samples = await self._sample_responses(
            (*parsed_question.build_prompt()[:-1], turn), self._settings.self_samples, _ANSWER_TOKENS
        )
        return await compute_accuracy(
            [parsed_question.extract_answer(sample) for sample in samples], [answer], parsed_question.problem
        )

    async def _compute_mutual_reward(self, reply: str, hit: Hit) -> float:
        """Return the accuracy on `hit`'s question, with the query and `reply` as the only shot."""
        prompt, example_question = few_shot.build_mutual_prompt(hit.example, self._query.ask, reply)
        samples = await self._sample_responses(
            prompt, self._settings.mutual_samples, self._query.settings.reply_tokens
        )
        return await compute_accuracy(
            [_read_answer(sample, example_question, hit) for sample in samples],
            hit.example.answers,
            example_question.problem,
        )

    async def _sample_responses(self, prompt: Prompt, sample_count: int, max_tokens: int) -> list[str]:
        sampling = Sampling(
            max_tokens,
            sample_count,
            self._settings.temperature,
            seed=self._rng.getrandbits(31),
            json_schema=self._schema,
        )
        return [sample.text for sample in (await self._query.scorer.sample(prompt, sampling)).value]
