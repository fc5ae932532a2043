"""The `demo` command."""

import sys
import tempfile
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from treeshot.cli.options import MODEL_FLAGS, JsonFlag, with_settings
from treeshot.cli.reporting import print_report

if TYPE_CHECKING:
    from treeshot.cli.demo.scenario import DemoAnswer
    from treeshot.settings import Settings

app = typer.Typer()


@app.command("demo")
@with_settings("rerank", *MODEL_FLAGS)
async def run_demo(
    settings: Settings,
    queries: Annotated[int, typer.Option("--queries", min=1, help="Number of new tags to query.")] = 6,
    as_json: JsonFlag = False,
) -> None:
    """Compare a model's answers on a synthetic task without and with the proxy. Uses a temporary database."""
    from treeshot.cli.demo.scenario import run_trials
    from treeshot.runtime import Runtime
    from treeshot.settings.serving import ServingSettings

    log = partial(print, file=sys.stderr if as_json else sys.stdout, flush=True)
    trials = []
    with tempfile.TemporaryDirectory(prefix="treeshot-demo-") as temporary_directory:
        overrides = vars(ServingSettings(log_level="warning")) | {
            "database": None,
            "data_dir": Path(temporary_directory),
        }
        async with Runtime(settings.model_copy(update=overrides)) as runtime:
            async for trial in run_trials(runtime, queries, settings.data_dir / "demo", log):
                trials.append(trial)
                log(f"{trial.tag} goes to {trial.expected}")
                log(f"  without treeshot  {_format_answer(trial.without)}")
                log(f"  with treeshot     {_format_answer(trial.with_treeshot)}")
                log(f"  shots             {', '.join(trial.with_treeshot.shots) or 'none'}")
    correct_without = sum(trial.without.right for trial in trials)
    correct_with = sum(trial.with_treeshot.right for trial in trials)
    summary = {
        "right_without": correct_without,
        "right_with": correct_with,
        "trials": [asdict(trial) for trial in trials],
    }
    print_report(
        as_json,
        summary,
        f"\nRight without treeshot: {correct_without} of {queries}. With it: {correct_with} of {queries}.",
    )


def _format_answer(answer: DemoAnswer) -> str:
    fallback_suffix = f"  skipped: {answer.fallback}" if answer.fallback else ""
    return (
        f"{'right' if answer.right else 'wrong'}  {answer.reply!r}  {answer.seconds:.1f} s{fallback_suffix}"
    )
