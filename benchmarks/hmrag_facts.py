"""Generate synthetic facts, documents that state them, and questions that need two facts from two documents.

Every relation has two template sets: the first for tuning settings, the second for reporting results.
"""

import random
from dataclasses import dataclass

from treeshot.types import Example, Problem

SYLLABLES = [
    "ba",
    "dor",
    "fen",
    "gal",
    "hul",
    "is",
    "jor",
    "ka",
    "lum",
    "mer",
    "nov",
    "or",
    "pel",
    "quin",
    "ras",
    "sul",
    "tam",
    "ul",
    "vek",
    "wen",
    "yar",
    "zo",
    "thi",
    "bri",
]
INSTRUMENTS = [
    "oboe",
    "cello",
    "banjo",
    "harp",
    "flute",
    "trumpet",
    "violin",
    "tuba",
    "clarinet",
    "accordion",
    "bassoon",
    "mandolin",
]
CROPS = [
    "barley",
    "olives",
    "hops",
    "saffron",
    "lentils",
    "walnuts",
    "flax",
    "apricots",
    "millet",
    "quinces",
    "tobacco",
    "almonds",
]
FILLER_SENTENCES = (
    "Few records from that time survive.",
    "The archive holds several letters on the subject.",
    "This entry was revised last winter.",
    "Historians still argue about the details.",
)


@dataclass(frozen=True)
class RelationTemplates:
    """In each template, {s} is the subject and {o} the object. `phrases` refer to the object without naming it."""

    statements: tuple[str, ...]
    questions: tuple[str, ...] = ()
    phrases: tuple[str, ...] = ()


def _parse_templates(tuning, reporting):
    return tuple(
        RelationTemplates(*(tuple(part.split("|")) for part in text.split("//")))
        for text in (tuning, reporting)
    )


# (kind of subject, kind of object): templates for tuning and for reporting.
RELATIONS = {
    ("firm", "person"): _parse_templates(
        "{s} was founded by {o}.|{o} founded {s} after the war.////the founder of {s}|the person who founded {s}",
        "{o} established {s} with a small loan.|{s} was set up by {o}.////"
        "the person who established {s}|the one who set up {s}",
    ),
    ("firm", "town"): _parse_templates(
        "{s} is based in {o}.|The head office of {s} is in {o}.////the town where {s} is based",
        "{s} has its headquarters in {o}.|{s}, a maker of pumps, operates from {o}.////"
        "the town that {s} operates from|the home town of {s}",
    ),
    ("novel", "person"): _parse_templates(
        "{s} is a novel written by {o}.|{o} wrote the novel {s}.////the author of {s}|the person who wrote {s}",
        "The novel {s} was penned by {o}.|{o} is the author of {s}, a long novel.////"
        "the writer of the novel {s}|{s}'s author",
    ),
    ("novel", "town"): _parse_templates(
        "{s} is set in {o}.|The story of {s} takes place in {o}.////the town where {s} is set",
        "The plot of {s} unfolds in {o}.|{o} is the setting of {s}.////"
        "the setting of {s}|the town in which {s} takes place",
    ),
    ("ship", "person"): _parse_templates(
        "The ship {s} is commanded by {o}.|{o} is the captain of the ship {s}.////the captain of {s}",
        "{o} skippers the trawler {s}.|The trawler {s} sails under Captain {o}.////"
        "the skipper of the trawler {s}|the person in command of {s}",
    ),
    ("ship", "town"): _parse_templates(
        "{s} was built in {o}.|Shipwrights in {o} built {s}.////the town where {s} was built",
        "{s} was launched at {o}.|The yard that launched {s} is in {o}.////the place where {s} was launched",
    ),
    ("person", "town"): _parse_templates(
        "{s} was born in {o}.|The birthplace of {s} is {o}.//Where was {s} born?|What is the birthplace of {s}?"
        "//the birthplace of {s}|the town where {s} was born",
        "{s} grew up in {o}.|As a child, {s} lived in {o}.//In which town did {s} grow up?"
        "|Where did {s} spend their childhood?//the town where {s} grew up|the childhood home of {s}",
    ),
    ("person", "instrument"): _parse_templates(
        "{s} plays the {o}.|In the evenings {s} plays the {o}.//Which instrument does {s} play?",
        "{s} performs on the {o}.|The favourite instrument of {s} is the {o}.//"
        "What musical instrument is played by {s}?|Name the instrument that {s} performs on.",
    ),
    ("town", "river"): _parse_templates(
        "{s} lies on the river {o}.|The river {o} flows through {s}.//Which river flows through {s}?"
        "|On which river does {s} lie?",
        "{s} stands on the banks of the river {o}.|The river {o} runs past {s}.//"
        "What river runs past {s}?|Beside which river does {s} stand?",
    ),
    ("town", "crop"): _parse_templates(
        "{s} is known for its {o}.|Farmers in {s} grow {o}.//Which crop is grown in {s}?",
        "The main crop of {s} is {o}.|{s} exports {o} every autumn.//"
        "What is the main crop of {s}?|Which crop does {s} export?",
    ),
}
ENTITY_COUNTS = {"firm": 7, "novel": 7, "ship": 7, "person": 14, "town": 10, "river": 10}


@dataclass(frozen=True)
class Fact:
    subject: str
    object: str
    kinds: tuple[str, str]
    templates: RelationTemplates


@dataclass(frozen=True)
class FactDataset:
    facts: list[Fact]
    documents: dict[str, str]
    """One document per subject, keyed by file name."""
    questions: list[Example]


def generate_dataset(seed, reporting):
    rng = random.Random(seed)
    names = _generate_names(rng)
    facts = [
        Fact(subject, rng.choice(names[kinds[1]]), kinds, templates[reporting])
        for kinds, templates in RELATIONS.items()
        for subject in names[kinds[0]]
    ]
    facts_by_subject = {}
    for fact in facts:
        facts_by_subject.setdefault(fact.subject, []).append(fact)
    documents = {
        f"{n:03}.txt": _generate_document(subject_facts, rng)
        for n, subject_facts in enumerate(facts_by_subject.values())
    }
    chains = [(first, second) for first in facts for second in facts_by_subject.get(first.object, ())]
    # Drop chains that one fact would answer, as when a ship and its captain have the same town.
    chains = [
        (first, second)
        for first, second in chains
        if second.object not in {fact.object for fact in facts_by_subject[first.subject]}
    ]
    rng.shuffle(chains)
    return FactDataset(
        facts, documents, [_generate_question(str(n), *chain, rng) for n, chain in enumerate(chains)]
    )


def _generate_names(rng):
    words = sorted({"".join(rng.sample(SYLLABLES, rng.choice((2, 3)))).title() for _ in range(400)})
    rng.shuffle(words)
    suffixes = {"firm": (" Works", " Industries", " Labs"), "novel": (" Rising", " Nights", "")}
    names = {
        kind: [words.pop() + rng.choice(suffixes.get(kind, ("",))) for _ in range(count)]
        for kind, count in ENTITY_COUNTS.items()
    }
    people = [f"{first_name} {words.pop()}" for first_name in names["person"]]
    return names | {"person": people, "instrument": INSTRUMENTS, "crop": CROPS}


def _generate_document(facts, rng):
    sentences = []
    for fact in facts:
        statement = rng.choice(fact.templates.statements)
        if sentences and statement.startswith("{s} ") and rng.random() < 0.3:
            statement = statement.replace(
                "{s}", rng.choice(("He", "She")) if fact.kinds[0] == "person" else "It"
            )
        sentences.append(statement.format(s=fact.subject, o=fact.object))
    return " ".join(sentences + rng.sample(FILLER_SENTENCES, rng.choice((0, 1))))


def _generate_question(example_id, first, second, rng):
    phrase = rng.choice(first.templates.phrases).format(s=first.subject)
    return Example(
        example_id, Problem(rng.choice(second.templates.questions).format(s=phrase)), (second.object,)
    )
