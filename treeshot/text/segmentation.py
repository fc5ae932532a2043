"""Segment text in any script into words, sentences and names; build regexes for constrained decoding."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import regex

from treeshot.text.stop_words import KEYWORD_STOP_WORDS

_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー"
_LETTERS = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED_SCRIPTS}]]+"
_WORD = regex.compile(
    rf"(?V1)[{_UNSPACED_SCRIPTS}]\p{{M}}*|(?:(?<!\w)[-−](?=\d))?[$€£°]?{_LETTERS}"
    rf"(?:(?:[-./&_]|(?<=\d)[,:](?=\d)|['’](?!s\b)){_LETTERS})*[%+#]*"
)
_UNSPACED_LETTER = regex.compile(f"[{_UNSPACED_SCRIPTS}]")
_ABBREVIATIONS = r"\p{Lu}|Mr|Mrs|Ms|Dr|St|Mt|Prof|Fig|vs"
_SENTENCE_END = regex.compile(
    rf"""(?<=[.!?؟।]["'”’)]?)(?<!(?<![\w°])(?:{_ABBREVIATIONS})\.)\s+(?=[^\p{{Ll}}\s])"""
    r"|(?<=[。！？；])|(?<![\p{L},] ?)\n|\n(?! ?\p{Ll})"
)
# Model output is split without the exceptions for abbreviations and lower case.
_CJK_SENTENCE_END = "(?<=[。！？])"
_VERBATIM_SENTENCE_END = re.compile(rf"(?<=[.!?])(?=\s)|{_CJK_SENTENCE_END}|(?<=\n)")
_RATIONALE_SENTENCE_END = re.compile(rf"(?<=\S[.!?])(?<!^\d\.)\s+|{_CJK_SENTENCE_END}|\n+", re.MULTILINE)
_REPLY_INSTRUCTION = re.compile(
    r"(?i)(?:(?:please|just|only) )?(?:answer|reply|respond|be (?:brief|concise|short)|keep (?:it|your)|think step"
    r"|(?:give|output|return|write|say) (?:only|just)|(?:do not|don't) explain|cite|explain your)\b[^?:]{0,80}$"
    r"|请?(?:只|用|简)[^？：]{0,12}回答[^？：]{0,12}$"
)
_PARTICIPLE = re.compile(r"[a-z]{2,}(?:(?<!e)ed\b|(?:en|wn|lt|de) by\b)")
_NAME_PARTICLES = frozenset(["of", "de", "del", "der", "di", "da", "du", "la", "van", "von", "bin", "al"])
_MAX_NAME_GAP = max(map(len, _NAME_PARTICLES)) + 2


class TextSpan(NamedTuple):
    start: int
    end: int
    text: str


def find_word_spans(text: str) -> list[TextSpan]:
    """Return the word spans of `text`. In a script without spaces, each character is a word."""
    return [TextSpan(word.start(), word.end(), word[0]) for word in _WORD.finditer(text)]


def split_words(text: str) -> list[str]:
    return [word.casefold() for word in _WORD.findall(text)]


def find_content_words(text: str) -> list[str]:
    return [word.casefold() for word in _WORD.findall(text) if is_content_word(word)]


def extract_stems(text: str, prefix_length: int = 5) -> set[str]:
    """Return the prefixes of the content words, so that "founder" matches "founded" in any language."""
    return {word[:prefix_length] if word.isalpha() else word for word in find_content_words(text)}


def is_content_word(word: str) -> bool:
    return word.casefold() not in KEYWORD_STOP_WORDS or (word.isupper() and len(word) > 1)


def split_sentences(text: str) -> list[str]:
    """Return the sentences of `text` with whitespace collapsed.

    A line break also ends a sentence, unless it is between a letter or comma and a lower-case letter.
    """
    return [" ".join(part.split()) for part in _SENTENCE_END.split(text) if _WORD.search(part)]


def split_verbatim(text: str) -> list[str]:
    """Split `text` into sentences that keep their whitespace, so that their concatenation equals `text`."""
    return _VERBATIM_SENTENCE_END.split(text)


def split_rationale(text: str) -> list[str]:
    """Split `text` into sentences. A step number such as "1." stays with its sentence."""
    return _RATIONALE_SENTENCE_END.split(text)


def strip_reply_instructions(request: str) -> list[str]:
    """Return the sentences of `request` except reply instructions, or all of them if none would remain."""
    all_sentences = split_sentences(request)
    return [sentence for sentence in all_sentences if not _REPLY_INSTRUCTION.match(sentence)] or all_sentences


def contains_phrase(text: str, phrase: str) -> bool:
    """Return whether the words of `phrase` occur consecutively in `text`, ignoring case and punctuation."""
    return compile_matcher(text)(phrase)


def compile_matcher(text: str) -> Callable[[str], bool]:
    """Return `contains_phrase` for a fixed `text`, which is tokenised once for any number of phrases."""
    normalised = f" {' '.join(split_words(text))} "

    def matches_phrase(phrase: str) -> bool:
        tokens = split_words(phrase)
        return bool(tokens) and f" {' '.join(tokens)} " in normalised

    return matches_phrase


def find_proper_names(sentence: str) -> list[TextSpan]:
    """Return sequences of capitalised words, such as "Bank of Japan". A lone first word may not be a name."""
    bounds: list[tuple[int, TextSpan]] = []  # each name's start offset and last word
    for word in find_word_spans(sentence):
        if not word.text[0].isupper():
            continue
        if bounds and _continues_name(sentence, bounds[-1][1], word):
            bounds[-1] = bounds[-1][0], word
        elif is_content_word(word.text):
            bounds.append((word.start, word))
    return [TextSpan(start, last.end, sentence[start : last.end]) for start, last in bounds]


def find_entity_phrases(sentence: str, max_words: int) -> list[str]:
    """Return entity candidates: each name, and each n-gram of content words that splits no name."""
    name_spans = find_proper_names(sentence)
    candidates = [name.text for name in name_spans]
    # "Solar panels" starts a sentence and "vitamin C" ends in a letter: neither capital starts a name.
    first_word = _WORD.search(sentence)
    first_offset = first_word.start() if first_word else 0
    definite_names = [
        name for name in name_spans if len(name.text) > 1 and (" " in name.text or name.start > first_offset)
    ]
    starts = [name.start for name in definite_names]
    ends = [name.end for name in definite_names]
    for ngram in iterate_ngrams(sentence, max_words):
        boundary_words = (ngram[0], ngram[-1])
        inner_words = ngram[1:-1]
        if not all(is_content_word(word.text) for word in boundary_words):
            continue
        if not all(is_content_word(word.text) or word.text in _NAME_PARTICLES for word in inner_words):
            continue
        if _PARTICIPLE.match(sentence, ngram[-1].start):
            continue
        overlapping_names = definite_names[
            bisect_right(ends, ngram[0].start) : bisect_left(starts, ngram[-1].end)
        ]
        is_numbered_name = len(overlapping_names) == 1 and all(
            word.text[0].isdigit() or overlapping_names[0].start <= word.start < overlapping_names[0].end
            for word in ngram
        )
        if not overlapping_names or (
            is_numbered_name
            and ngram[0].start <= overlapping_names[0].start
            and overlapping_names[0].end <= ngram[-1].end
        ):
            candidates.append(sentence[ngram[0].start : ngram[-1].end])
    return list(dict.fromkeys(candidates))


def iterate_ngrams(sentence: str, max_words: int) -> Iterator[list[TextSpan]]:
    """Yield n-grams of up to `max_words` words, or twice as many unspaced characters, without punctuation."""
    word_spans = find_word_spans(sentence)
    for start in range(len(word_spans)):
        ngram: list[TextSpan] = []
        length = 0.0
        for word in word_spans[start : start + 2 * max_words]:
            length += 0.5 if _UNSPACED_LETTER.match(word.text) else 1
            if length > max_words or (
                ngram and not _is_adjacent(ngram[-1].text, sentence[ngram[-1].end : word.start])
            ):
                break
            ngram = [*ngram, word]
            yield ngram


def build_alternation(texts: Iterable[str]) -> str:
    """Return a regex that matches any of `texts`, in syntax that every grammar engine supports."""
    return f"({'|'.join(map(escape_regex, dict.fromkeys(texts)))})"


def escape_regex(text: str) -> str:
    return re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", text)


def _continues_name(sentence: str, previous: TextSpan, word: TextSpan) -> bool:
    if word.start - previous.end > _MAX_NAME_GAP:
        return False
    gap = sentence[previous.end : word.start]
    return _is_adjacent(previous.text, gap) or gap[1:-1] in _NAME_PARTICLES


def _is_adjacent(previous_word: str, gap: str) -> bool:
    return gap in ("", " ", " & ", "·") or (
        gap == ". " and bool(regex.search(rf"\b(?:{_ABBREVIATIONS})$", previous_word))
    )
