"""Write a small graph with Freebase-style relation names, and questions over it, for benchmarks/kbqa.py.

    python benchmarks/kbqa_generated.py DIR

DIR receives kb.tsv, train.jsonl and test.jsonl. A row's `kind` is `chained` (built from the relations' names),
`natural` (natural phrasing, sometimes against a relation's direction) or `unrelated` (it names an entity but
the graph cannot answer it). The templates were written by a language model; the data is random.
"""

import json
import random
import sys
from collections import defaultdict
from pathlib import Path

# A subject's type, then its relations as name>type of the object.
SCHEMA = """
people.person place_of_birth>location nationality>country profession>profession religion>religion
  gender>gender ethnicity>ethnicity languages>language places_lived>location employer>organization
  education>educational_institution influenced_by>person sibling_s>person notable_types>tag
music.artist origin>location genre>genre label>record_label album>album track>recording member>person
  active_start>year contribution>recording concert_tours>event notable_types>tag
music.album artist>artist releases>release primary_release>release genre>genre release_type>tag
  album_content_type>tag release_date>year supporting_tours>event
music.release track>recording track_list>release_track label>record_label format>tag region>country
  album>album producers>person engineers>person
music.recording artist>artist releases>release tracks>release_track song>composition producer>person
  featured_artists>artist canonical_version>recording notable_types>tag
music.release_track recording>recording release>release track_number>year
music.composition composer>person lyricist>person recordings>recording language>language form>tag
music.genre parent_genre>genre subgenre>genre artists>artist albums>album
music.record_label artist>artist releases>release parent_company>organization
film.film directed_by>person written_by>person produced_by>person edited_by>person music>person genre>genre
  country>country language>language prequel>film sequel>film production_companies>organization rating>tag
  initial_release_date>year featured_film_locations>location cinematography>person soundtrack>album
book.written_work author>person subjects>tag original_language>language date_of_first_publication>year
  next_in_series>written_work previous_in_series>written_work publisher>organization
tv.tv_program program_creator>person country_of_origin>country original_network>organization genre>genre
  episodes>tv_series_episode spin_offs>tv_program theme_song>composition air_date_of_first_episode>year
tv.tv_series_episode series>tv_program director>person writer>person next_episode>tv_series_episode
location.location containedby>country time_zones>tag nearby_airports>airport people_born_here>person
  events>event adjoin_s>location
location.country capital>location currency_used>tag official_language>language form_of_government>tag
  languages_spoken>language national_anthem>composition
organization.organization founders>person headquarters>location date_founded>year industry>tag
  parent>organization board_members>person place_founded>location legal_structure>tag
education.educational_institution campuses>location school_type>tag colors>tag mascot>tag
  sports_teams>sports_team students_graduates>person
sports.sports_team sport>tag arena_stadium>location coach>person league>organization championships>event
  roster>person founded>year
aviation.airport serves>location hub_for>organization operator>organization airport_type>tag
time.event locations>location start_date>year end_date>year included_in_event>event
language.language language_family>tag writing_system>tag main_country>country
people.profession specialization_of>profession people_with_this_profession>person
religion.religion founding_figures>person texts>written_work is_part_of>religion
"""
ENTITY_COUNTS = {"person": 400, "gender": 2, "country": 12, "language": 12, "religion": 6, "ethnicity": 8}

# A question, its subject's type and its path. Train and test share none.
TRAIN_TEMPLATES = """
Where was the director of {} born?|film|directed_by place_of_birth
Who wrote the sequel to {}?|film|sequel written_by
Which films did {} direct?|person|^directed_by
Which books did {} write?|person|^author
What currency is used in the country where {} was made?|film|country currency_used
Who founded the company that published {}?|written_work|publisher founders
What does the author of {} do for a living?|written_work|author profession
Which company does the coach of {} work for?|sports_team|coach employer
Where is the publisher of {} based?|written_work|publisher headquarters
What is the capital of {}?|country|capital
When was {} founded?|organization|date_founded
Which languages does the composer of {} speak?|composition|composer languages
Which team does {} coach?|person|^coach
In which time zone was the founder of {} born?|organization|founders place_of_birth time_zones
Who created the series that {} is an episode of?|tv_series_episode|series program_creator
What genre are the films edited by {}?|person|^edited_by genre
Which organizations have their headquarters in {}?|location|^headquarters
Where did the creator of {} study?|tv_program|program_creator education
Who penned the novel that comes after {}?|written_work|next_in_series author
In what year did {} come out?|album|release_date
What money do they use where {} was born?|person|place_of_birth containedby currency_used
What faith does the brother of {} belong to?|person|sibling_s religion
Who is the boss of the team of {}?|educational_institution|sports_teams coach
Which channel aired {}?|tv_program|original_network
What kind of music does the band behind {} play?|recording|artist genre
Which school did the writer of {} attend?|film|written_by education
Who works for {}?|organization|^employer
Which firm owns the label of {}?|artist|label parent_company
When did the first episode of the spin-off of {} air?|tv_program|spin_offs air_date_of_first_episode
Where was the follow-up to {} filmed?|film|sequel featured_film_locations
What alphabet is used for the original language of {}?|written_work|original_language writing_system
Who wrote the words of the national anthem of {}?|country|national_anthem lyricist
Is the founder of {} a man or a woman?|organization|founders gender
How is {} governed?|country|form_of_government
What is the shoe size of {}?|person|
Summarise the plot of {}.|film|
Suggest a birthday present for {}.|person|
What is the population of {}?|location|
How much did {} cost to make?|film|
Thanks, I will call {} later.|person|
Who is the mayor of {}?|location|
Write a short poem about {}.|person|
How tall is {}?|person|
Translate this into French: I met {} yesterday.|person|
Is {} worth watching with my kids?|film|
How do I pronounce {}?|artist|
What will the weather be in {} tomorrow?|location|
Should I buy shares in {}?|organization|
"""
TEST_TEMPLATES = """
Where was the author of {} born?|written_work|author place_of_birth
Who directed the prequel of {}?|film|prequel directed_by
Which films did {} edit?|person|^edited_by
Which songs did {} compose?|person|^composer
What is the official language of the country that contains {}?|location|containedby official_language
Who coaches the team that {} plays for?|person|^roster coach
What religion does the lyricist of {} follow?|composition|lyricist religion
Which airports are near the headquarters of {}?|organization|headquarters nearby_airports
When was the network of {} founded?|tv_program|original_network date_founded
Who produced {}?|film|produced_by
Which sport does {} play?|sports_team|sport
What nationality is the person who created {}?|tv_program|program_creator nationality
Which companies did {} found?|person|^founders
Who operates the airport that serves {}?|location|^serves operator
Which label is the artist of {} signed to?|album|artist label
Who published the books written by {}?|person|^author publisher
Which country is the birthplace of {} in?|person|place_of_birth containedby
Who influenced the director of {}?|film|directed_by influenced_by
What is the phone number of {}?|organization|
Tell me a joke about {}.|person|
How much does {} weigh?|person|
Draft an email to {} asking for a meeting.|person|
Why is {} so popular?|film|
Can you spell {} backwards?|artist|
Is it safe to drink the water in {}?|location|
How do I cancel my subscription to {}?|organization|
"""
COMMON_WORD_NAMES = [
    "Release",
    "Home",
    "Country",
    "Music",
    "Believe",
    "Track",
    "Love",
    "Time",
    "Sequel",
    "Capital",
    "Genre",
    "Yesterday",
]


def parse_schema():
    relations = defaultdict(list)
    for word in SCHEMA.split():
        if ">" not in word:
            prefix = word
        else:
            name, _, kind = word.partition(">")
            relations[prefix.split(".")[1]].append((f"{prefix}.{name}", kind))
    return relations


def generate_graph(rng):
    def generate_word():
        return "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(3)).title()

    relations = parse_schema()
    kinds = sorted(
        {*relations, *(kind for kind_relations in relations.values() for _, kind in kind_relations)}
    )
    entities = {
        kind: [f"{generate_word()} {generate_word()}" for _ in range(ENTITY_COUNTS.get(kind, 60))]
        for kind in kinds
    }
    entities["year"] = [str(year) for year in range(1950, 2010)]
    entities["recording"] += COMMON_WORD_NAMES  # as in a real graph, some names are ordinary words
    triples = [
        (subject, relation, value)
        for kind, kind_relations in relations.items()
        for subject in entities[kind]
        for relation, object_kind in kind_relations
        if rng.random() < 0.6
        for value in rng.sample(entities[object_kind], rng.choice((1, 1, 1, 2)))
    ]
    return entities, triples


def generate_chained_question(rng, edges, subjects, hops):
    frontier = [subject := rng.choice(subjects)]
    relation_labels = []
    for _ in range(hops):
        if not (steps := sorted({step for entity in frontier for step in edges[entity] if step[0] != "^"})):
            return None
        step = rng.choice(steps)
        frontier = follow_relation(edges, frontier, step)
        relation_labels.append(step.replace("_", " "))
    possessive_count = rng.randint(0, hops)
    text = subject + "".join(f"'s {relation_label}" for relation_label in relation_labels[:possessive_count])
    for relation_label in relation_labels[possessive_count:]:
        text = f"the {relation_label} of {text}"
    return {
        "question": f"{rng.choice(['What is ', 'Who is ', ''])}{text}?",
        "answers": frontier,
        "hops": hops,
    }


def generate_natural_question(rng, edges, entities, line):
    text, kind, path = line.split("|")
    frontier = [subject := rng.choice(entities[kind])]
    for step in path.split():
        frontier = follow_relation(edges, frontier, step)
    row = {"question": text.format(subject), "answers": frontier if path else [], "hops": len(path.split())}
    return frontier and row | {"kind": "natural" if path else "unrelated"}


def follow_relation(edges, entities, step):
    return sorted({neighbour for entity in entities for neighbour in edges[entity].get(step, ())})


def retry_generation(generate_row, *arguments):
    while not (row := generate_row(*arguments)):
        pass
    return {"kind": "chained"} | row


def main(directory):
    rng = random.Random(0)
    entities, triples = generate_graph(rng)
    edges = defaultdict(dict)
    for subject, relation, value in triples:
        edges[subject].setdefault(relation.split(".")[-1], []).append(value)
        edges[value].setdefault("^" + relation.split(".")[-1], []).append(subject)
    subjects = sorted({subject for subject, _, _ in triples})
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "kb.tsv").write_text("".join("\t".join(triple) + "\n" for triple in triples))
    for name, rows_per_hop_count, templates in (("train", 60, TRAIN_TEMPLATES), ("test", 15, TEST_TEMPLATES)):
        rows = [
            retry_generation(generate_chained_question, rng, edges, subjects, hops)
            for hops in (2, 3)
            for _ in range(rows_per_hop_count)
        ]
        rows += [
            retry_generation(generate_natural_question, rng, edges, entities, line)
            for line in templates.strip().splitlines()
        ]
        rng.shuffle(rows)
        lines = [json.dumps({"id": f"{name}-{index}"} | row) + "\n" for index, row in enumerate(rows)]
        (directory / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
