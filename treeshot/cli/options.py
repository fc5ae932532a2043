"""The flags that commands share."""

import asyncio
import inspect
from annotationlib import Format
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]

_FLAGS: dict[str, tuple[type, str]] = {
    "config": (Path, "TOML file of settings."),
    "database": (str, "Postgres URL. Without it, an embedded Postgres is used."),
    "data_dir": (Path, "Data directory of the embedded Postgres."),
    "collection": (str, "Name of the collection."),
    "target": (str, "The model that answers: an OpenAI-compatible URL, or a LiteLLM provider/model."),
    "target_model": (str, "Model name to send to the target URL."),
    "scorer": (str, "The model that searches: an SGLang or other OpenAI-compatible URL."),
    "scorer_model": (str, "Model name to send to the scorer URL."),
    "surrogate": (str, "The model that judges utility, if it is not the scorer."),
    "embedded_model": (str, "Transformers model to run in process."),
    "rerank": (str, "Default reranker: mcts, rcts, utility, off or a plugin's name."),
    "sources": (str, "Default sources, comma-separated: examples, vector, graph, web, hmrag, kbqa."),
    "shots": (int, "Number of examples to add to a request."),
    "deadline_ms": (int, "Time limit for augmenting a request, in milliseconds."),
    "host": (str, "Address to listen on."),
    "port": (int, "Port to listen on."),
}
MODEL_FLAGS = ("target", "target_model", "scorer", "scorer_model", "surrogate", "embedded_model")


def with_settings(*flags: str) -> Callable[[Callable[..., Any]], Callable[..., None]]:
    """Add `flags` and the storage flags to a command, and pass it the loaded settings as its first argument.

    The command may be a coroutine function.
    """
    names = (*flags, "database", "data_dir", "config")

    def decorate_command(command: Callable[..., Any]) -> Callable[..., None]:
        @wraps(command)
        def run_command(**arguments: Any) -> None:
            from treeshot.settings import load_settings

            result = command(load_settings(**{name: arguments.pop(name) for name in names}), **arguments)
            if inspect.iscoroutine(result):
                asyncio.run(result)

        command_parameters = list(
            inspect.signature(command, annotation_format=Format.FORWARDREF).parameters.values()
        )[1:]
        signature = inspect.Signature([*command_parameters, *map(_build_flag_parameter, names)])
        run_command.__signature__ = signature  # type: ignore[attr-defined]
        run_command.__annotations__ = {}
        return run_command

    return decorate_command


def _build_flag_parameter(name: str) -> inspect.Parameter:
    value_type, help_text = _FLAGS[name]
    option = typer.Option(f"--{name.replace('_', '-')}", help=help_text)
    annotation = Annotated[value_type | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
