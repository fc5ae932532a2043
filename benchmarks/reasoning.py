"""Compare the generated tokens and verification rate of `kb reason` with the paper's 10 x 10 procedure.

    python benchmarks/reasoning.py DATA/train.jsonl [MORE.jsonl ...] --size 30 --log reasoning.jsonl

Both use the configured scorer with the same prompts and seeds, so they see the same rationales in the same
order. Each selected rationale is then judged on new samples by the same two criteria. "As written" is the
paper's check: the required fraction of answers is correct, given the unmodified rationale. "Strict" repeats
that with the answer masked, and adds the other checks of `kb reason`.

Each example's result is appended to the log, from which a later run resumes.
"""

import argparse
import asyncio
import json
import random
from itertools import chain, islice, zip_longest
from pathlib import Path

from treeshot.kb_builder.rationales import answer_masking
from treeshot.kb_builder.rationales.generation import RationaleGenerator
from treeshot.kb_builder.readers import read_examples
from treeshot.models.contract import Model
from treeshot.models.roles import Models
from treeshot.models.usage_tracking import UsageTrackingModel
from treeshot.settings import load_settings
from treeshot.types import Example

PAPER_RATIONALES = 10
PAPER_CHECKS = 10


class MemoizedModel:
    """Memoizes seeded calls. Each procedure's usage tracker still counts them."""

    def __init__(self, model: Model):
        self.model = model
        self.name = model.name
        self.replies = {}

    async def sample(self, prompt, sampling):
        if (prompt, sampling) not in self.replies:
            self.replies[prompt, sampling] = await self.model.sample(prompt, sampling)
        return self.replies[prompt, sampling]


class SamplingJudge(RationaleGenerator):
    """Always samples, so that it is independent of the greedy answer that `kb reason` uses for selection."""

    estimate_pass_rate = RationaleGenerator.sample_pass_rate


async def run_paper_procedure(reasoner: RationaleGenerator, example: Example):
    """Return the best of ten rationales regardless of its score, stopping at the first perfect score."""
    best = -1, ""
    for attempt in range(PAPER_RATIONALES):
        text = (await reasoner.sample_rationale(attempt)).text.strip()
        correct_count = await reasoner.count_correct_answers(example.problem, text, PAPER_CHECKS, attempt)
        best = max(best, (correct_count, text), key=lambda scored: scored[0])
        if correct_count == PAPER_CHECKS:
            break
    return best[1]


async def run_kb_reason(reasoner: RationaleGenerator, example: Example):
    rationale = await reasoner.generate_verified()
    return rationale.text if rationale else ""


async def compare_procedures(scorer: Model, example: Example, settings):
    model = MemoizedModel(scorer)
    row = {}
    for name, procedure in ("paper", run_paper_procedure), ("ours", run_kb_reason):
        tracked_model = UsageTrackingModel(model)
        text = await procedure(RationaleGenerator(tracked_model, example, settings), example)
        judge = SamplingJudge(model, example, settings, seed=1)
        as_written = text and await judge.sample_pass_rate(example.problem, text, scored=False)
        row[name] = {
            "generated": tracked_model.usage.generated_tokens,
            "prompt": tracked_model.usage.prompt_tokens,
            "kept": bool(text),
            "as_written": bool(as_written),
            "strict": await judge.verify_rationale(answer_masking.extract_steps(text)) is not None,
            "text": text,
        }
    return row


def sample_examples(paths, size):
    """Return `size` examples, interleaved across `paths` so that an interrupted run is still balanced."""
    examples_by_file = []
    for path in paths:
        file_examples = [item for item in read_examples(path) if isinstance(item, Example)]
        random.Random(0).shuffle(file_examples)
        examples_by_file.append(
            [(f"{path.parent.name}/{example.id}", example) for example in file_examples[:size]]
        )
    return list(islice(filter(None, chain.from_iterable(zip_longest(*examples_by_file))), size))


def format_table(rows):
    def sum_field(name, field):
        return sum(row[name][field] for row in rows)

    lines = [
        f"| {len(rows)} examples | generated tokens each | prompt tokens each | kept | verified as written "
        "| verified strictly |",
        "|---|---|---|---|---|---|",
    ]
    for name, label in (("paper", "paper, 10 x 10"), ("ours", "kb reason")):
        means = [f"{sum_field(name, field) / len(rows):.0f}" for field in ("generated", "prompt")]
        counts = [f"{sum_field(name, field)}/{len(rows)}" for field in ("kept", "as_written", "strict")]
        lines.append(f"| {label} | {' | '.join([*means, *counts])} |")
    ratio = sum_field("ours", "generated") / sum_field("paper", "generated")
    return "\n".join(
        [*lines, "", f"Generated tokens, kb reason over paper: {ratio:.2f} (target: 0.33 or less)"]
    )


async def main(arguments):
    settings = load_settings()
    models = Models(settings)
    log_lines = arguments.log.read_text().splitlines() if arguments.log.exists() else []
    rows_by_key = {row["key"]: row for row in map(json.loads, log_lines)}
    rows = []
    try:
        for key, example in sample_examples(arguments.files, arguments.size):
            if key not in rows_by_key:
                rows_by_key[key] = {"key": key} | await compare_procedures(
                    models.scorer, example, settings.reasoning
                )
                with arguments.log.open("a") as log:
                    print(json.dumps(rows_by_key[key]), file=log)
            rows.append(rows_by_key[key])
            print(json.dumps(rows_by_key[key]), flush=True)
        print(f"\nScorer: {models.scorer.name}\n\n{format_table(rows)}")
    finally:
        await models.aclose()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--size", type=int, default=30, help="total number of examples")
    parser.add_argument("--log", type=Path, required=True, help="file that stores results between runs")
    asyncio.run(main(parser.parse_args()))
