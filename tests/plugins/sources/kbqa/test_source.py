import asyncio

import pyoxigraph
import pytest

from tests.support.fakes import ScriptedModel
from treeshot.encoder import TransformerEncoder
from treeshot.models.contract import ModelUnavailable
from treeshot.models.embedded import EmbeddedModel
from treeshot.settings import Settings


def create_path_scorer(*likely_paths):
    """Return a scorer whose likelihood grows with the history while it is a prefix of one of `likely_paths`."""

    def compute_likelihood(prompt, _):
        history = prompt[-1].text
        return -30 + (
            4 * len(history.split()) if any(path.startswith(history) for path in likely_paths) else 0
        )

    return ScriptedModel(None, compute_likelihood)


def create_uniform_scorer():
    return ScriptedModel(None, lambda prompt, _: -30 + 10 * (prompt[-1].text != "X"))


def flatten_tree(tree):
    return [tree, *(node for child in tree["children"] for node in flatten_tree(child))]


def get_answers(selection):
    return [answer for item in selection.evidence for answer in item.answers]


async def test_kbqa_two_hop_question_returns_result_query_and_triples(start_kbqa):
    ask_question = await start_kbqa(create_path_scorer("X > mentor > city"))
    selection = await ask_question("What is the city of Ada Pike's mentor?")
    [item] = selection.evidence
    query, *other_lines = item.text.splitlines()
    assert other_lines == [
        "Triple: Ada_Pike | mentor | Bo_Lund",
        "Triple: Bo_Lund | city | Lima",
        "Result: Lima",
    ]
    assert (item.answers, selection.trace.messages) == (("Lima",), [])

    store = pyoxigraph.Store()
    store.update("INSERT DATA { <kb:ada_pike> <kb:mentor> [ <kb:city> <kb:lima> ]; <kb:city> <kb:oslo> }")
    assert [row[0].value for row in store.query(query.removeprefix("SPARQL: "))] == ["kb:lima"]
    [chosen_node] = [node for node in flatten_tree(selection.source_details["kbqa"]) if node.get("chosen")]
    assert (chosen_node["action"], chosen_node["observation"]) == ("Done", "Lima")


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("What is Ada Pike's city?", "Oslo"),
        ("Ada Pike's rival's mentor's city?", "Cork"),
        ("the city of the rival of Cy Moss's mentor?", "Bath"),
        ("the city of the mentor of Cy Moss's rival?", "Nice"),
        ("Ada Pike's rival's rival's mentor's city?", "Nice"),
        ("Who is starring in Red Sky?", "Gus_Roe"),
        ("Which film has Ada Pike as director?", "Red_Sky"),
    ],
)
async def test_kbqa_uniform_scorer_selects_path_by_alignment(start_kbqa, question, answer):
    ask_question = await start_kbqa(create_uniform_scorer())
    assert get_answers(await ask_question(question)) == [answer]


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("Who is the father of Ada Pike?", "Ian_Pike"),
        ("Who is Ada Pike the father of?", "Jo_Pike"),
        ("What is the father_of of Ada Pike?", "Jo_Pike"),
        ("Who was taught by Ada Pike?", "Kit_Orr"),
        ("Who was Ada Pike taught by?", "Lu_Nash"),
    ],
)
async def test_kbqa_relation_ending_in_preposition_follows_sentence_direction(start_kbqa, question, answer):
    extra_triples = """Ian_Pike father_of Ada_Pike
        Ada_Pike father_of Jo_Pike
        Kit_Orr taught_by Ada_Pike
        Ada_Pike taught_by Lu_Nash"""
    assert get_answers(
        await (await start_kbqa(create_uniform_scorer(), extra_triples=extra_triples))(question)
    ) == [answer]


@pytest.mark.parametrize(
    "question", ['What is the city of the mentor "Bo Lund"?', "Show me the city of Bo Lund."]
)
async def test_kbqa_type_noun_or_request_prefix_adds_no_step(start_kbqa, question):
    assert get_answers(
        await (await start_kbqa(create_uniform_scorer(), extra_triples="Lima show Carnival"))(question)
    ) == ["Lima"]


@pytest.mark.parametrize(("relation", "city"), [("mentor", "Lima"), ("rival", "Graz")])
async def test_kbqa_ambiguous_word_is_resolved_by_scorer_without_leaking_question(start_kbqa, relation, city):
    scorer = create_path_scorer(f"X > {relation} > city")
    assert get_answers(await (await start_kbqa(scorer))("What is Ada Pike's guru's city?")) == [city]
    assert not any("guru" in turn.text for prompt, _ in scorer.calls for turn in prompt)
    assert len(set(scorer.calls)) == len(scorer.calls)


async def test_kbqa_sibling_nodes_are_scored_concurrently(start_kbqa):
    scorer = create_path_scorer("X > mentor > city")
    scorer.delay = 0.02
    selection = await (await start_kbqa(scorer))("What is Ada Pike's guru's city?")
    assert selection.rounds < selection.usage.requests


async def test_kbqa_entities_with_same_name_are_disambiguated_by_relation(start_kbqa):
    label = "<http://www.w3.org/2000/01/rdf-schema#label>"
    extra_triples = (
        f'm.0a {label} "Mercury"\nm.0b {label} "Mercury"\nm.0a orbit Sun\nm.0a moons 0\nm.0b symbol Hg'
    )
    ask_question = await start_kbqa(
        create_path_scorer("X > symbol", "X > orbit"), extra_triples=extra_triples
    )
    assert get_answers(await ask_question("What is the symbol of Mercury?")) == ["Hg"]
    assert get_answers(await ask_question("What is the orbit of Mercury?")) == ["Sun"]


@pytest.mark.parametrize(
    "question", ["What is the capital of Peru?", "Tell me a joke about Ada Pike.", "", "?"]
)
async def test_kbqa_unrelated_question_returns_no_evidence(start_kbqa, question):
    selection = await (await start_kbqa(create_path_scorer()))(question)
    assert (selection.evidence, selection.trace.messages) == ([], ["retrieve: no evidence found"])


@pytest.mark.parametrize(("answer", "expected"), [("Lima", "Nice"), ("Graz", "Bath")])
async def test_kbqa_solved_question_defines_word_for_paraphrases(start_kbqa, answer, expected):
    ask_question = await start_kbqa(
        create_uniform_scorer(), solved=[("What is Ada Pike's guru's city?", answer)]
    )
    assert get_answers(await ask_question("the city of the guru of Ed Wren?")) == [expected]


async def test_kbqa_solved_question_adds_implicit_step(start_kbqa):
    solved = [("And Ada Pike's rival?", "Graz")]
    assert get_answers(await (await start_kbqa(create_uniform_scorer()))("And Ed Wren's mentor?")) == [
        "Fay_Holt"
    ]
    assert get_answers(
        await (await start_kbqa(create_uniform_scorer(), solved=solved))("And Ed Wren's mentor?")
    ) == ["Nice"]


@pytest.mark.parametrize(("relation", "city"), [("mentor", "Lima"), ("rival", "Graz")])
async def test_kbqa_scorer_without_prompt_logprobs_uses_rollouts(start_kbqa, relation, city):
    def generate_reply(prompt, _):
        text = prompt[-1].text
        if "Yes or No" in text:
            return "Yes." if f"Steps: X > {relation} > city\n" in text else "No."
        return next((line[0] for line in text.splitlines() if line[1:] in (f". {relation}", ". city")), "A")

    selection = await (await start_kbqa(ScriptedModel(generate_reply)))("What is Ada Pike's guru's city?")
    assert (get_answers(selection), selection.trace.messages) == ([city], [])


async def test_kbqa_constant_reward_makes_no_model_call(start_kbqa):
    selection = await (await start_kbqa(create_path_scorer(), reward="constant"))(
        "What is Ada Pike's mentor's city?"
    )
    assert (len(get_answers(selection)), selection.usage.requests) == (1, 0)


async def test_kbqa_zero_wording_weight_breaks_ties_by_seed_and_question(start_kbqa):
    weighted, unweighted = [
        await start_kbqa(create_path_scorer(), reward="constant", paths=2, wording_weight=weight)
        for weight in (20, 0)
    ]
    questions = [f"What is Ada Pike's guru's city{'.' * n}?" for n in range(8)]

    async def collect_answers(ask_question):
        return [get_answers(await ask_question(question))[0] for question in questions]

    assert len(set(await collect_answers(weighted))) == 1
    assert len(set(first_answers := await collect_answers(unweighted))) > 1
    assert await collect_answers(unweighted) == first_answers


async def test_kbqa_phrases_are_encoded_once_until_caches_are_cleared(start_kbqa, monkeypatch):
    ask_question = await start_kbqa(create_uniform_scorer())
    encoded = []
    services = ask_question.runtime.services

    async def encode(problems, encode=services.encode):
        encoded.extend(problem.question for problem in problems)
        return await encode(problems)

    monkeypatch.setattr(services, "encode", encode)
    for _ in range(2):
        await ask_question("What is Ada Pike's city?")
    assert encoded.count("mentor") == 1
    await ask_question.runtime.clear_caches()
    await ask_question("What is Ada Pike's city?")
    assert encoded.count("mentor") == 2


async def test_kbqa_deadline_returns_best_result_and_cancels_calls(start_kbqa):
    ask_question = await start_kbqa(scorer := create_path_scorer("X > mentor > city"))
    await ask_question("What is Ada Pike's mentor's city?")
    scorer.delay = 600
    selection = await ask_question("What is Ada Pike's mentor's city?", deadline_ms=3000)
    assert (get_answers(selection), selection.trace.messages) == (
        ["Lima"],
        ["kbqa: deadline reached, used the best so far"],
    )
    assert not [task for task in asyncio.all_tasks() if "_likelihood" in repr(task)]


async def test_kbqa_scorer_unavailable_falls_back_to_alignment(start_kbqa):
    def raise_unavailable(*_):
        raise ModelUnavailable("the scorer is down")

    ask_question = await start_kbqa(ScriptedModel(raise_unavailable, raise_unavailable))
    selection = await ask_question("What is Ada Pike's mentor's city?")
    assert get_answers(selection) == ["Lima"]
    assert selection.trace.messages == ["kbqa: the scorer is down, used the best so far"]
    assert not (await ask_question("Tell me a joke about Ada Pike.")).evidence


async def test_kbqa_many_results_reports_count_and_bounds_text(start_kbqa):
    ask_question = await start_kbqa(
        create_path_scorer("X > staff"), extra_triples="\n".join(f"Acme staff worker_{n}" for n in range(300))
    )
    [item] = (await ask_question("Who is the staff of Acme?")).evidence
    assert "\nResults (300): " in item.text
    assert len(item.answers) == 50
    assert len(item.text) < 2000


@pytest.mark.model
async def test_kbqa_real_models_resolve_paraphrases(start_kbqa):
    settings = Settings(embedded_model="HuggingFaceTB/SmolVLM-500M-Instruct")
    model = EmbeddedModel(settings)
    await model.warm_up()
    ask_question = await start_kbqa(model, encoder=TransformerEncoder(settings.encoder))
    await ask_question.runtime.warm_up(models=False, load_image_tower=False)
    try:
        assert get_answers(await ask_question("In which town does Ada Pike's teacher live?")) == ["Lima"]
        assert get_answers(await ask_question("What is the town of the opponent of Red Sky's director?")) == [
            "Graz"
        ]
        assert get_answers(await ask_question("How do I pronounce Ada Pike?")) == []
    finally:
        await model.aclose()


async def test_kbqa_case_variants_give_their_own_answers(start_kbqa):
    ask_question = await start_kbqa(
        create_uniform_scorer(), extra_triples="CO state gas\nCo state solid\nFe state metallic"
    )
    for name, expected in {"CO": "gas", "Co": "solid", "fe": "metallic"}.items():
        assert get_answers(await ask_question(f"What is the state of {name}?")) == [expected]


async def test_kbqa_second_entity_adds_the_triples_that_select_a_result(start_kbqa):
    films = "".join(f"Al_Reed film Film_{n}\n" for n in range(3))
    ask_question = await start_kbqa(
        create_path_scorer("X > film"), extra_triples=films + "Film_1 cast Gus_Roe"
    )
    [item] = (await ask_question("Which film of Al Reed has Gus Roe?")).evidence
    assert {"Triple: Al_Reed | film | Film_1", "Triple: Film_1 | cast | Gus_Roe"} <= set(
        item.text.splitlines()
    )


async def test_kbqa_solved_question_is_explained_again_after_the_graph_changes(start_kbqa, sql):
    ask_question = await start_kbqa(create_uniform_scorer(), solved=[("And Ada Pike's rival?", "Linz")])
    assert get_answers(await ask_question("And Ed Wren's mentor?")) == ["Fay_Holt"]
    sql("UPDATE treeshot.triples SET object = 'Linz' WHERE object = 'Graz'")
    assert get_answers(await ask_question("And Ed Wren's mentor?")) == ["Nice"]
