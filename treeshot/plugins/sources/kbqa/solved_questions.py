"""Learn phrase-to-relation mappings from solved questions, inferring the path from each to its answers."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from cachetools import TTLCache

from treeshot.concurrency import gather_or_cancel
from treeshot.graphs.graph import Graph
from treeshot.graphs.types import GraphPath, GraphStep
from treeshot.plugins.contract import Query
from treeshot.plugins.services import Services
from treeshot.plugins.sources.kbqa.beam_search import CandidatePath, Lexicon, PathBeamSearch
from treeshot.plugins.sources.kbqa.phrase_alignment import Phrase, PhraseAligner
from treeshot.plugins.sources.kbqa.verbalization import (
    MAX_QUESTION_LENGTH,
    SUBJECT_PLACEHOLDER,
    MaskedQuestion,
)
from treeshot.text.answer_matching import normalise_answer
from treeshot.text.segmentation import split_words
from treeshot.types import Example, Problem

MAX_SUPPORT = 1.2
"""The maximum bonus that solved questions add to a path's alignment score."""
_LEXICON_COSINE = 0.9
"""The cosine assigned to a phrase that always aligns with the same step."""
_SMOOTHING = 0.25
"""A pseudo-count in each denominator, so that one occurrence weighs less than several."""
_EXACT_MATCH_BONUS = 0.5
"""The bonus for a path whose results equal the expected answers."""


@dataclass(frozen=True, slots=True)
class SolvedQuestion:
    question: str
    path: GraphPath
    aligned_phrases: Sequence[tuple[GraphStep, Phrase]]
    signatures: Sequence[tuple[object, object]]


class SolvedQuestionCache:
    """A cache keyed by graph version. Entries also expire, because a SPARQL endpoint has no version."""

    def __init__(self, _: Services) -> None:
        self._entries: TTLCache[object, SolvedQuestion | None] = TTLCache(10_000, ttl=900)

    async def collect_nearest(
        self,
        query: Query,
        beam_search: PathBeamSearch,
        masked_question: MaskedQuestion,
        solved_questions: list[SolvedQuestion],
    ) -> None:
        """Append to `solved_questions` the nearest examples for which a path is found, nearest first."""
        examples = (await _find_similar_examples(query, beam_search.graph, masked_question))[
            : beam_search.settings.solved
        ]
        if not examples:
            return
        scope = (query.collection, await beam_search.graph.get_version())
        solved_by_example: dict[Example, SolvedQuestion | None] = {}

        async def resolve_example(example: Example) -> None:
            key = (scope, example.problem.stem[-MAX_QUESTION_LENGTH:], example.answers)
            try:
                solved_by_example[example] = self._entries[key]
            except KeyError:
                solved_by_example[example] = await _infer_path(beam_search, example)
                self._entries[key] = solved_by_example[example]

        try:
            await gather_or_cancel(map(resolve_example, examples))
        finally:  # On a timeout, keep the examples that are already resolved.
            solved_questions += filter(None, map(solved_by_example.get, examples))


def build_lexicon(solved_questions: Sequence[SolvedQuestion]) -> Lexicon:
    votes = Counter(
        (step, phrase.text)
        for solved_question in solved_questions
        for step, phrase in solved_question.aligned_phrases
        if phrase.text
    )
    totals = Counter(phrase for _, phrase in votes.elements())
    cosines: dict[GraphStep, dict[str, float]] = defaultdict(dict)
    for (step, phrase), count in votes.items():
        cosines[step][phrase] = _LEXICON_COSINE * count / (totals[phrase] + _SMOOTHING)
    return cosines


def compute_support(candidate: CandidatePath, solved_questions: Sequence[SolvedQuestion]) -> float:
    """Return how often similarly worded `solved_questions` took the same steps, from 0 to `MAX_SUPPORT`."""
    signatures = [
        signature for solved_question in solved_questions for signature in solved_question.signatures
    ]
    if not signatures:
        return 0
    fractions = [
        signatures.count(signature) / (sum(pattern == signature[0] for pattern, _ in signatures) + _SMOOTHING)
        for signature in _build_signatures(candidate)
    ]
    return MAX_SUPPORT * sum(fractions) / len(fractions)


def _build_signatures(candidate: CandidatePath) -> list[tuple[object, object]]:
    """Return `(text, steps)`, and the same pair with relation nouns masked, as in "what does X's _ do?"."""
    implicit_steps = tuple(None if phrase.noun_count else step for step, phrase in candidate.aligned_phrases)
    return [
        (candidate.aligner.masked_question.text.casefold(), candidate.path.steps),
        (candidate.aligner.template, implicit_steps),
    ]


async def _find_similar_examples(
    query: Query, graph: Graph, masked_question: MaskedQuestion
) -> list[Example]:
    """Return the nearest text-only examples, reranked by shared words because names dominate the embeddings."""
    template = " ".join(
        word for word in PhraseAligner(masked_question).template if word and word != SUBJECT_PLACEHOLDER
    )
    hit_lists = await gather_or_cancel(
        query.neighbours(Problem(text)) for text in (masked_question.text, template) if text
    )
    examples = dict.fromkeys(
        hit.example for hits in hit_lists for hit in hits if not hit.example.problem.images
    )
    return await graph.run_blocking(_rank_by_shared_words, list(examples), masked_question)


def _rank_by_shared_words(examples: Sequence[Example], masked_question: MaskedQuestion) -> list[Example]:
    words_by_example = {
        example: set(split_words(example.problem.stem[-MAX_QUESTION_LENGTH:])) for example in examples
    }
    counts = Counter(word for example_words in words_by_example.values() for word in example_words)
    question_words = set(split_words(masked_question.text))
    return sorted(
        examples,
        key=lambda example: -sum(1 / counts[word] for word in words_by_example[example] & question_words),
    )


async def _infer_path(beam_search: PathBeamSearch, example: Example) -> SolvedQuestion | None:
    question = example.problem.stem[-MAX_QUESTION_LENGTH:]
    answers = await beam_search.graph.run_blocking(lambda: set(map(_normalise_name, example.answers)))

    def compute_overlap(path: GraphPath) -> float:
        ends = {_normalise_name(node.name) for node in path.end_nodes}
        return len(ends & answers) / len(ends | answers)

    def score_candidate(candidate: CandidatePath) -> float:
        return candidate.alignment.complete_score + _EXACT_MATCH_BONUS * compute_overlap(candidate.path)

    mentions = await beam_search.graph.link_entities(question)
    if not (
        candidates := await beam_search.find_paths(
            question, mentions, {}, _EXACT_MATCH_BONUS, lambda path: compute_overlap(path) > 0
        )
    ):
        return None

    def build_solved_question() -> SolvedQuestion:
        best_candidate = max(candidates, key=score_candidate)
        return SolvedQuestion(
            question,
            GraphPath(best_candidate.path.start, best_candidate.path.steps),
            best_candidate.aligned_phrases,
            _build_signatures(best_candidate),
        )

    return await beam_search.graph.run_blocking(build_solved_question)


def _normalise_name(name: str) -> str:
    return normalise_answer(name.replace("_", " "))
