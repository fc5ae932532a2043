"""Extract the answer from a reply and compare answers with deterministic rules."""

import json
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from string import ascii_uppercase
from typing import Any

from treeshot.text import math_equivalence
from treeshot.text.json_answers import (
    FieldPath,
    find_json_answer,
    flatten_fields,
    format_json_answer,
    parse_json_answer,
)
from treeshot.text.negation import CLAUSE_BOUNDARY, is_negated

ANSWER_PREFIX = "The answer is"

_ANSWER_MARKER = re.compile(
    r"\b(?:answer|correct (?:option|choice))(?:\s+is\b\s*:?|\W{0,2}\s*:)(?:[\s*]|\\\[|\$\$)*", re.I
)
_DELIMITED_ANSWER = re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}|<answer>([^<]*)</answer>")
_ANSWER_MARKUP = re.compile(r"""(?:\\text(?:bf)?\{([^{}]*)\}|"([^"]*)"[\s,}]*|\$([A-Z])\$)\.?""")
_LABEL = re.compile(
    r"(?:(?i:option|choice)\s+)?[(\[（]?([A-Za-zＡ-Ｚ]|\d{1,3})"
    r"(?:[)\]）。：]|[.:](?!\w)|．(?!(?<=\d．)\d)|(?<!\d)\.(?=[\u3040-\ud7af])|[,、](?!\s*[A-Z]\b)"
    r"|\s+(?:-\s|(?:because|since|as|is)\b)|$)"
)
_NUMBER = re.compile(r"(?<![\w.:/])-?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:\s?/\s?\d+)?(?![\d:])")
_UNIT = re.compile(
    r"(?<=\d)(?:\s[a-z]{1,2}\^\{?[23]\}?|\s?\^\{?\\circ\}?|[\s\\]*\\text\{[^{}]*\}(?:\^[23])?)\.?$"
)
_DETACHED_MINUS = re.compile(r"(?:(?<=\bis )|(?<=\bwas )|(?<== ))[-−] (?=\$?\d)")
_QUANTITY_MODIFIER = re.compile(
    r"\b(?:not|cannot|never|(?<!no )doubt|unlikely|hundred|thousand|million|billion|dozen)\b|n['’]t", re.I
)
_INEQUALITY = re.compile(r"\b(?:more|less|fewer) than \$?\d[\d,./]*", re.I)
_JOINED_NUMBERS = re.compile(r"\d(?: | ?(?:or|[-+−×*÷]) ?)\$?\d")
# A number, or a run of anything but digits and punctuation, which keeps the vowel signs that \w drops.
_WORD = re.compile(
    r"(?<!\w)-?\.?\d+(?:[-.:/]\d+)*|\d+|[^\0-@\[-`{-\x7f\u2000-\u206f\u3000-\u303f]+(?:[#+]+|-(?!\w))?|[<>=+]"
)
_NUMBER_WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_MAX_CACHED_CHARACTERS = 200
# No leading zeros or long digit runs, because identifiers such as "007" are not quantities.
_FIELD_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,11})(?:\.\d{1,15})?")
_CODE_FENCE = re.compile(r"\A```(?:json)?|```\Z")
_COMMENTARY_FIELDS = {"reasoning", "reason", "rationale", "explanation", "thought", "confidence"}
_DIGITS_BY_WORD = {word: str(value) for value, word in enumerate(_NUMBER_WORDS)}


def normalise_answer(text: str) -> str:
    """Apply VQA normalisation: remove case, punctuation and articles, and write small numbers as digits.

    A JSON object becomes its canonical text, as `normalise_field` returns it.
    """
    return _normalise_cached(text) if len(text) <= _MAX_CACHED_CHARACTERS else _normalise_text(text)


def _normalise_text(text: str) -> str:
    if (answer := parse_json_answer(text)) is not None:
        return normalise_field(answer)
    words = _split_words(text)
    return " ".join(_normalise_words(words) or words) or _fold_text(text).strip()


def _fold_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().replace("−", "-")


def _split_words(text: str) -> list[str]:
    return _WORD.findall(re.sub(r"['’$]|(?<=\d),(?=\d{3})|(?<=\b[a-z])\.(?=[a-z]\b)", "", _fold_text(text)))


def _normalise_words(words: Sequence[str]) -> list[str]:
    return [_DIGITS_BY_WORD.get(word, word) for word in words if word not in ("a", "an", "the")]


# A search normalises every choice of the query for each prompt and each reply.
_normalise_cached = lru_cache(maxsize=8192)(_normalise_text)


def normalise_field(value: Any) -> str:
    """Return the JSON `value` as canonical JSON text, so that equal values have equal texts.

    Keys are sorted, strings lose case and punctuation, and "18.00" equals 18. Arrays keep their order.
    """
    text = json.dumps(_normalise_value(value), ensure_ascii=False, sort_keys=True)
    return text.encode(errors="replace").decode()  # JSON can carry half a surrogate pair


def _normalise_value(value: Any) -> Any:
    match value:
        case Mapping():
            return {name: _normalise_value(member) for name, member in value.items()}
        case list():
            return list(map(_normalise_value, value))
        case float() if value.is_integer():
            return int(value)
        case str():
            text = " ".join(_split_words(value)) or _fold_text(value).strip()
            return _normalise_value(float(text)) if _FIELD_NUMBER.fullmatch(text) else text
    return value


def match_fields(reply: str, expected: Mapping[str, Any]) -> dict[FieldPath, bool]:
    """Return whether the JSON object in `reply` has each leaf value of `expected`, by path.

    An omitted field equals null, and other fields are ignored. If `reply` has no object, no field matches.
    """
    answer = find_json_answer(reply)
    return {
        path: answer is not None and _has_field(answer, path, value)
        for path, value in flatten_fields(expected).items()
    }


def _has_field(value: Any, path: FieldPath, expected: Any) -> bool:
    for name in path:
        if not isinstance(value, dict):
            return value is None and expected is None
        value = value.get(name)
    return normalise_field(value) == normalise_field(expected)


def _parse_json_reply(reply: str) -> dict[str, Any] | None:
    return parse_json_answer(_CODE_FENCE.sub("", reply.strip()))


def _unwrap_json_reply(reply: str) -> str:
    """Return the plain answer in a JSON `reply`: its `answer` field or its only field. Else return `reply`."""
    fields = flatten_fields(_parse_json_reply(reply) or {})
    values = [value for path, value in fields.items() if path[-1].casefold() == "answer"] or [
        value for path, value in fields.items() if path[-1].casefold() not in _COMMENTARY_FIELDS
    ]
    if len(values) != 1:
        return reply
    return values[0] if isinstance(values[0], str) else json.dumps(values[0], ensure_ascii=False)


def split_reply(reply: str) -> tuple[str, str]:
    """Return `(reasoning, answer)`.

    Without an answer marker, the answer is the first line if that is a number, and otherwise the last line.
    """
    reply = reply.strip()
    if delimited_matches := list(_DELIMITED_ANSWER.finditer(reply)):
        return reply[: delimited_matches[-1].start()].strip(), _strip_markup(
            delimited_matches[-1][1] or delimited_matches[-1][2] or ""
        )
    if markers := [marker for marker in _ANSWER_MARKER.finditer(reply) if _introduces_answer(marker)]:
        reasoning = re.sub(r"(?i)\b(the )?(correct |final )?$", "", reply[: markers[-1].start()])
        return reasoning.strip(" \n*"), _strip_markup(reply[markers[-1].end() :].splitlines()[0])
    first_line, _, remaining_text = reply.partition("\n")
    if _NUMBER.fullmatch(_strip_markup(first_line).rstrip(".")):
        return remaining_text.strip(), _strip_markup(first_line)
    reasoning, _, last_line = reply.rpartition("\n")
    return reasoning.strip(), _strip_markup(last_line)


def _introduces_answer(marker: re.Match[str]) -> bool:
    """Return False if nothing follows `marker`, or for "I don't think the answer is"."""
    is_sentence = marker[0].rstrip().endswith("is")
    return marker.end() < len(marker.string) and not (is_sentence and is_negated(marker.string, marker.end()))


def _strip_markup(text: str) -> str:
    markup_match = _ANSWER_MARKUP.fullmatch(text := text.replace("**", "").strip())
    return "".join(filter(None, markup_match.groups())).strip() if markup_match else text


def get_choice_labels(choices: Sequence[str]) -> tuple[str, ...]:
    """Return letter labels, or numeric labels if there are more than 26 `choices`."""
    return tuple(ascii_uppercase if len(choices) <= 26 else map(str, range(1, len(choices) + 1)))


def match_choice(reply: str, choices: Sequence[str], labels: Sequence[str] | None = None) -> int | None:
    """Return the index of the choice that `reply` selects by text or label; None if it selects zero or several."""
    valid_labels = [
        _fold_text(label)
        for label in (get_choice_labels(choices) if labels is None else labels)[: len(choices)]
    ]
    if _parse_json_reply(reply) is not None and (index := _match_by_text(reply, choices)) is not None:
        return index
    reply = _unwrap_json_reply(reply)
    answer = split_reply(reply)[1]
    first_line = _strip_markup(reply.strip().partition("\n")[0])
    marker = _ANSWER_MARKER.search(reply) or _DELIMITED_ANSWER.search(reply)
    # A label followed by its choice's text, or alone on the first line, is a label even if choices are letters.
    label_text = answer if marker else first_line
    if (index := _match_by_label(label_text, valid_labels)) is not None:
        choice_text = _LABEL.sub("", label_text, count=1).strip()
        if normalise_answer(choice_text) == normalise_answer(choices[index]) or (
            label_text.isalpha() and not (choice_text or marker)
        ):
            return index
    for text in (answer, first_line):
        for index in (_match_by_text(text, choices), _match_by_label(text, valid_labels)):
            if index is not None:
                return index
    index = _match_by_mention(answer, choices)
    return _match_by_mention(reply, choices) if index is None else index


def _match_by_label(text: str, labels: list[str]) -> int | None:
    label = _LABEL.match(text)
    return labels.index(_fold_text(label[1])) if label and _fold_text(label[1]) in labels else None


def _match_by_text(text: str, choices: Sequence[str]) -> int | None:
    matching_indices = [
        index for index, choice in enumerate(choices) if choice.strip(" .") == text.strip(" .")
    ]
    matching_indices = matching_indices or [
        index for index, choice in enumerate(choices) if normalise_answer(choice) == normalise_answer(text)
    ]
    return matching_indices[0] if len(matching_indices) == 1 else None


def _match_by_mention(text: str, choices: Sequence[str]) -> int | None:
    """Return the index of the only choice that `text` mentions without negating it."""
    clauses = [_normalise_words(_split_words(clause)) for clause in CLAUSE_BOUNDARY.split(text)]
    # These two have equal offsets. A choice may span clauses, but a negation does not.
    clause_text = " " + "\n".join(" ".join(words) for words in clauses if words) + " "
    remaining_text = clause_text.replace("\n", " ")
    offsets_by_index = {}
    # Longest first, so that "red apple" does not also count as "apple".
    for index, choice_text in sorted(
        enumerate(map(normalise_answer, choices)), key=lambda pair: -len(pair[1])
    ):
        if f" {choice_text} " not in remaining_text:  # avoids compiling a pattern for every choice
            continue
        mention = re.compile(rf"(?<= ){re.escape(choice_text)}(?= )")
        offsets_by_index[index] = [match.start() for match in mention.finditer(remaining_text)]
        remaining_text = mention.sub("|" * len(choice_text), remaining_text)
    # The choices are masked, because the "not" of a choice such as "not ripe" negates nothing else.
    masked_text = "".join(
        "\n" if original == "\n" and masked == " " else masked
        for original, masked in zip(clause_text, remaining_text, strict=True)
    )
    matching_indices = [
        index
        for index, offsets in offsets_by_index.items()
        if not all(is_negated(masked_text, offset) for offset in offsets)
    ]
    return matching_indices[0] if len(matching_indices) == 1 else None


def extract_answer(reply: str, choices: Sequence[str] = (), labels: Sequence[str] | None = None) -> str:
    """Return the text of the choice that `reply` selects, or else the answer that it states.

    A JSON object is returned whole, unless it has an `answer` field.
    """
    if choices and (index := match_choice(reply, choices, labels)) is not None:
        return choices[index]
    if (answer := _parse_json_reply(reply)) is not None:
        return _unwrap_json_reply(reply) if "answer" in answer else format_json_answer(answer)
    return split_reply(reply)[1]


def is_same_answer(predicted: str, expected: str) -> bool:
    """Return whether the answers are equal as normalised text, as numbers to the given precision, or
    symbolically.

    The symbolic comparison is blocking.
    """
    if parse_json_answer(expected) is not None:
        return normalise_answer(predicted) == normalise_answer(expected)
    predicted = _UNIT.sub("", predicted)
    expected = _UNIT.sub("", expected)
    if math_equivalence.is_math_expression(predicted) or math_equivalence.is_math_expression(expected):
        return math_equivalence.are_equivalent(predicted, expected)
    if normalise_answer(predicted) == normalise_answer(expected):
        return True
    expected_number = _NUMBER.fullmatch(expected.replace("−", "-").replace("$", "").strip(" %").rstrip("."))
    predicted_numbers = _find_numbers(predicted)
    is_unmodified = not (_QUANTITY_MODIFIER.search(predicted) or _INEQUALITY.search(predicted))
    return bool(
        expected_number
        and len(predicted_numbers) == 1
        and is_unmodified
        and _is_close(predicted_numbers[0], expected_number[0])
    )


def score_reply(
    reply: str,
    answers: Sequence[str],
    choices: Sequence[str] = (),
    question: str = "",
    labels: Sequence[str] | None = None,
) -> float:
    """Return 1 if `reply` is correct, else 0. With ten or more `answers`, return VQA soft accuracy.

    An answer that is a JSON object is matched if all of its fields are.
    """
    if choices:
        index = match_choice(reply, choices, labels)
        return float(index is not None and choices[index] in answers)
    plain_reply = _DETACHED_MINUS.sub("-", _unwrap_json_reply(reply))
    candidates = _list_answer_candidates(split_reply(plain_reply)[1], question)

    def is_match(answer: str) -> bool:
        if expected := parse_json_answer(answer):
            return all(match_fields(reply, expected).values())
        return any(is_same_answer(candidate, answer) for candidate in candidates)

    matches = list(map(is_match, answers))
    if len(answers) < 10:
        return float(any(matches))
    return sum(min(1.0, (sum(matches) - held_out_match) / 3) for held_out_match in matches) / len(matches)


def _list_answer_candidates(answer: str, question: str) -> set[str]:
    """Return `answer` and its conclusion, as in "5 + 7 = 12", "The mean of the 8 is 15" or "Yes it is"."""
    sentence = re.split(r"\.\s+(?=[A-Z])", answer)[0]
    candidates = {answer, sentence, sentence.rpartition("=")[2]}
    complement = re.split(r"\b(?:is|are|was|were)\b", sentence)[-1]
    if not is_negated(sentence, len(sentence) - len(complement)):
        candidates.add(complement)
    if yes_no_match := re.match(r"(?i)(yes|no)(?:[,.!]| (?:it|there|they)\b)", answer):
        candidates.add(yes_no_match[1])
    # In "There are 15 belts on 3 shelves", select the number that does not occur in `question`.
    new_numbers = set(_find_numbers(answer)) - set(_find_numbers(question))
    new_numbers &= set(_find_numbers(_INEQUALITY.sub("", answer)))
    is_unmodified = not (_QUANTITY_MODIFIER.search(answer) or _JOINED_NUMBERS.search(answer))
    if len(new_numbers) == 1 and is_unmodified and all(len(_find_numbers(part)) != 1 for part in candidates):
        candidates |= new_numbers
    return {candidate.strip() for candidate in candidates} - {""}


def _find_numbers(text: str) -> list[str]:
    return _NUMBER.findall(text.replace("−", "-").replace("$", ""))


def _is_close(predicted: str, expected: str) -> bool:
    try:
        predicted_value, expected_value = (
            float(Fraction(re.sub(r"[,\s]", "", number))) for number in (predicted, expected)
        )
    except ValueError, ZeroDivisionError, OverflowError:
        return False
    decimal_places = max(
        len(expected.partition(".")[2]), len(predicted.partition(".")[2]) if "/" in expected else 0
    )
    # 0.33 matches 1/3, but 0.3 does not, and integers must match exactly.
    return math.isclose(
        predicted_value,
        expected_value,
        rel_tol=1e-12,
        abs_tol=0.5 * 10**-decimal_places if decimal_places >= 2 else 0,
    )
