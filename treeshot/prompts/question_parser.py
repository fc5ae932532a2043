"""Parse a client's question into its stem, its choices and their layout."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from string import ascii_lowercase, ascii_uppercase

from treeshot.evidence import Evidence, prepend_evidence
from treeshot.text import answer_matching
from treeshot.types import OutputFormat, Problem, Prompt, Turn

_LABEL = r"([A-Za-zＡ-Ｚ]|\d{1,3})"
_CHOICE_MARKER = re.compile(
    rf"""(?<![^\s。？！：；，])(?:(?:Option|Choice)[ ])?(?:\({_LABEL}\)|{_LABEL}[.):])[ \t]+(?=\S)
    # CJK text needs no space before or after a label.
    | (?<![A-Za-z\d（(])(?:（{_LABEL}）|{_LABEL}[．、：）])[ \t\u3000]*(?=\S)
    | (?<![A-Za-z\d（(.])(?:\({_LABEL}\)|{_LABEL}[.)])(?=[\u3040-\ud7af])""",
    re.VERBOSE,
)
_CHOICES_HEADING = re.compile(r"(?:\b(?:options|choices)|选项|選項|選択肢)\s*[:：]\s*$", re.IGNORECASE)
_INLINE_CHOICES = re.compile(r"\b(?:options|choices|one of)\s*:[ \t]*(\S.*)$", re.IGNORECASE | re.MULTILINE)
_BULLETED_CHOICES = re.compile(r"\b(?:options|choices)\s*:[ \t]*\n((?:[-*•] .+(?:\n|$)){2,})", re.IGNORECASE)
_LABEL_SEQUENCES = {
    "A": tuple(ascii_uppercase),
    "a": tuple(ascii_lowercase),
    "Ａ": tuple(chr(ord("Ａ") + index) for index in range(26)),
    "1": tuple(map(str, range(1, 1000))),
}
_CHOICE_SEPARATOR = re.compile(
    r"(?:\r?\n[\s*•-]{0,20}|[,;]?[ \t]{1,20}(?:or[ \t]{1,20})?|[，；、\u3000]\s{0,20})\Z"
)
_END_OF_INLINE = re.compile(
    r"\r?\n|[.?](?:\s|$)|[。？]| (?=(?:Answer|Reply|Respond|Choose|Select|Pick|Please|Give)\b)"
)
_MAX_PARSED_CHARACTERS = 20_000
_MAX_PARSED_MARKERS = 120


@dataclass(frozen=True, slots=True)
class ChoiceLayout:
    """The formatting of a question's choices, used to render shots in the same format."""

    prefix: str = "\n"
    marker: str = "{}. "
    labels: tuple[str, ...] = _LABEL_SEQUENCES["A"]
    """Empty if the choices have no labels."""
    separator: str = "\n"
    suffix: str = ""

    def format_choice(self, index: int, choice: str) -> str:
        return self.marker.format(self.labels[index] if index < len(self.labels) else index + 1) + choice

    def format_problem(self, problem: Problem) -> str:
        if not problem.choices:
            return problem.stem
        items = self.separator.join(
            self.format_choice(index, choice) for index, choice in enumerate(problem.choices)
        )
        return f"{problem.stem}{self.prefix}{items}{self.suffix}"


@dataclass(frozen=True, slots=True)
class ParsedQuestion:
    """The user turn that shots are selected for, and the preceding system prompt."""

    turn: Turn
    problem: Problem
    layout: ChoiceLayout = ChoiceLayout()
    system: str = ""
    strict_format: bool = False
    """Whether the reply must be JSON or a tool call, which a worked solution is not."""
    reply_tokens: int | None = None
    """The client's limit on reply tokens."""
    output: OutputFormat | None = None
    """Set if the request's fields ask for JSON or for a call to one tool."""

    def build_prompt(self, shots: Sequence[Turn] = (), evidence: Sequence[Evidence] = ()) -> Prompt:
        """Return the scorer's prompt, with turns in the order that the target receives them."""
        system = [Turn("system", (self.system,))] if self.system else []
        return (*system, *shots, prepend_evidence(self.turn, evidence))

    def extract_answer(self, reply: str) -> str:
        return answer_matching.extract_answer(reply, self.problem.choices, self.layout.labels)


def build_question(problem: Problem) -> ParsedQuestion:
    """Return `problem` as a question in the default layout."""
    labels = answer_matching.get_choice_labels(problem.choices)
    layout = ChoiceLayout(prefix="\n" if labels[0] == "A" else "\nOptions:\n", labels=labels)
    return ParsedQuestion(Turn("user", (*problem.images, layout.format_problem(problem))), problem, layout)


def parse_question(
    turn: Turn, system: str = "", *, strict_format: bool = False, reply_tokens: int | None = None
) -> ParsedQuestion:
    """Extract the choices from the text of `turn`. Text without choices is an open-ended question."""
    text = turn.text.strip()
    choice_match = (
        (_find_labelled_choices(text) or _find_unlabelled_choices(text))
        if len(text) <= _MAX_PARSED_CHARACTERS
        else None
    )
    if choice_match is None:
        return ParsedQuestion(
            turn, Problem(text, turn.images), ChoiceLayout(), system, strict_format, reply_tokens
        )
    start, end, choices, layout = choice_match
    stem = _CHOICES_HEADING.sub("", text[:start].rstrip(" -*•")).rstrip()
    layout = replace(layout, prefix=text[len(stem) : start], suffix=text[end:])
    if not stem or "?" in layout.suffix:  # the question follows the choices
        stem = f"{stem}\n{layout.suffix.lstrip('. ')}".strip() if layout.suffix.strip("?") else stem
        layout = replace(layout, prefix="\n" + layout.prefix.lstrip(), suffix="")
    return ParsedQuestion(
        turn, Problem(stem, turn.images, tuple(choices)), layout, system, strict_format, reply_tokens
    )


_ChoiceMatch = tuple[int, int, list[str], ChoiceLayout]


def _find_labelled_choices(text: str) -> _ChoiceMatch | None:
    markers = [marker for marker in _CHOICE_MARKER.finditer(text) if not _is_enumeration(marker)]
    markers = markers[-_MAX_PARSED_MARKERS:]
    for first_index in reversed(range(len(markers))):
        label = _get_label(markers[first_index])
        if label not in _LABEL_SEQUENCES:
            continue
        layout = ChoiceLayout(
            marker=markers[first_index][0].replace(label, "{}"), labels=_LABEL_SEQUENCES[label]
        )
        sequence = [markers[first_index]]
        for marker in markers[first_index + 1 :]:
            if len(sequence) < len(layout.labels) and marker[0] == layout.format_choice(len(sequence), ""):
                sequence.append(marker)
        preceding_text = text[: sequence[0].start()][-40:]
        # Numbered lines are often instructions.
        if len(sequence) < 2 or (label == "1" and not _CHOICES_HEADING.search(preceding_text)):
            continue
        if _are_parts_of_names(sequence):
            continue
        spans = [text[previous.end() : following.start()] for previous, following in pairwise(sequence)]
        choices = [_CHOICE_SEPARATOR.sub("", span).rstrip() for span in spans]
        separator = spans[0][len(choices[0]) :]
        remaining_text = text[sequence[-1].end() :]
        choices.append(
            (
                remaining_text.splitlines()[0]
                if "\n" in separator
                else _END_OF_INLINE.split(remaining_text)[0]
            ).rstrip()
        )
        if all(choices):
            end = sequence[-1].end() + len(choices[-1])
            return sequence[0].start(), end, choices, replace(layout, separator=separator)
    return None


def _get_label(marker: re.Match[str]) -> str:
    return next(filter(None, marker.groups()))


def _is_enumeration(marker: re.Match[str]) -> bool:
    """Return whether `marker` is an item of a list of letters, as in "A、B、C三点"."""
    label = _get_label(marker)
    if len(label) > 1 or not marker[0].endswith("、"):
        return False
    following_text = marker.string[marker.end() : marker.end() + 2]
    return marker.string.endswith(f"{chr(ord(label) - 1)}、", 0, marker.start()) or bool(
        label.isalpha() and re.match(rf"{re.escape(chr(ord(label) + 1))}(?![A-Za-z\d])", following_text)
    )


def _are_parts_of_names(markers: Sequence[re.Match[str]]) -> bool:
    """Return whether the labels belong to names, as in "Vitamin A: ... Vitamin B: ..." or "Is it A. niger"."""
    first_prefix, *other_prefixes = (
        marker.string[max(0, marker.start() - 40) : marker.start()] for marker in markers
    )
    first_word = re.search(r"\w+ $|\w$", first_prefix)
    if not first_word:
        return False
    if first_word[0].endswith(" ") and markers[0][0].endswith(". "):
        return True
    if not first_word[0].endswith(" ") and markers[0][0].rstrip().endswith(("、", "：")):
        return True
    # The same word precedes every label, or each later label is inside a new sentence or line.
    return all(prefix.casefold().endswith(first_word[0].casefold()) for prefix in other_prefixes) or all(
        re.search(r"(?:[.?!] |\n)[-*• ]*(?!or )(?:\w+ )+\Z", prefix) for prefix in other_prefixes
    )


def _find_unlabelled_choices(text: str) -> _ChoiceMatch | None:
    if bullets := _BULLETED_CHOICES.search(text):
        block = bullets[1].rstrip()
        choices = [line[2:].strip() for line in block.splitlines()]
        return (
            bullets.start(1),
            bullets.start(1) + len(block),
            choices,
            ChoiceLayout(marker=block[:2], labels=()),
        )
    if inline_list := _INLINE_CHOICES.search(text):
        line = _END_OF_INLINE.split(inline_list[1])[0].rstrip()
        separator = next(
            (delimiter for delimiter in ("; ", " | ", ", ", " / ", " or ") if delimiter in line), None
        )
        if separator:
            *items, last_item = line.strip("[]{}").split(separator)
            choices = [
                item.strip(" '\"") for item in (*items, *re.split(r"(?:^| )or ", last_item)) if item.strip()
            ]
            layout = ChoiceLayout(marker="", labels=(), separator=separator)
            return inline_list.start(1), inline_list.start(1) + len(line), choices, layout
    return None
