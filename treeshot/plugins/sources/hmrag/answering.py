"""Generate an answer from one source's evidence with the scorer, and merge answers that agree."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from treeshot.evidence import Evidence, prepend_evidence
from treeshot.models.contract import Model, Sample, Sampling
from treeshot.plugins.contract import Query
from treeshot.plugins.sources.hmrag import grounding
from treeshot.prompts.question_parser import ParsedQuestion
from treeshot.text import answer_matching, segmentation
from treeshot.text.control_tokens import strip_thinking
from treeshot.types import Problem, Turn

_BREVITY_INSTRUCTION = "Answer in as few words as possible."
_MERGE_PROMPT = (
    "These answers to one question agree. Write them as one short answer.\nQuestion: {}\nAnswers:\n{}"
)
_NO_ANSWER = re.compile(
    r"(?i)^\W*(?:unknown|n/a|none given)\W*$|(?:\bnot|n['’]t) (?:say|know|mention|provide|specif|state|contain)"
    r"|\b(?:cannot|can't) be determined|\bno information|不知道|未提及|无法确定"
)
_ALTERNATIVES = re.compile(r"(?i)\b(?:or|of these|among|between)\b|还是|或")
_MAX_NAME_WORDS = 4


@dataclass(frozen=True, slots=True)
class SourceAnswer:
    text: str = ""
    """Empty if the source has no answer."""
    logprob: float | None = None
    """The log-probability of the chosen option's label, if the model reports it."""


async def generate_answer(query: Query, evidence: Sequence[Evidence], is_link: bool) -> SourceAnswer:
    """Return the scorer's answer. If `is_link`, constrain it to a name for use in another sub-question."""
    problem = query.ask.problem
    if problem.choices:
        return await choose_option(query, evidence)
    call = query.services.call
    turn = await call(_build_turn, query.ask, evidence)
    regex = await call(_build_name_regex, problem, evidence) if is_link else None
    [sample] = (
        await query.scorer.sample((turn,), Sampling(query.settings.hmrag.answer_tokens, regex=regex))
    ).value
    return await call(_parse_answer, sample, problem, evidence)


async def choose_option(query: Query, evidence: Sequence[Evidence]) -> SourceAnswer:
    turn = await query.services.call(_build_turn, query.ask, evidence)
    sampling = Sampling(query.settings.hmrag.answer_tokens, top_logprobs=1)
    [sample] = (await query.scorer.sample((turn,), sampling)).value
    return await query.services.call(_parse_choice, sample, query.ask)


async def merge_answers(model: Model, question: str, answers: Sequence[str], max_tokens: int) -> str:
    """Return the model's merge of `answers`, or `answers[0]` if it is empty, truncated or adds content words."""
    question = question[-grounding.MAX_QUESTION_CHARACTERS :]
    request = _MERGE_PROMPT.format(question, "\n".join(f"- {answer_text}" for answer_text in answers))
    [sample] = (await model.sample((Turn("user", (request,)),), Sampling(max_tokens))).value
    merged_answer = " ".join(sample.text.split())
    is_faithful = set(segmentation.find_content_words(merged_answer)) <= set(
        segmentation.split_words(" ".join((question, *answers)))
    )
    return merged_answer if merged_answer and is_faithful and not sample.truncated else answers[0]


def _build_turn(ask: ParsedQuestion, evidence: Sequence[Evidence]) -> Turn:
    problem = ask.problem
    texts = (ask.layout.format_problem(problem),) if problem.choices else (problem.stem, _BREVITY_INSTRUCTION)
    return prepend_evidence(Turn("user", (*problem.images, *texts)), evidence)


def _build_name_regex(problem: Problem, evidence: Sequence[Evidence]) -> str | None:
    """Return a regex for the phrases of `evidence` that the question lacks, or None if there are none."""
    is_in_question = segmentation.compile_matcher(problem.stem[-grounding.MAX_QUESTION_CHARACTERS :])
    sentences = (sentence for item in evidence for sentence in segmentation.split_sentences(item.text))
    phrases = (
        phrase
        for sentence in sentences
        for phrase in segmentation.find_entity_phrases(sentence, _MAX_NAME_WORDS)
    )
    candidates = [phrase for phrase in phrases if not is_in_question(phrase)]
    return segmentation.build_alternation(candidates) + r"\.?" if candidates else None


def _parse_answer(sample: Sample, problem: Problem, evidence: Sequence[Evidence]) -> SourceAnswer:
    question = problem.stem[-grounding.MAX_QUESTION_CHARACTERS :]
    answer_text = answer_matching.extract_answer(strip_thinking(sample.text)).strip().rstrip(".。")
    repeats_question = segmentation.contains_phrase(question, answer_text) and not _ALTERNATIVES.search(
        question
    )
    if sample.truncated or repeats_question or _NO_ANSWER.search(answer_text):
        return SourceAnswer()
    return SourceAnswer(answer_text if grounding.is_grounded(answer_text, question, evidence) else "")


def _parse_choice(sample: Sample, ask: ParsedQuestion) -> SourceAnswer:
    choices = ask.problem.choices
    labels = ask.layout.labels
    complete_text = sample.text.rpartition("\n")[0] if sample.truncated else sample.text
    if (choice_index := answer_matching.match_choice(complete_text, choices, labels)) is None:
        return SourceAnswer()
    label_logprobs = (
        token.logprob for token in sample.tokens if token.text.strip(" (*") in labels[choice_index:][:1]
    )
    return SourceAnswer(choices[choice_index], next(label_logprobs, None))
