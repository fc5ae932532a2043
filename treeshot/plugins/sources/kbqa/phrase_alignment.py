"""Align a path's relations with the words of a question, using only the text encoder.

English nests a question outward from its subject: in "the owner of X's supplier", the supplier is reached
first. The words are sorted in that order, and each step of a path is aligned to the next similar phrase.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from treeshot.encoder import Vector
from treeshot.plugins.sources.kbqa.verbalization import SUBJECT_PLACEHOLDER, MaskedQuestion
from treeshot.text.stop_words import AUXILIARY_VERBS, RELATION_STOP_WORDS

NEUTRAL_COSINE = 0.3
"""The cosine at which a phrase scores 0 for a relation."""
UNMATCHED_WORD_PENALTY = 0.1
UNMATCHED_NOUN_PENALTY = 0.3
UNMATCHED_STEP_PENALTY = 0.3
NOUNLESS_STEP_PENALTY = 0.25
"""For a step aligned to no noun. A verb, or the "films" of "which films", often belongs to another step."""
BACKWARD_PENALTY = 0.1
MAX_BACKWARD_NOUN_SCORE = -0.15
"""The maximum score of a noun for a reversed step, because "X's owner" never means what X owns."""
BACKTRACK_PENALTY = 0.3
"""For a step that reverses the previous step."""
GAPPED_PHRASE_MARGIN = 0.1
"""The margin by which a phrase with function words inside it must outscore its best word."""

_MAX_WORD_SCORE = 1 - NEUTRAL_COSINE
_MAX_PHRASE_WORDS = 5
_WORD = re.compile(r"(?<!\w)'s\b|(?<=\w)'s\b|\w+")
_REQUEST_PREFIX = re.compile(
    r"^.*?\b(?:(?:tell|give|show) me|(?:you|to) know|find out)\b|^(?:list|name|find) (?=the|all)"
)

Scores = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Phrase:
    words: tuple[str, ...]
    noun_count: int
    """The number of `words` that follow a possessive or precede "of", and therefore name a step."""
    text: str
    """The original text, including function words. Empty if it spans the subject or a possessive."""
    preposition: str = ""
    """The word that links the phrase to the subject, such as "by" in "who is influenced by X"."""


@dataclass(frozen=True, slots=True)
class Alignment:
    """The best score of the steps so far, indexed by word order and by the number of words consumed."""

    scores: Scores

    @property
    def complete_score(self) -> float:
        """The score of the path as a complete answer, with every word consumed."""
        return float(self.scores[:, -1].max())

    @property
    def prefix_score(self) -> float:
        """The score of the path as a prefix of a longer path."""
        return float(self.scores.max())

    @property
    def upper_bound(self) -> float:
        """An approximate upper bound on the score of any extension of the path."""
        remaining_words = np.arange(self.scores.shape[1])[::-1]
        return float(
            (
                self.scores
                + np.where(remaining_words, remaining_words * _MAX_WORD_SCORE, -UNMATCHED_STEP_PENALTY)
            ).max()
        )


class PhraseAligner:
    def __init__(self, question: MaskedQuestion) -> None:
        self.masked_question = question
        left = _WORD.findall(_REQUEST_PREFIX.sub("", question.before.casefold()))
        right = _WORD.findall(question.after.casefold())
        self._tokens = [*left, SUBJECT_PLACEHOLDER, *right]
        self._subject_index = len(left)
        self._word_orders = self._compute_word_orders()
        costs = [
            [UNMATCHED_NOUN_PENALTY if self._is_relation_noun(i) else UNMATCHED_WORD_PENALTY for i in order]
            for order in self._word_orders
        ]
        cumulative_costs = np.cumsum([[0, *row] for row in costs], axis=1)
        skip_scores = cumulative_costs[:, :, None] - cumulative_costs[:, None, :]
        self._skip_scores = np.where(skip_scores > 0, -np.inf, skip_scores)
        self.initial_alignment = Alignment(self._skip_scores[:, 0])

    @cached_property
    def phrase_texts(self) -> set[str]:
        """The texts whose vectors `build_score_table` needs, in addition to the relation's names."""
        return {phrase.text for phrase in self._phrases.values() if phrase.text}

    @property
    def template(self) -> tuple[str, ...]:
        """The question's tokens, with each relation noun replaced by ""."""
        noun_indexes = {index for index in self._word_orders[0] if self._is_relation_noun(index)}
        return tuple("" if index in noun_indexes else token for index, token in enumerate(self._tokens))

    def build_score_table(
        self,
        names: Sequence[str],
        backward: bool,
        vectors: Mapping[str, Vector],
        lexicon: Mapping[str, float],
    ) -> Scores:
        """Return the score of aligning a step to each span of words, indexed by `[order, start, end]`."""
        relation = np.stack([vectors[name] for name in names])
        cosine = {
            text: max(float((relation @ vectors[text]).max()), lexicon.get(text, -1))
            for text in self.phrase_texts
        }
        table: Scores = np.full_like(self._skip_scores, -np.inf)
        table[:, np.eye(table.shape[1], dtype=bool)] = -UNMATCHED_STEP_PENALTY - BACKWARD_PENALTY * backward
        for span, phrase in self._phrases.items():
            score = _score_phrase(phrase, cosine)
            # "The capital of X" follows `capital` forward, but `capital_of` backward.
            is_reversed = backward != names[0].endswith(f" {phrase.preposition}")
            if is_reversed and phrase.noun_count and phrase.text not in lexicon:
                score = min(score, MAX_BACKWARD_NOUN_SCORE)
            table[span] = score - BACKWARD_PENALTY * is_reversed
        return table

    @staticmethod
    def adjust_score_table(table: Scores, *, returning: bool, mediated: bool) -> Scores:
        """Adjust `table` for the previous step. A step from an unnamed (`mediated`) node needs no phrase."""
        return (
            table - BACKTRACK_PENALTY * returning + UNMATCHED_STEP_PENALTY * mediated * np.eye(table.shape[1])
        )

    def extend_alignment(self, alignment: Alignment, table: Scores) -> Alignment:
        matched_scores = (alignment.scores[:, :, None] + table).max(axis=1)
        return Alignment((matched_scores[:, :, None] + self._skip_scores).max(axis=1))

    def backtrack_phrases(self, tables: Sequence[Scores]) -> list[Phrase]:
        """Return the phrase of each step in the best alignment of the complete path."""
        alignments = list(accumulate(tables, self.extend_alignment, initial=self.initial_alignment))
        order = int(alignments.pop().scores[:, -1].argmax())
        index = -1
        phrases = []
        for alignment, table in zip(reversed(alignments), reversed(tables), strict=True):
            span_scores = alignment.scores[order][:, None] + table[order] + self._skip_scores[order][:, index]
            index, end = divmod(int(span_scores.argmax()), len(span_scores))
            phrases.append(self._phrases.get((order, index, end), Phrase((), 0, "")))
        return phrases[::-1]

    def _compute_word_orders(self) -> list[list[int]]:
        """Return the candidate orders of the content words' indexes, outward from the subject.

        Possessives come first. Syntax does not determine whether the left or the right side follows.
        """
        tokens = self._tokens
        subject_index = self._subject_index
        content_indexes = [
            i for i in range(len(tokens)) if i != subject_index and not _is_stop_word(tokens[i : i + 2])
        ]
        content_indexes += [
            i for i in range(subject_index, len(tokens)) if tokens[i] == "do"
        ]  # "What does X do?"
        content_indexes.sort()
        end = subject_index + 1
        while tokens[end : end + 1] == ["'s"]:
            end += 1
            while end in content_indexes:
                end += 1
        possessed = [i for i in content_indexes if subject_index < i < end]
        left = [i for i in reversed(content_indexes) if i < subject_index]
        right = [i for i in content_indexes if i >= end]
        if "'s" in tokens[end:]:  # "X's date of birth's weekday"
            return [possessed + right + left]
        return [possessed + left + right, possessed + right + left]

    @cached_property
    def _phrases(self) -> dict[tuple[int, int, int], Phrase]:
        return {
            (order_index, start, end): self._build_phrase(sorted(order[start:end]))
            for order_index, order in enumerate(self._word_orders)
            for start in range(len(order))
            for end in range(start + 1, min(start + _MAX_PHRASE_WORDS, len(order)) + 1)
            if len({self._tokens[index] for index in order[start:end]})
            == end - start  # A repeated word denotes two steps.
        }

    def _build_phrase(self, indexes: list[int]) -> Phrase:
        tokens = self._tokens
        span_tokens = self._tokens[indexes[0] : indexes[-1] + 1]
        words = tuple(tokens[i] for i in indexes)
        text = (
            ""
            if SUBJECT_PLACEHOLDER in span_tokens
            or "'s" in span_tokens
            or AUXILIARY_VERBS & {*span_tokens[1:-1]}
            else " ".join(span_tokens)
        )
        following_tokens = tokens[indexes[-1] + 1 : self._subject_index]
        preposition = (
            following_tokens[0]
            if following_tokens
            and following_tokens[0] in RELATION_STOP_WORDS
            and following_tokens[1:2] != ["of"]
            else ""
        )
        return Phrase(words, sum(map(self._is_relation_noun, indexes)), text, preposition)

    def _is_relation_noun(self, index: int) -> bool:
        return (
            self._tokens[index + 1] == "of"
            if index < self._subject_index
            else self._tokens[index - 1] == "'s"
        )


def _score_phrase(phrase: Phrase, cosine: Mapping[str, float]) -> float:
    """Return the greater of the summed word scores and, if it beats every word, the score of the full phrase."""
    best_score, *other_scores = sorted((cosine[word] - NEUTRAL_COSINE for word in phrase.words), reverse=True)
    is_compound = phrase.text == " ".join(phrase.words)
    score = -np.inf
    if is_compound or not phrase.noun_count:
        score = best_score + sum(max(other_score, -UNMATCHED_WORD_PENALTY) for other_score in other_scores)
    if phrase.text and (
        phrase_score := cosine[phrase.text] - NEUTRAL_COSINE
    ) > best_score + GAPPED_PHRASE_MARGIN * (not is_compound):
        score = max(score, phrase_score + len(other_scores) * max(phrase_score, 0))
    return score - NOUNLESS_STEP_PENALTY * (not phrase.noun_count)


def _is_stop_word(pair: Sequence[str]) -> bool:
    """Return whether `pair[0]` cannot name a relation, given the word that follows it."""
    return pair[0] in RELATION_STOP_WORDS or (pair[0] in ("name", "names", "kind", "sort") and "of" in pair)
