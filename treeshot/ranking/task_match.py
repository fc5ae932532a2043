"""Decide which of a request's nearest examples belong to its task."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treeshot.ranking import intents
from treeshot.ranking.tasks import (
    MIN_RECURRENCE,
    Task,
    build_request_task,
    build_stored_task,
    fold_text,
    get_task_key,
    split_instructions,
    truncate_middle,
)
from treeshot.text import segmentation
from treeshot.text.language import has_non_latin_words
from treeshot.types import Hit, Problem

SentenceVectors = Mapping[str, NDArray[np.float32]]
EncodeSentences = Callable[[Sequence[str]], Awaitable[SentenceVectors]]

_MAX_FIXED_TASKS = 8
"""A shortlist with more distinct tasks has varied questions."""

# The thresholds were chosen for the default text encoder, on the tuning wordings of benchmarks/task_match.py.
# A similarity is a cosine between two sentences.
_SUBJECT_SIMILARITY = 0.2
_VARIED_SIMILARITY = 0.3
_INTENT_SIMILARITY = 0.3
_TOPIC_SIMILARITY = 0.5
_NEUTRAL_SIMILARITY = 0.6
_PARAPHRASE_SIMILARITY = 0.65
_GENERIC_SIMILARITY = 0.85
_REWORDING_SIMILARITY = 0.92
_IDENTICAL_SIMILARITY = 0.999
_INTENT_MARGIN = 0.08
"""A stored task has every intent that is within this cosine of its best one."""
_TASK_MARGIN = 0.1
"""A request has every matching task whose score is within this of the best one."""
# An intent's score comes from `_score_intents`.
_INTENT_SCORE = 0.22
_CLEAR_INTENT_SCORE = 0.4
_SIMILARITY_WEIGHT = 0.3
_MIN_MARGIN = 0.14
_UNKNOWN_STRENGTH = 0.01
"""Above a neutral sentence and below every recognised one."""

_REFERENCE_SENTENCES = list(intents.REFERENCE_INTENTS)
_REFERENCE_INTENTS = list(intents.REFERENCE_INTENTS.values())
_INDICES_BY_INTENT = {
    intent: np.flatnonzero(np.array(_REFERENCE_INTENTS) == intent)
    for intent in dict.fromkeys(_REFERENCE_INTENTS)
}
_LABELLING_INTENTS = frozenset([intents.CLASSIFY, intents.IDENTIFY, intents.DIAGNOSE, intents.EXTRACT])
_QUESTION_DIFFERS = "the question asks for something else"
_SYSTEM_DIFFERS = "the system prompt sets another task"
_SCHEMA_DIFFERS = "the schema has other fields"
_TASK_UNSTATED = "the request does not state a task"


@dataclass(frozen=True, slots=True)
class TaskMatch:
    hits: Sequence[Hit]
    mismatch: str = ""
    """If no hit matches, how the request differs from the nearest example's task."""


class _Relation(Enum):
    SAME = auto()
    OTHER = auto()
    NEUTRAL = auto()
    UNKNOWN = auto()


class _Verdict(NamedTuple):
    relation: _Relation
    strength: float = 0.0
    similarity: float = 0.0
    """The cosine to the stored task's nearest sentence."""

    @property
    def is_veto(self) -> bool:
        return self.relation is _Relation.OTHER and self.strength >= _CLEAR_INTENT_SCORE


async def match_task(problem: Problem, shortlist: Sequence[Hit], encode: EncodeSentences) -> TaskMatch:
    """Return the hits of `shortlist`, which is ordered best first, that have the task of `problem`."""
    request = build_request_task(problem)
    groups = group_by_task(shortlist)
    has_varied_questions = len(groups) > _MAX_FIXED_TASKS
    tasks = [build_stored_task([hit.example for hit in group]) for group in groups]
    is_fixed = [not has_varied_questions or len(group) >= MIN_RECURRENCE for group in groups]
    scores: dict[int, float] = {}
    mismatches: list[str] = []
    # One-off questions are compared by their stored vectors, and share the check of system prompt and schema.
    context_mismatches: dict[tuple[str, frozenset[str]], str] = {}
    varied_indices = []
    for index, task in enumerate(tasks):
        if is_fixed[index]:
            result = await _score_task(request, task, encode, is_only_task=len(tasks) == 1)
            if isinstance(result, str):
                mismatches.append(result)
            else:
                scores[index] = result
        elif max(hit.similarity.text for hit in groups[index]) < _VARIED_SIMILARITY:
            mismatches.append(_QUESTION_DIFFERS)
        else:
            context = (task.system, task.fields)
            if context not in context_mismatches and len(context_mismatches) < _MAX_FIXED_TASKS:
                context_mismatches[context] = await _check_context(request, task, encode)
            if mismatch := context_mismatches.get(context, _SYSTEM_DIFFERS):
                mismatches.append(mismatch)
            else:
                varied_indices.append(index)
    indices = set(varied_indices)
    if scores:
        best_index = max(scores, key=scores.__getitem__)
        if scores[best_index] >= 1:  # the request repeats a fixed task, so one-off questions are other tasks
            indices = {index for index in indices if tasks[index].shares_labels(tasks[best_index])}
        indices |= {
            index
            for index, score in scores.items()
            if score >= scores[best_index] - _TASK_MARGIN or tasks[index].shares_labels(tasks[best_index])
        }
    serials = {hit.serial for index in indices for hit in groups[index]}
    hits = [hit for hit in shortlist if hit.serial in serials]
    return TaskMatch(hits, "" if hits or not mismatches else mismatches[0])


def group_by_task(hits: Sequence[Hit]) -> list[list[Hit]]:
    """Return the hits of each identically stated task, in the order of first occurrence."""
    groups = defaultdict(list)
    for hit in hits:
        groups[get_task_key(hit.example)].append(hit)
    return list(groups.values())


async def asks_for_knowledge(question: str, encode: EncodeSentences) -> bool:
    """Return whether `question` asks for advice or facts, as opposed to something visible in the image."""
    sentences = split_instructions(question)
    vectors = await encode([*sentences, *_REFERENCE_SENTENCES])
    references = _stack_vectors(vectors, _REFERENCE_SENTENCES)
    return any(
        _REFERENCE_INTENTS[int(np.argmax(references @ vectors[sentence]))] in intents.KNOWLEDGE_INTENTS
        for sentence in sentences
    )


async def _score_task(request: Task, task: Task, encode: EncodeSentences, is_only_task: bool) -> float | str:
    """Return how well `request` matches `task`, at least 1 if it repeats it, or the cause of the mismatch."""
    if mismatch := await _check_context(request, task, encode):
        return mismatch
    is_same_system = fold_text(request.system) == fold_text(task.system)
    system_score = 1.0 if is_same_system or not (task.system and request.system) else 0.0
    if request.question and fold_text(request.question) == fold_text(task.question):
        return 1 + system_score
    if is_same_system and request.system and not request.question and not task.question:
        return 2.0
    has_labels = request.shares_labels(task)
    if has_labels and is_only_task:
        return 1.0
    judge = await _create_judge(request.sentences, task, encode)
    question = judge.judge_text(request.question_sentences)
    system = judge.judge_text(request.system_sentences)
    fields = judge.judge_text(request.field_sentences)
    score = max(question.similarity, system.similarity)
    if has_labels:
        return 1 + score
    if question.relation is _Relation.SAME:
        return score
    if len(request.fields & task.fields) >= 2 and not question.is_veto:
        return 1 + score
    if question.relation is _Relation.OTHER:
        return _QUESTION_DIFFERS
    if _count_listed_names(request, task) >= 2:
        return score
    if question.relation is _Relation.UNKNOWN:
        return _QUESTION_DIFFERS
    if _Relation.SAME in (system.relation, fields.relation):
        return score
    is_bare_image = not request.question and not request.fields and system.relation is _Relation.NEUTRAL
    return 0.0 if is_bare_image and (is_only_task or not task.sentences) else _TASK_UNSTATED


async def _check_context(request: Task, task: Task, encode: EncodeSentences) -> str:
    """Return why the schema or the system prompt of `request` rules `task` out, or an empty string."""
    if request.fields and not request.shares_labels(task):
        if task.fields:
            if 2 * len(request.fields & task.fields) < min(len(request.fields), len(task.fields)):
                return _SCHEMA_DIFFERS
        else:
            judge = await _create_judge(request.field_sentences, task, encode)
            if judge.judge_text(request.field_sentences).is_veto:
                return _SCHEMA_DIFFERS
    if request.system and fold_text(request.system) != fold_text(task.system):
        judge = await _create_judge(request.system_sentences, task, encode)
        if judge.judge_text(request.system_sentences).is_veto:
            return _SYSTEM_DIFFERS
    return ""


def _count_listed_names(request: Task, task: Task) -> int:
    """Return how many labels and field names of `task` occur in the text of `request`."""
    text = f"{truncate_middle(request.question)}\n{truncate_middle(request.system)}"
    contains_phrase = segmentation.compile_matcher(text.replace("_", " "))
    return sum(map(contains_phrase, task.labels | task.fields))


def _stack_vectors(vectors: SentenceVectors, sentences: Sequence[str]) -> NDArray[np.float32]:
    return np.stack([vectors[sentence] for sentence in sentences])


async def _create_judge(sentences: Sequence[str], task: Task, encode: EncodeSentences) -> _SentenceJudge:
    return _SentenceJudge(task, await encode([*sentences, *task.sentences, *_REFERENCE_SENTENCES]))


class _SentenceJudge:
    """Relates sentences to one stored task."""

    def __init__(self, task: Task, vectors: SentenceVectors) -> None:
        self._vectors = vectors
        self._references = _stack_vectors(vectors, _REFERENCE_SENTENCES)
        statements = [sentence for sentence in task.sentences if not self._is_neutral(sentence)]
        # Examples that state no task label their images.
        self._statements = _stack_vectors(vectors, statements or ["What is this?", "Classify this"])
        self._intents = set()
        for scores in self._statements @ self._references.T:
            threshold = max(_INTENT_SIMILARITY, scores.max() - _INTENT_MARGIN)
            self._intents |= {_REFERENCE_INTENTS[index] for index in np.flatnonzero(scores >= threshold)}
        if intents.CLASSIFY in self._intents:
            self._intents |= {intents.IDENTIFY, intents.DIAGNOSE}
        self._intents.discard(intents.NEUTRAL)
        if self._intents & _LABELLING_INTENTS:
            self._intents.add(intents.CLASSIFY)

    def judge_text(self, sentences: Sequence[str]) -> _Verdict:
        """Return the strongest verdict on any sentence. A neutral sentence has no strength."""
        verdicts = [self._judge_sentence(sentence) for sentence in sentences]
        return max(verdicts, key=lambda verdict: verdict.strength, default=_Verdict(_Relation.NEUTRAL))

    def _is_neutral(self, sentence: str) -> bool:
        scores = self._references @ self._vectors[sentence]
        return (
            _REFERENCE_INTENTS[int(scores.argmax())] == intents.NEUTRAL
            and scores.max() >= _NEUTRAL_SIMILARITY
        )

    def _judge_sentence(self, sentence: str) -> _Verdict:
        vector = self._vectors[sentence]
        similarities = self._statements @ vector
        similarity = float(similarities.max())
        if has_non_latin_words(sentence) and similarity < _IDENTICAL_SIMILARITY:
            return _Verdict(_Relation.UNKNOWN, _UNKNOWN_STRENGTH)
        if similarity >= _REWORDING_SIMILARITY:
            return _Verdict(_Relation.SAME, 1, similarity)
        statement = self._statements[similarities.argmax()]
        cosines = self._references @ vector
        has_subject = (self._references @ statement).max() < _GENERIC_SIMILARITY
        if has_subject:
            # Without the statement's direction, a shared subject does not hide another intent.
            residuals = _remove_direction(self._references, statement)
            cosines = (cosines + residuals @ _remove_direction(vector, statement)) / 2
        scores = _score_intents(cosines)
        neutral_score = scores.pop(intents.NEUTRAL)
        own_intent = max(self._intents, key=scores.__getitem__, default=None)
        own_score = scores[own_intent] if own_intent else 0.0
        other_score = max((scores[intent] for intent in scores.keys() - self._intents), default=0.0)
        if neutral_score > max(own_score, other_score, _INTENT_SCORE) and (
            similarity < _TOPIC_SIMILARITY or neutral_score > similarity
        ):
            return _Verdict(_Relation.NEUTRAL)
        # A statement such as "What is this?" has a low cosine even to its paraphrases.
        closeness = similarity if has_subject else max(similarity, _TOPIC_SIMILARITY)
        margin = max(own_score, _INTENT_SCORE) - other_score + _SIMILARITY_WEIGHT * closeness
        # "Is a hand visible?" and "Is a dog visible?" share an intent, so only a labelling intent is sufficient.
        asks_for_label = own_intent in _LABELLING_INTENTS and own_score >= _INTENT_SCORE
        is_on_subject = similarity >= _SUBJECT_SIMILARITY or own_score >= _CLEAR_INTENT_SCORE
        if margin >= _MIN_MARGIN and (
            similarity >= _PARAPHRASE_SIMILARITY or (asks_for_label and is_on_subject)
        ):
            return _Verdict(_Relation.SAME, max(own_score, similarity), similarity)
        if other_score >= max(own_score, _INTENT_SCORE):
            return _Verdict(_Relation.OTHER, other_score)
        return _Verdict(_Relation.UNKNOWN, _UNKNOWN_STRENGTH)


def _score_intents(cosines: NDArray[np.float32]) -> dict[str, float]:
    """Return the mean of the two highest `cosines` among each intent's reference sentences."""
    return {
        intent: float(np.sort(cosines[indices])[-2:].mean()) for intent, indices in _INDICES_BY_INTENT.items()
    }


def _remove_direction(vectors: NDArray[np.float32], direction: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return unit-length `vectors` without their component along the unit vector `direction`."""
    residuals = vectors - (vectors @ direction)[..., None] * direction
    lengths = np.maximum(np.linalg.norm(residuals, axis=-1, keepdims=True), 1e-3)
    return np.asarray(residuals / lengths, np.float32)
