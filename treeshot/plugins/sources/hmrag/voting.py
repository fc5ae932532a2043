"""Measure agreement between answers with a weighted mean of ROUGE-L and BLEU."""

import re
from collections.abc import Sequence
from itertools import combinations, starmap

from rapidfuzz.distance import LCSseq
from sacrebleu.metrics.bleu import BLEU

from treeshot.plugins.sources.hmrag.grounding import MAX_QUESTION_CHARACTERS
from treeshot.settings.sources import HmragSettings
from treeshot.text import answer_matching, segmentation
from treeshot.types import Problem

# Without `effective_order`, an answer of fewer than four words scores 0 even against itself.
_BLEU = BLEU(tokenize="none", effective_order=True)
_STEM_LENGTH = 4
_CONTRAST_WORDS = frozenset(
    ["before", "after", "over", "under", "since", "until", "all", "some", "must", "may"]
)
"""Function words that change the meaning of an answer."""
_NEGATION = re.compile(r"(?i)\b(?:no|not|never|cannot|neither|without|false)\b|n['’]t\b|[不没沒无無非否未]")


def strip_question_words(answer: str, question: str) -> str:
    """Return the words that `answer` adds to `question`, so that answers cannot agree just by repeating it."""
    question_stems = segmentation.extract_stems(question, _STEM_LENGTH)
    words = (word.text for word in segmentation.find_word_spans(answer))
    new_words = [
        word
        for word in words
        if not segmentation.extract_stems(word, _STEM_LENGTH) <= question_stems
        or word.lower() in _CONTRAST_WORDS
    ]
    return " ".join([*_NEGATION.findall(answer)[:1], *new_words]) if new_words else answer


def compute_similarity(answer: str, other_answer: str, rouge_weight: float) -> float:
    """Return a symmetric similarity from 0 to 1. It is 0 if the numbers, names or negation differ."""
    tokens = _tokenize_answer(answer)
    other_tokens = _tokenize_answer(other_answer)
    if not tokens or not other_tokens or tokens == other_tokens:
        return float(
            answer_matching.normalise_answer(answer) == answer_matching.normalise_answer(other_answer)
            or bool(tokens and other_tokens)
        )
    if _find_numbers(tokens) != _find_numbers(other_tokens) or bool(_NEGATION.search(answer)) != bool(
        _NEGATION.search(other_answer)
    ):
        return 0.0
    if _find_name_tokens(answer) - set(other_tokens) and _find_name_tokens(other_answer) - set(tokens):
        return 0.0
    rouge = LCSseq.normalized_similarity(tokens, other_tokens)
    bleu = (
        sum(
            _BLEU.sentence_score(" ".join(hypothesis), [" ".join(reference)]).score
            for hypothesis, reference in ((tokens, other_tokens), (other_tokens, tokens))
        )
        / 200
    )
    return min(1.0, rouge_weight * rouge + (1 - rouge_weight) * bleu)


def rank_answers(
    answers: Sequence[str], problem: Problem, settings: HmragSettings
) -> tuple[float, list[str]]:
    """Return the minimum pairwise similarity, and the distinct `answers` by descending total similarity.

    Multiple-choice answers are compared by equality.
    """
    summaries = {
        answer: strip_question_words(answer, problem.question[-MAX_QUESTION_CHARACTERS:])
        for answer in answers
    }

    def compare_answers(answer: str, other_answer: str) -> float:
        if problem.choices:
            return float(answer == other_answer)
        return compute_similarity(summaries[answer], summaries[other_answer], settings.rouge_weight)

    distinct_answers: list[str] = []
    for answer in sorted(
        answers, key=lambda answer: -sum(compare_answers(answer, other_answer) for other_answer in answers)
    ):
        if all(compare_answers(answer, other_answer) < 1 for other_answer in distinct_answers):
            distinct_answers.append(answer)
    return min(starmap(compare_answers, combinations(answers, 2)), default=1.0), distinct_answers


def _tokenize_answer(answer: str) -> list[str]:
    return segmentation.split_words(answer_matching.normalise_answer(answer))


def _find_numbers(words: Sequence[str]) -> set[str]:
    return {word for word in words if re.search(r"\d|^[〇零一二三四五六七八九十百千万亿]$", word)}


def _find_name_tokens(answer: str) -> set[str]:
    return {word for name in segmentation.find_proper_names(answer) for word in _tokenize_answer(name.text)}
