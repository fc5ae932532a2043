"""Parse a row's choices, and resolve an answer that is a letter or an index to the choice's text."""

import re
from collections.abc import Collection, Iterable, Mapping
from itertools import combinations
from string import ascii_uppercase
from typing import Any, Literal, get_args

from treeshot.errors import BadInput
from treeshot.kb_builder.examples.columns import (
    format_value,
    is_blank,
    normalise_column_name,
    parse_list,
    parse_text,
)
from treeshot.prompts import question_parser
from treeshot.types import Turn

AnswerForm = Literal["text", "letter", "index0", "index1"]
ANSWER_FORMS: tuple[AnswerForm, ...] = get_args(AnswerForm)
MAX_CHOICES = 1000

_LETTER = re.compile(r"(?i)(?:option |choice )?[(（]?([a-z])(?:[.):．、：）]\s*(.*))?", re.DOTALL)
_INDEX = re.compile(r"(\d{1,4})(?:[.,]0+)?")
_FORM_DESCRIPTIONS = {
    "text": "text",
    "letter": "a letter",
    "index0": "an index from 0",
    "index1": "an index from 1",
}


def parse_choices(value: Any) -> tuple[str, ...]:
    """Return the choices in `value`: a list, a mapping by label, or one delimited cell."""
    if isinstance(value, Mapping):
        value = value["text"] if "text" in value else _sort_by_label(value)
    items = parse_list(value)
    if isinstance(value, str) and items == [value] and not is_blank(value):
        items = _split_cell(parse_text(value, "list of choices"))
    choices = [
        parse_text(item.get("text", item) if isinstance(item, Mapping) else item, "choice") for item in items
    ]
    while choices and not choices[-1]:
        choices.pop()
    if "" in choices:
        raise BadInput(f"choice {choices.index('') + 1} is empty")
    if len(choices) > MAX_CHOICES:
        raise BadInput(f"there are more than {MAX_CHOICES:,} choices")
    return _strip_labels(choices)


def _sort_by_label(value: Mapping[Any, Any]) -> list[Any]:
    labels = sorted(value, key=lambda label: (len(str(label)), normalise_column_name(str(label))))
    letters = "".join(normalise_column_name(str(label)) for label in labels).upper()
    if letters.isalpha() and len(letters) == len(labels) and not ascii_uppercase.startswith(letters):
        raise BadInput(f"the choices are labelled {', '.join(letters)}, not A, B, C and so on")
    return [value[label] for label in labels]


def get_question_without_choices(parsed_question: question_parser.ParsedQuestion) -> str:
    """Return the question without its choices or the reply-format instruction that follows them.

    The text after the choices is retained if it contains "?" or if no text precedes them.
    """
    question = parsed_question.problem.question
    tail = parsed_question.layout.suffix
    return question + tail if "?" in tail or not question else question


def _split_cell(cell: str) -> list[str]:
    problem = question_parser.parse_question(Turn("user", (cell,))).problem
    if problem.choices and not problem.question and "\n" not in cell:
        return [choice.rstrip("| ") for choice in problem.choices]
    for separator in ("\n", r"\|", ";", r",\s", r",(?!\d{3}\b)"):
        if len(items := re.split(separator, cell)) > 1:
            return [item for item in items if item.strip()] if separator == "\n" else items
    raise BadInput(f"cannot split {format_value(cell)} into choices; separate them with |")


def _strip_labels(choices: list[str]) -> tuple[str, ...]:
    """Strip labels such as "A. " if every choice has one, because shots are relabelled when rendered."""
    matches = [
        re.fullmatch(r"(?s)[(（]?([A-Za-z])(?:[.):]\s+|[．、：）]\s*)(\S.*)", choice) for choice in choices
    ]
    labels = "".join(match[1].upper() if match else "?" for match in matches)
    if len(choices) > 1 and ascii_uppercase.startswith(labels):
        return tuple(match[2] for match in matches if match)
    return tuple(choices)


def interpret_answer(answer: str, choices: tuple[str, ...]) -> dict[AnswerForm, str]:
    """Return the choice that `answer` refers to under each answer form that it matches."""
    choice_by_form: dict[AnswerForm, str] = {}
    matching_choices = (
        [answer]
        if answer in choices
        else [choice for choice in choices if _normalise_choice(choice) == _normalise_choice(answer)]
    )
    if len(set(matching_choices)) == 1:
        choice_by_form["text"] = matching_choices[0]
    if letter_match := _LETTER.fullmatch(answer):
        choice_index = ascii_uppercase.find(letter_match[1].upper())
        if 0 <= choice_index < len(choices) and _normalise_choice(
            letter_match[2] or choices[choice_index]
        ) == _normalise_choice(choices[choice_index]):
            choice_by_form["letter"] = choices[choice_index]
    if index_match := _INDEX.fullmatch(answer):
        if int(index_match[1]) < len(choices):
            choice_by_form["index0"] = choices[int(index_match[1])]
        if 1 <= int(index_match[1]) <= len(choices):
            choice_by_form["index1"] = choices[int(index_match[1]) - 1]
    return choice_by_form


def _normalise_choice(choice: str) -> str:
    return re.sub(r"(?<=\d)\.0+$", "", " ".join(choice.casefold().split()).rstrip("."))


def infer_answer_forms(forms_by_row: Iterable[frozenset[AnswerForm]]) -> frozenset[AnswerForm]:
    """Return the union of the smallest sets of forms that cover every set in `forms_by_row`.

    For example, one answer 0 shows that a file uses zero-based indexes, and one "B" for textual choices shows
    that it uses letters.
    """
    distinct_sets = {row_forms for row_forms in forms_by_row if row_forms}
    for size in range(1, len(ANSWER_FORMS)):
        covering_sets = [
            forms
            for forms in combinations(ANSWER_FORMS, size)
            if all(row_forms & {*forms} for row_forms in distinct_sets)
        ]
        if covering_sets:
            return frozenset(form for forms in covering_sets for form in forms)
    return frozenset(ANSWER_FORMS)


def resolve_answer(
    answer: str, choices: tuple[str, ...], forms: Collection[AnswerForm], *, quoted: bool
) -> str:
    """Return the text of the choice that `answer` refers to under `forms`.

    `quoted` means that the source stores `answer` as a string, not a number. Raise BadInput if `answer`
    matches no choice or is ambiguous.
    """
    choice_by_form = {
        form: choice for form, choice in interpret_answer(answer, choices).items() if form in forms
    }
    index_forms = choice_by_form.keys() & {"index0", "index1"}
    if "text" in choice_by_form and index_forms and quoted:
        return choice_by_form["text"]
    if (
        "text" in forms
        and index_forms
        and "text" not in choice_by_form
        and all(map(_INDEX.fullmatch, choices))
    ):
        choice_by_form = {}  # other rows give numeric answers as text, so a typo is likelier than an index
    if not choice_by_form:
        raise BadInput(
            f"the answer {format_value(answer)} is none of the choices {format_value(list(choices))}"
        )
    if len(set(choice_by_form.values())) > 1:
        interpretations = ", ".join(
            f"{format_value(choice)} as {_FORM_DESCRIPTIONS[form]}" for form, choice in choice_by_form.items()
        )
        raise BadInput(
            f"the answer {format_value(answer)} is ambiguous: it means {interpretations}; "
            f"specify the form with --answer-form or an answer_form field ({', '.join(choice_by_form)})"
        )
    return next(iter(choice_by_form.values()))
