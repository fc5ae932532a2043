"""Queries, hits and scripted replies for reranker tests."""

import math
from collections import Counter
from dataclasses import replace

from tests.support.fakes import make_example, make_hit
from treeshot.models.contract import Token
from treeshot.models.usage_tracking import UsageTrackingModel
from treeshot.plugins.contract import Query
from treeshot.plugins.services import Services
from treeshot.prompts.question_parser import build_question
from treeshot.ranking.calibration import Calibration
from treeshot.settings import Settings

CHOICES = ("cat", "dog", "owl")

UNCALIBRATED = Calibration()


def make_neighbours(labels, choices=CHOICES, reasoning=""):
    """Return hits that have the query's question. Each one's hint contains its index."""
    hits = []
    for index, label in enumerate(labels):
        example = make_example(f"e{index}", (index, 0, 0), label, "Which animal?", choices, reasoning)
        example = replace(example, problem=replace(example.problem, hint=f"Do you know animal {index}?"))
        hits.append(make_hit(example, 0.9 - index / 1000, labels.count(label) / len(labels)))
    return hits


def make_query(model, choices=CHOICES, calibration=UNCALIBRATED, services=None, **overrides):
    """Return a query. Trials are enabled only if `services` is passed, because their state is stored there."""
    parsed_question = build_question(
        make_example("q", "blue", question="Which animal?", choices=choices).problem
    )
    meter = UsageTrackingModel(model)
    settings = Settings(**{"mcts": {"trials": bool(services)}} | overrides)
    query_fields = {
        "neighbours": None,
        "services": services or make_services(),
        "deadline": math.inf,
        "stage": None,
        "state": None,
    }
    return Query(parsed_question, "default", settings, calibration, "reasoned", meter, meter, **query_fields)


def make_services():
    return Services(Settings(), None, None)


def reply_with_majority_shot(prompt, _sampling):
    shot_answers = [turn.text for turn in prompt if turn.role == "assistant"]
    return Counter(shot_answers).most_common(1)[0][0] if shot_answers else "owl"


def get_answers(hits):
    return [hit.example.answer for hit in hits]


def make_token(text, **probabilities):
    top = {word.replace("_", " "): math.log(probability) for word, probability in probabilities.items()}
    return Token(text, top.get(text, 0), top)
