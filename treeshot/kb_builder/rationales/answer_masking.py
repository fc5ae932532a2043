"""Remove or mask the answer in a rationale, and check that the remaining text is informative."""

import re

from treeshot.text.segmentation import split_rationale
from treeshot.text.stop_words import RATIONALE_STOP_WORDS
from treeshot.types import Example

MASK = "___"
MIN_NEW_WORDS = 4

_ANSWER_STATEMENT = re.compile(
    r"(?i)\\boxed|\banswer\**(?: to [^,.]{1,40}?)?(?:\s+(?:is|(?:must|would|should) be)\b|\s*:)"
)
_BECAUSE = re.compile(r"(?i)\b(?:because|since)\s+(?!of\b)")
_THEREFORE = re.compile(r"(?i)[,;]\s*(?:and\s+)?(?:so|therefore|thus|hence|which means)\b")
_CHOICE_REFERENCE = re.compile(
    r"\([A-H]\)|\b(?i:option|choice)s? \(?[A-H1-8]\b|(?i:\b(?:first|second|third|last) (?:option|choice))"
)
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_]+|[-+×*/÷=<>]")
_OPERATOR = r"[-+×*/÷,]"
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905


def extract_steps(reply: str, *, truncated: bool = False) -> str:
    """Return `reply` without repeated sentences or "the answer is" statements, which a shot adds itself.

    If `truncated` is set, the incomplete last sentence is also removed.
    """
    lines = [split_rationale(line.strip()) for line in reply.strip().splitlines()]
    if truncated and lines:
        lines[-1].pop()
    seen_sentences: set[str] = set()
    output_lines = []
    for line in lines:
        new_sentences = [
            sentence
            for sentence in dict.fromkeys(map(_strip_answer_statement, line))
            if sentence not in seen_sentences
        ]
        seen_sentences.update(new_sentences)
        output_lines.append(" ".join(filter(None, new_sentences)))
    return "\n".join(filter(None, output_lines))


def _strip_answer_statement(sentence: str) -> str:
    if not (statement_match := _ANSWER_STATEMENT.search(sentence)):
        return sentence
    if because_match := _BECAUSE.search(sentence, statement_match.end()):
        reason = sentence[because_match.end() :]
        return reason[:1].upper() + reason[1:]
    therefore_match = _THEREFORE.search(sentence, 0, statement_match.start())
    return f"{sentence[: therefore_match.start()]}." if therefore_match else ""


def mask_answer(reasoning: str, example: Example) -> str:
    """Return `reasoning` with every mention of an answer of `example` replaced by MASK."""
    for answer in dict.fromkeys(example.answers):
        if pattern := _build_answer_pattern(answer):
            reasoning = re.sub(pattern, MASK, reasoning)
    return reasoning


def _build_answer_pattern(answer: str) -> str:
    stripped_answer = answer.strip(" $%.")
    number = (
        str(_NUMBER_WORDS.index(stripped_answer.lower()))
        if stripped_answer.lower() in _NUMBER_WORDS
        else stripped_answer.replace(",", "")
    )
    if re.fullmatch(r"-?\d+(?:\.\d+)?", number):
        number = number.rstrip("0").rstrip(".") if "." in number else number
        digits = ",?".join(map(re.escape, number)) + ("0*" if "." in number else r"(?:\.0+)?")
        word = (
            f"|{_NUMBER_WORDS[int(number)]}" if number.isdigit() and int(number) < len(_NUMBER_WORDS) else ""
        )
        # An operand or list item is input data that only coincides with the answer, so it is not matched.
        return (
            rf"(?i)(?<![\w.])(?<!\d{_OPERATOR})(?<!\d{_OPERATOR} )(?<!\d {_OPERATOR} )"
            rf"(?:{digits}{word})(?!\w|\.\d|\s*{_OPERATOR}\s*\$?\d)"
        )
    if (
        len(stripped_answer) == 1 and stripped_answer.isascii()
    ):  # case-sensitive, so that "A" does not match the article "a"
        return rf"(?<!\w){re.escape(stripped_answer)}(?!\w)"
    words = re.findall(r"[^\W_]+", re.sub(r"(?i)^(?:an?|the) ", "", stripped_answer))
    if not words:
        return re.escape(stripped_answer)
    stems = (re.escape(word.removesuffix("s") if len(word) > 3 else word) + "(?:e?s)?" for word in words)
    return r"(?i)(?<![a-z0-9])" + r"[\W_]*".join(stems) + r"(?![a-z0-9])"


def is_informative(reasoning: str, example: Example) -> bool:
    """Return whether `reasoning` adds information to the question and answer of `example`.

    Return False if it concludes with another answer or refers to a choice by letter or position.
    """
    problem = example.problem
    has_letter_choices = all(len(choice) == 1 for choice in problem.choices[:2])
    if not has_letter_choices and _CHOICE_REFERENCE.search(reasoning):
        return False
    if _contradicts_answer(reasoning, example):
        return False
    question_words = set(_split_words(" ".join([problem.question, *problem.choices])))
    reasoning_words = set(_split_words(mask_answer(reasoning, example))) - RATIONALE_STOP_WORDS
    # Arithmetic on the question's numbers is informative even if it has no new words.
    return len(reasoning_words - question_words) >= MIN_NEW_WORDS or bool(
        re.search(r"\d\s*[-+×*/÷x]\s*\$?\d.*=", reasoning)
    )


def _contradicts_answer(reasoning: str, example: Example) -> bool:
    """Return whether the last sentence of `reasoning` negates the answer or states another choice.

    Masking would hide this from verification, and the shot would then contradict itself.
    """
    last_sentence = split_rationale(reasoning.strip())[-1]
    masked_sentence = mask_answer(last_sentence, example)
    if MASK in masked_sentence:
        return bool(re.search(rf"(?i)(?:\bnot|n't) (?:an? |the )?{MASK}", masked_sentence))
    wrong_choice_patterns = (
        _build_answer_pattern(choice) for choice in example.problem.choices if choice not in example.answers
    )
    predicates = re.split(r"\b(?:is|are) (?:an? |the )?", last_sentence.rstrip(". "))[1:]
    return bool(predicates) and any(
        re.fullmatch(pattern, predicates[-1]) for pattern in wrong_choice_patterns
    )


def _split_words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())
