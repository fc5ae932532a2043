"""Determine whether an answer is supported by the evidence or is a guess by the scorer."""

from collections.abc import Sequence

from treeshot.evidence import Evidence
from treeshot.text import answer_matching, segmentation
from treeshot.types import Problem

MAX_QUESTION_CHARACTERS = 2000
"""Only this many characters from the end of a question are compared with answers and evidence."""
_STEM_LENGTH = 4
_BOOLEAN_STEMS = frozenset(["yes", "true", "fals", *"是对不否的"])


def score_grounding(answer: str, question: str, evidence: Sequence[Evidence]) -> int:
    """Return the maximum number of `question` stems in one sentence of `evidence` that contains `answer`."""
    return _count_shared_stems([answer], question, evidence)[0]


def is_grounded(answer: str, question: str, evidence: Sequence[Evidence]) -> bool:
    """Return whether `evidence` has half the stems that `answer` adds to `question`.

    If `answer` adds none, as with a bare yes or no, the stems of `question` are checked instead.
    """
    question_stems = _extract_normalised_stems(question[-MAX_QUESTION_CHARACTERS:])
    claim_stems = _extract_normalised_stems(answer) - question_stems - _BOOLEAN_STEMS or question_stems
    return 2 * len(claim_stems & _extract_normalised_stems("\n".join(item.text for item in evidence))) >= len(
        claim_stems
    )


def supports_one_option(problem: Problem, evidence: Sequence[Evidence]) -> bool:
    """Return whether exactly one option of `problem` has the highest positive grounding score."""
    overlap_counts = _count_shared_stems(problem.choices, problem.stem, evidence)
    return max(overlap_counts) > 0 and overlap_counts.count(max(overlap_counts)) == 1


def _count_shared_stems(candidates: Sequence[str], question: str, evidence: Sequence[Evidence]) -> list[int]:
    """Return `score_grounding` for each of `candidates`, tokenising every text once."""
    question_stems = segmentation.extract_stems(question[-MAX_QUESTION_CHARACTERS:])
    sentences = [
        (f" {' '.join(segmentation.split_words(sentence))} ", shared_stems)
        for item in evidence
        for sentence in segmentation.split_sentences(item.text)
        if (shared_stems := question_stems & segmentation.extract_stems(sentence))
    ]
    counts = []
    for candidate in candidates:
        phrase = f" {' '.join(segmentation.split_words(candidate))} "
        candidate_stems = segmentation.extract_stems(candidate)
        counts.append(
            max(
                (len(shared_stems - candidate_stems) for text, shared_stems in sentences if phrase in text),
                default=0,
            )
        )
    return counts


def _extract_normalised_stems(text: str) -> set[str]:
    return segmentation.extract_stems(
        " ".join(map(answer_matching.normalise_answer, segmentation.split_words(text))), _STEM_LENGTH
    )
