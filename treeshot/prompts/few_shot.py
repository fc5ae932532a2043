"""Render examples as few-shot turns. The search scores the same turns that the proxy forwards."""

import re
from collections.abc import Sequence
from dataclasses import replace

from treeshot.prompts.question_parser import ParsedQuestion
from treeshot.prompts.reply_format import ReplyFormat, detect_reply_format
from treeshot.prompts.structured_answers import format_json_reply, merge_visible_fields
from treeshot.settings.selection import ShotFormat
from treeshot.text.answer_matching import ANSWER_PREFIX, normalise_answer
from treeshot.text.json_answers import flatten_fields, format_json_answer, parse_json_answer
from treeshot.text.language import has_non_latin_words, is_english
from treeshot.text.schema_validation import list_properties
from treeshot.types import Example, Hit, Prompt, Turn

_POSITIONAL_REFERENCE = re.compile(
    r"\b[B-E]\b|\bA\b(?! [a-z])|\bA (?:is|and|or)\b"
    r"|(?i:\b(?:of the above|(?:first|second|third|last) (?:option|choice))\b)"
)
_COMPARISON = re.compile(r"(?i)\b(?:most|least|more|less|not|except|select|\w+est|(?:is|are) \w+er)\b")
_CATCH_ALL = re.compile(r"(?i)(?:none|neither|both|all|other|something else)\b")
# German, Dutch, Scandinavian and Romance languages, for non-English choices of an English question.
_FOREIGN_CATCH_ALL = re.compile(
    r"(?i)(?:kein(?:e[rsmn]?|s)?|nichts|weder|beides?|alles?|ander(?:e[rs]?|s)?|sonstige[rs]?|geen|inge[nt]|inga"
    r"|båda|begge|alla|anna[nt]|aucune?|tous|toutes|les deux|autres?|ning[uú]n[oa]?|amb[oa]s|tod[oa]s"
    r"|ou?tr[oa]s?|nenhuma?|nessun[oa]?|entramb[ie]|tutt[ie]|altr[oaie])\b"
)
_STRESS_QUESTION = "The next picture is most like these examples. What is its likely answer?"
_PREDICTION_QUESTION = "What is the likely answer for the next picture, judging by similar solved examples?"
_FIELDS_STATEMENT = (
    "Solved examples that match my picture have these values:\n{}\nRead any other field from the picture."
)
_ACKNOWLEDGEMENT = Turn("assistant", ("Understood.",))


def render_shots(
    hits: Sequence[Hit], parsed_question: ParsedQuestion, shot_format: ShotFormat
) -> tuple[Turn, ...]:
    """Return the turns for the `hits` that a reranker selected. Only their visible fields are shown."""
    hits = [hit for hit in hits if hit.visible_fields != ()]
    if not hits:
        return ()
    stressed = all(hit.stressed for hit in hits)
    examples = [hit.example for hit in hits if hit.visible_fields is None]
    if not examples or (stressed and parse_json_answer(examples[0].answer)):
        return _render_fields(hits, parsed_question, shot_format, stressed)
    stressed = stressed and _allows_stress(examples, parsed_question, shot_format)
    turns = render_examples(examples, parsed_question, shot_format, stressed=stressed)
    if stressed:
        answer = examples[0].answer
        reply = _build_json_turn(answer, parsed_question) or Turn("assistant", (_format_answer(answer),))
        turns += (Turn("user", (_STRESS_QUESTION,)), reply)
    return turns


def needs_stress(
    examples: Sequence[Example], parsed_question: ParsedQuestion, shot_format: ShotFormat
) -> bool:
    """Return whether the answer of `examples` shares a word with another choice, and may be stressed.

    A small model confuses such choices even if every shot has the same answer.
    """
    if not examples:
        return False
    answer = normalise_answer(examples[0].answer)
    choices = set(map(normalise_answer, parsed_question.problem.choices))
    answer_words = set(answer.split())
    has_similar_choice = answer in choices and any(
        answer_words & set(other_choice.split()) for other_choice in choices - {answer}
    )
    return has_similar_choice and _allows_stress(examples, parsed_question, shot_format)


def _allows_stress(
    examples: Sequence[Example], parsed_question: ParsedQuestion, shot_format: ShotFormat
) -> bool:
    has_known_format = detect_reply_format(parsed_question, examples) in (
        ReplyFormat.UNSPECIFIED,
        ReplyFormat.NO_REASONING,
    ) or bool(_build_json_turn(examples[0].answer, parsed_question))
    return shot_format != "quoted" and has_known_format and bool(parsed_question.problem.images)


def render_examples(
    examples: Sequence[Example],
    parsed_question: ParsedQuestion,
    shot_format: ShotFormat = "reasoned",
    *,
    stressed: bool = False,
) -> tuple[Turn, ...]:
    """Return user and assistant turns for `examples`, to insert between the system prompt and the conversation."""
    if not examples:
        return ()
    reply_format = detect_reply_format(parsed_question, examples)
    if shot_format == "quoted" or reply_format is ReplyFormat.UNKNOWN:
        return _render_quoted_examples(examples, parsed_question, shot_format != "answers")
    if reply_format is ReplyFormat.JSON:
        return _render_json_examples(examples, parsed_question, shot_format == "reasoned")
    if any(parse_json_answer(example.answer) for example in examples):
        reply_format = ReplyFormat.ANSWER_ONLY
    turns = []
    for example in examples:
        choices = _align_choices(example, parsed_question.problem.choices)
        # Repeating the choices biases a small model towards wrong ones. With choices in the last shot only, it
        # imitates the shots' answer format; with choices in no shot, it follows the query and outputs a label.
        include_choices = reply_format is ReplyFormat.LABEL or example is examples[-1]
        if stressed and _can_use_query_choices(
            example, parsed_question
        ):  # each shot then rejects the query's distractors
            choices = parsed_question.problem.choices
            include_choices = True
        question = _format_question(
            example, parsed_question, choices if include_choices or _needs_options(example) else ()
        )
        answer = example.answer
        reasoning = example.reasoning if shot_format == "reasoned" else ""
        if reasoning and reply_format is not ReplyFormat.UNSPECIFIED:
            question = f"{question}\nWorked solution: {reasoning}"
            reasoning = ""
        if reply_format is ReplyFormat.LABEL:
            answer = dict(
                zip(map(normalise_answer, choices), parsed_question.layout.labels, strict=False)
            ).get(normalise_answer(answer), answer)
        elif reasoning or (parsed_question.problem.choices and reply_format is not ReplyFormat.ANSWER_ONLY):
            # The label is omitted, because a small model that outputs it first defaults to its most frequent label.
            answer = f"{reasoning}\n{_format_answer(answer)}".strip()
        turns += [Turn("user", (*example.problem.images, question)), Turn("assistant", (answer,))]
    return tuple(turns)


def build_mutual_prompt(
    example: Example, parsed_question: ParsedQuestion, reply: str
) -> tuple[Prompt, ParsedQuestion]:
    """Return the mutual reward's prompt and question: the query and `reply` are the shot for `example`."""
    problem = replace(example.problem, choices=_align_choices(example, parsed_question.problem.choices))
    example_question = replace(
        parsed_question,
        turn=Turn("user", (*problem.images, parsed_question.layout.format_problem(problem))),
        problem=problem,
    )
    return example_question.build_prompt(
        [parsed_question.turn, Turn("assistant", (reply,))]
    ), example_question


def _render_fields(
    hits: Sequence[Hit], parsed_question: ParsedQuestion, shot_format: ShotFormat, stressed: bool
) -> tuple[Turn, ...]:
    """Return a text-only exchange with the visible fields of `hits`, merged if they are `stressed`.

    Images and reasoning are omitted, because they contain the hidden fields.
    """
    groups = [hits] if stressed else [[hit] for hit in hits]
    objects = [merge_visible_fields(group) for group in groups]
    answers = list(dict.fromkeys(map(format_json_answer, objects)))
    # A shot that omitted an optional field would teach the model to omit it too.
    is_complete = stressed and all(
        flatten_fields(parse_json_answer(hit.example.answer) or {}).keys()
        <= flatten_fields(objects[0]).keys()
        for hit in hits
    )
    if is_complete and shot_format != "quoted" and (reply := _build_json_turn(answers[0], parsed_question)):
        return Turn("user", (_PREDICTION_QUESTION,)), reply
    return Turn("user", (_FIELDS_STATEMENT.format("\n".join(answers)),)), _ACKNOWLEDGEMENT


def _render_json_examples(
    examples: Sequence[Example], parsed_question: ParsedQuestion, include_reasoning: bool
) -> tuple[Turn, ...]:
    """Return a shot for each example that satisfies the request's schema. If none does, quote them."""
    turns: list[Turn] = []
    for example in examples:
        if reply := _build_json_turn(example.answer, parsed_question):
            question = _format_question(
                example, parsed_question, _align_choices(example, parsed_question.problem.choices)
            )
            if example.reasoning and include_reasoning:
                question = f"{question}\nWorked solution: {example.reasoning}"
            turns += [Turn("user", (*example.problem.images, question)), reply]
    return tuple(turns) or _render_quoted_examples(examples, parsed_question, include_reasoning)


def _build_json_turn(answer: str, parsed_question: ParsedQuestion) -> Turn | None:
    """Return `answer` in the request's structured format, or None if it has none or `answer` violates it."""
    output = parsed_question.output
    if not output or not (reply := format_json_reply(answer, output.schema)):
        return None
    # A schema accepts undeclared fields by default, so an unrelated tool would accept any answer.
    if output.tool_name and not set(parse_json_answer(reply) or ()) <= set(list_properties(output.schema)):
        return None
    return Turn("assistant", (reply,), output.tool_name)


def _render_quoted_examples(
    examples: Sequence[Example], parsed_question: ParsedQuestion, include_reasoning: bool
) -> tuple[Turn, ...]:
    """Return one user turn with all `examples`, and an acknowledgement so that roles still alternate."""
    turn = Turn(
        "user", ("Here are solved examples for reference. Keep to the reply format that you are asked for.",)
    )
    parts = list(turn.parts)
    for number, example in enumerate(examples, 1):
        question = _format_question(
            example, parsed_question, _align_choices(example, parsed_question.problem.choices)
        )
        answer = example.answer
        reasoning = f"\nReasoning: {example.reasoning}" if example.reasoning and include_reasoning else ""
        parts += [f"Example {number}:", *example.problem.images, f"{question}{reasoning}\nAnswer: {answer}"]
    return Turn("user", tuple(parts)), _ACKNOWLEDGEMENT


def _format_answer(answer: str) -> str:
    return f"{ANSWER_PREFIX} {answer.removesuffix('.')}."


def _format_question(example: Example, parsed_question: ParsedQuestion, choices: tuple[str, ...]) -> str:
    """Format `example` in the query's layout, omitting the trailing instruction, which its answer may violate."""
    return replace(parsed_question.layout, suffix="").format_problem(
        replace(example.problem, choices=choices)
    )


def _align_choices(example: Example, query_choices: tuple[str, ...]) -> tuple[str, ...]:
    """Return the example's choices, with those shared with `query_choices` moved to the same indices."""
    example_choices = example.problem.choices
    normalised_choices = [normalise_answer(choice) for choice in query_choices]
    if not example_choices:
        return query_choices if normalise_answer(example.answer) in normalised_choices else ()
    if any(_POSITIONAL_REFERENCE.search(text) for text in (example.reasoning, *example_choices)):
        return example_choices
    if not query_choices:
        return example_choices if _needs_options(example) else ()
    if not _can_verify_options(example, query_choices):
        return example_choices
    remaining_choices = list(example_choices)
    choices_by_index: dict[int, str] = {}
    for index, key in enumerate(normalised_choices[: len(example_choices)]):
        if match := next((choice for choice in remaining_choices if normalise_answer(choice) == key), None):
            choices_by_index[index] = match
            remaining_choices.remove(match)
    return tuple(
        choices_by_index[index] if index in choices_by_index else remaining_choices.pop(0)
        for index in range(len(example_choices))
    )


def _can_use_query_choices(example: Example, parsed_question: ParsedQuestion) -> bool:
    """Return whether `example` remains correct when its choices are replaced by the query's."""
    correct_choices = set(map(normalise_answer, parsed_question.problem.choices)) & set(
        map(normalise_answer, example.answers)
    )
    return (
        correct_choices == {normalise_answer(example.answer)}
        and _can_verify_options(example, parsed_question.problem.choices)
        and not (
            _needs_options(example)
            or _COMPARISON.search(example.problem.question)
            or _CATCH_ALL.match(example.answer)
            or _POSITIONAL_REFERENCE.search(example.answer)
        )
    )


def _can_verify_options(example: Example, query_choices: Sequence[str]) -> bool:
    """Return whether this module's patterns can detect an answer that `query_choices` would make false.

    They match English only, so an example in any other or an unknown language keeps its options and their order.
    """
    choices = example.problem.choices
    if not choices or set(map(normalise_answer, choices)) == set(map(normalise_answer, query_choices)):
        return True
    return is_english(example.problem.question) and not (
        has_non_latin_words(example.answer) or _FOREIGN_CATCH_ALL.match(example.answer)
    )


def _needs_options(example: Example) -> bool:
    return bool(
        example.reasoning or re.search(r"(?i)\b(?:these|following|options?)\b", example.problem.question)
    )
