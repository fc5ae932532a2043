"""A fixture that runs `treeshot kb` in process."""

import json
from dataclasses import dataclass

import pytest
from typer.testing import CliRunner

from tests.support.fakes import ColourEncoder
from treeshot.cli import app
from treeshot.errors import TreeshotError


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def counts(self):
        names = ("added", "updated", "unchanged", "kept", "kept_deleted", "repeated", "failed", "embedded")
        return {name: self.json[name] for name in names if self.json.get(name)}


@pytest.fixture
def kb(database_url, monkeypatch):
    """Run `treeshot kb ... --json` on the test's database, with the colour encoder."""
    monkeypatch.setenv("TREESHOT_DATABASE", database_url)
    monkeypatch.setattr("treeshot.encoder.TransformerEncoder", lambda *_: ColourEncoder())

    def run_command(*arguments):
        result = CliRunner().invoke(app, ["kb", *map(str, arguments), "--json"])
        if isinstance(result.exception, TreeshotError):
            return CommandResult(1, "", str(result.exception))
        if result.exception and not isinstance(result.exception, SystemExit):
            raise result.exception
        return CommandResult(result.exit_code, result.stdout, result.stderr)

    return run_command
