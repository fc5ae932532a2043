"""English stop words: a base list and an extension for each use.

Changing a list changes the measured accuracy. In other languages no word is skipped, which lowers precision only.
"""


def _parse_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


AUXILIARY_VERBS = _parse_words("is are was were be been do does did has have had")

_BASE_STOP_WORDS = _parse_words(
    """a an the of in on at to for from by with as and or is are was were be been has have had what which
    that this it its i you"""
)
_QUESTION_STOP_WORDS = _BASE_STOP_WORDS | _parse_words("do does did who whom whose me his her their")

KEYWORD_STOP_WORDS = _QUESTION_STOP_WORDS | _parse_words(
    """about across after against all along also among any around because before behind being beside
    between both but can could during each he here how however if into just may might must my near no
    not often only onto our over s she should since so some soon still such than them then there these
    they those through under until very we when where whether while why will within without would your"""
)
"""For keyword overlap between questions, answers and passages."""

ENTITY_STOP_WORDS = _QUESTION_STOP_WORDS | _parse_words(
    """about not no if am can will would when where why how these there my we us your he him she they them
    s t name tell please 的 是 谁 了 在 和 吗 什 么 哪"""
)
"""For entity linking. It omits words such as "may" and "under", which can be part of a name."""

RELATION_STOP_WORDS = _QUESTION_STOP_WORDS | _parse_words("please 's")
"""For aligning a question with relation names. It omits "where" and "when", which identify relations."""

RATIONALE_STOP_WORDS = _BASE_STOP_WORDS | _parse_words(
    """these those they there here being but so thus hence therefore because since we can could must would
    should will see seen show shows shown showing look looks looking say clear clearly obviously
    definitely certainly indeed simply just correct right true answer question option choice image
    picture photo given based step steps think let s us first final finally conclusion conclude result"""
)
"""For counting the words that a rationale adds to its question. It includes boilerplate such as "clearly"."""
