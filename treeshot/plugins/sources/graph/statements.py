"""Render triples as text. Extracted triples quote their passage, which retains negations and conditions."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

from treeshot.evidence import Evidence
from treeshot.graphs.graph import Graph
from treeshot.graphs.sparql.terms import find_symbols
from treeshot.graphs.types import Fact
from treeshot.plugins.contract import Query
from treeshot.store import entities, passages
from treeshot.store.entities import GraphNode
from treeshot.store.triples import Triple
from treeshot.text import segmentation


@dataclass(frozen=True, slots=True)
class Statement:
    fact: Fact
    sentences: tuple[str, ...]
    passage: Evidence | None = None
    score: float = 0.0

    @property
    def text(self) -> str:
        return " ".join(self.sentences)


def format_node(node: GraphNode) -> str:
    return node.name.replace("_", " ")


def format_fact(fact: Fact) -> str:
    return f"{format_node(fact.subject)} - {format_node(fact.predicate)} - {format_node(fact.object)}"


async def load_statements(query: Query, graph: Graph, facts: Sequence[Fact]) -> list[Statement]:
    services = query.services
    triples = [Triple(fact.subject.term, fact.predicate.term, fact.object.term) for fact in facts]
    keys = await graph.run_blocking(entities.list_passage_keys, services.database, query.collection, triples)
    first_keys = [passage_keys[0] if passage_keys else 0 for passage_keys in keys]
    passages_by_key = await graph.run_blocking(
        passages.load_evidence, services.database, set(first_keys), "graph"
    )
    return await graph.run_blocking(
        lambda: [
            _build_statement(fact, passages_by_key.get(key))
            for fact, key in zip(facts, first_keys, strict=True)
        ]
    )


def build_evidence(statements: Sequence[Statement]) -> list[Evidence]:
    """Return one evidence item per passage, with its image, and one for all triples that have no passage."""
    groups: dict[Evidence | None, list[Statement]] = {}
    for statement in statements:
        groups.setdefault(statement.passage, []).append(statement)
    evidence = []
    for passage, group in groups.items():
        lines = list(dict.fromkeys(line for statement in group for line in statement.sentences))
        if passage:
            lines = [
                line for line in dict.fromkeys(segmentation.split_sentences(passage.text)) if line in lines
            ] or lines
        template = passage or Evidence("graph", "")
        evidence.append(replace(template, text="\n".join(lines), score=group[0].score))
    return evidence


def _build_statement(fact: Fact, passage: Evidence | None) -> Statement:
    """Return a statement that quotes the sentence, or closest sentence pair, naming both ends of `fact`.

    Prefer sentences that contain the predicate. Format the triple itself if `passage` has no match.
    """
    sentences = segmentation.split_sentences(passage.text) if passage else []
    subjects = _find_sentences(sentences, format_node(fact.subject))
    objects = _find_sentences(sentences, format_node(fact.object))
    pairs = sorted([*_pair_with_preceding(objects, subjects), *_pair_with_preceding(subjects, objects)])
    if not pairs:
        return Statement(fact, (format_fact(fact),), passage)
    relation = format_node(fact.predicate)
    best_pair = min(
        pairs,
        key=lambda pair: (
            not segmentation.contains_phrase(sentences[pair[-1]], relation),
            pair[-1] - pair[0],
        ),
    )
    return Statement(fact, tuple(sentences[index] for index in best_pair), passage)


def _find_sentences(sentences: Sequence[str], name: str) -> list[int]:
    """Return the indexes of `sentences` that contain `name`, preferring exact case for symbols such as "Co"."""
    indexes = [
        index for index, sentence in enumerate(sentences) if segmentation.contains_phrase(sentence, name)
    ]
    symbols = find_symbols(name)
    return [index for index in indexes if symbols <= find_symbols(sentences[index])] or indexes


def _pair_with_preceding(indexes: Sequence[int], other_indexes: Sequence[int]) -> list[list[int]]:
    """Pair each of `indexes` with the greatest of `other_indexes` that is not larger. Both must be sorted."""
    counts = {index: bisect_right(other_indexes, index) for index in indexes}
    return [sorted({other_indexes[count - 1], index}) for index, count in counts.items() if count]
