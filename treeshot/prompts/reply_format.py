"""Decide in which format shots may answer. Models imitate shots, so they must not contradict the request.

The request's text is never interpreted. Any text that the examples lack may be a format instruction.
"""

import math
import re
from collections.abc import Sequence
from enum import Enum, auto

from treeshot.prompts.question_parser import ParsedQuestion
from treeshot.types import Example


class ReplyFormat(Enum):
    UNSPECIFIED = auto()
    """The request is a stored question, with nothing that could constrain the reply."""
    NO_REASONING = auto()
    ANSWER_ONLY = auto()
    """Only the stored answer text."""
    LABEL = auto()
    """Only a choice label."""
    JSON = auto()
    """The request's fields ask for a JSON object or a call to one tool."""
    UNKNOWN = auto()
    """The request may specify any format, so no assistant turn may contain an answer."""


# The minimum reply tokens for a choice's text, for a sentence, and for reasoning.
_MIN_ANSWER_TOKENS = 6
_MIN_SENTENCE_TOKENS = 16
_MIN_REASONING_TOKENS = 200
_SECOND_SENTENCE = re.compile(r"(?:[.?!]\s|[。？！\n])\s*\S")


def detect_reply_format(parsed_question: ParsedQuestion, examples: Sequence[Example]) -> ReplyFormat:
    if parsed_question.output:
        return ReplyFormat.JSON
    if parsed_question.strict_format or not any(
        _is_stored_request(parsed_question, example) for example in examples
    ):
        return ReplyFormat.UNKNOWN
    has_choices = bool(parsed_question.problem.choices)
    # A second sentence, even in a stored question, may be a format instruction.
    if parsed_question.system.strip() or _SECOND_SENTENCE.search(parsed_question.problem.stem):
        # Stored answers are replies to this text, but the import replaces a label with its choice.
        return ReplyFormat.UNKNOWN if has_choices else ReplyFormat.ANSWER_ONLY
    max_tokens = parsed_question.reply_tokens or math.inf
    if has_choices and parsed_question.layout.labels and max_tokens < _MIN_ANSWER_TOKENS:
        return ReplyFormat.LABEL
    if max_tokens < _MIN_SENTENCE_TOKENS:
        return ReplyFormat.ANSWER_ONLY
    return ReplyFormat.NO_REASONING if max_tokens < _MIN_REASONING_TOKENS else ReplyFormat.UNSPECIFIED


def _is_stored_request(parsed_question: ParsedQuestion, example: Example) -> bool:
    """Return whether the request has no text but its choices and `example`'s question and system prompt."""
    problem = example.problem
    return (
        not any(map(str.isalnum, parsed_question.layout.suffix))
        and _is_empty_or_stored(parsed_question.system, problem.system)
        and any(
            _is_empty_or_stored(parsed_question.problem.stem, text)
            for text in (problem.stem, problem.question)
        )
    )


def _is_empty_or_stored(text: str, stored_text: str) -> bool:
    stored_words = stored_text.casefold().split()
    words = text.split(maxsplit=len(stored_words))  # bounds the work for a long request
    return not words or (len(words) == len(stored_words) and list(map(str.casefold, words)) == stored_words)
