"""Loading a file again replaces that file's triples, and no others."""

import json
import random
from pathlib import Path

import psycopg
import pytest
from typer.testing import CliRunner

from tests.support.graph_helpers import insert_passage
from treeshot.cli import app
from treeshot.errors import BadInput
from treeshot.kb_builder.triples import loading
from treeshot.kb_builder.triples.loading import load_file, remove_file_triples, unload_file
from treeshot.migrations import runner
from treeshot.settings.storage import StorageSettings
from treeshot.store import collections, triples
from treeshot.store.database import Database


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{row}\n" for row in rows))
    return path


def list_triples(connection_sql):
    rows = connection_sql("SELECT subject, predicate, object FROM treeshot.triples")
    return sorted("|".join(row) for row in rows)


@pytest.fixture
def load_rows(database, tmp_path):
    def load_rows(file_name, *rows, **options):
        path = write_rows(tmp_path / file_name, rows)
        return load_file(database, "default", path, columns=["1", "2", "3"], **options)

    return load_rows


@pytest.fixture
def run_command(database_url):
    def run_command(*arguments):
        result = CliRunner().invoke(app, ["kb", *map(str, arguments), "--database", database_url])
        assert result.exit_code == 0, result.exception
        return result.stdout

    return run_command


async def test_load_corrected_file_replaces_its_triples(load_rows, sql, graph):
    load_rows("films.txt", "Alien|director|Cameron", "Alien|year|1979", "Dune|year|1984")
    assert (await graph.execute_query("SELECT ?x { kb:alien kb:director ?x }")).text == "kb:cameron"
    loaded = load_rows("films.txt", "Alien|director|Scott", "Alien|year|1979")
    assert (loaded.is_reload, loaded.changed_count, loaded.removed_count, loaded.conflicts) == (
        True,
        1,
        2,
        [],
    )
    assert list_triples(sql) == ["Alien|director|Scott", "Alien|year|1979"]
    assert (await graph.execute_query("SELECT ?x { kb:alien kb:director ?x }")).text == "kb:scott"


@pytest.mark.parametrize("file_first", [True, False])
def test_load_row_with_another_source_stays_until_that_source_goes(load_rows, add_triples, sql, file_first):
    rows = ["a|p|file", "a|p|sql", "a|p|passage", "a|p|own"]
    if file_first:
        load_rows("one.txt", *rows)
    load_rows("two.txt", "a|p|file")
    add_triples("a|p|sql")
    add_triples("a|p|passage", passage=insert_passage(sql, "a.md", None))
    load_rows("one.txt", *rows)
    assert load_rows("one.txt", "a|p|new", replace=True).removed_count == 1
    assert list_triples(sql) == ["a|p|file", "a|p|new", "a|p|passage", "a|p|sql"]
    sql("DELETE FROM treeshot.documents")
    load_rows("two.txt", "a|p|new")
    assert list_triples(sql) == ["a|p|new", "a|p|sql"]


def test_load_after_user_edits_keeps_them_unless_replace(load_rows, sql, database):
    rows = ["Alien|director|Cameron", "Alien|rating|5", "Alien|studio|Fox", "Co|is|element", "CO|is|element"]
    load_rows("films.txt", *rows)
    sql("UPDATE treeshot.triples SET object = 'Scot' WHERE object = 'Cameron'")
    sql("UPDATE treeshot.triples SET object = 'Scott' WHERE object = 'Scot'")
    sql("DELETE FROM treeshot.triples WHERE predicate = 'rating' OR subject = 'CO'")
    triples.delete_matching_triples(database, "default", predicate="studio")
    for file_name in ("films.txt", "copy.txt"):
        loaded = load_rows(file_name, *rows)
        assert (loaded.changed_count, loaded.skipped_count) == (0, 4)
        assert list_triples(sql) == ["Alien|director|Scott", "Co|is|element"]
    assert load_rows("films.txt", *rows, replace=True).removed_count == 1
    assert list_triples(sql) == sorted(rows)
    assert load_rows("films.txt", *rows).skipped_count == 0


def test_load_same_base_name_keeps_both_files(load_rows, sql):
    load_rows("2025/data.txt", "a|p|old")
    loaded = load_rows("2026/data.txt", "a|p|new")
    assert (loaded.is_reload, len(loaded.conflicting_files)) == (False, 1)
    assert list_triples(sql) == ["a|p|new", "a|p|old"]


def test_load_other_data_at_same_path_is_rejected(load_rows, sql):
    load_rows("chunk.txt", "a|p|x", "b|p|x")
    with pytest.raises(BadInput, match="--name"):
        load_rows("chunk.txt", "c|p|x", "d|p|x")
    assert list_triples(sql) == ["a|p|x", "b|p|x"]
    load_rows("chunk.txt", "c|p|x", "d|p|x", name="second")
    load_rows("elsewhere.txt", "c|p|x", "d|p|y", name="second")
    assert list_triples(sql) == ["a|p|x", "b|p|x", "c|p|x", "d|p|y"]


def test_load_file_without_most_previous_pairs_is_rejected(load_rows, sql):
    rows = [f"Film {index}|released|1979" for index in range(10)]
    load_rows("films.txt", *rows)
    for other_rows in (rows[:1], [row.replace("released", "rating") for row in rows]):
        with pytest.raises(BadInput, match="of the 10 "):
            load_rows("films.txt", *other_rows)
    assert list_triples(sql) == rows


def test_load_corrected_two_line_file_reloads(load_rows, sql):
    load_rows("films.txt", "heat|year|1994", "jaws|year|1974")
    assert load_rows("films.txt", "Heat|year|1995", "Jaws|year|1975").removed_count == 2
    assert load_rows("films.txt", "Heat|year|1995", "Jaws 2|year|1978").removed_count == 1
    assert [row.lower() for row in list_triples(sql)] == ["jaws 2|year|1978", "heat|year|1995"]


def test_add_triples_other_columns_of_one_file_are_separate_loads(run_command, sql, tmp_path):
    path = write_rows(tmp_path / "f.csv", ["film,p1,o1,p2,o2", "Alien,year,1979,studio,Fox"])
    run_command("add-triples", path, "--columns", "film,p1,o1")
    run_command("add-triples", path, "--columns", "film,p2,o2")
    write_rows(path, ["film,p1,o1,p2,o2", "Alien,year,1980,studio,Fox"])
    run_command("add-triples", path, "--columns", "film,p1,o1")
    assert list_triples(sql) == ["Alien|studio|Fox", "Alien|year|1980"]
    run_command("remove-triples", path, "--columns", "film,p1,o1")
    assert list_triples(sql) == ["Alien|studio|Fox"]


def test_add_triples_edited_and_renamed_file_reports_the_earlier_load(run_command, sql, tmp_path):
    old_path = write_rows(tmp_path / "old.txt", ["a|p|old"])
    run_command("add-triples", old_path)
    old_path.unlink()
    assert str(old_path) not in run_command("add-triples", write_rows(tmp_path / "other.txt", ["b|p|x"]))
    assert str(old_path) in run_command("add-triples", write_rows(tmp_path / "new.txt", ["a|p|new"]))
    run_command("remove-triples", old_path)
    assert list_triples(sql) == ["a|p|new", "b|p|x"]


def test_load_correction_adopted_by_file_follows_the_file(load_rows, sql):
    load_rows("films.txt", "Alien|year|1978")
    sql("UPDATE treeshot.triples SET object = '1980'")
    load_rows("films.txt", "Alien|year|1980")
    assert load_rows("films.txt", "Alien|year|1979").conflicts == []
    assert list_triples(sql) == ["Alien|year|1979"]


@pytest.mark.parametrize("removal_name", ["films.txt", "wrong.txt"])
def test_remove_triples_listed_row_goes_alone_and_stays_deleted(run_command, sql, tmp_path, removal_name):
    rows = ["a|p|x", "b|p|x", "c|p|wrong"]
    run_command("add-triples", write_rows(tmp_path / "films.txt", rows))
    run_command("remove-triples", write_rows(tmp_path / removal_name, rows[2:]))
    assert list_triples(sql) == rows[:2]
    assert "Skipped 1 " in run_command("add-triples", write_rows(tmp_path / "films.txt", rows))
    assert list_triples(sql) == rows[:2]


def test_remove_triples_copy_of_loaded_file_allows_loading_it_again(run_command, sql, tmp_path):
    path = write_rows(tmp_path / "films.txt", ["a|p|x", "b|p|old"])
    run_command("add-triples", path)
    run_command("remove-triples", path.copy(tmp_path / "backup.txt"))
    assert list_triples(sql) == []
    run_command("add-triples", write_rows(path, ["a|p|x", "b|p|new"]))
    assert list_triples(sql) == ["a|p|x", "b|p|new"]


def test_remove_file_triples_of_unknown_origin_allows_loading_them_again(
    add_triples, sql, database, tmp_path
):
    add_triples("a|p|x")
    sql("UPDATE treeshot.edges SET origin = 'unknown'")
    path = write_rows(tmp_path / "films.txt", ["a|p|x"])
    assert remove_file_triples(database, "default", path).changed_count == 1
    assert load_file(database, "default", path).changed_count == 1


def test_store_extraction_again_keeps_the_correction(add_triples, sql):
    key = insert_passage(sql, "a.md", None)
    add_triples("Alien|year|1978", passage=key)
    sql("UPDATE treeshot.triples SET object = '1979'")
    assert add_triples("Alien|year|1978", "Alien|studio|Fox", passage=key) == 1
    assert list_triples(sql) == ["Alien|studio|Fox", "Alien|year|1979"]


def test_load_moved_file_is_the_same_file(load_rows, sql, tmp_path):
    load_rows("old.txt", "a|p|x")
    (tmp_path / "old.txt").unlink()
    assert load_rows("new.txt", "a|p|x").is_reload
    load_rows("new.txt", "a|p|y")
    assert list_triples(sql) == ["a|p|y"]


def test_load_with_failed_row_removes_only_superseded_triples(load_rows, sql):
    load_rows("a.txt", "a|p|old", "b|p|x", "c|p|x")
    loaded = load_rows("a.txt", "a|p|new", "b|p|", "c|p|x")
    assert (loaded.failed_count, loaded.removed_count, loaded.retained_count) == (1, 1, 1)
    assert list_triples(sql) == ["a|p|new", "b|p|x", "c|p|x"]
    assert load_rows("a.txt", "a|p|new", "c|p|x").removed_count == 1


def test_load_interrupted_changes_nothing(load_rows, sql, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    load_rows("a.txt", "a|p|old")
    monkeypatch.setattr(loading, "_BATCH_SIZE", 1)
    with pytest.raises(KeyboardInterrupt):
        load_rows("a.txt", "a|p|new", "a|q|new", advance=interrupt)
    assert list_triples(sql) == ["a|p|old"]


def test_load_random_file_versions_gives_their_union(load_rows, sql, database, tmp_path):
    rng = random.Random(0)
    universe = [f"{s}|p|{o}" for s in ("Co", "CO", "co") for o in ("mW", "MW", "1", "Co")]
    contents = {}
    for _ in range(40):
        file_name = f"{rng.randrange(3)}.txt"
        if file_name in contents and rng.random() < 0.3:
            (tmp_path / file_name).unlink()
            unload_file(database, "default", tmp_path / file_name)
            del contents[file_name]
        else:
            contents[file_name] = rng.sample(universe, rng.randint(1, 4))
            load_rows(file_name, *contents[file_name], replace=True)
        assert list_triples(sql) == sorted({row for rows in contents.values() for row in rows})
    collections.delete_collection(database, "default")
    assert sql("SELECT edge FROM treeshot.edge_files UNION SELECT id FROM treeshot.triple_files") == []


def test_load_released_database_reports_conflicts_and_removes_them_on_request(postgres, tmp_path):
    released_rows = ["Alien|director|Cameron", "Alien|year|1979", "CO|state|gas", "Co|state|solid", "x|p|y"]
    path = tmp_path / "films.txt"
    with postgres.create_database("template0") as url, psycopg.connect(url, autocommit=True) as connection:
        for migration in runner.list_migration_files(Path(runner.__file__).parent)[:4]:
            connection.execute(migration.read_bytes())
        cells = json.dumps([row.split("|") for row in released_rows])
        connection.execute("SELECT treeshot.store_triples('default', %s)", [cells])
        before = connection.execute("SELECT * FROM treeshot.triples ORDER BY key").fetchall()
        runner.apply_builtin_migrations(connection)
        assert connection.execute("SELECT * FROM treeshot.triples ORDER BY key").fetchall() == before

        with Database(StorageSettings(database=url)) as database:
            load_file(database, "default", write_rows(path, released_rows[:4]))
            corrected_rows = ["Alien|director|Scott", "CO|state|gas", "Co|state|solid"]
            for _ in range(2):
                loaded = load_file(database, "default", write_rows(path, corrected_rows))
                conflicts = {conflict.triple.object for conflict in loaded.conflicts}
                assert (loaded.removed_count, conflicts) == (0, {"Cameron", "1979", "solid"})
            assert load_file(database, "default", path, replace=True).removed_count == 3
            assert list_triples(connection.execute) == sorted([*corrected_rows, "x|p|y"])
            assert load_file(database, "default", write_rows(path, corrected_rows[:2])).removed_count == 1


def test_add_triples_command_reports_replacement(run_command, sql, tmp_path):
    path = write_rows(tmp_path / "a.txt", ["a|p|old", "a|q|x"])
    assert "previous load" not in run_command("add-triples", path)
    sql("UPDATE treeshot.triples SET object = 'y' WHERE object = 'x'")
    output = run_command("add-triples", write_rows(path, ["a|p|new", "a|q|x"]))
    assert "replaces the file's previous load: removed 1 " in output
    assert "Skipped 1 " in output
    path.unlink()
    assert "Removed 1 " in run_command("remove-triples", path)
    assert "removed 1" in run_command("remove-triples", write_rows(tmp_path / "b.txt", ["a|q|y"]))
    run_command("remove-triples", "--all", "--yes")
    assert "added 1" in run_command("add-triples", write_rows(path, ["a|q|x"]))
