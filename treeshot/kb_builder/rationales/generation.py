"""Generate a rationale for one example, and verify it by self-consistency."""

import math
import re
import zlib
from dataclasses import dataclass, replace

from treeshot.kb_builder.rationales import answer_masking
from treeshot.models.contract import Model, Sample, Sampling
from treeshot.settings.reasoning import ReasoningSettings
from treeshot.text import answer_matching
from treeshot.types import Example, Problem, Prompt, Turn


@dataclass(frozen=True, slots=True)
class Rationale:
    text: str
    score: float
    """The fraction of sampled answers that are correct, given the rationale with its answer masked."""


class RationaleGenerator:
    """Generates and verifies rationales for one example. Sampling is determined by the example and `seed`."""

    def __init__(self, model: Model, example: Example, settings: ReasoningSettings, seed: int = 0) -> None:
        self._model = model
        self._example = example
        self._settings = settings
        self._seed = seed
        self._is_correct_without_rationale: bool | None = None

    async def generate_verified(self) -> Rationale | None:
        rejected_texts = set()
        for attempt in range(self._settings.rationales):
            sample = await self.sample_rationale(attempt)
            text = answer_masking.extract_steps(sample.text, truncated=sample.truncated)
            if text not in rejected_texts and (score := await self.verify_rationale(text)) is not None:
                return Rationale(text, score)
            rejected_texts.add(text)
        return None

    async def sample_rationale(self, attempt: int) -> Sample:
        problem = self._example.problem
        request = (
            f"{_format_problem(problem)}\nThe correct answer is: {self._example.answer}\n"
            "Explain step by step, in two to four short sentences, what can be seen and how it leads to "
            "this answer."
        )
        sampling = self._build_sampling(self._settings.max_tokens, 1, f"write {attempt}")
        return (await self._model.sample((Turn("user", (*problem.images, request)),), sampling)).value[0]

    async def verify_rationale(self, text: str) -> float | None:
        """Return the score of `text` if it leads to the answer without stating it, and otherwise None.

        If the model is correct without a rationale, any text would pass that test. In that case the rationale
        must also lead to the answer without the images, which requires it to describe them.
        """
        if not answer_masking.is_informative(text, self._example):
            return None
        problem = self._example.problem
        masked_rationale = answer_masking.mask_answer(text, self._example)
        score = await self.estimate_pass_rate(problem, masked_rationale)
        if score is None or not problem.images:
            return score
        if self._is_correct_without_rationale is None:
            self._is_correct_without_rationale = (
                await self.estimate_pass_rate(problem, "", scored=False) is not None
            )
        if self._is_correct_without_rationale:
            text_only_score = await self.estimate_pass_rate(
                replace(problem, images=()), masked_rationale, scored=False
            )
            return None if text_only_score is None else score
        return score

    async def count_correct_answers(
        self, problem: Problem, masked_rationale: str, sample_count: int, sampled_count: int = 0
    ) -> int:
        """Sample `sample_count` answers after `sampled_count` earlier ones. Return the number correct."""
        sampling = self._build_sampling(
            self._estimate_answer_tokens(), sample_count, f"check {sampled_count} {masked_rationale}"
        )
        return sum(
            map(
                self._is_correct,
                (
                    await self._model.sample(_build_verification_prompt(problem, masked_rationale), sampling)
                ).value,
            )
        )

    async def estimate_pass_rate(
        self, problem: Problem, masked_rationale: str, *, scored: bool = True
    ) -> float | None:
        """Return the estimated fraction of correct answers, or None if verification fails.

        One greedy answer decides most cases with a tenth of the tokens. If it is wrong, most samples will not
        be correct. If it is correct, its probability is a lower bound on the fraction of correct samples.
        """
        greedy_sampling = Sampling(self._estimate_answer_tokens(), top_logprobs=5)
        [reply] = (
            await self._model.sample(_build_verification_prompt(problem, masked_rationale), greedy_sampling)
        ).value
        if not self._is_correct(reply):
            return None
        if reply.tokens and (probability := _compute_reply_probability(reply)) >= self._settings.pass_share:
            return round(min(probability, 1.0), 3)
        return await self.sample_pass_rate(problem, masked_rationale, scored=scored)

    async def sample_pass_rate(
        self, problem: Problem, masked_rationale: str, *, scored: bool = True
    ) -> float | None:
        """Return the fraction of sampled answers that are correct, or None if it is below `pass_share`.

        Sampling stops once failure is certain or, unless `scored` is set, once a pass is certain.
        """
        check_count = self._settings.checks
        required_count = math.ceil(check_count * self._settings.pass_share - 1e-9)
        correct_count = sampled_count = 0
        while sampled_count < check_count and (scored or correct_count < required_count):
            misses_to_fail = check_count - required_count + 1 - (sampled_count - correct_count)
            if misses_to_fail <= 0:
                return None
            remaining_count = check_count - sampled_count if scored else required_count - correct_count
            # If most samples so far are correct, a pass is likely, and a single request saves round trips.
            sample_count = (
                remaining_count if 2 * correct_count > sampled_count else min(remaining_count, misses_to_fail)
            )
            correct_count += await self.count_correct_answers(
                problem, masked_rationale, sample_count, sampled_count
            )
            sampled_count += sample_count
        return correct_count / sampled_count if correct_count >= required_count else None

    def _is_correct(self, reply: Sample) -> bool:
        problem = self._example.problem
        return (
            answer_matching.score_reply(reply.text, self._example.answers, problem.choices, problem.stem)
            > 0.5
        )

    def _estimate_answer_tokens(self) -> int:
        return (
            12
            + max(len(text.encode()) for text in (*self._example.problem.choices, *self._example.answers))
            // 2
        )

    def _build_sampling(self, max_tokens: int, sample_count: int, purpose: str) -> Sampling:
        seed = zlib.crc32(f"{self._seed} {self._example.id} {purpose}".encode(errors="replace")) >> 1
        return Sampling(max_tokens, sample_count, self._settings.temperature, self._settings.top_p, seed)


def _compute_reply_probability(reply: Sample) -> float:
    """Return the probability of the text of `reply`, ignoring letter case and trailing punctuation."""
    tokens = list(reply.tokens)
    while len(tokens) > 1 and re.fullmatch(r"[\s.!]*|<.*>", tokens[-1].text):
        tokens.pop()
    return math.prod(
        sum(
            math.exp(logprob)
            for text, logprob in {**token.top, token.text: token.logprob}.items()
            if text.strip().casefold() == token.text.strip().casefold()
        )
        for token in tokens
    )


def _build_verification_prompt(problem: Problem, masked_rationale: str) -> Prompt:
    reasoning = f"\nReasoning: {masked_rationale}" if masked_rationale else ""
    return (
        Turn(
            "user", (*problem.images, f"{_format_problem(problem)}{reasoning}\nGive only the final answer.")
        ),
    )


def _format_problem(problem: Problem) -> str:
    """Format `problem` with unlabelled choices, so that no rationale cites a label: shots reorder them."""
    options = "".join(f"\n- {choice}" for choice in problem.choices)
    return problem.stem + (f"\nOptions:{options}" if options else "")
