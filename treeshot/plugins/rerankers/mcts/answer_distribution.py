"""Derive a distribution over answers from one greedy reply's logprobs, instead of sampling many replies."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from treeshot.models.contract import Model, Sample, Sampling, Token
from treeshot.prompts.question_parser import ParsedQuestion
from treeshot.prompts.structured_answers import extract_label, get_reply_schema
from treeshot.text import answer_matching
from treeshot.types import Prompt


@dataclass(frozen=True, slots=True)
class AnswerDistribution:
    reply: str
    answer: str
    """The reply's answer, normalised."""
    probabilities: dict[str, float]
    """Keyed by normalised answer. The values sum to at most 1."""


async def sample_distribution(
    scorer: Model, prompt: Prompt, parsed_question: ParsedQuestion, max_tokens: int
) -> AnswerDistribution:
    reply = await scorer.sample(
        prompt, Sampling(max_tokens, top_logprobs=10, json_schema=get_reply_schema(parsed_question))
    )
    return parse_distribution(reply.value[0], parsed_question)


def parse_distribution(sample: Sample, parsed_question: ParsedQuestion) -> AnswerDistribution:
    """Return the answer distribution of `sample`.

    Without logprobs, the sampled answer has probability 1. The distribution is empty if the sample is
    truncated or matches none of the question's choices.
    """
    if (label := extract_label(sample.text, parsed_question)) is not None:
        answer = answer_matching.normalise_answer(label)
        return AnswerDistribution(sample.text.strip(), answer, {answer: 1.0})
    answer = answer_matching.normalise_answer(parsed_question.extract_answer(sample.text))
    choices = [answer_matching.normalise_answer(choice) for choice in parsed_question.problem.choices]
    if sample.truncated or (choices and answer not in choices):
        probabilities = {}
    elif choices:
        choice_probabilities = _compute_choice_probabilities(_find_answer_tokens(sample), parsed_question)
        probabilities = {choices[index]: probability for index, probability in choice_probabilities.items()}
        if probabilities.get(answer, 0) == 0:
            probabilities = {answer: 1.0}
    else:
        probabilities = {answer: 1.0}  # token probabilities measure phrasing more than correctness
    return AnswerDistribution(sample.text.strip(), answer, probabilities)


def _find_answer_tokens(sample: Sample) -> Sequence[Token]:
    text = "".join(token.text for token in sample.tokens)
    answer = answer_matching.split_reply(sample.text)[1].rstrip(".")
    start = text.rfind(answer)
    end = 0
    answer_tokens = []
    for token in sample.tokens if start >= 0 else ():
        end += len(token.text)
        if end > start and end - len(token.text) < start + len(answer):
            answer_tokens.append(token)
    return answer_tokens


def _compute_choice_probabilities(
    tokens: Sequence[Token], parsed_question: ParsedQuestion
) -> dict[int, float]:
    """Return the probability of each choice, keyed by index.

    At each token, an alternative token's probability is divided among the choices that it is a prefix of.
    """
    probabilities: dict[int, float] = defaultdict(float)
    prefix = ""
    prefix_probability = 1.0
    # In a textual answer, "C" is a prefix of "Cantaloupe", not a label.
    is_textual = re.match(r"\W*[^\W\d]{2}", "".join(token.text for token in tokens))
    labels = () if is_textual else parsed_question.layout.labels
    for token in tokens:
        is_unambiguous = len(_match_choice_prefix(prefix + token.text, parsed_question, labels)) == 1
        for text, logprob in {**token.top, token.text: token.logprob}.items():
            if is_unambiguous or text != token.text:
                for index in (
                    matching_indices := _match_choice_prefix(prefix + text, parsed_question, labels)
                ):
                    probabilities[index] += prefix_probability * math.exp(logprob) / len(matching_indices)
        if is_unambiguous:
            return probabilities
        prefix = prefix + token.text
        prefix_probability = prefix_probability * math.exp(token.logprob)
    return {}


def _match_choice_prefix(prefix: str, parsed_question: ParsedQuestion, labels: Sequence[str]) -> list[int]:
    prefix = prefix.strip(" \n*([.)]")
    choices = parsed_question.problem.choices
    if prefix in labels[: len(choices)]:
        return [labels.index(prefix)]
    return [
        index
        for index, choice in enumerate(choices)
        if prefix and choice.casefold().startswith(prefix.casefold())
    ]
