import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from tests.support.fakes import ColourEncoder, ScriptedModel, make_image
from treeshot.cli import app, main
from treeshot.models.contract import ModelError
from treeshot.models.roles import Models


@pytest.fixture
def run_cli(database_url, monkeypatch, tmp_path):
    """Return a function that runs a command in a temporary directory, with a model that repeats its last shot."""
    model = ScriptedModel(lambda prompt, _: prompt[-2].text if len(prompt) > 1 else "A")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TREESHOT_DATABASE", database_url)
    monkeypatch.setattr(
        "treeshot.runtime.Models", lambda settings: Models(settings, scorer=model, target=model)
    )
    monkeypatch.setattr(
        "treeshot.encoder.TransformerEncoder.encode", lambda _, problems: ColourEncoder().encode(problems)
    )
    for name, shades in ("train", range(12)), ("test", range(12, 16)):
        with (tmp_path / f"{name}.csv").open("w") as file:
            print("Image;Frage;Choices;Answer", file=file)
            for shade in shades:
                (tmp_path / f"{shade}.png").write_bytes(
                    make_image((shade, 255, 0) if shade % 2 else (255, shade, 0))
                )
                print(
                    f"{shade}.png;How does it feel?;warm|fresh;{'fresh' if shade % 2 else 'warm'}", file=file
                )

    def run_command(command):
        result = CliRunner().invoke(app, [*command.split(), "--json"], catch_exceptions=False)
        return json.loads(result.stdout)

    run_command("kb import train.csv --column question=Frage")
    return run_command


def test_eval_with_reader_flags_scores_methods_and_writes_results(run_cli, tmp_path):
    methods = run_cli("eval test.csv --column question=Frage")["methods"]
    assert {name: method["accuracy"] for name, method in methods.items()} == {
        "zero-shot": 0.5,
        "vote": 1,
        "top-k": 1,
        "mcts": 1,
    }
    output_names = {path.name for path in (tmp_path / "treeshot-eval").iterdir()}
    assert output_names == {"results.md", "results.json", "results.png", "journal.jsonl"}


def test_tune_after_storing_defaults_applies_them_to_eval(run_cli):
    assert run_cli("tune --shot-counts 1,2")["defaults"] == {
        "rerank": "off",
        "shots": 1,
        "shot_format": "reasoned",
    }
    assert run_cli("eval --methods top-k")["methods"]["top-k"]["shots"] == 1


def get_imported_modules(*command_lines):
    """Return the modules that a new process has imported after running `command_lines`."""
    script = """import sys
from treeshot.cli import app
for line in sys.argv[1:]:
    assert not app(line.split(), standalone_mode=False), line
print("\\n", *sys.modules)"""
    result = subprocess.run([sys.executable, "-c", script, *command_lines], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return set(result.stdout.splitlines()[-1].split())


def test_help_for_any_command_imports_no_slow_dependency():
    module_names = get_imported_modules(
        "--help", "kb --help", "eval --help", "serve --help", "kb add-documents --help"
    )
    assert "typer" in module_names
    assert not {"torch", "litellm", "sqlalchemy", "numpy"} & module_names


def test_commands_without_model_work_import_neither_torch_nor_litellm(run_cli, tmp_path):
    (tmp_path / "g.tsv").write_text("Ann\tknows\tBo\n")
    module_names = get_imported_modules(
        "migrate",
        "kb import test.csv --column question=Frage --collection other --no-embed",
        "kb add-triples g.tsv",
        "kb remove-triples g.tsv",
        "kb documents",
        "kb import train.csv --column question=Frage",  # these four have no work for a model
        "kb embed",
        "kb add-documents",
        "kb reason --limit 0",
        "kb export migrations --sql --examples-only",
        "psql --version",
        "kb stats",
        "kb export exported --examples-only",
        "defaults --sources examples,kbqa",
        "kb delete --collection other --all --yes",
        "kb history --collection other",
        "kb purge --collection other --all --yes",
        "migrate --dir migrations",
    )
    assert "sqlalchemy" in module_names
    assert not {"torch", "litellm", "transformers", "sentence_transformers"} & module_names


def test_main_with_model_error_prints_server_detail(monkeypatch):
    def raise_model_error(**_):
        raise ModelError("the model rejected the call", detail="the model rejected the call: bad key")

    monkeypatch.setattr("treeshot.cli.application.app", raise_model_error)
    with pytest.raises(SystemExit, match="treeshot: the model rejected the call: bad key"):
        main()
