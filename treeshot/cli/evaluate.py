"""The `eval`, `tune` and `defaults` commands."""

import asyncio
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from treeshot.cli.options import MODEL_FLAGS, JsonFlag, with_settings
from treeshot.cli.progress import show_progress
from treeshot.cli.reader_options import SourceOpener, with_source_opener
from treeshot.cli.reporting import print_report
from treeshot.errors import BadInput

if TYPE_CHECKING:
    from treeshot.settings import Settings

app = typer.Typer()

OutputDirectoryOption = Annotated[
    Path, typer.Option(help="Output directory for the table, JSON, plot and the journal that resumes a run.")
]
MethodsOption = Annotated[str, typer.Option(help="Comma-separated.")]
ConcurrencyOption = Annotated[
    int, typer.Option(min=1, help="Concurrent queries. Above 1, no times are reported.")
]
InstructionOption = Annotated[
    str, typer.Option(help="A line to add to every query, as your application would.")
]
RequestOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Your application's chat request body. Each query replaces its image and any {{question}}.",
    ),
]


@app.command("eval")
@with_settings("collection", "shots", "deadline_ms", *MODEL_FLAGS)
@with_source_opener
async def evaluate(
    settings: Settings,
    open_source: SourceOpener,
    file: Annotated[
        str | None, typer.Argument(help="Queries with answers. Without it, rows are held out.")
    ] = None,
    methods: MethodsOption = "zero-shot,vote,top-k,mcts",
    limit: Annotated[
        int | None, typer.Option(min=1, help="At most this many queries (100 if held out).")
    ] = None,
    instruction: InstructionOption = "",
    request: RequestOption = None,
    concurrency: ConcurrencyOption = 1,
    out: OutputDirectoryOption = Path("treeshot-eval"),
    as_json: JsonFlag = False,
) -> None:
    """Compare methods on your data: zero-shot, random, vote, top-k, utility, rcts, mcts or a plugin.

    The sources are methods too: vector, graph, web, hmrag, kbqa, kbqa-classic and kbqa-constant.
    Join them with +, as in mcts+vector or vector+utility.
    """
    from treeshot.evaluation import queries, requests, results
    from treeshot.evaluation.comparison import Comparison
    from treeshot.evaluation.outcome import Journal
    from treeshot.runtime import Runtime

    template = requests.read_template(request) if request else None
    async with Runtime(_raise_concurrency_limits(settings, concurrency)) as runtime:
        if file:
            query_set = await asyncio.to_thread(lambda: queries.read_queries(open_source(file), limit))
        else:
            query_set = queries.hold_out_queries(
                runtime.database, settings.collection, limit or 100, settings.seed
            )
        for row_error in query_set.row_errors:
            print(f"left out {row_error}", file=sys.stderr)
        comparison = Comparison(runtime, query_set, Journal(out / "journal.jsonl"), instruction, template)
        outcomes = {}
        for method in [comparison.resolve_method(name) for name in _parse_comma_list(methods)]:
            with show_progress(method.name) as advance:
                outcomes[method.name] = await comparison.run(method, advance, concurrency=concurrency)
    summary = results.summarise_outcomes(outcomes) | {"unreadable_rows": len(query_set.row_errors)}
    results.write_results(summary, out)
    print_report(
        as_json, summary, f"{results.format_table(summary)}\n\nTable, JSON, plot and every reply are in {out}"
    )


@app.command()
@with_settings("collection", "deadline_ms", *MODEL_FLAGS)
async def tune(
    settings: Settings,
    methods: MethodsOption = "top-k,mcts",
    shot_counts: Annotated[str, typer.Option(help="The values of K to try, comma-separated.")] = "1,3,5",
    limit: Annotated[int, typer.Option(min=1, help="Number of rows to hold out.")] = 100,
    instruction: InstructionOption = "",
    request: RequestOption = None,
    concurrency: ConcurrencyOption = 1,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Store nothing.")] = False,
    out: OutputDirectoryOption = Path("treeshot-tune"),
    as_json: JsonFlag = False,
) -> None:
    """Find the collection's best method, K and shot format on held-out rows, and make them its defaults."""
    from treeshot.evaluation import queries, requests, results, tuning
    from treeshot.evaluation.comparison import Comparison
    from treeshot.evaluation.methods import EvaluationMethod
    from treeshot.evaluation.outcome import Journal, Outcome
    from treeshot.plugins import registry
    from treeshot.runtime import Runtime
    from treeshot.store import collections

    for name in set(_parse_comma_list(methods)) - {"top-k"}:
        registry.load_reranker(name)
    if not all(
        count.isdecimal() and 1 <= int(count) <= settings.max_shots
        for count in _parse_comma_list(shot_counts)
    ):
        raise BadInput(
            f"--shot-counts takes integers between 1 and max_shots ({settings.max_shots}), got {shot_counts!r}"
        )
    template = requests.read_template(request) if request else None
    async with Runtime(_raise_concurrency_limits(settings, concurrency)) as runtime:
        runtime.index.get_space_by_name(settings.collection)
        query_set = queries.hold_out_queries(runtime.database, settings.collection, limit, settings.seed)
        comparison = Comparison(runtime, query_set, Journal(out / "journal.jsonl"), instruction, template)

        async def run_method(method: EvaluationMethod) -> list[Outcome]:
            with show_progress(tuning.format_label(method)) as advance:
                return await comparison.run(method, advance, concurrency=concurrency)

        best, trials = await tuning.tune_collection(
            run_method, _parse_comma_list(methods), sorted(map(int, _parse_comma_list(shot_counts)))
        )
        if not dry_run:
            new_defaults = dict.fromkeys(("rerank", "shots", "shot_format")) | tuning.build_defaults(best)
            collections.update_defaults(runtime.database, settings.collection, new_defaults)
    summary = results.summarise_outcomes(
        {tuning.format_label(method): rows for method, rows in trials.items()}
    )
    summary |= {"defaults": tuning.build_defaults(best), "stored": not dry_run}
    results.write_results(summary, out)
    status_message = (
        "Nothing was stored." if dry_run else f"It is now the default of collection {settings.collection!r}."
    )
    print_report(
        as_json,
        summary,
        f"{results.format_table(summary)}\n\nBest: {tuning.format_label(best)}. {status_message}",
    )


@app.command()
@with_settings("collection")
def defaults(
    settings: Settings,
    sources: Annotated[str | None, typer.Option(help="Comma-separated, as in examples,vector.")] = None,
    rerank: Annotated[str | None, typer.Option(help="mcts, rcts, utility, off or a plugin's name.")] = None,
    shots: Annotated[int | None, typer.Option(min=0, help="Number of shots.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Delete the stored defaults first.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show or set a collection's defaults, used when neither the request nor the settings give a value."""
    from treeshot.plugins import registry
    from treeshot.store import collections
    from treeshot.store.database import Database

    changes: dict[str, object] = {} if shots is None else {"shots": shots}
    if sources is not None:
        changes["sources"] = [
            registry.require_installed("source", name) for name in _parse_comma_list(sources)
        ]
    if rerank is not None:
        changes["rerank"] = registry.require_installed("reranker", rerank.lower())
    with Database(settings) as database:
        if clear:
            collections.set_defaults(database, settings.collection, changes)
        elif changes:
            collections.update_defaults(database, settings.collection, changes)
        stored_defaults = collections.get_defaults(database, settings.collection)
    lines = (
        f"{name}: {', '.join(map(str, value)) if isinstance(value, list) else value}"
        for name, value in stored_defaults.items()
    )
    print_report(
        as_json,
        stored_defaults,
        "\n".join(lines) or f"Collection {settings.collection!r} has no defaults of its own.",
    )


def _raise_concurrency_limits(settings: Settings, concurrency: int) -> Settings:
    """Raise the limits to fit `concurrency`, because load shedding would distort the results."""
    if concurrency == 1:
        return settings
    limits = {
        "scorer_searches": max(concurrency, settings.scorer_searches or 0),
        "max_augmenting": max(2 * concurrency, settings.max_augmenting),  # multi-image requests may hold half
    }
    return settings.model_copy(update=limits)


def _parse_comma_list(text: str) -> list[str]:
    items = list(dict.fromkeys(item.strip().lower() for item in text.split(",") if item.strip()))
    if not items:
        raise BadInput(f"a comma-separated list needs at least one value, got {text!r}")
    return items
