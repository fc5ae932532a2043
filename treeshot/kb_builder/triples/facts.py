"""Extract triples from a passage with a model, sentence by sentence, and drop ungrounded ones."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from treeshot.concurrency import gather_or_cancel
from treeshot.graphs.sparql.terms import find_symbols
from treeshot.kb_builder.documents.splitting import split_text
from treeshot.models.contract import Model, Sampling
from treeshot.store.documents import Passage
from treeshot.store.triples import Triple
from treeshot.text import segmentation
from treeshot.text.control_tokens import strip_thinking
from treeshot.types import Prompt, Turn

MENTIONED_WITH = "mentioned with"

_MAX_SENTENCE_BYTES = 400
_MAX_ENTITY_WORDS = 4
_MAX_RELATION_WORDS = 4
_MAX_FACTS = 4
_PRONOUNS = re.compile(r"(?i)\b(?:he|she|it|they|his|her|its|their|him|them)\b|[他她它其该]")
_BULLET = re.compile(r"^\s*(?:[-*•]\s|\d+[.)]\s|\|)|\|\s*$")

_INSTRUCTION = (
    "List the facts in each sentence, one a line, as: subject | relation | object\n"
    "Use the sentence's own words, in its language. Replace a pronoun by what it stands for.\n\n"
)
_SHOTS = (
    ("Sentence: Marie Curie discovered radium in Paris.", "Marie Curie | discovered | radium\n"
     "Marie Curie | discovered radium in | Paris"),
    ("Sentence: Green plants need sunlight.", "Green plants | need | sunlight"),
    ("Context: Lake Tana is very shallow.\nSentence: It feeds the Blue Nile.", "Lake Tana | feeds | Blue Nile"),
    ("Sentence: The capital of Peru is Lima.", "Peru | capital | Lima"),
    ("Sentence: Since the spring, the old bridge has been owned by Norrail.", "old bridge | owned by | Norrail"),
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Sentence:
    text: str
    context: tuple[str, ...]
    """Text that may contain the subject: the heading and the antecedent of a pronoun."""


async def extract_facts(model: Model, passage: Passage) -> list[Triple]:
    sentences = split_sentences(passage)
    replies = await gather_or_cancel(_generate_reply(model, sentence) for sentence in sentences)
    triples = [triple for pair in zip(sentences, replies, strict=True) for triple in parse_reply(*pair)]
    return _merge_partial_names(
        triples, [name.text for s in sentences for name in segmentation.find_proper_names(s.text)]
    )


def split_sentences(passage: Passage) -> list[Sentence]:
    """Return the sentences of `passage`, excluding those too short to state a fact."""
    heading = tuple(segmentation.split_sentences(passage.heading.replace("|", ";"))[-1:])
    sentences: list[Sentence] = []
    antecedent: tuple[str, ...] = ()
    for full_sentence in segmentation.split_sentences(passage.text.replace("|", ";")):
        for text in split_text(full_sentence, _MAX_SENTENCE_BYTES):
            pronoun = _PRONOUNS.search(text)
            sentence = Sentence(text, heading + antecedent if pronoun else heading)
            if len(segmentation.find_content_words(text)) + len(
                sentence.context
            ) > 1 and _list_object_candidates(sentence):
                sentences.append(sentence)
            if not pronoun or pronoun.start():
                antecedent = (text,)
    return sentences


def build_reply_pattern(sentence: Sentence) -> str:
    """Return a regex that restricts triples to spans of `sentence`, so that a small model cannot hallucinate."""
    text = sentence.text
    relations = (
        text[run[0].start : run[-1].end] for run in segmentation.iterate_ngrams(text, _MAX_RELATION_WORDS)
    )
    subject_pattern = segmentation.build_alternation(_list_subject_candidates(sentence))
    relation_pattern = segmentation.build_alternation([*relations, "is", "has"])
    start = rf"{subject_pattern} \| {relation_pattern} \| "
    objects = _list_object_candidates(sentence)
    sentence_names = [name.text for name in segmentation.find_proper_names(text)]
    # Questions refer to names, so the first object must be a name if the sentence has two.
    first = sentence_names if len(sentence_names) + bool(_PRONOUNS.match(text)) > 1 else objects
    max_extra_facts = min(_MAX_FACTS - 1, len(segmentation.find_content_words(text)) // 4)
    extra_pattern = (
        rf"(\n{start}{segmentation.build_alternation(objects)}){{0,{max_extra_facts}}}"
        if max_extra_facts
        else ""
    )
    return start + segmentation.build_alternation(first) + extra_pattern


def parse_reply(sentence: Sentence, reply: str) -> list[Triple]:
    """Parse `reply` into triples whose subject and object occur in `sentence` or its context.

    The check is needed because a server may ignore the regex. Names that `reply` omits are linked to the
    sentence's subject with `MENTIONED_WITH`, so that they remain retrievable.
    """
    source_text = " ; ".join((*sentence.context, sentence.text))
    triples = []
    for line in strip_thinking(reply).splitlines():
        parts = [part.strip(' \t*`"<>') for part in _BULLET.sub("", line).split("|")]
        if len(parts) == 3 and segmentation.split_words(parts[1]):
            subject = _restore_case(_clean_entity_name(parts[0]), source_text)
            object_ = _restore_case(_clean_entity_name(parts[2]), source_text)
            is_stated = segmentation.contains_phrase(sentence.text, subject) or segmentation.contains_phrase(
                sentence.text, object_
            )
            is_grounded = segmentation.contains_phrase(source_text, subject) and segmentation.contains_phrase(
                source_text, object_
            )
            same_words = segmentation.split_words(subject) == segmentation.split_words(object_)
            is_distinct = not same_words or find_symbols(subject) != find_symbols(object_)
            if is_stated and is_grounded and is_distinct:
                triples.append(Triple(subject, parts[1], object_))
    sentence_names = [name.text for name in segmentation.find_proper_names(sentence.text)]
    ends = [end for triple in triples for end in (triple.subject, triple.object)]
    if anchor := next(
        (name for name in sentence_names if name in ends), next(iter(ends + sentence_names), "")
    ):
        # The first word of a sentence is always capitalized, so it may be the predicate, not a name.
        covered_parts = (
            anchor,
            *ends,
            *(fact.predicate for fact in triples if sentence.text.startswith(fact.predicate)),
        )
        omitted_names = (
            name
            for name in sentence_names
            if not any(segmentation.contains_phrase(part, name) for part in covered_parts)
        )
        triples += [Triple(anchor, MENTIONED_WITH, name) for name in omitted_names]
    return triples


async def _generate_reply(model: Model, sentence: Sentence) -> str:
    sampling = Sampling(max_tokens=64 + len(sentence.text.encode()), regex=build_reply_pattern(sentence))
    [sample] = (await model.sample(_build_prompt(sentence), sampling)).value
    return sample.text.rpartition("\n")[0] if sample.truncated else sample.text


def _build_prompt(sentence: Sentence) -> Prompt:
    turns = []
    for number, (user_text, reply) in enumerate(_SHOTS):
        turns += [
            Turn("user", (user_text if number else _INSTRUCTION + user_text,)),
            Turn("assistant", (reply,)),
        ]
    context = f"Context: {' '.join(sentence.context)}\n" if sentence.context else ""
    return *turns, Turn("user", (f"{context}Sentence: {sentence.text}",))


def _list_object_candidates(sentence: Sentence) -> list[str]:
    return segmentation.find_entity_phrases(sentence.text, _MAX_ENTITY_WORDS)


def _list_subject_candidates(sentence: Sentence) -> list[str]:
    earlier = [
        phrase
        for text in sentence.context
        for phrase in segmentation.find_entity_phrases(text, _MAX_ENTITY_WORDS)
    ]
    return (
        earlier if earlier and _PRONOUNS.match(sentence.text) else earlier + _list_object_candidates(sentence)
    )


def _clean_entity_name(text: str) -> str:
    """Strip a leading article and trailing punctuation. Return "" if `text` has no content word."""
    return (
        re.sub(r"^(?:[Tt]he|an?) ", "", text).rstrip(".,;。") if segmentation.find_content_words(text) else ""
    )


def _restore_case(name: str, text: str) -> str:
    """Return `name` as spelled in `text`, because case can distinguish entities ("Co" and "CO")."""
    spellings = re.findall(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", text, re.IGNORECASE)
    return name if name in spellings else next(iter(spellings), name)


def _merge_partial_names(triples: Iterable[Triple], names: Sequence[str]) -> list[Triple]:
    """Expand partial names ("Curie" to "Marie Curie") that match exactly one earlier entry of `names`."""

    def expand_name(name: str) -> str:
        earlier = names[: names.index(name)] if name in names else ()
        full_names = {other for other in earlier if other.endswith(f" {name}") and other.istitle()}
        return full_names.pop() if len(full_names) == 1 else name

    merged = (
        Triple(expand_name(subject), relation, expand_name(object_)) for subject, relation, object_ in triples
    )
    return [triple for triple in dict.fromkeys(merged) if triple.subject != triple.object]
