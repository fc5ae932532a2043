"""Detect whether an English clause negates the phrase that follows it."""

import re

CLAUSE_BOUNDARY = re.compile(r"[,;:.!?](?=\s)|[\n()–—]| - ")

_CONJUNCTION = re.compile(
    r"\b(?:and|but|so|because|since|therefore|thus|hence|however|although|though|while|which|instead(?! of))\b"
)
_NEGATION = re.compile(
    r"\b(?:not(?! only)|never|cannot|neither|nor|(?:is|are|was|were|do|does|did|ca|could|would|wo|should)nt"
    r"|(?<!no )(?<!without )doubt|unlikely|no (?:way|signs?|evidence)|rather than|instead of)\b"
)
# These extend a negation over a subordinate clause, as in "I don't think it is".
_BELIEF = re.compile(
    r"\b(?:think|believe|say|suppose|sure|certain|convinced|true|seem|appear|look|likely|unlikely|doubt|way"
    r"|evidence)\b"
)
_COPULA = re.compile(r"\b(?:is|are|was|were|its)\b")
_MAX_SCOPE_CHARACTERS = 200


def is_negated(text: str, offset: int) -> bool:
    """Return whether the phrase at `offset` in `text` is in the scope of a preceding negation.

    The scope ends with the clause, or at the next main verb: "the one that is not moving is" negates nothing.
    """
    prefix = text[max(0, offset - _MAX_SCOPE_CHARACTERS) : offset]
    clause = re.sub("['’]", "", CLAUSE_BOUNDARY.split(prefix)[-1].casefold())
    clause = _CONJUNCTION.split(clause)[-1]
    if clause.split()[-1:] == ["no"]:
        return True
    scopes = (clause[negation.start() :] for negation in _NEGATION.finditer(clause))
    return any(_BELIEF.search(scope) or not _COPULA.search(scope) for scope in scopes)
