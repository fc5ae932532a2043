"""Grade a reply against a query's answers."""

from treeshot.prompts.question_parser import ParsedQuestion
from treeshot.text import answer_matching
from treeshot.text.json_answers import parse_json_answer
from treeshot.types import Example


def score_response(reply: str, query: Example, question: ParsedQuestion | None = None) -> float:
    """Score `reply`. `question` is the replayed request's, whose choices may have other labels or order.

    Distinct answers to a text-only `query` are alternatives, not annotator votes.
    """
    problem = query.problem
    if question:
        choices = question.problem.choices
        answers = set(map(answer_matching.normalise_answer, query.answers))
        correct_choices = [choice for choice in choices if choice in query.answers] or [
            choice for choice in choices if answer_matching.normalise_answer(choice) in answers
        ]
        if correct_choices:
            return answer_matching.score_reply(reply, correct_choices, choices, labels=question.layout.labels)
    if not problem.images and len(set(query.answers)) == len(query.answers):
        return max(
            answer_matching.score_reply(reply, [answer], problem.choices, problem.stem)
            for answer in query.answers
        )
    return answer_matching.score_reply(reply, query.answers, problem.choices, problem.stem)


def score_fields(reply: str, query: Example) -> dict[str, float]:
    """Return 1 or 0 by dotted field name, for the query's closest JSON answer. Empty if it has none."""
    matches = (
        answer_matching.match_fields(reply, expected)
        for answer in query.answers
        if (expected := parse_json_answer(answer))
    )
    best_match = max(matches, key=lambda match: sum(match.values()) / len(match), default={})
    return {".".join(path): float(is_correct) for path, is_correct in best_match.items()}
