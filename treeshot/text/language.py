"""Decide whether the English-only patterns of other modules apply to a text."""

import regex

# Words that are common in English questions and instructions, and are not words of other major languages.
_ENGLISH_WORDS = """what which who whom whose where when why how the this these those that there does did you
with from and please classify identify categorise categorize choose pick select read count
picture shown breed colour species disease""".split()  # noqa: SIM905
_ALTERNATIVES = "|".join(_ENGLISH_WORDS)
# A capitalised word inside a sentence may belong to a title, as in "Wer gründete The Who?".
_ENGLISH_WORD = regex.compile(
    rf"\b(?:{_ALTERNATIVES})\b|(?:^|[.?!:\n])\W{{0,4}}(?i:{_ALTERNATIVES})\b"
    r"|\b[Ii]s\b.{0,80}\b(?:a|it|or)\b"  # "is" alone is also Dutch
)
# Greek letters are also symbols in English text.
_NON_LATIN_WORD = regex.compile(r"(?V1)[\p{L}--\p{Latin}--\p{Greek}--\p{Common}]|\p{Greek}{3}")


def has_non_latin_words(text: str) -> bool:
    return bool(_NON_LATIN_WORD.search(text))


def is_english(text: str) -> bool:
    """Return whether `text` has a distinctively English word and no word in another script."""
    return bool(_ENGLISH_WORD.search(text.lower() if text.isupper() else text)) and not has_non_latin_words(
        text
    )
