"""Read triples from N-Triples and Turtle files."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyoxigraph
from pyoxigraph import BlankNode, Literal, NamedNode, Quad, RdfFormat

from treeshot.errors import BadInput
from treeshot.graphs.sparql.terms import BLANK_PREFIX, format_literal
from treeshot.kb_builder.readers.source import ReadOptions, RowError, open_text
from treeshot.store.triples import Triple

_BASE_IRI = "http://relative.invalid/"


def read_ntriples(path: Path, options: ReadOptions) -> Iterator[Triple | RowError]:
    """Read N-Triples. Each line is parsed separately, so an invalid line does not affect the others."""

    def parse_lines() -> Iterator[Triple | RowError]:
        with open_text(path, options) as file:
            for line_number, line in enumerate(file, 1):
                try:
                    yield from list(map(_convert_quad, pyoxigraph.parse(line, RdfFormat.N_TRIPLES)))
                except (SyntaxError, BadInput) as error:
                    yield RowError(f"line {line_number}", str(error.args[0]).split(": ", 1)[-1])

    return _name_blank_nodes(parse_lines())


def read_turtle(path: Path, options: ReadOptions) -> Iterator[Triple | RowError]:
    with open_text(path, options) as file:
        file.reconfigure(newline=None)  # so that multi-line literals do not depend on the line endings
        try:
            quads = pyoxigraph.parse(file, RdfFormat.TURTLE, base_iri=_BASE_IRI)
            yield from _name_blank_nodes(map(_convert_quad, quads))
        except (SyntaxError, BadInput) as error:
            raise BadInput(f"cannot read {path} as Turtle: {error.args[0]}") from None


def _convert_quad(quad: Quad) -> Triple:
    return Triple(_format_term(quad.subject), _format_term(quad.predicate), _format_term(quad.object))


def _format_term(term: object) -> str:
    if isinstance(term, NamedNode | BlankNode):
        return str(term)
    if isinstance(term, Literal):
        return format_literal(term.value, term.language or "") + (
            "" if term.language else f"^^{term.datatype}"
        )
    raise BadInput("nested triples (RDF-star) are not supported")


def _name_blank_nodes(rows: Iterable[Triple | RowError]) -> Iterator[Triple | RowError]:
    """Name each blank node by a hash of its connected triples, so that unrelated edits keep the name."""
    blank_triples = []
    for row in rows:
        if isinstance(row, Triple) and _get_blank_nodes(row):
            blank_triples.append(row)
        else:
            yield row
    digest_counts: Counter[str] = Counter()
    for component in _group_components(blank_triples):
        indices = {
            blank: index
            for index, blank in enumerate(
                dict.fromkeys(blank for row in component for blank in _get_blank_nodes(row))
            )
        }
        canonical_form = repr([[indices.get(term, term) for term in row] for row in component])
        digest_counts[digest := hashlib.sha256(canonical_form.encode()).hexdigest()[:20]] += 1
        names = {
            blank: f"{BLANK_PREFIX}{digest}/{digest_counts[digest]}/{index}>"
            for blank, index in indices.items()
        }
        yield from (Triple(*(names.get(term, term) for term in row)) for row in component)


def _group_components(triples: list[Triple]) -> Iterable[list[Triple]]:
    """Group `triples` into components connected by shared blank nodes, using union-find."""
    parents: dict[str, str] = {}

    def find_root(blank: str) -> str:
        while (parent := parents.setdefault(blank, blank)) != blank:
            parents[blank] = parents[parent]
            blank = parents[parent]
        return blank

    for blanks in map(_get_blank_nodes, triples):
        parents[find_root(blanks[-1])] = find_root(blanks[0])
    components = defaultdict(list)
    for triple in triples:
        components[find_root(_get_blank_nodes(triple)[0])].append(triple)
    return components.values()


def _get_blank_nodes(triple: Triple) -> list[str]:
    return [term for term in triple if term.startswith("_:")]
