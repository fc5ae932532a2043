"""The `graph` source: the triples that match a question's keywords, and their neighbours.

Specific keywords are the entity names in the question. Broad keywords are its other content words.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, filterfalse
from typing import Any

from treeshot.concurrency import gather_or_cancel
from treeshot.encoder import get_embedding_text
from treeshot.evidence import Evidence
from treeshot.graphs.graph import Graph, GraphRegistry
from treeshot.graphs.sparql.terms import is_value
from treeshot.graphs.types import Fact, Mention
from treeshot.plugins.contract import Query
from treeshot.plugins.sources.graph.statements import (
    Statement,
    build_evidence,
    format_fact,
    format_node,
    load_statements,
)
from treeshot.store.entities import GraphNode
from treeshot.text import segmentation
from treeshot.types import Problem

_MAX_QUESTION_CHARACTERS = 2000
_MAX_ENTITIES = 8
_MAX_RELATIONS = 3
_FAN_OUT = 8
_MAX_PREDICATES = 5000
_MAX_EMBEDDED_TEXTS = 48
"""The maximum number of relation names, or of facts, that one call passes to the encoder."""
_RELATION_THRESHOLD = 0.5
_NAME_WEIGHT = 0.2


@dataclass(frozen=True, slots=True)
class Keywords:
    specific: list[GraphNode]
    named_entities: set[GraphNode]
    """The entities that the question mentions by a proper name."""
    proper_names: list[str]
    """The question's proper names, including those that are not in the graph."""
    broad: str

    def is_about_case_variant(self, fact: Fact) -> bool:
        """Return whether `fact` is about "CO" while the question names only "Co". The encoder ignores case."""
        ends = {fact.subject, fact.object}
        folded_names = {node.name.casefold() for node in self.named_entities}
        other_ends = ends.difference(self.specific)
        return not ends & self.named_entities and any(
            end.name.casefold() in folded_names for end in other_ends
        )

    def compute_name_bonus(self, statement: Statement) -> float:
        """Return a bonus if `statement` is about a named entity, and a penalty if it contains no name.

        Sentences about different entities can have near-identical embeddings.
        """
        if self.named_entities & {statement.fact.subject, statement.fact.object}:
            return _NAME_WEIGHT
        has_other_subject = self.proper_names and not any(
            segmentation.contains_phrase(statement.text, name) for name in self.proper_names
        )
        return -_NAME_WEIGHT if has_other_subject else 0.0


async def retrieve(query: Query) -> Sequence[Evidence]:
    graph = query.services.shared(GraphRegistry).get_graph(query.collection)
    settings = query.settings.graph
    if await graph.is_empty():
        return []
    question = await graph.run_blocking(
        lambda: "\n".join(
            segmentation.strip_reply_instructions(
                get_embedding_text(query.ask.problem)[-_MAX_QUESTION_CHARACTERS:]
            )
        )
    )
    keywords = await graph.run_blocking(
        _extract_keywords, question, await graph.link_entities(question, _MAX_ENTITIES)
    )
    relations = [] if keywords.named_entities else await _select_relations(query, graph, keywords.broad)
    fact_groups = await gather_or_cancel(
        [
            graph.list_adjacent_facts(keywords.specific, _FAN_OUT),
            *(graph.list_predicate_facts(relation, _FAN_OUT) for relation in relations),
        ]
    )
    facts = await graph.run_blocking(
        lambda: list(filterfalse(keywords.is_about_case_variant, chain(*fact_groups)))
    )
    scored_statements = await _score_facts(query, graph, facts, question)
    ranked_statements = await graph.run_blocking(
        _rank_statements,
        (
            replace(statement, score=statement.score + keywords.compute_name_bonus(statement))
            for statement in scored_statements
        ),
    )
    selected = [statement for statement in ranked_statements if statement.score >= settings.threshold][
        : settings.top_k
    ]

    selected_texts = {statement.text for statement in selected}
    ends = dict.fromkeys(
        end
        for statement in scored_statements
        if statement.text in selected_texts
        for end in (statement.fact.subject, statement.fact.object)
    )
    frontier = [end for end in ends if end not in keywords.specific and not is_value(end.term)]
    neighbours = []
    if settings.neighbours:
        neighbour_statements = await _score_facts(
            query, graph, await graph.list_adjacent_facts(frontier, _FAN_OUT), keywords.broad or question
        )
        neighbours = _rank_statements(
            statement for statement in neighbour_statements if statement.text not in selected_texts
        )[: settings.neighbours]
    query.workings["graph"] = {
        "specific": [format_node(node) for node in keywords.specific],
        "broad": keywords.broad,
        "relations": [format_node(relation) for relation in relations],
        "triples": [
            _trace_statement(statement, statement in selected)
            for statement in ranked_statements[: 3 * settings.top_k]
        ],
        "neighbours": [_trace_statement(statement, True) for statement in neighbours],
    }
    return await graph.run_blocking(build_evidence, [*selected, *neighbours])


def _extract_keywords(question: str, mentions: Sequence[Mention]) -> Keywords:
    mention_texts = {mention.node: question[mention.start : mention.end] for mention in mentions}
    sentences = segmentation.split_sentences(question)
    names = [
        name
        for sentence in sentences
        for name in segmentation.find_proper_names(sentence)
        if len(name.text) > 1
    ]
    proper_names = [name.text for name in names if name.start]
    # A sentence-initial capital is weak evidence. It counts only for a linked entity, and only in a
    # one-sentence question or a multi-word name.
    initial_names = {name.text for name in names if len(sentences) == 1 or " " in name.text}
    named_entities = {
        node
        for node, text in mention_texts.items()
        if any(
            segmentation.contains_phrase(text, name) or segmentation.contains_phrase(name, text)
            for name in proper_names
        )
        or text in initial_names
        or (len(text) > 1 and _is_caseless(text))
    }
    entity_words = {
        word
        for node in named_entities or mention_texts
        for word in segmentation.split_words(mention_texts[node])
    }
    broad = " ".join(word for word in segmentation.find_content_words(question) if word not in entity_words)
    return Keywords(list(mention_texts), named_entities, proper_names, broad)


async def _select_relations(query: Query, graph: Graph, broad: str) -> list[GraphNode]:
    relations = (
        await graph.run_blocking(
            _prefilter_by_overlap, await graph.list_predicates(_MAX_PREDICATES), format_node, broad
        )
        if broad
        else []
    )
    if _is_caseless(broad):  # An English encoder gives all Chinese texts similar embeddings.
        return await graph.run_blocking(_find_mentioned_relations, relations, broad)
    scores = await _compute_relevance(query, graph, broad, [format_node(relation) for relation in relations])
    top_relations = sorted(zip(scores, relations, strict=True), key=lambda pair: -pair[0])[:_MAX_RELATIONS]
    return [relation for score, relation in top_relations if score >= _RELATION_THRESHOLD]


def _find_mentioned_relations(relations: Sequence[GraphNode], text: str) -> list[GraphNode]:
    is_in_text = segmentation.compile_matcher(text)
    return [relation for relation in relations if is_in_text(format_node(relation))][:_MAX_RELATIONS]


async def _score_facts(query: Query, graph: Graph, facts: Sequence[Fact], question: str) -> list[Statement]:
    if not facts:
        return []
    statements = await load_statements(
        query,
        graph,
        await graph.run_blocking(lambda: _prefilter_by_overlap(dict.fromkeys(facts), format_fact, question)),
    )
    scores = await _compute_relevance(query, graph, question, [statement.text for statement in statements])
    return [replace(statement, score=score) for statement, score in zip(statements, scores, strict=True)]


async def _compute_relevance(query: Query, graph: Graph, question: str, texts: Sequence[str]) -> list[float]:
    """Return, for each of `texts`, the greater of its cosine with `question` and its stem overlap ratio."""
    if not texts:
        return []
    question_embedding, *embeddings = await query.services.encode(
        [Problem(text) for text in (question, *texts)]
    )
    question_stems, *stems = await graph.run_blocking(
        lambda: [segmentation.extract_stems(text) for text in (question, *texts)]
    )
    return [
        max(
            float(question_embedding.text.pooled @ embedding.text.pooled),
            len(question_stems & text_stems) / (len(question_stems) + 1),
        )
        for text_stems, embedding in zip(stems, embeddings, strict=True)
    ]


def _prefilter_by_overlap[T](items: Iterable[T], format_item: Callable[[T], str], question: str) -> list[T]:
    """Return the `_MAX_EMBEDDED_TEXTS` items that share the most stems with `question`."""
    question_stems = segmentation.extract_stems(question)
    return sorted(
        items, key=lambda item: -len(question_stems & segmentation.extract_stems(format_item(item)))
    )[:_MAX_EMBEDDED_TEXTS]


def _rank_statements(statements: Iterable[Statement]) -> list[Statement]:
    """Return `statements` by descending score, deduplicated by text: one sentence often yields several triples."""
    best_by_text: dict[str, Statement] = {}
    for statement in sorted(statements, key=lambda statement: -statement.score):
        best_by_text.setdefault(statement.text, statement)
    return list(best_by_text.values())


def _is_caseless(text: str) -> bool:
    return text.lower() == text.upper() and any(map(str.isalpha, text))


def _trace_statement(statement: Statement, is_selected: bool) -> dict[str, Any]:
    return {"triple": format_fact(statement.fact), "score": round(statement.score, 3), "kept": is_selected}
