"""Map a row's columns to example fields, and parse their values."""

import ast
import datetime
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any

import msgspec

from treeshot.errors import BadInput
from treeshot.text.json_answers import format_json_answer

MAX_CHARACTERS = 100_000

COLUMN_NAMES = {
    "id": "id example_id question_id sample_id uid qid pid",
    "image": "decoded_image images image image_path image_paths image_file img img_path picture photo "
    "image_url file_name",
    "question": "question question_text query prompt problem instruction",
    "answer": "answer correct_answer multiple_choice_answer final_answer answer_key answer_index answer_idx "
    "correct_choice_idx correct_option ground_truth label labels response output",
    "answers": "answers",
    "choices": "choices options answer_choices",
    "hint": "hint context",
    "reasoning": "reasoning solution rationale explanation",
    "system": "system system_prompt",
    "schema": "schema",
    "messages": "messages conversations",
}
"""The conventional column names of each field, in order of precedence."""

# Fields that may span a series of columns: image_1, image_2; option_a, option_b; A, B.
_COLUMN_SERIES = {
    "image": re.compile(r"(?:image|img)(\d+)"),
    "choices": re.compile(r"(?:option|choice)(\d+|[a-z])|([a-z])"),
}
_STRING_LITERAL = re.compile(r"'(?:[^'\\]|\\.)*'" + r'|"(?:[^"\\]|\\.)*"')
_FIRST_NONBLANK_FIELDS = ("image", "reasoning")
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|SPILL!)")
_JSON_ENCODER = msgspec.json.Encoder(decimal_format="number")


@dataclass(frozen=True, slots=True)
class RowFields:
    recognised: dict[str, Any]
    """Values by the keys of COLUMN_NAMES."""
    extra: dict[str, Any]
    request: dict[str, Any] | None = None
    """The chat completion request of a chat or log row, without its answer and image data."""


@lru_cache(maxsize=1024)
def normalise_column_name(name: str) -> str:
    """Return the column `name` case-folded, without spaces or punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


_NORMALISED_COLUMN_NAMES = {
    field: [normalise_column_name(name) for name in names.split()] for field, names in COLUMN_NAMES.items()
}


def detect_fields(names: list[str], column_mapping: Mapping[str, str]) -> set[str]:
    """Return the fields that columns with these `names` would populate."""
    return set(classify_columns(dict.fromkeys(names, "filled"), column_mapping).recognised)


def classify_columns(row: Mapping[str, Any], column_mapping: Mapping[str, str]) -> RowFields:
    """Split `row` into recognised fields and extra columns.

    `column_mapping` maps a field to its column and overrides COLUMN_NAMES. Raise BadInput if columns with the
    same normalised name have different values.
    """
    remaining_columns = dict(row)
    recognised_fields = {}
    for field, names in [
        *((mapped_field, [normalise_column_name(column)]) for mapped_field, column in column_mapping.items()),
        *_NORMALISED_COLUMN_NAMES.items(),
    ]:
        if field in recognised_fields or (
            field in column_mapping and names is _NORMALISED_COLUMN_NAMES[field]
        ):
            continue
        matching_keys = [
            key for name in names for key in remaining_columns if normalise_column_name(key) == name
        ]
        if field in _FIRST_NONBLANK_FIELDS:
            matching_keys.sort(key=lambda key: is_blank(remaining_columns[key]))
        if matching_keys:
            duplicate_keys = [
                key
                for key in matching_keys
                if normalise_column_name(key) == normalise_column_name(matching_keys[0])
            ]
            recognised_fields[field] = remaining_columns[matching_keys[0]]
            if any(remaining_columns.pop(key) != recognised_fields[field] for key in duplicate_keys):
                raise BadInput(f"the fields {' and '.join(map(repr, duplicate_keys))} disagree")
    for field in _COLUMN_SERIES:
        if (
            field not in column_mapping
            and (series := _find_column_series(remaining_columns, field))
            and (field == "image" or field not in recognised_fields)
        ):
            leading_values = (
                [] if is_blank(recognised_fields.get(field)) else parse_list(recognised_fields[field])
            )
            recognised_fields[field] = [*leading_values, *(remaining_columns.pop(key) for key in series)]
    return RowFields(recognised_fields, remaining_columns)


def _find_column_series(row: Mapping[str, Any], field: str) -> list[str]:
    key_by_index = {}
    for key in row:
        if match := _COLUMN_SERIES[field].fullmatch(normalise_column_name(key)):
            label = match[match.lastindex or 1]
            key_by_index[int(label) if label.isdigit() else ord(label) - ord("a") + 1] = key
    series = []
    index = 0 if 0 in key_by_index else 1
    while index in key_by_index:
        series.append(key_by_index[index])
        index += 1
    return series if len(series) > 1 or field == "image" else []


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def parse_list(value: Any) -> list[Any]:
    """Return `value` as a list, parsing a JSON or Python list literal and wrapping any other scalar."""
    if isinstance(value, str) and re.fullmatch(r"\s*\[.*\]\s*", value, re.DOTALL):
        with suppress(ValueError, RecursionError):
            return list(json.loads(value))
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # NumPy prints no commas, and Python would join such items into one.
            if not _STRING_LITERAL.sub("", value).strip("[] \r\n"):
                return [ast.literal_eval(item) for item in _STRING_LITERAL.findall(value)]
            return list(ast.literal_eval(value.strip()))
    return list(value) if isinstance(value, list | tuple) else [value]


def parse_text(value: Any, field_name: str, *, verbatim: bool = False) -> str:
    """Return the cell `value` as text, normalised unless `verbatim` is set.

    Raise BadInput, naming `field_name`, if `value` is too long or is not text or a number.
    """
    match value:
        case str():
            if len(value) > MAX_CHARACTERS:
                raise BadInput(f"the {field_name} is longer than {MAX_CHARACTERS:,} characters")
            if verbatim:
                return _sanitise_text(value)
            if _SPREADSHEET_ERROR.fullmatch(value.strip()):
                raise BadInput(f"the {field_name} is the spreadsheet error {value.strip()}")
            cleaned_text = _sanitise_text(value).replace("\r\n", "\n").replace("\N{NO-BREAK SPACE}", " ")
            return unicodedata.normalize("NFC", cleaned_text).strip()
        case bool():
            return str(value).lower()
        case int() | Decimal():
            return str(value)
        case float() if math.isfinite(value):
            return format(Decimal(f"{value:.15g}"), "f")
        case datetime.date() | datetime.timedelta():
            raise BadInput(
                f"the {field_name} is stored as a date or duration ({value}), to which spreadsheets also convert "
                "entries such as 1/2; store it as text"
            )
    if is_blank(value):
        return ""
    raise BadInput(f"the {field_name} must be text or a number, not {format_value(value)}")


def decode_json_object(value: Any) -> Mapping[str, Any] | None:
    """Return `value` if it is a mapping, the object if it is the text of one in strict JSON, and otherwise None."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(value, type=dict[str, Any])
    return value if isinstance(value, Mapping) else None


def format_json_object(value: Mapping[str, Any], field_name: str) -> str:
    """Return `value` as one line of JSON. A date becomes ISO 8601 text, a decimal a number, and NaN null."""
    try:
        text = format_json_answer(json.loads(_JSON_ENCODER.encode(dict(value))))
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"the {field_name} cannot be converted to JSON: {error}") from None
    return parse_text(text, field_name, verbatim=True)


def parse_answer(value: Any, *, verbatim: bool = False) -> str:
    """Return the answer `value` as text. The strings inside a JSON object are never normalised."""
    if isinstance(value, Mapping):
        return format_json_object(value, "answer")
    if not verbatim and decode_json_object(value) is not None:
        return parse_text(value, "answer", verbatim=True).strip()
    return parse_text(value, "answer", verbatim=verbatim)


def _sanitise_text(value: str) -> str:
    """Remove NUL characters and raise BadInput for a lone surrogate. Postgres can store neither."""
    try:
        value.encode()
    except UnicodeEncodeError as error:
        excerpt = value[max(0, error.start - 20) : error.end + 20].encode(errors="replace").decode()
        raise BadInput(f"the text {excerpt!r} is not valid Unicode") from None
    return value.replace("\0", "")


def to_json_value(value: Any, depth: int = 0) -> Any:
    """Convert the metadata `value` for a JSON column. Bytes and non-finite floats become None."""
    if depth > 50:
        raise BadInput("the metadata is nested more than 50 deep")
    match value:
        case Mapping():
            return {_sanitise_text(str(key)): to_json_value(item, depth + 1) for key, item in value.items()}
        case list() | tuple():
            return [to_json_value(item, depth + 1) for item in value]
        case float():
            return value if math.isfinite(value) else None
        case None | int():
            return value
        case bytes():
            return None
    return _sanitise_text(str(value))


def format_value(value: Any) -> str:
    """Return `repr(value)`, truncated to 120 characters for an error message."""
    representation = repr(value)
    return representation if len(representation) <= 120 else f"{representation[:117]}..."
