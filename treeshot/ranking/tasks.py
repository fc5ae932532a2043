"""Extract what identifies a task from a request or from stored examples. Nothing here needs an encoder."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from treeshot.text import segmentation
from treeshot.text.answer_matching import normalise_answer
from treeshot.text.json_answers import flatten_fields, parse_json_answer
from treeshot.types import Example, Problem

MIN_RECURRENCE = 5
"""Among varied questions, the number of examples that make a question a task of its own."""

_MAX_SENTENCES = 12
_MAX_SCANNED_CHARACTERS = 4000
_MAX_SENTENCE_CHARACTERS = 400
_MAX_LABEL_CHARACTERS = 100
_MAX_SCHEMA_ITEMS = 5000
_GENERIC_LABELS = frozenset(
    """yes no true false other none unknown unsure maybe na null oui non ja nein nee si sí sim não да нет
    是 否 不是 はい いいえ 예 아니요""".split()  # noqa: SIM905
)
_GENERIC_FIELDS = frozenset(
    """answer label class category result response output value name type choice prediction confidence score
    probability reason reasoning rationale explanation thought thoughts steps notes""".split()  # noqa: SIM905
) | {"final answer"}
_SIDE_RULE = re.compile(r"(?i)\W*(?:if|unless|never|do not|don['’]t|avoid|decline|refuse)\b")
"""A condition or a prohibition in a system prompt, which names a task without setting it."""
_WORD_BOUNDARY = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")


@dataclass(frozen=True)
class Task:
    """What a request asks for, or what a group of examples answers."""

    question: str
    system: str
    fields: frozenset[str]
    """The names of the answer's fields, without those that fit any task, such as `answer`."""
    labels: frozenset[str]
    """The normalised options, enum values and stored answers, without those that fit any task, such as `yes`."""

    @cached_property
    def question_sentences(self) -> list[str]:
        return split_instructions(self.question)

    @cached_property
    def system_sentences(self) -> list[str]:
        return [sentence for sentence in split_instructions(self.system) if not _SIDE_RULE.match(sentence)]

    @property
    def field_sentences(self) -> list[str]:
        return sorted(self.fields)[:_MAX_SENTENCES]

    @property
    def sentences(self) -> list[str]:
        return [*self.question_sentences, *self.system_sentences, *self.field_sentences]

    def shares_labels(self, other: Task) -> bool:
        """Return whether at least two labels, and at least half of the smaller set, are in both tasks."""
        smaller_count = min(len(self.labels), len(other.labels))
        shared_count = len(self.labels & other.labels)
        return shared_count > 0 and shared_count >= max(min(2, smaller_count), smaller_count / 2)


def build_request_task(problem: Problem) -> Task:
    fields, enum_values = _read_schema(problem.schema)
    return Task(
        problem.stem, problem.system, _filter_fields(fields), _filter_labels([*problem.choices, *enum_values])
    )


def build_stored_task(examples: Sequence[Example]) -> Task:
    """Return the task of `examples`, which have one `get_task_key`."""
    problem = examples[0].problem
    fields, labels = _read_schema(problem.schema)
    for example in examples:
        labels += example.problem.choices
        if (answer := parse_json_answer(example.answer)) is None:
            labels.append(example.answer)
        else:
            values = flatten_fields(answer)
            fields += [name for path in values for name in path]
            labels += [value for value in values.values() if isinstance(value, str)]
    return Task(problem.stem, problem.system, _filter_fields(fields), _filter_labels(labels))


def get_task_key(example: Example) -> tuple[str, str, str, bool]:
    """Return a value that is equal for examples that state their task identically. Options may vary."""
    problem = example.problem
    is_structured = parse_json_answer(example.answer) is not None
    return fold_text(problem.stem), fold_text(problem.system), problem.schema, is_structured


def fold_text(text: str) -> str:
    return " ".join(text.casefold().split())


def truncate_middle(text: str) -> str:
    """Return the start and end of a long `text`, because instructions precede or follow a document."""
    half_length = _MAX_SCANNED_CHARACTERS // 2
    return text if len(text) <= _MAX_SCANNED_CHARACTERS else f"{text[:half_length]}.\n{text[-half_length:]}"


def split_instructions(text: str) -> list[str]:
    """Return the first and last sentences of `text`, at most `_MAX_SENTENCES` in all."""
    sentences = segmentation.split_sentences(truncate_middle(text))
    if len(sentences) > _MAX_SENTENCES:
        sentences = sentences[: _MAX_SENTENCES // 2] + sentences[-_MAX_SENTENCES // 2 :]
    return [sentence[:_MAX_SENTENCE_CHARACTERS] for sentence in sentences]


def is_specific_label(label: str) -> bool:
    """Return False for a normalised label that any task could have: a number, a letter, `yes` or `no`."""
    return (
        label not in _GENERIC_LABELS
        and any(map(str.isalpha, label))
        and (len(label) > 1 or not label.isascii())
    )


def _filter_labels(labels: Iterable[str]) -> frozenset[str]:
    short_labels = {label.replace("_", " ") for label in labels if len(label) <= _MAX_LABEL_CHARACTERS}
    return frozenset(filter(is_specific_label, map(normalise_answer, short_labels)))


def _filter_fields(names: Iterable[str]) -> frozenset[str]:
    phrases = {fold_text(_WORD_BOUNDARY.sub(" ", name[:_MAX_LABEL_CHARACTERS])) for name in set(names)}
    return frozenset(phrases - _GENERIC_FIELDS - {""})


def _read_schema(schema: str) -> tuple[list[str], list[str]]:
    """Return the property names and the string enum values at every depth of a JSON Schema."""
    names: list[str] = []
    enum_values: list[str] = []
    for node in _iterate_objects(parse_json_answer(schema)):
        if isinstance(properties := node.get("properties"), dict):
            names += properties
        values = node["enum"] if isinstance(node.get("enum"), list) else [node.get("const")]
        enum_values += [value for value in values if isinstance(value, str)]
    return names[:_MAX_SCHEMA_ITEMS], enum_values[:_MAX_SCHEMA_ITEMS]


def _iterate_objects(root: object) -> Iterator[dict[str, Any]]:
    pending = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            yield node
            pending += node.values()
        elif isinstance(node, list):
            pending += node
