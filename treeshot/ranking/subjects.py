"""Name the subject of an image from its neighbours, and decide whether a text is about that subject."""

import re
from collections import Counter
from collections.abc import Sequence

from treeshot.ranking.knn_vote import tally_votes
from treeshot.ranking.task_match import EncodeSentences
from treeshot.ranking.tasks import is_specific_label, split_instructions
from treeshot.text import segmentation
from treeshot.text.answer_matching import normalise_answer
from treeshot.text.json_answers import flatten_fields, parse_json_answer
from treeshot.text.language import has_non_latin_words
from treeshot.types import Example, Hit, Problem

_MAX_LABEL_CHARACTERS = 100
_MAX_ELLIPTICAL_WORDS = 3
"""A turn as short as "Why not?" depends on the previous one."""
_TOPIC_SIMILARITY = 0.25
_BACK_REFERENCE = re.compile(
    r"\b(?:it|its|this|that|these|those|they|them|here|image|photo|picture|answer|sure|certain|confident"
    r"|again|tell me more|elaborate|reasoning|you (?:think|say|see|know|tell|mean))\b",
    re.IGNORECASE,
)


async def refers_to_image(text: str, examples: Sequence[Example], encode: EncodeSentences) -> bool:
    """Return whether `text` refers back to an image that `examples` resemble, or is on their topic."""
    sentences = split_instructions(text)
    scanned_text = " ".join(sentences)
    if (
        len(segmentation.split_words(scanned_text)) <= _MAX_ELLIPTICAL_WORDS
        or _BACK_REFERENCE.search(scanned_text)
        or has_non_latin_words(scanned_text)  # neither test applies
    ):
        return True
    topics = [
        sentence
        for example in examples
        for sentence in split_instructions("\n\n".join([example.problem.question, *_list_labels(example)]))
    ]
    vectors = await encode([*sentences, *topics])
    return any(
        vectors[sentence] @ vectors[topic] >= _TOPIC_SIMILARITY for sentence in sentences for topic in topics
    )


def has_labels(hits: Sequence[Hit]) -> bool:
    """Return whether the nearest of one task's `hits` is answered with a name, and not with `yes` or a number."""
    return bool(_list_labels(hits[0].example))


def predict_label(hits: Sequence[Hit]) -> str:
    """Return the answer that wins the vote of `hits`. Of a structured answer, return the values that recur."""
    winner = next(iter(tally_votes(Problem(""), hits)), None)
    for hit in hits:
        if normalise_answer(hit.example.answer) == winner:
            labels = _list_labels(hit.example)
            counts = Counter(label for voter in hits for label in set(_list_labels(voter.example)))
            return " ".join(label for label in labels if len(labels) == 1 or counts[label] > 1)
    return ""


def _list_labels(example: Example) -> list[str]:
    answer = parse_json_answer(example.answer)
    values = [example.answer] if answer is None else flatten_fields(answer).values()
    return [
        value
        for value in values
        if isinstance(value, str)
        and len(value) <= _MAX_LABEL_CHARACTERS
        and is_specific_label(normalise_answer(value))
    ]
