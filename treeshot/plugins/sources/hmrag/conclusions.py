"""Summarise the votes for the target model, which receives every answer if the sources disagree."""

from collections.abc import Sequence

from treeshot.evidence import Evidence
from treeshot.plugins.sources.hmrag.decision import Decision
from treeshot.plugins.sources.hmrag.decomposition import MAX_DECOMPOSABLE_CHARACTERS
from treeshot.prompts.question_parser import ParsedQuestion
from treeshot.text import segmentation
from treeshot.text.answer_matching import ANSWER_PREFIX


def summarise_chain(ask: ParsedQuestion, decisions: Sequence[Decision]) -> Evidence:
    """Return the conclusion of dependent `decisions`, the last of which answers the original question.

    Intermediate answers are included only if disputed, because a small target model would repeat them.
    """
    *earlier_decisions, last_decision = decisions
    lines = [
        _format_decision(decision.question, decision)
        for decision in earlier_decisions
        if not decision.has_consensus
    ]
    lines.append(_format_decision(ask.problem.question, last_decision))
    if last_decision.has_consensus:
        lines.append(f"{ANSWER_PREFIX} {_append_period(_prefix_label(ask, last_decision.answers[0]))}")
    return Evidence("hmrag", "\n".join(lines), answers=last_decision.answers)


def summarise_parts(decisions: Sequence[Decision]) -> Evidence:
    """Return the answers of independent `decisions`, which the target model combines."""
    text = "\n".join(_format_decision(decision.question, decision) for decision in decisions)
    return Evidence("hmrag", text, answers=("; ".join(decision.answers[0] for decision in decisions),))


def _format_decision(question: str, decision: Decision) -> str:
    sentences = segmentation.split_sentences(question[-MAX_DECOMPOSABLE_CHARACTERS:])
    question_text = " ".join(sentence for sentence in sentences if sentence[-1] in "?？") or "".join(
        sentences[-1:]
    )
    if decision.has_consensus:
        return f"{question_text} {_append_period(decision.answers[0])}"
    attributed_answers = (
        f"{result.answer} ({name})" for name, result in decision.source_results.items() if result.answer
    )
    return f"{question_text} The sources differ: {' or '.join(attributed_answers)}."


def _prefix_label(ask: ParsedQuestion, answer: str) -> str:
    choices = ask.problem.choices
    return (
        ask.layout.format_choice(choices.index(answer), answer)
        if answer in choices and ask.layout.labels
        else answer
    )


def _append_period(answer: str) -> str:
    return f"{answer.removesuffix('.')}."
