"""Convert questions and relation names to plain text for the encoder and the scorer."""

import re
from dataclasses import dataclass

SUBJECT_PLACEHOLDER = "X"
MAX_QUESTION_LENGTH = 2000
"""A longer question is truncated to this many trailing characters."""
_CONTEXT_WORDS = 24
"""The number of words kept on each side of the subject."""
_QUOTES = '"*`\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}'
_TYPE_NOUN = r"\bthe (?!of |by |in )\w+ $"
_INVERTED_AUXILIARY = r"\b(?:do|does|did|has|have|(?:where|when) (?:is|was)) "


@dataclass(frozen=True)
class MaskedQuestion:
    """The text of a question before and after the mention of its start entity."""

    before: str
    after: str

    @classmethod
    def from_mention(cls, text: str, start: int, end: int) -> MaskedQuestion:
        """Mask `text[start:end]`, keeping its sentence up to the next question mark, or else the sentence's end."""
        before = re.split(r"(?<=\w\w\w)[.!]\s|[?\n]", _normalise_text(text[:start][-1000:]))[-1]
        after = _normalise_text(text[end : end + 1000])
        after = after[: after.index("?") + 1] if "?" in after else re.split(r"(?<=[.!])\s|\n", after)[0]
        before = before.rstrip(_QUOTES)
        after = after.lstrip(_QUOTES)
        # "Film" names no step in "the film X" or "did the film X win", though it does in "the film X made".
        if not re.match(r" \w", after) or re.search(_INVERTED_AUXILIARY + _TYPE_NOUN, before, re.IGNORECASE):
            before = re.sub(_TYPE_NOUN, "", before, flags=re.IGNORECASE)
        return cls(
            " ".join(before.lstrip().split(" ")[-_CONTEXT_WORDS:]),
            " ".join(re.sub(r"\s+", " ", after).rstrip().split(" ")[:_CONTEXT_WORDS]),
        )

    @property
    def text(self) -> str:
        return f"{self.before}{SUBJECT_PLACEHOLDER}{self.after}"


def verbalise_relation(relation: str) -> tuple[str, ...]:
    """Return the last segment of `relation` as text, then its last two if it has several (`film.director.film`)."""
    parts = [part for part in re.split(r"(?<=\w)\.(?=\w)|[/#:]|__", relation) if part.strip()] or [relation]
    words = [" ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", part).casefold().split()) for part in parts]
    return (words[-1], " ".join(words[-2:])) if len(words) > 1 else (words[-1] or relation,)


def _normalise_text(text: str) -> str:
    text = re.sub(r"[^\S\n]+", " ", text.replace("_", " ").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))
    return re.sub(r" (?='s\b|\?)", "", re.sub(r"(?:(?<=s)|^)'(?= \w)", "'s", text))
