"""Parse a raw row from a file, an HTTP request or the Python API into an example record."""

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from treeshot.errors import BadInput
from treeshot.images import normalise
from treeshot.kb_builder.examples import answer_schemas, chat_rows, choices, columns, log_rows
from treeshot.kb_builder.examples.choices import ANSWER_FORMS, AnswerForm
from treeshot.kb_builder.examples.columns import RowFields, format_value, is_blank, parse_list, parse_text
from treeshot.kb_builder.examples.image_resolver import ImageResolver, detect_media_type, strip_image_markers
from treeshot.prompts import question_parser
from treeshot.store.examples import ExampleRecord
from treeshot.types import Example, Problem, Turn

MAX_ID_CHARACTERS = 500
MAX_ANSWERS = 1000
_TARGET_MEDIA_TYPES = ("image/jpeg", "image/png", "image/webp", "image/gif")


@dataclass(frozen=True, slots=True)
class SourceConventions:
    """Properties of an entire source that cannot be inferred from a single row."""

    columns: Mapping[str, str] = field(default_factory=dict)
    question: str | None = None
    """The default for rows that have no question."""
    answer_forms: frozenset[AnswerForm] = frozenset(ANSWER_FORMS)
    has_typed_cells: bool = True
    """Whether the format distinguishes the number 2 from the string "2"."""
    allow_no_image: bool = False
    image_resolver: ImageResolver = field(default_factory=ImageResolver)
    system: str = ""
    """The default for rows that have no system prompt."""
    schema: str = ""
    """The default for rows that have no schema, as `parse_schema` returns it."""


def parse_record(row: Any, conventions: SourceConventions) -> ExampleRecord:
    """Return the record for `row`, or raise BadInput. Blocks while it reads and decodes the images.

    A row with `"verbatim": true`, as export writes it, is validated but not normalised.
    """
    fields = _parse_fields(row, conventions)
    recognised_fields = fields.recognised
    extra_fields = fields.extra
    verbatim = extra_fields.pop("verbatim", None) is True
    text_fields = {
        name: parse_text(recognised_fields.get(name), name, verbatim=verbatim)
        for name in ("id", "question", "hint", "reasoning", "system")
    }
    schema = (
        answer_schemas.parse_schema(recognised_fields.get("schema"), verbatim=verbatim) or conventions.schema
    )
    text_fields["question"] = text_fields["question"] or conventions.question or ""
    if not text_fields["question"] and not (
        verbatim or (schema and fields.request and recognised_fields.get("image"))
    ):
        raise _build_missing_field_error("question", fields, "or give one for all rows with --question")
    if len(text_fields["id"]) > MAX_ID_CHARACTERS:
        raise BadInput(f"the id is longer than {MAX_ID_CHARACTERS} characters")
    if verbatim:
        options, answers = _parse_verbatim_answers(fields)
    else:
        options = choices.parse_choices(recognised_fields.get("choices"))
        answers = resolve_answers(fields, options, conventions)
    answer_schemas.validate_answers(answers, schema)
    originals = conventions.image_resolver.load_images(recognised_fields.get("image"))
    if not originals and not (verbatim or conventions.allow_no_image):
        raise _build_missing_field_error("image", fields, "or keep such rows with --allow-no-image")
    problem = Problem(
        text_fields["question"],
        tuple(map(normalise, originals)),
        options,
        text_fields["hint"],
        text_fields["system"] or conventions.system,
        schema,
    )
    extra_fields.pop("answer_object", None)  # `summarise_record` derives it from the answer
    score, model = _pop_reasoning_provenance(extra_fields)
    stale_reasoning = parse_text(extra_fields.pop("stale_reasoning", None), "stale_reasoning", verbatim=True)
    content_hash = parse_text(extra_fields.pop("content_hash", None), "content_hash") if verbatim else ""
    example = Example(
        text_fields["id"] or compute_content_id(problem),
        problem,
        answers,
        text_fields["reasoning"],
        _build_metadata(extra_fields),
    )
    originals_by_digest = {image.digest: data for image, data in zip(problem.images, originals, strict=True)}
    example = example if verbatim else _strip_example_markers(example)
    return ExampleRecord(
        example,
        originals_by_digest,
        model,
        score,
        bool(text_fields["id"]),
        stale_reasoning,
        content_hash or None,
        () if text_fields["id"] else _compute_fallback_ids(problem),
        fields.request,
    )


def build_original_request(record: ExampleRecord) -> dict[str, Any] | None:
    """Return the chat completion request that the chat or log row of `record` answers, or None for other records.

    Images are data URLs. A system prompt or schema from a field or flag is added if the request has none.
    """
    if record.request is None:
        return None
    problem = record.example.problem
    urls = []
    for image in problem.images:
        data = record.originals[image.digest]
        media_type = detect_media_type(data)
        urls.append(
            f"data:{media_type};base64,{base64.b64encode(data).decode()}"
            if media_type in _TARGET_MEDIA_TYPES
            else image.to_data_url()
        )
    request = chat_rows.attach_images(record.request, urls)
    if problem.system and not any(
        message["role"] in ("system", "developer") for message in request["messages"]
    ):
        request["messages"].insert(0, {"role": "system", "content": problem.system})
    if problem.schema and not any(map(request.get, ("response_format", "tools", "functions"))):
        json_schema = {"name": "answer", "schema": json.loads(problem.schema)}
        request["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    return request


def record_to_row(example_record: ExampleRecord) -> dict[str, Any]:
    """Return every field except the images, under the names that `parse_record` reads."""
    example = example_record.example
    return {
        "id": example.id,
        "question": example.problem.question,
        "hint": example.problem.hint,
        "system": example.problem.system,
        "schema": example.problem.schema,
        "choices": list(example.problem.choices),
        "answer": example.answer,
        "answers": list(example.answers),
        "reasoning": example.reasoning,
        "stale_reasoning": example_record.stale_reasoning,
        "reasoning_model": example_record.reasoning_model,
        "reasoning_score": example_record.reasoning_score,
        "metadata": dict(example.metadata),
    }


def summarise_record(example_record: ExampleRecord) -> dict[str, Any]:
    """Return the result of `record_to_row` with the image digests, and a structured answer as an object."""
    return record_to_row(example_record) | {
        "images": [image.digest for image in example_record.example.problem.images],
        "answer_object": columns.decode_json_object(example_record.example.answer),
    }


def find_matching_forms(row: Any, conventions: SourceConventions) -> list[frozenset[AnswerForm]]:
    """Return the answer forms that match each answer of `row`. Loads no images."""
    fields = _parse_fields(row, conventions)
    options = choices.parse_choices(fields.recognised.get("choices"))
    if not options or fields.extra.get("verbatim") or fields.extra.get("answer_form"):
        return []
    return [
        frozenset(choices.interpret_answer(columns.parse_answer(answer), options))
        for answer in _collect_answers(fields)
    ]


def compute_content_id(problem: Problem) -> str:
    """Return a hash of `problem`. It excludes the answer, so that a corrected row has the same id."""
    content = [[image.digest for image in problem.images], problem.question, problem.hint, problem.choices]
    if problem.system or problem.schema:
        content += [problem.system, problem.schema]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def _compute_fallback_ids(problem: Problem) -> tuple[str, ...]:
    variants = (
        replace(problem, schema=""),
        replace(problem, system=""),
        replace(problem, system="", schema=""),
    )
    return tuple(dict.fromkeys(compute_content_id(variant) for variant in variants if variant != problem))


def _parse_fields(row: Any, conventions: SourceConventions) -> RowFields:
    if not isinstance(row, Mapping):
        raise BadInput(f"an example must be an object with named fields, not {format_value(row)}")
    fields = columns.classify_columns(row, conventions.columns)
    if "question" not in fields.recognised and (request := log_rows.get_logged_request(row)):
        other_columns = {
            name: value for name, value in row.items() if name not in ("request", "response", "error")
        }
        return chat_rows.flatten_chat_row(
            columns.classify_columns(other_columns, conventions.columns),
            log_rows.convert_log_row(row, request),
        )
    if "messages" in fields.recognised and "question" not in fields.recognised:
        return chat_rows.flatten_chat_row(fields)
    if "messages" in fields.recognised:
        fields.extra["messages"] = fields.recognised.pop("messages")
    return fields if fields.extra.get("verbatim") else _extract_inline_choices(fields)


def _extract_inline_choices(fields: RowFields) -> RowFields:
    """Move the choices listed in the question to the `choices` field if the answer is one of their letters."""
    question = fields.recognised.get("question")
    answer = fields.recognised.get("answer")
    if not (
        isinstance(question, str) and isinstance(answer, str) and is_blank(fields.recognised.get("choices"))
    ):
        return fields
    parsed_question = question_parser.parse_question(Turn("user", (question,)))
    letter = answer.strip("(). ")
    option = dict(zip(parsed_question.layout.labels, parsed_question.problem.choices, strict=False)).get(
        letter
    )
    # In "is (A) or (B) larger?" the letters name regions of the image.
    is_list = "\n" in parsed_question.layout.separator or parsed_question.layout.prefix.strip()
    if not is_list or not option or not letter.isalpha():
        return fields
    parsed_fields = {
        "question": choices.get_question_without_choices(parsed_question),
        "choices": parsed_question.problem.choices,
        "answer": option,
    }
    original_fields = {"answer_form": "text", "as_published": {"question": question, "answer": answer}}
    return RowFields(fields.recognised | parsed_fields, fields.extra | original_fields)


def _build_missing_field_error(field_name: str, fields: RowFields, alternative: str = "") -> BadInput:
    if field_name in fields.recognised or not fields.extra:
        return BadInput(
            f"the {field_name} is missing" + (f"; provide a value, {alternative}" if alternative else "")
        )
    advice = f"if it is one of {format_value(list(fields.extra))}, select it with --column {field_name}=NAME"
    return BadInput(f"the {field_name} is missing; {advice}" + (f", {alternative}" if alternative else ""))


def _collect_answers(fields: RowFields, has_schema: bool = False) -> list[Any]:
    """Return the row's answers, the displayed one first: `answer`, or else the most frequent of `answers`."""
    answer_value = fields.recognised.get("answer")
    answers_value = fields.recognised.get("answers")
    if isinstance(answers_value, Mapping) and not has_schema:
        answers_value = answers_value.get("text", answers_value)
    if isinstance(answer_value, Mapping):
        answer_value = columns.parse_answer(answer_value)
    elif isinstance(answer_value, list | tuple) and any(
        isinstance(item, Mapping) and "answer" not in item for item in answer_value
    ):
        raise BadInput(
            "the answer is a list of objects; wrap it in one object, or list alternatives in `answers`"
        )
    if (
        isinstance(answers_value, str)
        and parse_list(answers_value) == [answers_value]
        and columns.decode_json_object(answers_value) is None
        and not (answers_value.startswith("|") or "\\" in answers_value)
    ):
        answers_value = answers_value.split("|")  # the condition excludes mathematical notation such as |x|
    # A single answer such as "[0, 1]" is an interval, so only `answers` is parsed as a list literal.
    primary_answers, other_answers = (
        [
            # Without a schema, an item with the key "answer" is an annotation in the VQA data set's format.
            columns.parse_answer(item)
            if isinstance(item, Mapping) and (has_schema or "answer" not in item)
            else item["answer"]
            if isinstance(item, Mapping)
            else item
            for item in values
            if not is_blank(item)
        ]
        for values in (
            answer_value if isinstance(answer_value, list | tuple) else [answer_value],
            parse_list(answers_value),
        )
    )
    if len(primary_answers) + len(other_answers) > MAX_ANSWERS:
        raise BadInput(f"there are more than {MAX_ANSWERS:,} answers")
    votes = Counter(map(str, other_answers))
    other_answers.sort(key=lambda answer: (answer not in primary_answers, -votes[str(answer)]))
    return [*(answer for answer in primary_answers if answer not in other_answers), *other_answers]


def resolve_answers(
    fields: RowFields, options: tuple[str, ...], conventions: SourceConventions
) -> tuple[str, ...]:
    """Return the row's answers as text, with letters and indexes resolved against `options`."""
    forms = conventions.answer_forms
    if not is_blank(form := fields.extra.pop("answer_form", None)):
        if form not in ANSWER_FORMS:
            raise BadInput(f"answer_form must be one of {', '.join(ANSWER_FORMS)}, not {format_value(form)}")
        forms = frozenset([form])
    answers = []
    has_schema = bool(conventions.schema) or not is_blank(fields.recognised.get("schema"))
    for raw_answer in _collect_answers(fields, has_schema):
        answer = columns.parse_answer(raw_answer)
        is_quoted = conventions.has_typed_cells and isinstance(raw_answer, str)
        answers.append(
            choices.resolve_answer(answer, options, forms, quoted=is_quoted) if options else answer
        )
    if not answers or not all(answers):
        raise _build_missing_field_error("answer", fields)
    return tuple(answers)


def _parse_verbatim_answers(fields: RowFields) -> tuple[tuple[str, ...], tuple[str, ...]]:
    options = tuple(
        parse_text(item, "choice", verbatim=True)
        for item in parse_list(fields.recognised.get("choices") or [])
    )
    answers = tuple(
        columns.parse_answer(item, verbatim=True)
        for item in parse_list(fields.recognised.get("answers") or [])
    )
    if not is_blank(primary_answer := fields.recognised.get("answer")) and answers[:1] != (primary_answer,):
        answers = (columns.parse_answer(primary_answer, verbatim=True), *answers[1:])
    if not answers or is_blank(answers[0]):
        raise _build_missing_field_error("answer", fields)
    if options and answers[0] not in options:
        raise BadInput(
            f"the answer {format_value(answers[0])} is none of the choices {format_value(list(options))}"
        )
    return options, answers


def _pop_reasoning_provenance(extra_fields: dict[str, Any]) -> tuple[float | None, str | None]:
    model = parse_text(extra_fields.pop("reasoning_model", None), "reasoning_model", verbatim=True)
    if not model:
        return None, None
    score = extra_fields.pop("reasoning_score", None)
    try:
        if is_blank(score) or 0 <= float(score) <= 1:
            return None if is_blank(score) else float(score), model
    except TypeError, ValueError:
        pass
    raise BadInput(f"reasoning_score must be from 0 to 1, not {format_value(score)}")


def _build_metadata(extra_fields: dict[str, Any]) -> dict[str, Any]:
    nested_metadata = (
        extra_fields.pop("metadata") if isinstance(extra_fields.get("metadata"), Mapping) else {}
    )
    return dict(columns.to_json_value({**extra_fields, **nested_metadata}))


def _strip_example_markers(example: Example) -> Example:
    """Normalise the image markers of `example`, and save the original text in its metadata for export."""
    problem = example.problem
    image_count = len(problem.images)
    original_fields = {"question": problem.question, "hint": problem.hint, "reasoning": example.reasoning}
    cleaned_fields = {
        name: strip_image_markers(value, image_count) for name, value in original_fields.items()
    }
    options = tuple(strip_image_markers(choice, image_count) for choice in problem.choices)
    changed_fields: dict[str, Any] = {
        name: value for name, value in original_fields.items() if value != cleaned_fields[name]
    }
    if options != problem.choices:
        changed_fields["choices"] = list(problem.choices)
    if not changed_fields:
        return example
    return Example(
        example.id,
        replace(problem, question=cleaned_fields["question"], choices=options, hint=cleaned_fields["hint"]),
        tuple(strip_image_markers(answer, image_count) for answer in example.answers)
        if options
        else example.answers,
        cleaned_fields["reasoning"],
        {"as_published": changed_fields, **example.metadata},
    )
