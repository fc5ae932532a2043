"""Tokenize a model's query, reject anything but a read-only query, and serialize it again.

An engine never receives the original text, so a difference between its grammar and this one cannot hide a
keyword. The serialized query has one token per line, no comments, only allowed keywords, and IRIs only in
PREFIX declarations.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from treeshot.graphs.sparql.terms import PREFIXES, XSD, SparqlQueryError, format_iri, format_literal

MAX_CHARACTERS = 10_000

_ALLOWED_KEYWORDS = frozenset(
    """SELECT ASK DISTINCT REDUCED AS WHERE GROUP BY HAVING ORDER ASC DESC LIMIT OFFSET VALUES UNDEF OPTIONAL BIND
    MINUS UNION FILTER NOT IN EXISTS STR LANG LANGMATCHES DATATYPE BOUND IRI URI RAND ABS CEIL FLOOR ROUND CONCAT
    STRLEN UCASE LCASE ENCODE_FOR_URI CONTAINS STRSTARTS STRENDS STRBEFORE STRAFTER YEAR MONTH DAY HOURS MINUTES
    SECONDS TIMEZONE TZ NOW MD5 SHA1 SHA256 SHA384 SHA512 COALESCE IF STRLANG STRDT SAMETERM ISIRI ISURI ISBLANK
    ISLITERAL ISNUMERIC REGEX SUBSTR REPLACE COUNT SUM MIN MAX AVG SAMPLE GROUP_CONCAT SEPARATOR PREFIX""".split()  # noqa: SIM905
)
_SPACED_KEYWORDS = frozenset(["SELECT", "DISTINCT", "REDUCED", "BY", "VALUES"])
_FORBIDDEN_KEYWORDS = frozenset(
    """SERVICE LOAD FROM NAMED GRAPH USING WITH BASE DEFINE INSERT DELETE CLEAR DROP CREATE ADD MOVE COPY CONSTRUCT
    DESCRIBE""".split()  # noqa: SIM905
)
_EXTENSION_PREFIXES = ("<java:", "<bif:", "<sql:", "<http://www.bigdata.com/", "<http://www.openlinksw.com/")
"""IRI prefixes of vendor extensions. On some servers, these predicates execute code."""

_LOCAL_NAME_CHARACTER = r"(?:[\w:%-]|\\[_~.!$&'()*+,;=/?#@%-])"
_TOKEN = re.compile(
    rf"""(?P<space>\s+|\#[^\r\n]*)
    |(?P<string>(?P<quote>\"\"\"|'''|"|')(?P<text>(?:\\.|[^\\])*?)(?P=quote)(?:@(?P<language>[a-zA-Z0-9-]+))?)
    |(?P<iri><[a-zA-Z][a-zA-Z0-9+.-]*:(?:[^\x00-\x20<>"{{}}|^`\\]|\\[uU])*>)
    |(?P<variable>[?$]\w+)
    |(?P<blank>_:\w+)
    |(?P<name>(?P<prefix>[a-zA-Z][\w-]{{0,99}}|):(?P<local>(?:\.*{_LOCAL_NAME_CHARACTER})*))
    |(?P<number>[+-]?(?:[0-9]*\.)?[0-9]+(?:[eE][+-]?[0-9]+)?)
    |(?P<word>\w+)
    |(?P<mark>\^\^|&&|\|\||[<>!]=|[][(){{}}.,;*/+?|^!=<>-])""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U(00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})|(.))", re.DOTALL)
_CLOSING_BRACKETS = {"{": "}", "(": ")", "[": "]"}

Tokens = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class SparqlQuery:
    """A SELECT or ASK query with fully expanded IRIs."""

    tokens: Tokens

    def __post_init__(self) -> None:
        if self.tokens[:1] not in (("SELECT",), ("ASK",)) or "{" not in self.tokens:
            raise SparqlQueryError("a query must be SELECT ... WHERE { ... } or ASK { ... }")

    def __str__(self) -> str:
        """Return the query in a human-readable form that needs no prefixes."""
        lines = self._lines
        pairs = zip(lines, [*lines[1:], ")"], strict=True)
        return "".join(
            line if line.endswith(("(", "^^")) or next_line in (")", "^^", ",") else f"{line} "
            for line, next_line in pairs
        )

    @property
    def clauses(self) -> tuple[Tokens, Tokens, Tokens]:
        """The tokens before the graph pattern, the pattern with its braces, and the tokens after it."""
        top_level = list(self._iter_top_level_indexes())
        pattern_start = next((position for position in top_level if self.tokens[position] == "{"), 0)
        pattern_end = next((position for position in top_level if position > pattern_start), len(self.tokens))
        return self.tokens[:pattern_start], self.tokens[pattern_start:pattern_end], self.tokens[pattern_end:]

    def apply_limit(self, max_rows: int) -> SparqlQuery:
        tokens = self.tokens
        top_level = {self.tokens[position]: position for position in self._iter_top_level_indexes()}
        if tokens[0] == "ASK":
            return self
        if "LIMIT" not in top_level:
            position = top_level.get("VALUES", len(tokens))
            return SparqlQuery((*tokens[:position], "LIMIT", str(max_rows), *tokens[position:]))
        position = top_level["LIMIT"] + 1
        if not (requested_limit := "".join(tokens[position : position + 1])).isdecimal():
            raise SparqlQueryError("LIMIT needs a whole number")
        return SparqlQuery(
            (*tokens[:position], str(int(min(max_rows, float(requested_limit)))), *tokens[position + 1 :])
        )

    @property
    def engine_text(self) -> str:
        """The serialization that is sent to an engine."""
        names = {
            token: f"i{index}:" for index, token in enumerate(dict.fromkeys(filter(is_iri, self.tokens)))
        }
        prologue = " ".join(f"PREFIX {name} {address}" for address, name in names.items())
        return "\n".join([prologue, *(names.get(line, line) for line in self._lines)])

    def translate_error(self, error: SparqlQueryError) -> SparqlQueryError:
        """Convert the embedded engine's syntax error in `engine_text` to one that quotes the query's tokens."""
        if not (match := re.match(r"error at (\d+):", str(error))):
            return error
        if (line := int(match[1])) == 1:
            return SparqlQueryError("an IRI is not valid")
        return SparqlQueryError(
            f"syntax error near `{' '.join(self._lines[max(0, line - 6) : line - 1])[-200:]}`"
        )

    @property
    def _lines(self) -> list[str]:
        """The tokens, with each keyword joined to its parenthesis: pyoxigraph rejects a space after CONCAT."""
        lines: list[str] = []
        for token in self.tokens:
            lines.append(
                lines.pop() + token
                if token == "(" and lines[-1] in _ALLOWED_KEYWORDS - _SPACED_KEYWORDS
                else token
            )
        return lines

    def _iter_top_level_indexes(self) -> Iterator[int]:
        depth = 0
        for position, token in enumerate(self.tokens):
            if not depth:
                yield position
            depth += (token in _CLOSING_BRACKETS) - (token in _CLOSING_BRACKETS.values())


def is_iri(token: str) -> bool:
    return token.startswith("<") and len(token) > 2


def tokenize_query(text: str, prefixes: Mapping[str, str]) -> Tokens:
    """Tokenize a query or a fragment of one. Raise SparqlQueryError if it is malformed or forbidden."""
    if len(text) > MAX_CHARACTERS:
        raise SparqlQueryError(f"the query is longer than {MAX_CHARACTERS:,} characters")
    namespaces = {"": PREFIXES["kb"], **prefixes}
    tokens = []
    matches = _scan_tokens(text)
    for match in matches:
        if (token := _normalize_token(match, namespaces)) != "PREFIX":
            tokens.append(token)
            continue
        name = next(matches, match)
        address = next(matches, match)
        if not name["name"] or name["local"] or not address["iri"]:
            raise SparqlQueryError("a prefix is declared as in PREFIX ex: <http://example.org/>")
        namespaces[name["prefix"]] = _decode_escapes(address[0][1:-1])
    _check_brackets(tokens)
    return tuple(tokens)


def _scan_tokens(text: str) -> Iterator[re.Match[str]]:
    position = 0
    while position < len(text):
        if not (match := _TOKEN.match(text, position)):
            raise SparqlQueryError(f"syntax error at {text[position : position + 40]!r}")
        position = match.end()
        if not match["space"]:
            yield match


def _normalize_token(match: re.Match[str], prefixes: Mapping[str, str]) -> str:
    if match["string"]:
        return format_literal(_decode_escapes(match["text"]), (match["language"] or "").lower())
    if match["iri"]:
        return _validate_iri(_decode_escapes(match[0][1:-1]))
    if match["name"]:
        if match["prefix"] not in prefixes:
            raise SparqlQueryError(f"the prefix {match['prefix'][:40]}: is not declared")
        return _validate_iri(prefixes[match["prefix"]] + match["local"].replace("\\", ""))
    if match["variable"] or match["blank"]:
        if not (match[0].isascii() or f"_{match[0][2:]}".isidentifier()):
            raise SparqlQueryError(f"{match[0][:40]!r} is not a variable's name")
        return match[0].replace("$", "?")
    return _validate_keyword(match[0]) if match["word"] else match[0]


def _validate_keyword(word: str) -> str:
    if word == "a":
        return f"<{PREFIXES['rdf']}type>"
    if word.lower() in ("true", "false"):
        return word.lower()
    if word.upper() in _FORBIDDEN_KEYWORDS:
        raise SparqlQueryError(
            f"{word.upper()} is not allowed: a query is a SELECT or an ASK over this graph alone"
        )
    if word.upper() not in _ALLOWED_KEYWORDS:
        raise SparqlQueryError(
            f"unknown word {word[:40]!r}: a name needs its prefix, and text needs quotation marks"
        )
    return word.upper()


def _validate_iri(address: str) -> str:
    if (term := format_iri(address)).lower().startswith(_EXTENSION_PREFIXES):
        raise SparqlQueryError(f"{term[:100]} is a server's extension, which is not allowed")
    return term


def _decode_escapes(text: str) -> str:
    def decode_escape(escape: re.Match[str]) -> str:
        if code := escape[1] or escape[2]:
            return chr(int(code, 16))
        return {"t": "\t", "b": "\b", "n": "\n", "r": "\r", "f": "\f"}.get(escape[3], escape[3])

    return _ESCAPE.sub(decode_escape, text)


def _check_brackets(tokens: list[str]) -> None:
    """Raise SparqlQueryError on unbalanced brackets or a call to a non-XSD function IRI.

    A parenthesis after an IRI starts a call, unless the IRI is a subject followed by a property path.
    """
    expected_brackets: list[str] = []
    for second_previous, previous, token in zip(["{", "{", *tokens], ["{", *tokens], tokens, strict=False):
        if (
            token == "("
            and is_iri(previous)
            and second_previous not in "{."
            and not previous.startswith(f"<{XSD}")
        ):
            raise SparqlQueryError(f"{previous[:100]} is not a function of SPARQL")
        if token in _CLOSING_BRACKETS:
            expected_brackets.append(_CLOSING_BRACKETS[token])
        elif token in _CLOSING_BRACKETS.values() and (
            not expected_brackets or expected_brackets.pop() != token
        ):
            raise SparqlQueryError(f"a {token} closes nothing")
    if expected_brackets:
        raise SparqlQueryError(f"a {expected_brackets[-1]} is missing")
