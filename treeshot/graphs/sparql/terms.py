"""SPARQL term syntax. Text must enter a query only through these functions."""

import json
import re
from collections.abc import Mapping
from urllib.parse import quote, unquote

import regex

from treeshot.errors import BadInput
from treeshot.store.database import sanitize_text
from treeshot.store.entities import GraphNode
from treeshot.store.entity_statements import OPAQUE_TERM_PATTERN
from treeshot.text import segmentation

XSD = "http://www.w3.org/2001/XMLSchema#"
BLANK_PREFIX = "<blank:"
PREFIXES = {
    "kb": "kb:",
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "rdfs": "http://www.w3.org/2000/01/rdf-schema#",
    "xsd": XSD,
    "skos": "http://www.w3.org/2004/02/skos/core#",
    "foaf": "http://xmlns.com/foaf/0.1/",
    "schema": "http://schema.org/",
    "ns": "http://rdf.freebase.com/ns/",
    "wd": "http://www.wikidata.org/entity/",
    "wdt": "http://www.wikidata.org/prop/direct/",
    "dbr": "http://dbpedia.org/resource/",
    "dbo": "http://dbpedia.org/ontology/",
}

_ILLEGAL_IRI_CHARACTERS = r'\x00-\x20<>"{}|^`\\'
_IRI = rf"<[^{_ILLEGAL_IRI_CHARACTERS}]*>"
_STRING = r'"(?:[^"\\\n\r]|\\[tbnrf"\\]|\\u00[017][0-9A-Fa-f]|\\u[fF]{3}[eEfF])*"'
_TERM_PATTERN = re.compile(rf"{_IRI}|{_STRING}(?:@[a-zA-Z]+(?:-[a-zA-Z0-9]+)*|\^\^{_IRI})?")
_ORDINARY_WORD = regex.compile(r"\p{L}{5,}|\p{Lu}{4}|\p{L}\p{Ll}{2,3}|\P{LC}+")


class SparqlQueryError(BadInput):
    """A query that is rejected, malformed or over a limit."""

    def __init__(self, message: str, *, detail: str | None = None) -> None:
        super().__init__(message)
        self.detail = detail or message
        """The message for the model. It may quote the question, so it must not be logged."""


def format_literal(text: str, language: str = "") -> str:
    """Return `text` as an escaped SPARQL string literal, tagged with `language` if that is not empty."""
    return validate_term(json.dumps(sanitize_text(text), ensure_ascii=False) + (language and f"@{language}"))


def format_iri(address: str) -> str:
    return (
        "<"
        + re.sub(rf"[{_ILLEGAL_IRI_CHARACTERS}\[\]]", lambda match: quote(match[0]), sanitize_text(address))
        + ">"
    )


def validate_term(term: str) -> str:
    """Return `term`. Raise SparqlQueryError unless it is exactly one IRI or literal."""
    if not is_term(term):
        raise SparqlQueryError(f"{term[:100]!r} cannot be written in a query")
    return term


def is_term(text: str) -> bool:
    return _TERM_PATTERN.fullmatch(text) is not None


def is_value(term: str) -> bool:
    return term.startswith('"')


def find_symbols(name: str) -> set[str]:
    """Return the case-sensitive words of `name`, such as CO, Co, mW, SHH and CoCl2.

    The SQL function `treeshot.extract_symbols` uses the same word classes to decide which names to merge.
    """
    words = segmentation.find_word_spans(name.replace("_", " "))
    return {
        word.text
        for word in words
        if segmentation.is_content_word(word.text) and not _ORDINARY_WORD.fullmatch(word.text)
    }


def get_lexical_form(term: str) -> str:
    """Return the lexical form of the literal `term`."""
    return str(json.loads(term[: term.rindex('"') + 1], strict=False))


def abbreviate_term(term: str, prefixes: Mapping[str, str]) -> str:
    """Return the shortest notation of `term` that `prefixes` allow."""
    if is_value(term):
        text, _, datatype = term.rpartition('"^^')
        if not re.fullmatch(_IRI, datatype) or not text:
            return term
        if datatype in (f"<{XSD}integer>", f"<{XSD}decimal>"):
            return text[1:]
        return f'{text}"^^{abbreviate_term(datatype, prefixes)}'
    for prefix, namespace in prefixes.items():
        local_name = term[len(namespace) + 1 : -1]
        if term.startswith(f"<{namespace}") and re.fullmatch(
            r"[A-Za-z0-9_][\w-]*(\.[\w-]+)*", local_name, re.ASCII
        ):
            return f"{prefix}:{local_name}"
    return term


def build_unlabelled_node(term: str) -> GraphNode:
    """Return a node whose name is derived from `term`."""
    if is_value(term):
        return GraphNode(term, get_lexical_form(term))
    name = unquote(re.split("[/#]", term[1:-1].removeprefix("kb:").rstrip("/#"))[-1])
    return GraphNode(
        term,
        term if term.startswith(BLANK_PREFIX) else name,
        bool(re.search(OPAQUE_TERM_PATTERN, term, re.IGNORECASE)),
    )
