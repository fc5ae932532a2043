"""The `serve` command."""

from typing import TYPE_CHECKING, Annotated

import typer

from treeshot.cli.options import MODEL_FLAGS, with_settings

if TYPE_CHECKING:
    from treeshot.settings import Settings

app = typer.Typer()


@app.command("serve")
@with_settings("host", "port", *MODEL_FLAGS, "collection", "sources", "rerank", "shots", "deadline_ms")
def serve_proxy(
    settings: Settings,
    workers: Annotated[
        int | None,
        typer.Option("--workers", min=1, help="Number of worker processes. Each loads an encoder."),
    ] = None,
) -> None:
    """Run the OpenAI-compatible proxy."""
    from treeshot.plugins import registry
    from treeshot.proxy import server

    for name in settings.sources or ():
        registry.require_installed("source", name)
    server.run_server(settings.model_copy(update={"workers": workers or settings.workers}))
