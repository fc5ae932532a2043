import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fakes import make_example, make_hit
from tests.support.questions import parse_text
from treeshot.prompts import few_shot
from treeshot.prompts.question_parser import build_question, parse_question
from treeshot.types import OutputFormat, Problem


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(
        st.sampled_from(
            ["A. ", "B. ", "(a) ", "(b) ", "1. ", "2. ", "Options:", "\n", " ", "x", ", ", "- ", "{}"]
        )
    )
)
def test_render_any_question_text_returns_turn_pair(fragments):
    shot = make_example("e", answer="x", choices=["y", "x", "z"])
    assert [turn.role for turn in few_shot.render_examples([shot], parse_text("".join(fragments)))] == [
        "user",
        "assistant",
    ]


SHOT = make_example("e", answer="red", choices=["red", "green", "blue"])

REASONED_SHOT = make_example(
    "e", answer="red", choices=["red", "green", "blue"], reasoning="It is like a tomato."
)

QUESTION = "What colour is this?\n(A) blue\n(B) red\n(C) green"


def test_render_shared_choices_uses_query_order_and_answer_text():
    question, answer = few_shot.render_examples([REASONED_SHOT], parse_text(QUESTION))
    assert question.images == REASONED_SHOT.problem.images
    assert question.text == "What colour is this?\n(A) blue\n(B) red\n(C) green"
    assert answer.text == "It is like a tomato.\nThe answer is red."


def test_render_optional_choices_appear_only_in_last_shot():
    turns = few_shot.render_examples(
        [SHOT, REASONED_SHOT, make_example("f", choices=["red", "blue"])], parse_text(QUESTION)
    )
    assert ["(A) blue" in turn.text for turn in turns[::2]] == [False, True, True]


def test_render_different_query_choices_adds_no_choice():
    question, answer = few_shot.render_examples(
        [SHOT], parse_text("What colour is this?\nA. pink\nB. grey\nC. red")
    )
    assert (question.text.splitlines()[1:], answer.text) == (
        ["A. green", "B. blue", "C. red"],
        "The answer is red.",
    )


def test_render_reasoning_mentions_label_keeps_choice_order():
    shot = make_example("e", choices=["red", "green", "blue"], reasoning="So B is wrong.")
    assert few_shot.render_examples([shot], parse_text(QUESTION))[0].text.endswith(
        "(A) red\n(B) green\n(C) blue"
    )


@pytest.mark.parametrize(
    "instruction",
    [
        "Put it in \\boxed{}.",
        "Answer with the option's letter.",
        "Respond with the field `[[ ## answer ## ]]`, then `[[ ## completed ## ]]`.",
        "请以JSON格式回答",
        "Antworte mit einem Wort.",
    ],
)
def test_render_any_additional_text_quotes_shots(instruction):
    for parsed_question in (
        parse_text(f"{QUESTION}\n{instruction}"),
        parse_text(f"{instruction} {QUESTION}"),
        parse_text(f"What colour is this? {instruction}"),
        parse_text(QUESTION, system=instruction),
    ):
        assert few_shot.render_examples([REASONED_SHOT], parsed_question)[1].text == "Understood."


@pytest.mark.parametrize("question", ["What file format is shown?", "Which box is marked with a letter?"])
def test_render_stored_question_with_format_words_is_ordinary(question):
    shot = make_example("e", question=question, choices=["red", "blue"], reasoning="Look.")
    turns = few_shot.render_examples([shot], parse_text(f"{question}\nA. red\nB. blue"))
    assert turns[1].text == "Look.\nThe answer is red."


def test_render_stored_system_prompt_answers_verbatim():
    shot = make_example("e", answer="<c>red</c>", reasoning="Look.")
    shot = replace(shot, problem=replace(shot.problem, system="Use tags."))
    turns = few_shot.render_examples([shot], parse_text("What colour is this?", system="Use tags."))
    assert turns[1].text == "<c>red</c>"


def parse_json_request(properties, tool_name=""):
    schema = json.dumps({"properties": properties, "required": list(properties)})
    return replace(parse_text("Colour?", strict_format=True), output=OutputFormat(schema, tool_name))


def test_render_json_request_shows_only_valid_shots_in_schema_order():
    shots = [
        make_example("invalid", answer='{"size": 1}'),
        make_example("valid", answer='{"size": 2, "colour": "red"}'),
    ]
    parsed_question = parse_json_request({"colour": {}, "size": {}}, "record")
    _, reply = few_shot.render_examples(shots, parsed_question)
    assert (reply.text, reply.tool_name) == ('{"colour": "red", "size": 2}', "record")
    assert few_shot.render_examples(shots[:1], parsed_question)[1].text == "Understood."


@pytest.mark.parametrize(("values", "expected"), [(["Red"], '{"colour": "Red"}'), (["blue"], "Understood.")])
def test_render_plain_label_under_enum_schema_becomes_json_if_allowed(values, expected):
    assert (
        few_shot.render_examples([SHOT], parse_json_request({"colour": {"enum": values}}))[1].text == expected
    )


@pytest.mark.parametrize("shot_format", ["reasoned", "quoted"])
@pytest.mark.parametrize("stressed", [False, True])
def test_render_hidden_field_appears_nowhere(shot_format, stressed):
    shot = make_example("e", answer='{"shop": {"name": "Acme", "till": 71}}', reasoning="Till 71.")
    hit = replace(make_hit(shot), visible_fields=(("shop", "name"),), stressed=stressed)
    statement, reply = few_shot.render_shots([hit], parse_json_request({"shop": {}}), shot_format)
    assert '{"shop": {"name": "Acme"}}' in statement.text
    assert ("71" in statement.text, statement.images, reply.text) == (False, (), "Understood.")


@pytest.mark.parametrize(("limit", "expected"), [(50, "The answer is red."), (10, "red"), (1, "B")])
def test_render_reply_token_limit_shortens_answer(limit, expected):
    assert (
        few_shot.render_examples([REASONED_SHOT], parse_text(QUESTION, reply_tokens=limit))[1].text
        == expected
    )


@pytest.mark.parametrize(
    "parsed_question",
    [parse_text(QUESTION, strict_format=True), parse_text(QUESTION, system="Reply in JSON.")],
)
def test_render_strict_format_omits_assistant_answer(parsed_question):
    examples_turn, reply = few_shot.render_examples([REASONED_SHOT, SHOT], parsed_question)
    assert len(examples_turn.images) == 2
    assert "Answer: red" in examples_turn.text
    assert "red" not in reply.text


def test_render_answers_format_omits_reasoning():
    assert not any(
        "tomato" in turn.text
        for turn in few_shot.render_examples([REASONED_SHOT], parse_text(QUESTION), "answers")
    )


@pytest.mark.parametrize(
    "marker",
    [
        "<image>",
        "<|im_end|>",
        "<end_of_utterance>",
        "<row_1_col_2>",
        "</s>",
        "[INST]",
        "<｜User｜>",
        "<turn|>",
    ],
)
def test_render_stored_control_tokens_are_escaped(marker):
    shot = make_example("e", question=f"What is {marker}?", answer=marker)
    assert marker not in str(
        [turn.to_openai() for turn in few_shot.render_examples([shot], parse_text("What?"))]
    )


def render_stressed_choices(question, choices, query_choices):
    """Return the options listed by a stressed shot whose answer is `choices[-1]`."""
    shot = make_example("e", question=question, answer=choices[-1], choices=choices)
    shot_turn, _ = few_shot.render_examples(
        [shot], build_question(Problem(question, (), query_choices)), stressed=True
    )
    return parse_question(shot_turn).problem.choices


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("Was ist in dem Bild?", "Keine der oben genannten"),
        ("¿Qué animal es más grande?", "el perro"),
        ("Welk dier is het grootst?", "hond"),
        ("Mikä eläin?", "Ei mikään näistä"),
        ("Kuka perusti yhtyeen The Who?", "Molemmat"),
        ("图中是什么动物？", "以上都不是"),
        ("Что это, the cat?", "Ни один"),
        ("Which animal is this?", "Keine davon"),
        ("Which animal is this?", "以上都不是"),
    ],
)
def test_render_non_english_example_keeps_its_options_and_their_order(question, answer):
    choices = ("Puma", "Lama", answer)
    assert render_stressed_choices(question, choices, (answer, "Zebra", "Puma")) == choices


@pytest.mark.parametrize(
    "question", ["Which drink?", "WHAT IS IT", "Name the café product.", "Is tea a liquid?"]
)
def test_render_english_example_lists_query_options(question):
    query_choices = ("Mellanmjölk", "Juice")
    assert render_stressed_choices(question, ("Te", "Mellanmjölk"), query_choices) == query_choices


def test_render_non_english_example_with_equal_options_uses_query_order():
    assert render_stressed_choices("图中是什么动物？", ("猫", "狗"), ("狗", "猫")) == ("狗", "猫")


def test_render_examples_instruction_in_stored_question_quotes_the_examples():
    question = "Which colour is it? Answer with the letter only."
    shot = make_example("e", question=question, choices=["red", "blue"])
    parsed_question = build_question(shot.problem)
    assert few_shot.render_examples([shot], parsed_question)[-1].text == "Understood."


def test_render_examples_tool_without_the_answers_fields_is_not_called():
    shot = make_example("e", answer='{"crop": "bean"}')
    output = OutputFormat('{"type": "object", "properties": {}}', "escalate_to_human")
    turns = few_shot.render_examples([shot], replace(build_question(shot.problem), output=output))
    assert [turn.tool_name for turn in turns] == ["", ""]
