"""Parse SPARQL JSON results from the embedded engine or an endpoint."""

from urllib.parse import quote

import msgspec

from treeshot.graphs.sparql.terms import BLANK_PREFIX, XSD, SparqlQueryError, format_iri, format_literal
from treeshot.graphs.types import ResultTable

MAX_BYTES = 8 << 20


class _JsonTerm(msgspec.Struct):
    type: str
    value: str | dict[str, object]
    datatype: str = ""
    language: str = msgspec.field(default="", name="xml:lang")

    @property
    def sparql_term(self) -> str:
        if not isinstance(self.value, str) or self.type == "bnode":
            return f"{BLANK_PREFIX}{quote(str(self.value))}>"
        if self.type == "uri":
            return format_iri(self.value)
        if self.language or self.datatype in ("", f"{XSD}string"):
            return format_literal(self.value, self.language.lower().replace("_", "-"))
        return f"{format_literal(self.value)}^^{format_iri(self.datatype)}"


class _JsonHead(msgspec.Struct):
    vars: list[str] = []


class _JsonBindings(msgspec.Struct):
    bindings: list[dict[str, _JsonTerm]] = []


class _JsonResults(msgspec.Struct):
    head: _JsonHead
    results: _JsonBindings = msgspec.field(default_factory=_JsonBindings)
    boolean: bool | None = None


def parse_results(response: bytes) -> ResultTable:
    document = msgspec.json.decode(response, type=_JsonResults)
    if document.boolean is not None:
        return ResultTable(["answer"], [[f'"{str(document.boolean).lower()}"^^<{XSD}boolean>']])
    names = document.head.vars
    return ResultTable(
        names,
        [
            [row[name].sparql_term if name in row else None for name in names]
            for row in document.results.bindings
        ],
    )


def append_chunk(response: bytearray, chunk: bytes) -> None:
    response += chunk
    if len(response) > MAX_BYTES:
        raise build_size_error()


def build_size_error() -> SparqlQueryError:
    return SparqlQueryError(f"the results are larger than {MAX_BYTES >> 20} MB")


def build_timeout_error(timeout_s: float) -> SparqlQueryError:
    return SparqlQueryError(f"the query was ended after {timeout_s:g} seconds")
