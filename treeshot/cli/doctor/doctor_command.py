"""The `doctor` command."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from treeshot.cli.options import MODEL_FLAGS, JsonFlag, with_settings
from treeshot.cli.reporting import print_report

if TYPE_CHECKING:
    from treeshot.settings import Settings

app = typer.Typer()


@app.command("doctor")
@with_settings("collection", *MODEL_FLAGS)
async def run_doctor(settings: Settings, as_json: JsonFlag = False) -> None:
    """Check the database, encoder, target and scorer, and suggest a fix for each failure."""
    from treeshot.cli.doctor.diagnostics import run_checks
    from treeshot.runtime import Runtime

    checks = []
    async with Runtime(settings) as runtime:
        async for check in run_checks(runtime):
            checks.append(check)
            if not as_json:
                fix = f"\n{'':8} {check.fix}" if check.fix else ""
                print(f"{check.status:8} {check.name}: {check.found}{fix}", flush=True)
    failed_count = sum(check.status == "failed" for check in checks)
    summary = f"{failed_count} of {len(checks)} checks failed." if failed_count else "No check failed."
    print_report(as_json, {"ok": not failed_count, "checks": [asdict(check) for check in checks]}, summary)
    if failed_count:
        raise typer.Exit(1)
