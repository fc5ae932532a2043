"""Measure how well each voting threshold separates agreeing answers from conflicting ones.

    python benchmarks/hmrag_threshold.py facts --work DIR [--limit 24]

The model answers questions about the tuning facts, with and without the brevity instruction, from each
statement of a fact and from a conflicting fact. Two replies agree if they name the same object; a reply that
omits the object of its evidence is excluded. Conflicting names share no words, so `NEAR_MISSES` is scored
too.
"""

import asyncio
import random
from itertools import combinations

from hmrag import BREVITY_INSTRUCTION, TUNING_SEED, build_parser, create_runtime
from hmrag_facts import generate_dataset

from treeshot.evidence import Evidence, prepend_evidence
from treeshot.models.contract import Model, Sampling
from treeshot.plugins.sources.hmrag import voting
from treeshot.settings.sources import HmragSettings
from treeshot.text import segmentation
from treeshot.types import Problem, Turn

NEAR_MISSES = [
    ("北京", "南京"),
    ("红色", "蓝色"),
    ("every week", "every month"),
    ("red wire", "black wire"),
    ("the upper valve", "the lower valve"),
    ("turn it clockwise", "turn it anticlockwise"),
    ("after the filter is changed", "before the filter is changed"),
    ("because the seal had worn out", "because the belt had worn out"),
]


async def sample_reply_pairs(model: Model, fact, conflicting_object):
    question = fact.templates.questions[0].format(s=fact.subject)
    first, second = fact.templates.statements
    cases = [
        (first, fact.object, BREVITY_INSTRUCTION),
        (first, fact.object, ""),
        (second, fact.object, ""),
        (first, conflicting_object, ""),
        (second, conflicting_object, BREVITY_INSTRUCTION),
    ]

    async def sample_reply(statement, object_, instruction):
        evidence = [Evidence("vector", statement.format(s=fact.subject, o=object_))]
        turn = prepend_evidence(Turn("user", (f"{question}\n{instruction}".strip(),)), evidence)
        return (await model.sample((turn,), Sampling(32))).value[0].text, object_

    replies = await asyncio.gather(*(sample_reply(*case) for case in cases))
    valid_replies = [
        (text, object_) for text, object_ in replies if segmentation.contains_phrase(text, object_)
    ]
    return [
        (question, (first_text, second_text), first_object == second_object)
        for (first_text, first_object), (second_text, second_object) in combinations(valid_replies, 2)
    ]


async def measure_thresholds(args):
    rng = random.Random(0)
    facts = [fact for fact in generate_dataset(TUNING_SEED, False).facts if fact.templates.questions]
    conflicting_objects = {
        fact: rng.choice(
            [
                candidate.object
                for candidate in facts
                if candidate.kinds == fact.kinds and candidate.object != fact.object
            ]
        )
        for fact in rng.sample(facts, min(args.limit, len(facts)))
    }
    async with create_runtime(args, "default") as runtime:
        pair_groups = await asyncio.gather(
            *(sample_reply_pairs(runtime.models.scorer, *item) for item in conflicting_objects.items())
        )
    scores = {True: [], False: []}
    for question, replies, should_agree in (pair for group in pair_groups for pair in group):
        scores[should_agree].append(voting.rank_answers(replies, Problem(question), HmragSettings())[0])
    near_miss_scores = [
        voting.rank_answers(pair, Problem("Well?"), HmragSettings())[0] for pair in NEAR_MISSES
    ]
    columns = {
        "that should agree": scores[True],
        "that should not": scores[False],
        "near misses": near_miss_scores,
    }
    print("| threshold |", *(f"of {len(column_scores)} {name} |" for name, column_scores in columns.items()))
    print("|---|---|---|---|")
    for threshold in (n / 10 for n in range(1, 11)):
        print(
            f"| {threshold} |",
            *(
                f"{sum(score >= threshold for score in column_scores)} |"
                for column_scores in columns.values()
            ),
        )


if __name__ == "__main__":
    asyncio.run(measure_thresholds(build_parser().parse_args()))
