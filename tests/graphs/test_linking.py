import pytest

NS = "http://rdf.freebase.com/ns/"
LABEL = "<http://www.w3.org/2000/01/rdf-schema#label>"
TRIPLES = [
    "charles_lennox_1st_duke|parents|charles_lennox",
    "Barack Obama|born in|Honolulu",
    "Gabriel García Márquez|wrote|Cien años de soledad",
    "Søren Kierkegaard|born in|København",
    "Лев Толстой|wrote|Война и мир",
    "姚明|妻子|叶莉",
    "भारत|राजधानी|दिल्ली",
    "C++|designed by|Bjarne Stroustrup",
    "C|designed by|Dennis Ritchie",
    "C#|designed by|Anders Hejlsberg",
    "France|capital|Paris",
    "The Who|recorded|Capital",
    "The Who|recorded|The Capital of France",
    "The Who|recorded|Who",
    "nationality|is a|legal relationship",
    "Inception|released|2010",
    "Apollo 11|crew|Neil Armstrong",
    "m.0abc|type.object.name|Blade Runner",
    "m.0abc|common.topic.alias|Dangerous Days",
    f'<{NS}m.05qtj>|<{NS}type.object.name>|"Springfield"@en',
    f'<{NS}m.05zzz>|<{NS}type.object.name>|"Springfield"@en',
    f"<{NS}m.05zzz>|<{NS}location.location.containedby>|<{NS}m.0123>",
    f'<http://x.org/Q64>|{LABEL}|"Munich"@en',
    f'<http://x.org/Q64>|{LABEL}|"München"@de',
    "<http://x.org/Q64>|<http://x.org/P6>|<http://x.org/Dieter_Reiter>",
    f'<http://x.org/P6>|{LABEL}|"head of government"@en',
]
EXACT_CASES = [
    ("what is charles_lennox_1st_duke 's dad ?", "charles_lennox_1st_duke", "charles_lennox_1st_duke"),
    ("Who is Charles Lennox's son?", "Charles Lennox", "charles_lennox"),
    ("where was barack obama\N{RIGHT SINGLE QUOTATION MARK}s wife born", "barack obama", "Barack Obama"),
    ("What did GABRIEL GARCIA MARQUEZ write?", "GABRIEL GARCIA MARQUEZ", "Gabriel García Márquez"),
    ("Where was Soren Kierkegaard born?", "Soren Kierkegaard", "Søren Kierkegaard"),
    ("что написал лев толстой?", "лев толстой", "Лев Толстой"),
    ("请问姚明的妻子是谁？", "姚明", "姚明"),
    ("भारत की राजधानी क्या है?", "भारत", "भारत"),
    ("Who designed C++?", "C++", "C++"),
    ("Who designed C#?", "C#", "C#"),
    ("Who designed C?", "C", "C"),
    ("What is the capital of France?", "France", "France"),
    ("What did The Who record?", "The Who", "The Who"),
    ("Which films came out in 2010?", "2010", "2010"),
    ("Who directed Blade Runner?", "Blade Runner", "Blade Runner"),
    ("Who directed Dangerous Days?", "Dangerous Days", "Blade Runner"),
    ("Who is the head of government of munchen?", "munchen", "Munich"),
    ("How old is Dieter Reiter?", "Dieter Reiter", "Dieter_Reiter"),
    ("Some words. " * 3000 + "Where is\0 Honolulu\ud800?", "Honolulu", "Honolulu"),
]
FUZZY_CASES = [
    ("Who directed Inceptoin?", "Inceptoin", "Inception"),
    ("where was barak obama born", "barak obama", "Barack Obama"),
    ("Where was Obama born?", "Obama", "Barack Obama"),
    ("Who directed Bladerunner?", "Bladerunner", "Blade Runner"),
    ("What did Gabriel Marquez write?", "Gabriel Marquez", "Gabriel García Márquez"),
]


@pytest.fixture(autouse=True)
def stored_triples(add_triples):
    add_triples(*TRIPLES)
    add_triples("Atlantis|capital|Poseidonia", collection="other")


@pytest.mark.parametrize(("cases", "exact"), [(EXACT_CASES, True), (FUZZY_CASES, False)])
async def test_link_named_entity_ranks_first(graph, cases, exact):
    for question, mention_text, name in cases:
        best_mention, *_ = await graph.link_entities(question)
        assert (question[best_mention.start : best_mention.end], best_mention.node.name) == (
            mention_text,
            name,
        )
        assert (best_mention.similarity == 1) is exact


async def test_link_no_entity_returns_empty(graph):
    for question in ("", "?!", "who is it", "Where is Atlantis?", "how do i sharpen a blade"):
        assert await graph.link_entities(question) == []


async def test_link_common_word_entity_keeps_fuzzy_name(graph):
    assert "Barack Obama" in [
        mention.node.name for mention in await graph.link_entities("What is Obama's nationality?")
    ]


async def test_link_different_number_is_not_a_typo(graph):
    assert all(mention.similarity < 0.85 for mention in await graph.link_entities("Who flew on Apollo 12?"))


async def test_link_homonyms_rank_by_degree(graph):
    mentions = await graph.link_entities("Where is Springfield?")
    assert [mention.node.term for mention in mentions] == [f"<{NS}m.05zzz>", f"<{NS}m.05qtj>"]


async def test_link_identifier_fragment_is_ignored(graph):
    assert len(await graph.link_entities("charles_lennox_1st_duke 's dad ?")) == 1
