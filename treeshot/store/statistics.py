"""A collection's counts, embedding coverage, duplicates and conflicting answers."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import chain
from typing import Any

import numpy as np
from pgvector import HalfVector
from sqlalchemy import Connection

from treeshot.encoder.vectors import Vector, normalise_vectors
from treeshot.store import documents, embedding_queue, spaces, triples
from treeshot.store.database import Database, execute_sql, fetch_binary
from treeshot.text.answer_matching import normalise_answer

NEAR_DUPLICATE_THRESHOLD = 0.995
"""The minimum cosine between pooled vectors at which two problems are expected to have the same answer."""
_MAX_GROUP_SIZE = 10
_PAGE_SIZE = 4000
_SELECT_VECTORS_BY_KEY = """SELECT example, pooled FROM treeshot.embeddings
    WHERE space = %s AND example = ANY(%s) ORDER BY example"""
_SELECT_VECTOR_PAGE = """SELECT example, pooled FROM treeshot.embeddings
    WHERE space = %s AND example > %s ORDER BY example LIMIT %s"""


def describe_collection(database: Database, name: str, sample_size: int) -> dict[str, Any]:
    """Return JSON data. All examples are checked for duplicates, `sample_size` of them for near-duplicates."""
    with database.connect() as connection:
        [state] = spaces.fetch_states(connection, name) or [spaces.CollectionState(name, {}, 0, 0, {})]
        counts = _count_examples(connection, name)
        encoders = [_get_coverage(connection, space, state.drift) for space in state.spaces.values()]
        groups = list(_find_duplicates(connection, name))
        pairs = [pair for ids, answers in groups for pair in _find_conflicts(ids, answers)]
        checked_count = 0
        if encoders:
            largest_space = state.spaces[max(encoders, key=lambda encoder: encoder["embedded"])["encoder"]]
            probes = spaces.sample_examples(connection, largest_space, sample_size)
            near_duplicate_groups = _find_near_duplicates(
                connection, largest_space.id, [row.key for row in probes]
            )
            pairs += [
                pair
                for ids, answers in _fetch_group_answers(connection, near_duplicate_groups)
                for pair in _find_conflicts(ids, answers)
            ]
            checked_count = len(probes)
    for encoder, space in zip(encoders, state.spaces.values(), strict=True):
        encoder["faults"] = embedding_queue.get_errors(database, space)
    return {
        "collection": name,
        **counts,
        **documents.get_document_counts(database, name),
        "graph": asdict(triples.get_graph_counts(database, name)),
        "defaults": state.defaults,
        "encoders": encoders,
        "duplicates": [ids for ids, _ in groups],
        "conflicts": [
            {"ids": list(pair), "answers": list(pair.values())} for pair in _deduplicate_pairs(pairs)
        ],
        "checked_for_near_identical": checked_count,
    }


def _count_examples(connection: Connection, name: str) -> dict[str, Any]:
    example_count, image_count, written_count, stale_count, generated_count, unverified_count = execute_sql(
        connection,
        """SELECT count(*),
            (SELECT count(DISTINCT digest) FROM treeshot.examples, unnest(images) digest WHERE collection = :name),
            count(*) FILTER (WHERE reasoning <> '' AND reasoning_model IS NULL AND NOT reasoning_stale),
            count(*) FILTER (WHERE reasoning_stale),
            count(*) FILTER (WHERE reasoning <> '' AND reasoning_model IS NOT NULL),
            count(*) FILTER (WHERE reasoning = '' AND reasoning_model IS NOT NULL)
        FROM treeshot.examples WHERE collection = :name""",
        name=name,
    ).one()
    reasoning = {
        "written": written_count,
        "stale": stale_count,
        "generated": generated_count,
        "none_verified": unverified_count,
    }
    untried_count = example_count - sum(reasoning.values())
    return {
        "examples": example_count,
        "images": image_count,
        "reasoning": reasoning | {"untried": untried_count},
    }


def _get_coverage(connection: Connection, space: spaces.Space, drift: int) -> dict[str, Any]:
    counts = execute_sql(
        connection,
        """SELECT (SELECT count(*) FROM treeshot.embeddings WHERE space = :space) AS embedded,
            (SELECT count(*) FROM treeshot.embedding_queue WHERE space = :space AND fault IS NULL) AS waiting,
            (SELECT count(*) FROM treeshot.passage_vectors WHERE space = :space) AS passages_embedded,
            (SELECT count(*) FROM treeshot.passage_queue WHERE space = :space) AS passages_waiting""",
        space=space.id,
    ).one()
    return {"encoder": space.encoder, **counts._mapping, "calibrated": space.calibrated_drift == drift}


def _find_duplicates(connection: Connection, name: str) -> Iterator[tuple[list[str], list[list[str]]]]:
    """Yield the ids and answers of each group with identical images, text and task, ignoring choice order."""
    rows = execute_sql(
        connection,
        r"""SELECT array_agg(id ORDER BY id) AS ids, jsonb_agg(answers ORDER BY id) FROM treeshot.examples
        WHERE collection = :name
        GROUP BY images, system, schema, btrim(regexp_replace(lower(hint || ' ' || question), '\s+', ' ', 'g')),
            ARRAY(SELECT unnest(choices) ORDER BY 1)
        HAVING count(*) > 1 ORDER BY ids""",
        name=name,
    )
    return ((ids, answers) for ids, answers in rows)


def _find_near_duplicates(connection: Connection, space_id: int, keys: list[int]) -> list[list[int]]:
    """Return, for each of `keys` that has near-identical examples, that key followed by some of theirs.

    One scan of the space serves all of `keys`.
    """
    if not (probes := fetch_binary(connection, _SELECT_VECTORS_BY_KEY, space_id, keys)):
        return []
    groups = [[key] for key, _ in probes]
    probe_vectors = _stack_unit_vectors(probes)
    last_key = 0
    while rows := fetch_binary(connection, _SELECT_VECTOR_PAGE, space_id, last_key, _PAGE_SIZE):
        matches = probe_vectors @ _stack_unit_vectors(rows).T >= NEAR_DUPLICATE_THRESHOLD
        for group, is_match in zip(groups, matches, strict=True):
            match_keys = (rows[index][0] for index in is_match.nonzero()[0][:_MAX_GROUP_SIZE])
            group += [key for key in match_keys if key != group[0]][: _MAX_GROUP_SIZE - len(group)]
        last_key = rows[-1][0]
    return [group for group in groups if len(group) > 1]


def _stack_unit_vectors(rows: Sequence[tuple[int, HalfVector]]) -> Vector:
    """Return the rows' vectors as a matrix of unit vectors. A zero vector becomes NaN, which matches nothing."""
    with np.errstate(invalid="ignore"):
        return normalise_vectors(np.stack([pooled.to_numpy() for _, pooled in rows], dtype=np.float32))


def _fetch_group_answers(
    connection: Connection, groups: list[list[int]]
) -> Iterator[tuple[list[str], list[list[str]]]]:
    """Yield the ids and answers of each group's members with the first one's task. Skip a group with a deleted one."""
    sql = "SELECT key, id, answers, system, schema FROM treeshot.examples WHERE key = ANY(:keys)"
    rows = {row.key: row for row in execute_sql(connection, sql, keys=list(set(chain(*groups))))}
    for group in groups:
        if rows.keys() >= set(group):
            task = (rows[group[0]].system, rows[group[0]].schema)
            members = [rows[key] for key in group if (rows[key].system, rows[key].schema) == task]
            yield [row.id for row in members], [row.answers for row in members]


def _find_conflicts(ids: Sequence[str], answers: Sequence[Sequence[str]]) -> Iterator[dict[str, str]]:
    """Yield the first example paired with each other example that shares no answer with it."""
    accepted_answers = set(map(normalise_answer, answers[0]))
    for id, other_answers in zip(ids[1:], answers[1:], strict=True):
        if accepted_answers.isdisjoint(map(normalise_answer, other_answers)):
            yield dict(sorted({ids[0]: answers[0][0], id: other_answers[0]}.items()))


def _deduplicate_pairs(pairs: Sequence[dict[str, str]]) -> list[dict[str, str]]:
    return sorted({tuple(pair): pair for pair in pairs}.values(), key=tuple)
