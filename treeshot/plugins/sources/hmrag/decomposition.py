"""Split a multi-intent question into sub-questions, in which #1 refers to the answer to the first."""

import re
from collections.abc import Iterator, Mapping

from treeshot.models.contract import Model, Sampling
from treeshot.text import segmentation
from treeshot.text.control_tokens import strip_thinking
from treeshot.types import Prompt, Turn

MAX_DECOMPOSABLE_CHARACTERS = 300
"""A longer question includes its own context, which the sub-questions would lose."""

_STEP_REFERENCE = re.compile(r"#(\d)")
_NUMBERED_LINE = re.compile(r"^\W{0,4}(\d)[.)、]\**\s*(\S.*)$", re.MULTILINE)
_FREE_FORM_PATTERN = r"single|1\. [^\n]+\n2\. [^\n]+(\n3\. [^\n]+)?"
_LINKING_WORD = re.compile(r"(?i)\b(?:of|who|whose|that|which|where|by|in|for|behind)\b")
_CONJUNCTION = re.compile(r"(?i)\b(?:and|or|than|versus|compared?)\b")
_HONORIFIC = re.compile(
    r"^(?:Mrs?|Ms|Dr|Prof|Professor|Sir|Dame|Captain|President|Senator|Judge)\.? (?=\S+ \S)"
)
_MIN_KEYWORD_COVERAGE = 0.75
_MAX_NEW_WORDS = 3
_STEM_LENGTH = 3

_SYSTEM_PROMPT = (
    "If one fact answers the question, reply: single\n"
    "Otherwise split it into 2 or 3 simpler questions, in its own words and language. "
    "Write #1 for the answer to the first."
)
_SHOTS = (
    ("When did the director of Jaws marry?", "1. Who is the director of Jaws?\n2. When did #1 marry?"),
    ("How deep is Lake Tana?", "single"),
    (
        "What is the currency of the country where Mount Fuji is located?",
        "1. What is the country where Mount Fuji is located?\n2. What is the currency of #1?",
    ),
    (
        "Which team does the man who invented Velcro support?",
        "1. Who is the man who invented Velcro?\n2. Which team does #1 support?",
    ),
    ("Which is older, Oslo or Bergen?", "1. How old is Oslo?\n2. How old is Bergen?"),
    ("Which of these animals lays eggs?", "single"),
)


async def decompose_question(model: Model, question: str) -> list[str]:
    """Return the sub-questions, or [] if `question` has one intent or the model's split is invalid."""
    if len(question) > MAX_DECOMPOSABLE_CHARACTERS or _STEP_REFERENCE.search(question):
        return []
    candidate_splits = ["1. {}\n2. {}".format(*steps) for steps in generate_splits(question)]
    sampling = Sampling(
        32 + len(question.encode()),
        regex=segmentation.build_alternation(candidate_splits) if candidate_splits else _FREE_FORM_PATTERN,
    )
    [sample] = (await model.sample(_build_prompt(question), sampling)).value
    return [] if sample.truncated else parse_sub_questions(question, sample.text)


def generate_splits(question: str) -> Iterator[tuple[str, str]]:
    """Yield `(first, second)` splits in which `first` asks for a phrase such as "the owner of X" or "X's owner".

    Of nested phrases only the innermost is used, because the outer ones depend on it. A very small model can
    choose among these splits although it cannot generate them. Nothing is yielded for a conjunction or a
    comparison, which the model must split in free form.
    """
    words = segmentation.find_word_spans(question)
    names = segmentation.find_proper_names(question)
    if len(segmentation.split_sentences(question)) > 1 or _CONJUNCTION.search(question):
        return
    for name in (name for name in names if name.start or question[name.end : name.end + 1] in "'’"):
        starts = [
            word.start
            for word in words
            if word.text.lower() == "the" and _LINKING_WORD.search(question[word.end : name.start])
        ]
        ends = [word.end for word in words if word.end >= name.end][:4]
        possessive_spans = [
            (name.start, end) for end in ends[2:] if question[name.end : name.end + 3] in ("'s ", "’s ")
        ]
        for start, end in [*((start, end) for start in starts[-1:] for end in ends), *possessive_spans]:
            phrase = question[start:end]
            remainder = f"{question[:start]}#1{question[end:]}"
            keeps_names_intact = not any(other.start < end < other.end for other in names)
            if keeps_names_intact and _has_remaining_intent(remainder) and not re.search(r"[,;:?]", phrase):
                yield from ((f"{word} is {phrase}?", remainder) for word in ("Who", "What"))


def parse_sub_questions(question: str, reply: str) -> list[str]:
    numbered_lines = _NUMBERED_LINE.findall(strip_thinking(reply))
    steps = [step.strip() for _, step in numbered_lines]
    if [number for number, _ in numbered_lines] not in (["1", "2"], ["1", "2", "3"]):
        return []
    keywords = segmentation.extract_stems(question, _STEM_LENGTH)
    stems_by_step = [
        segmentation.extract_stems(_STEP_REFERENCE.sub("", step), _STEM_LENGTH) for step in steps
    ]
    is_valid = (
        all(
            0 < dependency <= index
            for index, step in enumerate(steps)
            for dependency in find_dependencies(step)
        )
        and all(
            step_stems and not step_stems >= keywords and len(step_stems - keywords) <= _MAX_NEW_WORDS
            for step_stems in stems_by_step
        )
        and len({frozenset(step_stems) for step_stems in stems_by_step}) == len(stems_by_step)
        and all(
            segmentation.contains_phrase(" ".join(steps), name.text)
            for name in segmentation.find_proper_names(question)
            if name.start
        )
        and len(keywords & set().union(*stems_by_step)) >= _MIN_KEYWORD_COVERAGE * len(keywords)
    )
    return steps if is_valid else []


def find_dependencies(step: str) -> set[int]:
    return set(map(int, _STEP_REFERENCE.findall(step)))


def substitute_answers(step: str, answers: Mapping[int, str]) -> str:
    """Replace each #n in `step` with `answers[n]`, dropping a full name's honorific, which documents may omit."""
    return _STEP_REFERENCE.sub(lambda reference: _HONORIFIC.sub("", answers[int(reference[1])]), step)


def _has_remaining_intent(remainder: str) -> bool:
    return bool(
        set(segmentation.find_content_words(_STEP_REFERENCE.sub("", remainder))) - {"name", "called", "tell"}
    )


def _build_prompt(question: str) -> Prompt:
    shot_turns = (
        turn
        for shot_question, reply in _SHOTS
        for turn in (Turn("user", (shot_question,)), Turn("assistant", (reply,)))
    )
    return Turn("system", (_SYSTEM_PROMPT,)), *shot_turns, Turn("user", (question,))
