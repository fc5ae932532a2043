"""Test mathematical expressions for equivalence. Expressions are parsed, never executed."""

import logging
import re
from functools import lru_cache

# A bare hyphen between digits is a range, a date or a score more often than a subtraction.
_MATH_SYNTAX = re.compile(r"[\\^√π]|\d\s?[+*]\s?\d|\d[a-z]\s?[-+]\s?\d")
_SMALL_POWER = re.compile(r"\^(?:\d\d?(?!\d)|[a-z]|\\circ|\{(?:-?\d\d?|[a-z]|\d/\d|\\circ)\})(?!\s*\^)")
_EXPENSIVE_OPERATOR = re.compile(
    r"\^|\*\*|!|\d[eE]\+?\d|binom|choose|gamma|sum|prod|int|lim|exp", re.IGNORECASE
)


def is_math_expression(text: str) -> bool:
    return bool(_MATH_SYNTAX.search(text))


@lru_cache(maxsize=4096)
def are_equivalent(predicted: str, expected: str) -> bool:
    if _strip_formatting(predicted) == _strip_formatting(expected):
        return True
    if not (_is_tractable(predicted) and _is_tractable(expected)):
        return False
    from math_verify import LatexExtractionConfig, parse, verify

    # math_verify's timeouts use SIGALRM, which works only in the main thread, and it warns if they are disabled.
    logging.getLogger("math_verify").setLevel(logging.ERROR)

    def parse_expression(text: str) -> object:
        latex = text.strip(" .$").replace("π", r"\pi ").replace("√", r"\sqrt ")
        return parse(
            f"${latex}$", [LatexExtractionConfig()], fallback_mode="no_fallback", parsing_timeout=None
        )

    return bool(verify(parse_expression(expected), parse_expression(predicted), timeout_seconds=None))


def _strip_formatting(text: str) -> str:
    return re.sub(r"[\s$]", "", text).rstrip(".")


def _is_tractable(text: str) -> bool:
    """Return False for power towers, factorials and deep nesting, which take unbounded time to evaluate."""
    is_small = len(text) <= 120 and text.count("(") <= 4 and text.count("{") <= 10
    return (
        is_small
        and len(re.findall(r"[)}]\s*\^", text)) <= 1
        and not _EXPENSIVE_OPERATOR.search(_SMALL_POWER.sub("", text))
    )
