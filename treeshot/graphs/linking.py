"""Entity linking: find the graph entities that a question mentions."""

import asyncio
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rapidfuzz.distance import OSA

from treeshot.graphs.contract import GraphBackend, GraphHost, Span
from treeshot.graphs.types import Mention
from treeshot.store.entities import EntityName
from treeshot.store.entity_statements import MAX_HOMONYMS
from treeshot.text.stop_words import ENTITY_STOP_WORDS

MAX_WORDS = 400
"""Maximum number of words to link. A longer text contributes half of this from each end."""
_MAX_FUZZY_WORDS = 60
_MAX_WORD_FREQUENCY = 3
"""A partial name matches only if at most this many names contain the word."""

_CJK = r"\u3040-\u30fa\u30fc-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_PUNCTUATION = (
    r"\x00-\x2f\x3a-\x40\x5b-\x60\x7b-\xbf\u2000-\u206f\u3000-\u3004\u3008-\u3020\u30fb\ud800-\udfff"
    r"\uff01-\uff0f\uff1a-\uff20\U0001f000-\U0001faff"
)
_WORD_PATTERN = re.compile(rf"[{_CJK}]|[^{_PUNCTUATION}{_CJK}]+")


@dataclass(frozen=True, slots=True)
class _QuestionWord:
    start: int
    end: int
    normalized: str
    is_capitalized: bool
    """Whether the word has an uppercase letter other than the first letter of a sentence."""
    is_lowercase: bool
    """Whether the word starts in lowercase in a text that capitalizes names."""

    @property
    def weight(self) -> float:
        if self.normalized in ENTITY_STOP_WORDS:
            return float(self.is_capitalized)
        if self.normalized.isdigit():
            return len(self.normalized) / 2
        return (
            3 if re.match(f"[{_CJK}]", self.normalized) else len(self.normalized) * (1 + self.is_capitalized)
        )


class _NGram(NamedTuple):
    words: Sequence[_QuestionWord]
    letters: str
    is_trimmed: bool
    """Whether neither the first nor the last word is a stop word."""


def find_word_spans(text: str) -> list[Span]:
    word_spans = [word.span() for word in _WORD_PATTERN.finditer(text)]
    return (
        word_spans
        if len(word_spans) <= MAX_WORDS
        else word_spans[: MAX_WORDS // 2] + word_spans[-MAX_WORDS // 2 :]
    )


def normalize_text(text: str) -> str:
    """Return the words of `text`, case-folded, without accents and joined by spaces."""
    return " ".join(
        _WORD_PATTERN.findall(re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)).casefold())
    )


async def link_entities(host: GraphHost, backend: GraphBackend, text: str, limit: int) -> list[Mention]:
    """Return at most `limit` entity mentions in `text`, best first."""
    if not (words := await host.call(_tokenize_question, text)):
        return []
    exact_matches, similar_names = await asyncio.gather(
        backend.find_exact_names(text, [(word.start, word.end) for word in words]),
        backend.find_similar_names(text[words[-_MAX_FUZZY_WORDS:][0].start :], _MAX_WORD_FREQUENCY),
    )
    return await host.call(_rank_mentions, text, words, exact_matches, similar_names, limit)


def _rank_mentions(
    text: str,
    words: Sequence[_QuestionWord],
    exact_matches: Sequence[tuple[Span, EntityName]],
    similar_names: Sequence[EntityName],
    limit: int,
) -> list[Mention]:
    """Rank mentions by weight. A fuzzy match must outweigh every exact match that is cased as a name."""
    exact = [
        _score_exact_match(text, words, span, entity_name)
        for span, entity_name in _drop_case_variants(text, words, exact_matches)
    ]
    has_capitals = any(word.is_capitalized for word in words)
    best_weight = max(
        (
            weight
            for weight, candidate in exact
            if not (has_capitals and text[candidate.start : candidate.end].islower())
        ),
        default=0,
    )
    named_nodes = {entity_name.node for _, entity_name in exact_matches}
    candidates = [entity_name for entity_name in similar_names if entity_name.node not in named_nodes]
    fuzzy_matches = [
        match
        for match in _find_fuzzy_matches(words[-_MAX_FUZZY_WORDS:], candidates)
        if match[0] > best_weight
    ]
    ranked = [
        mention for weight, mention in sorted(exact + fuzzy_matches, key=lambda pair: -pair[0]) if weight > 0
    ]
    mentions: list[Mention] = []
    for mention in ranked:
        if len(mentions) == limit:
            break
        overlapping = [other for other in mentions if other.start < mention.end and mention.start < other.end]
        is_redundant = (
            any(other.node == mention.node for other in mentions) or len(overlapping) >= MAX_HOMONYMS
        )
        if not is_redundant and not (overlapping and _is_fragment(text, mention)):
            mentions.append(mention)
    return mentions


def _drop_case_variants(
    text: str, words: Sequence[_QuestionWord], exact_matches: Sequence[tuple[Span, EntityName]]
) -> list[tuple[Span, EntityName]]:
    """Where the text has "Co" and the graph has both "Co" and "CO", drop "CO".

    Case is ignored in a text that is all in one case, in a lower-case name if the text capitalises no other, and
    in a sentence's first letter.
    """
    is_cased = any(word.is_capitalized for word in words)
    spellings = {(span, _join_words(entity_name.name)) for span, entity_name in exact_matches}

    def is_variant(span: Span, name: str) -> bool:
        mention_text = _join_words(text[span[0] : span[1]])
        if (span, mention_text) not in spellings or (mention_text.islower() and not is_cased):
            return False
        offset = int(_is_sentence_start(text, span[0]))
        return mention_text.lower() == name.lower() and mention_text[offset:] != name[offset:]

    if text.isupper() and len(words) > 1:
        return list(exact_matches)
    return [
        (span, entity_name)
        for span, entity_name in exact_matches
        if not is_variant(span, _join_words(entity_name.name))
    ]


def _join_words(text: str) -> str:
    return " ".join(_WORD_PATTERN.findall(text))


def _is_sentence_start(text: str, start: int) -> bool:
    return re.search(r"(?:^|[.?!:\n])\s*$", text[max(0, start - 20) : start]) is not None


def _tokenize_question(text: str) -> list[_QuestionWord]:
    word_spans = find_word_spans(text)
    capitals = []
    for start, end in word_spans:
        significant_text = text[start + _is_sentence_start(text, start) : end]
        capitals.append(significant_text not in (significant_text.lower(), "I"))
    has_capitals = any(capitals)
    return [
        _QuestionWord(
            start, end, normalize_text(text[start:end]), capital, has_capitals and text[start].islower()
        )
        for (start, end), capital in zip(word_spans, capitals, strict=True)
    ]


def _compute_weight(ngram: Sequence[_QuestionWord], name: str) -> float:
    """Score a match, favoring long and capitalized names: in a large graph, common words are names too."""
    weight = sum(word.weight for word in ngram)
    capitalised = {normalize_text(word) for word in _WORD_PATTERN.findall(name) if word[0].isupper()}
    lowercase_weight = sum(
        word.weight for word in ngram if word.is_lowercase and word.normalized in capitalised
    )
    return min(weight, max(0.1, weight - 1.5 * lowercase_weight))


def _score_exact_match(
    text: str, words: Sequence[_QuestionWord], span: Span, entity_name: EntityName
) -> tuple[float, Mention]:
    start, end = span
    weight = _compute_weight([word for word in words if start <= word.start < end], entity_name.name)
    # Punctuation distinguishes C++ from C, and accents distinguish homonyms.
    name_pattern = re.compile(
        "[ _]+".join(map(re.escape, re.split("[ _]+", entity_name.name))), re.IGNORECASE
    )
    first_word = next(_WORD_PATTERN.finditer(entity_name.name), None)
    if weight and first_word and (match := name_pattern.match(text, max(0, start - first_word.start()))):
        start, end = match.span()
        weight += 0.01 * (end - start + (match[0] == entity_name.name))
    return weight, Mention(entity_name.node, start, end)


def _generate_ngrams(words: Sequence[_QuestionWord], max_length: int) -> Iterator[_NGram]:
    """Yield n-grams, shortest first.

    Skip those whose only content word is lowercase, which is more likely a different word than a typo.
    """
    for length in range(1, min(max_length, len(words)) + 1):
        for first in range(len(words) - length + 1):
            ngram = words[first : first + length]
            content_words = [word for word in ngram if word.normalized not in ENTITY_STOP_WORDS]
            if len(content_words) > 1 or any(word.is_capitalized for word in content_words):
                ngram_letters = "".join(word.normalized for word in ngram).replace(" ", "")
                yield _NGram(
                    ngram, ngram_letters, ngram[0] is content_words[0] and ngram[-1] is content_words[-1]
                )


def _find_fuzzy_matches(
    words: Sequence[_QuestionWord], entity_names: Sequence[EntityName]
) -> Iterator[tuple[float, Mention]]:
    """Yield weighted mentions for n-grams within two edits of a name, or that are a distinctive part of one."""
    names = [normalize_text(entity_name.name).split() for entity_name in entity_names]
    ngrams = list(_generate_ngrams(words, max(map(len, names), default=0) + 1))
    for entity_name, parts in zip(entity_names, names, strict=True):
        letters = "".join(parts)
        max_edits = (len(letters) >= 6) + (len(letters) >= 14)
        for ngram, ngram_letters, is_trimmed in ngrams:
            if len(ngram) > len(parts) + 1:
                break
            distance = OSA.distance(ngram_letters, letters, score_cutoff=max_edits)
            # Different digits are not a typo.
            if distance <= max_edits and re.findall(r"\d", ngram_letters) == re.findall(r"\d", letters):
                similarity = min(0.99, 1 - distance / len(letters))
            elif (
                is_trimmed
                and ngram[0].normalized in parts
                and _is_subsequence([word.normalized for word in ngram], parts)
            ):
                similarity = 0.5 + 0.4 * len(ngram_letters) / len(letters)
            else:
                continue
            weight = _compute_weight(ngram, entity_name.name) * similarity**2
            yield weight, Mention(entity_name.node, ngram[0].start, ngram[-1].end, similarity)


def _is_subsequence(words: Sequence[str], name_words: Sequence[str]) -> bool:
    """Return whether `words` is a subsequence of `name_words`."""
    remaining_words = iter(name_words)
    return all(word in remaining_words for word in words)


def _is_fragment(text: str, mention: Mention) -> bool:
    """Return whether `mention` is part of an identifier such as new_york_times."""
    return "_" in (text[max(0, mention.start - 1) : mention.start], text[mention.end : mention.end + 1])
