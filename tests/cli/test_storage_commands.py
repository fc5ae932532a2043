import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from tests.support.fakes import ColourEncoder, make_example
from tests.support.store import insert_examples, make_colour_examples
from treeshot.cli import app
from treeshot.store import collections, examples


@pytest.fixture
def run_cli(database_url, monkeypatch):
    monkeypatch.setattr("treeshot.encoder.TransformerEncoder", lambda *_: ColourEncoder())
    return lambda *arguments: CliRunner().invoke(app, [*map(str, arguments), "--database", database_url])


def test_stats_with_examples_reports_coverage_duplicates_and_conflicts(run_cli, database, sql, monkeypatch):
    monkeypatch.setattr("treeshot.store.statistics._PAGE_SIZE", 3)
    insert_examples(
        database,
        [
            make_example("a", "red", "red", choices=("red", "blue"), reasoning="By hand."),
            make_example("a again", "red", "red", "what  COLOUR is this?", choices=("blue", "red")),
            make_example("b", (0, 0, 255), "blue"),
            make_example("b nearly", (0, 1, 254), "green"),
            make_example("b agreeing", (1, 0, 255), "Blue."),
            make_example("c", "yellow", "yellow"),
        ],
    )
    sql("INSERT INTO treeshot.examples (id, question, answer) VALUES ('d', '?', 'yes'), ('d not', '?', 'no')")
    data = json.loads(run_cli("kb", "stats", "--json").stdout)
    assert (data["examples"], data["images"], data["reasoning"]["written"]) == (8, 5, 1)
    assert data["encoders"] == [
        {"encoder": "colours", "embedded": 6, "waiting": 2, "calibrated": False, "faults": {}}
        | {"passages_embedded": 0, "passages_waiting": 0}
    ]
    assert data["duplicates"] == [["a", "a again"], ["d", "d not"]]
    assert [pair["ids"] for pair in data["conflicts"]] == [
        ["b", "b nearly"],
        ["b agreeing", "b nearly"],
        ["d", "d not"],
    ]
    assert "'b' says 'blue' but 'b nearly' says 'green'" in run_cli("kb", "stats").stdout


def test_stats_with_empty_database_reports_zero_examples(run_cli):
    assert json.loads(run_cli("kb", "stats", "--json").stdout)["examples"] == 0
    assert "no collection named 'typo'" in str(run_cli("kb", "stats", "--collection", "typo").exception)


def test_delete_without_ids_or_confirmed_all_is_rejected(run_cli, database):
    insert_examples(database, make_colour_examples(4))
    insert_examples(database, make_colour_examples(2), "other")
    for arguments in [(), ("--all",), ("--yes",), ("e0", "--all", "--yes")]:
        assert run_cli("kb", "delete", *arguments).exit_code == 1
    assert examples.count_examples(database, "default") == 4
    result = run_cli("kb", "delete", "e0", "absent", "--json")
    assert result.exit_code == 1
    assert json.JSONDecoder().raw_decode(result.stdout)[0] == {"deleted": 1, "missing": ["absent"]}
    assert run_cli("kb", "delete", "--all", "--yes").exit_code == 0
    assert collections.list_names(database) == ["other"]
    assert examples.count_examples(database, "other") == 2


def test_embed_with_new_encoder_replaces_vectors_and_reports_invalid_rows(run_cli, database, sql):
    insert_examples(database, make_colour_examples(3), encoder=ColourEncoder("older"))
    data = json.loads(run_cli("kb", "embed", "--drop-others", "--json").stdout)
    assert (data["embedded"], data["dropped"]) == (3, ["older"])
    sql("INSERT INTO treeshot.examples (id, images, answer) VALUES ('bad', ARRAY[treeshot.image('x')], 'a')")
    result = run_cli("kb", "embed")
    assert result.exit_code == 1
    assert "'bad' cannot be embedded" in result.output


def test_migrate_with_stale_collection_embeds_it_or_names_the_command(run_cli, tmp_path):
    (tmp_path / "1_add.sql").write_text("INSERT INTO treeshot.examples (question, answer) VALUES ('?', 'a')")
    assert "left for `treeshot kb embed`" in run_cli("migrate", "--dir", tmp_path, "--no-embed").stdout
    data = json.loads(run_cli("migrate", "--dir", tmp_path, "--json").stdout)
    assert (data["applied"], data["embedded"]) == ([], 1)
    assert json.loads(run_cli("migrate", "--dir", tmp_path, "--json").stdout)["notes"] == []


def test_psql_with_embedded_database_forwards_arguments_and_exit_status(tmp_path):
    queries = ["-At", "-v", "ON_ERROR_STOP=1", "-c", "SELECT count(*) FROM treeshot.examples", "-f", "-"]
    command = [sys.executable, "-m", "treeshot", "psql", "--data-dir", tmp_path, *queries]
    result = subprocess.run(command, input="SELECT 1 / 0;", capture_output=True, text=True)
    assert (result.stdout, result.returncode) == ("0\n", 3)
