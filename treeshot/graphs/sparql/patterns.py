"""Derive queries from a model's query: for the bindings of ?e and for the triples that it matched."""

from collections.abc import Iterator, Sequence
from itertools import count

from treeshot.graphs.sparql.queries import SparqlQuery, Tokens, is_iri
from treeshot.graphs.sparql.terms import XSD, SparqlQueryError, is_term
from treeshot.graphs.types import ResultTable

TriplePattern = tuple[str, str, str]


def build_entity_query(tokens: Tokens) -> SparqlQuery:
    """Return a query for the distinct values of ?e. `tokens` is a complete query or a graph pattern."""
    if "?e" not in tokens:
        raise SparqlQueryError("the query must bind ?e")
    if tokens[0] in ("SELECT", "ASK"):
        head, pattern, _ = SparqlQuery(tokens).clauses
        tokens = tokens if "?e" in head else pattern
    return SparqlQuery(("SELECT", "DISTINCT", "?e", "{", *tokens[tokens[0] == "WHERE" :], "}"))


def build_support_query(query: SparqlQuery) -> tuple[SparqlQuery, list[TriplePattern]]:
    """Return a query for all variable bindings behind the results of `query`, and its triple patterns.

    Some patterns may not match, such as those in another UNION branch. Property paths with an alternative or
    a repetition yield no patterns.
    """
    head, pattern, _ = query.clauses
    body = tuple(_expand_property_paths(pattern))
    results = ("{", *query.tokens, "}") if head[0] == "SELECT" else ()
    # Without solution modifiers, every match of the pattern contributes to a result.
    subquery = results if query.clauses[2] else ()
    return SparqlQuery(("SELECT", "*", "{", *subquery, *body, "}")), list(_extract_triple_patterns(body))


def bind_patterns(patterns: Sequence[TriplePattern], table: ResultTable) -> list[TriplePattern]:
    """Substitute each row of `table` into `patterns` and return the distinct, fully bound triples."""
    names = [f"?{name}" for name in table.variables]
    rows = ({name: term for name, term in zip(names, row, strict=True) if term} for row in table.rows)
    triples = ((row.get(s, s), row.get(p, p), row.get(o, o)) for row in rows for s, p, o in patterns)
    return [triple for triple in dict.fromkeys(triples) if all(map(is_term, triple)) and is_iri(triple[1])]


def build_existence_query(triples: Sequence[TriplePattern]) -> str:
    """Return a query for the indexes of those `triples` that are in the graph."""
    checks = (f"{{ {' '.join(triple)} . BIND({index} AS ?n) }}" for index, triple in enumerate(triples))
    return f"SELECT ?n {{ {' UNION '.join(checks)} }}"


def _expand_property_paths(tokens: Tokens) -> Iterator[str]:
    """Expand sequence paths: `a p/^q b .` becomes `a p ?v . b q ?v .`"""
    position = 0
    variables = (f"?step_{index}_" for index in count())
    while position < len(tokens):
        steps, end = (
            _parse_property_path(tokens, position + 1)
            if tokens[position - 1] in "{." and _is_node(tokens[position])
            else ([], 0)
        )
        if steps and _is_node(tokens[end]) and tokens[end + 1] not in ";,^^":
            nodes = [tokens[position], *(next(variables) for _ in steps[1:]), tokens[end]]
            for index, (predicate, is_forward) in enumerate(steps):
                yield from (
                    *(".",) * bool(index),
                    nodes[index + (not is_forward)],
                    predicate,
                    nodes[index + is_forward],
                )
            position = end + 1
        else:
            yield tokens[position]
            position += 1


def _parse_property_path(tokens: Tokens, position: int) -> tuple[list[tuple[str, bool]], int]:
    steps = []
    while is_iri(tokens[position := position + (is_inverse := tokens[position] == "^")]):
        steps.append((tokens[position], not is_inverse))
        if tokens[position + 1] != "/":
            return steps, position + 1
        position += 2
    return [], 0


def _extract_triple_patterns(tokens: Tokens) -> Iterator[TriplePattern]:
    terms: list[str] = []
    for token, next_token, datatype in zip(tokens, (*tokens[1:], ""), (*tokens[2:], "", ""), strict=True):
        if token in (";", ","):
            terms = terms[: 1 if token == ";" else 2]
        elif _is_node(token):
            terms.append(
                _convert_token_to_term(token) + (next_token + datatype if next_token == "^^" else "")
            )
            if len(terms) == 3:
                yield terms[0], terms[1], terms[2]
        elif token != "^^":
            terms = []


def _is_node(token: str) -> bool:
    return is_iri(token) or (len(token) > 1 and token[0] in '?"') or token.lstrip("-").isdecimal()


def _convert_token_to_term(token: str) -> str:
    return f'"{token}"^^<{XSD}integer>' if token.lstrip("-").isdecimal() else token
