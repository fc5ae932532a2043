"""Estimate whether shots help when the kNN vote is weak, by scoring examples with and without shots."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from cachetools import TTLCache

from treeshot.concurrency import gather_or_cancel
from treeshot.models.contract import ModelUnavailable, Sampling
from treeshot.plugins.contract import Query
from treeshot.plugins.rerankers.branches import compute_accuracy
from treeshot.plugins.services import Services
from treeshot.prompts import few_shot
from treeshot.prompts.question_parser import build_question
from treeshot.types import Example, Hit

_STATS_TTL_SECONDS = 86_400
_HARM_Z_SCORE = 1.4
"""The z-score by which shots must underperform zero-shot before the search is skipped."""
_PRIOR_ODDS = 1.25


@dataclass(slots=True)
class TrialStats:
    search_count: int = 0
    tried_ids: set[str] = field(default_factory=set)
    helped_count: int = 0
    harmed_count: int = 0
    zero_shot_correct_count: int = 0
    """The number of trials that the scorer answered correctly without shots."""

    @property
    def zero_shot_odds(self) -> float:
        """The odds that the zero-shot reply is correct when it differs from the few-shot reply.

        The prior favours zero-shot if the scorer has answered any trial correctly without shots.
        """
        return (
            (self.harmed_count + 1)
            / (self.helped_count + 1)
            * (_PRIOR_ODDS if self.zero_shot_correct_count else 1 / _PRIOR_ODDS)
        )

    @property
    def is_harmful(self) -> bool:
        return self.harmed_count - self.helped_count > _HARM_Z_SCORE * math.sqrt(
            self.harmed_count + self.helped_count
        )

    async def run_trial(self, query: Query, hits: Sequence[Hit], k: int) -> None:
        """Run a trial on the nearest untried example, limited to 2·√n trials per n searches."""
        self.search_count += 1
        example = next((hit.example for hit in hits if hit.example.id not in self.tried_ids), None)
        if example is None or len(self.tried_ids) ** 2 >= 4 * self.search_count:
            return
        if other_examples := [
            hit.example for hit in hits if not hit.example.problem.is_duplicate_of(example.problem)
        ]:
            self.tried_ids.add(example.id)
            try:
                zero_shot_score, few_shot_score = await gather_or_cancel(
                    _score_example(query, example, shots) for shots in ((), other_examples[:k])
                )
            except ModelUnavailable:  # an outage must not consume the trial budget
                self.tried_ids.remove(example.id)
                raise
            self.helped_count += few_shot_score > zero_shot_score
            self.harmed_count += few_shot_score < zero_shot_score
            self.zero_shot_correct_count += zero_shot_score > 0

    def to_dict(self) -> dict[str, int]:
        return {"trials": len(self.tried_ids), "helped": self.helped_count, "harmed": self.harmed_count}


class TrialStatsCache:
    """Trial statistics per collection. An entry is reset after a day or when the calibration changes."""

    def __init__(self, _: Services) -> None:
        self._stats: TTLCache[object, TrialStats] = TTLCache(1_000, ttl=_STATS_TTL_SECONDS)

    def get_stats(self, query: Query, k: int) -> TrialStats:
        return self._stats.setdefault(
            (query.collection, query.calibration, query.shot_format, k), TrialStats()
        )


async def _score_example(query: Query, example: Example, shots: Sequence[Example]) -> float:
    """Return the scorer's accuracy on `example` with `shots`.

    The prompt contains no client input, so that one client cannot influence the results of others.
    """
    parsed_question = build_question(example.problem)
    prompt = parsed_question.build_prompt(few_shot.render_examples(shots, parsed_question, query.shot_format))
    reply = await query.scorer.sample(prompt, Sampling(query.settings.reply_tokens))
    return await compute_accuracy(
        [parsed_question.extract_answer(reply.value[0].text)], example.answers, example.problem
    )
