"""Beam search for graph paths that align with a question's text. It needs no language model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched

from cachetools import LRUCache

from treeshot.concurrency import gather_or_cancel
from treeshot.encoder import Vector
from treeshot.graphs.graph import Graph
from treeshot.graphs.types import GraphPath, GraphStep, Mention
from treeshot.plugins.services import Services
from treeshot.plugins.sources.kbqa.phrase_alignment import Alignment, Phrase, PhraseAligner, Scores
from treeshot.plugins.sources.kbqa.verbalization import MaskedQuestion, verbalise_relation
from treeshot.settings.kbqa import KbqaSettings
from treeshot.types import Problem

Lexicon = Mapping[GraphStep, Mapping[str, float]]
"""For each step, the phrases known to express it, with the cosine to assign to each."""

_MISSPELLING_PENALTY = 2.0
"""The penalty per unit of `1 - mention.similarity`."""
_NAME_WORD_BONUS = 0.1
"""The bonus per word of a mention after the first, because long names rarely match by accident."""
_STEPS_PER_CALL = 64
"""The number of steps scored per thread call, which cannot be cancelled."""


@dataclass(frozen=True, eq=False, slots=True)
class CandidatePath:
    path: GraphPath
    aligner: PhraseAligner
    alignment: Alignment
    score_tables: tuple[Scores, ...] = ()

    @property
    def aligned_phrases(self) -> list[tuple[GraphStep, Phrase]]:
        """Each step with the phrase that it is aligned to."""
        return list(zip(self.path.steps, self.aligner.backtrack_phrases(self.score_tables), strict=True))


class PhraseVectorCache:
    """An LRU cache of text embeddings for relation names and short phrases, which recur across questions."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._vectors: LRUCache[str, Vector] = LRUCache(20_000)

    async def get_vectors(self, texts: Iterable[str]) -> dict[str, Vector]:
        requested_texts = set(texts)
        vectors_by_text = {text: self._vectors[text] for text in requested_texts if text in self._vectors}
        if missing_texts := sorted(requested_texts - vectors_by_text.keys()):
            embeddings = await self._services.encode([Problem(text) for text in missing_texts])
            vectors_by_text |= {
                text: embedding.text.pooled for text, embedding in zip(missing_texts, embeddings, strict=True)
            }
            self._vectors.update(vectors_by_text)
        return vectors_by_text


@dataclass(frozen=True, slots=True)
class PathBeamSearch:
    graph: Graph
    phrase_vectors: PhraseVectorCache
    settings: KbqaSettings

    async def find_paths(
        self,
        question: str,
        mentions: Sequence[Mention],
        lexicon: Lexicon,
        margin: float,
        accepts_path: Callable[[GraphPath], bool] = lambda _: True,
    ) -> list[CandidatePath]:
        """Return the paths within `margin` of the best score, best first.

        Only paths that end at a named node and satisfy `accepts_path` are considered.
        """
        aligners = {
            (mention.start, mention.end): PhraseAligner(
                MaskedQuestion.from_mention(question, mention.start, mention.end)
            )
            for mention in mentions
        }
        beam = [
            _create_candidate(mention, aligners[mention.start, mention.end], question) for mention in mentions
        ]
        tables: dict[tuple[PhraseAligner, GraphStep], Scores] = {}
        accepted_candidates: list[CandidatePath] = []

        def extend_candidates(
            steps: Sequence[tuple[CandidatePath, GraphPath]], vectors: Mapping[str, Vector]
        ) -> list[CandidatePath]:
            extensions = []
            for candidate, path in steps:
                step = path.steps[-1]
                if (candidate.aligner, step) not in tables:
                    tables[candidate.aligner, step] = candidate.aligner.build_score_table(
                        verbalise_relation(step.predicate.name),
                        not step.is_forward,
                        vectors,
                        lexicon.get(step, {}),
                    )
                extensions.append(_extend_candidate(candidate, path, tables[candidate.aligner, step]))
            accepted_candidates.extend(
                candidate
                for candidate in extensions
                if not _has_opaque_ends(candidate.path) and accepts_path(candidate.path)
            )
            return extensions

        def compute_threshold() -> float:
            return max(
                (candidate.alignment.complete_score - margin for candidate in accepted_candidates),
                default=float("-inf"),
            )

        def select_beam(extensions: Sequence[CandidatePath]) -> list[CandidatePath]:
            threshold = compute_threshold()
            viable_candidates = [
                candidate for candidate in extensions if candidate.alignment.upper_bound >= threshold
            ]
            return sorted(viable_candidates, key=lambda candidate: -candidate.alignment.prefix_score)[
                : self.settings.beam
            ]

        def rank_candidates() -> list[CandidatePath]:
            threshold = compute_threshold()
            return sorted(
                (
                    candidate
                    for candidate in accepted_candidates
                    if candidate.alignment.complete_score >= threshold
                ),
                key=lambda candidate: -candidate.alignment.complete_score,
            )

        for _ in range(self.settings.hops):
            extended_paths = await gather_or_cancel(
                self.graph.extend_path(candidate.path) for candidate in beam
            )
            steps = [
                (candidate, path)
                for candidate, paths in zip(beam, extended_paths, strict=True)
                for path in paths
            ]
            if not steps:
                break
            vectors = await self.phrase_vectors.get_vectors(
                await self.graph.run_blocking(_collect_texts, steps)
            )
            extensions: list[CandidatePath] = []
            for batch in batched(steps, _STEPS_PER_CALL, strict=False):
                extensions += await self.graph.run_blocking(extend_candidates, batch, vectors)
            beam = await self.graph.run_blocking(select_beam, extensions)
        return await self.graph.run_blocking(rank_candidates)


def _collect_texts(steps: Sequence[tuple[CandidatePath, GraphPath]]) -> set[str]:
    """Return the texts whose vectors `PhraseAligner.build_score_table` needs for `steps`."""
    relations = {path.steps[-1].predicate.name for _, path in steps}
    aligners = {candidate.aligner for candidate, _ in steps}
    return set[str]().union(
        *map(verbalise_relation, relations), *(aligner.phrase_texts for aligner in aligners)
    )


def _create_candidate(mention: Mention, aligner: PhraseAligner, question: str) -> CandidatePath:
    word_count = len(question[mention.start : mention.end].replace("_", " ").split())
    mention_score = _NAME_WORD_BONUS * min(word_count - 1, 2) - _MISSPELLING_PENALTY * (
        1 - mention.similarity
    )
    return CandidatePath(
        GraphPath(mention.node), aligner, Alignment(aligner.initial_alignment.scores + mention_score)
    )


def _extend_candidate(candidate: CandidatePath, path: GraphPath, table: Scores) -> CandidatePath:
    *previous_steps, step = path.steps
    is_backtracking = previous_steps[-1:] == [GraphStep(step.predicate, not step.is_forward)]
    table = candidate.aligner.adjust_score_table(
        table, returning=is_backtracking, mediated=bool(previous_steps) and _has_opaque_ends(candidate.path)
    )
    return CandidatePath(
        path,
        candidate.aligner,
        candidate.aligner.extend_alignment(candidate.alignment, table),
        (*candidate.score_tables, table),
    )


def _has_opaque_ends(path: GraphPath) -> bool:
    return all(node.is_opaque for node in path.end_nodes)
