import asyncio
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from tests.support.documents import make_pdf, make_photo, make_scanned_page
from tests.support.fakes import ColourEncoder, make_example
from tests.support.store import insert_examples
from treeshot.cli import app
from treeshot.models.contract import ModelError, ModelUnavailable, Sample
from treeshot.store import triples
from treeshot.store.embedded_postgres.server import get_executable_path
from treeshot.store.triples import Triple

DERIVED_TABLES = (
    "documents",
    "passages",
    "passage_vectors",
    "passage_queue",
    "images",
    "edges",
    "terms",
    "names",
)
PUMPS_MARKDOWN = (
    "# Pumps\n\nPrime the pump.\n\n![A worn seal](seal.png)\n\n# Valves\n\nCheck valves yearly.\n"
)


@pytest.fixture
def pumps_page(write_file):
    write_file("seal.png", make_photo())
    return write_file("pumps.md", PUMPS_MARKDOWN)


@pytest.fixture
def count_rows(sql):
    """Return a function that counts the rows of each non-empty table."""
    return lambda: {
        table: row_count
        for table in DERIVED_TABLES
        if (row_count := sql(f"SELECT count(*) FROM treeshot.{table}")[0][0])
    }


@pytest.fixture
def add_triple(database, sql):
    def add_triple(word, *triple):
        [(key,)] = sql("SELECT key FROM treeshot.passages WHERE strpos(text, %s) > 0", word)
        with database.transaction() as connection:
            triples.add_triples(connection, "default", [Triple(*triple)], passage=key)

    return add_triple


def list_document_names(kb):
    return [document["name"] for document in kb("documents").json["documents"]]


def test_add_documents_mixed_directory_adds_each_file_once(
    add_documents, kb, document_directory, write_file, pumps_page, scorer, count_rows
):
    write_file("notes.txt", "Oil the bearings.")
    write_file("site/index.html", "<p>Spares ship on Fridays.</p>")
    write_file("guide.PDF", make_pdf(["Wear gloves."]))
    write_file("site/blue_valve.png", make_photo("blue"))
    write_file("prices.xlsx", b"PK")
    write_file(".git/config.txt", "Not content.")
    first_result = add_documents(document_directory)
    assert (first_result.status, first_result.counts, first_result.json["described"]) == (
        0,
        {"added": 5, "embedded": 9},
        2,
    )
    assert [skipped_file["place"] for skipped_file in first_result.json["skipped"]] == ["manual/prices.xlsx"]
    expected = ["guide.PDF", "notes.txt", "pumps.md", "site/blue_valve.png", "site/index.html"]
    assert list_document_names(kb) == [f"manual/{name}" for name in expected]
    assert count_rows() == {"documents": 5, "passages": 7, "passage_vectors": 7, "images": 2}
    assert (add_documents(document_directory, pumps_page).counts, len(scorer.calls)) == ({"unchanged": 5}, 2)


def test_add_documents_invalid_file_is_reported_and_others_are_added(
    add_documents, document_directory, write_file, list_passage_texts
):
    write_file("broken.pdf", b"%PDF-1.7")
    write_file("good.txt", "Oil\0 the bearings every week.")
    write_file("empty.txt", " \n")
    result = add_documents(document_directory, document_directory / "absent.txt")
    assert (result.status, result.counts["failed"], list_passage_texts()) == (
        1,
        2,
        ["Oil the bearings every week."],
    )
    assert "manual/broken.pdf: the PDF is damaged" in result.err
    assert "there is no text" in add_documents(write_file("sheets/prices.xlsx", b"PK").parent).err


def test_add_documents_encoding_option_applies_per_file_and_persists(
    add_documents, document_directory, write_file, list_passage_texts
):
    write_file("new.txt", "A café.")
    legacy_path = write_file("old.txt", "A crêpe.".encode("cp1252"))
    assert "manual/old.txt: it is not UTF-8" in add_documents(document_directory).err
    add_documents(document_directory, "--encoding", "cp1251")
    assert list_passage_texts() == ["A café.", "A crкpe."]
    add_documents(legacy_path, "--encoding", "cp1252")
    assert (add_documents(document_directory).counts, list_passage_texts()) == (
        {"unchanged": 2},
        ["A café.", "A crêpe."],
    )
    legacy_path.rename(document_directory / "older.txt")
    assert (add_documents(document_directory, "--prune").status, list_passage_texts()) == (
        0,
        ["A café.", "A crêpe."],
    )
    write_file("older.txt", "Two crêpes.")
    assert (add_documents(document_directory).status, list_passage_texts()) == (0, ["A café.", "Two crêpes."])


def test_add_documents_removed_file_is_reported_and_prune_requires_directory(
    add_documents, document_directory, write_file
):
    remaining_path = write_file("a.txt", "One.")
    removed_path = write_file("b.txt", "Two.")
    add_documents(document_directory)
    removed_path.unlink()
    output = CliRunner().invoke(app, ["kb", "add-documents", str(document_directory), "--no-graph"]).stdout
    assert "--prune deletes them:\n  manual/b.txt" in output
    assert all(
        "--prune needs a directory" in add_documents(*paths, "--prune").err
        for paths in ([], [remaining_path])
    )


def test_add_documents_symlink_outside_directory_is_skipped(
    add_documents, document_directory, write_file, list_passage_texts
):
    (document_directory.parent / "private.txt").write_text("A secret.")
    (document_directory / "file.txt").symlink_to(document_directory.parent / "private.txt")
    (document_directory / "directory").symlink_to(document_directory.parent)
    (document_directory / "loop").symlink_to(document_directory)
    write_file("good.txt", "Oil the bearings.")
    assert (len(add_documents(document_directory).json["skipped"]), list_passage_texts()) == (
        2,
        ["Oil the bearings."],
    )


def test_add_documents_image_prompt_includes_surrounding_text(
    add_documents, pumps_page, scorer, list_passage_texts
):
    scorer.reply = lambda *_: Sample("A red ring. It is cracked. It is cracked. And th", truncated=True)
    add_documents(pumps_page)
    [([turn], _)] = scorer.calls
    assert "Pumps\nPrime the pump.\nA worn seal\n" in turn.text
    assert [image.size for image in turn.images] == [(96, 64)]
    assert list_passage_texts()[1] == "A worn seal\nA red ring. It is cracked."


def test_add_documents_scanned_page_transcription_keeps_page_number(add_documents, write_file, scorer, sql):
    scorer.reply = lambda *_: " ".join(f"Rule {index} is to oil the bearings." for index in range(30))
    result = add_documents(write_file("scan.pdf", make_pdf([], [make_scanned_page()])))
    assert "Write out all the text" in scorer.calls[0][0][0].text
    assert (result.json["pictures"], sql("SELECT page FROM treeshot.passages")) == (1, [(2,), (2,)])


def test_add_documents_several_images_are_described_concurrently(
    add_documents, document_directory, write_file, scorer
):
    barrier = asyncio.Barrier(3)
    sample = scorer.sample

    async def sample_after_barrier(*call):
        await asyncio.wait_for(barrier.wait(), 60)
        return await sample(*call)

    scorer.sample = sample_after_barrier
    for colour in ("red", "green", "blue"):
        write_file(f"{colour}.png", make_photo(colour))
    assert add_documents(document_directory).json["described"] == 3


@pytest.mark.parametrize("failure", [ModelError("too large"), ModelUnavailable("it is down")])
def test_add_documents_scorer_error_embeds_all_and_next_run_resumes(
    add_documents, pumps_page, scorer, count_rows, failure
):
    def raise_failure(*_):
        raise failure

    original_reply = scorer.reply
    scorer.reply = raise_failure
    result = add_documents(pumps_page)
    assert (result.status, result.json["undescribed"], count_rows()["passage_vectors"]) == (1, 1, 3)
    assert str(failure) in result.err
    scorer.reply = original_reply
    result = add_documents()
    assert (result.status, result.json["described"], result.json["undescribed"]) == (0, 1, 0)


def test_add_documents_edited_file_reprocesses_only_changed_passages(
    add_documents, pumps_page, scorer, sql, list_passage_texts, add_triple
):
    add_documents(pumps_page)
    add_triple("Prime", "pump", "needs", "priming")
    add_triple("yearly", "pump", "needs", "priming")
    add_triple("yearly", "valve", "is checked", "yearly")
    pumps_page.write_text("# Safety\n\nWear gloves.\n\n" + PUMPS_MARKDOWN.replace("yearly", "monthly"))
    assert (add_documents(pumps_page).counts, len(scorer.calls)) == ({"updated": 1, "embedded": 2}, 1)
    assert (list_passage_texts()[0], list_passage_texts()[-1], len(list_passage_texts())) == (
        "Wear gloves.",
        "Check valves monthly.",
        4,
    )
    assert sorted(sql("SELECT name FROM treeshot.terms")) == [("needs",), ("priming",), ("pump",)]


def test_add_documents_graph_flag_extracts_pending_passages_once(add_documents, write_file, scorer):
    add_documents(write_file("a.txt", "Mira Quen founded Zorblat."))
    assert scorer.calls == []
    assert [add_documents("--graph").json["extracted"] for _ in range(2)] == [1, 0]


def test_add_documents_changed_image_replaces_previous_image(add_documents, pumps_page, write_file, sql):
    add_documents(pumps_page)
    write_file("seal.png", make_photo("blue"))
    assert add_documents(pumps_page).json["described"] == 1
    assert sql("SELECT original FROM treeshot.images") == [(make_photo("blue"),)]


@pytest.mark.parametrize("method", ["name", "file", "directory", "prune", "all", "DELETE FROM", "TRUNCATE"])
def test_delete_document_any_method_removes_derived_rows(
    add_documents, kb, document_directory, pumps_page, write_file, sql, count_rows, add_triple, method
):
    add_documents(document_directory)
    add_triple("Prime", "pump", "needs", "priming")
    assert count_rows().keys() == set(DERIVED_TABLES) - {"passage_queue"}
    arguments_by_method = {"name": "manual/pumps.md", "file": pumps_page, "directory": document_directory}
    if method in arguments_by_method:
        assert kb("delete", "--document", arguments_by_method[method]).json["triples"] == 1
    elif method == "all":
        kb("delete", "--all", "--yes")
    elif method == "prune":
        pumps_page.unlink()
        (document_directory / "seal.png").unlink()
        write_file("empty.txt", "")
        assert add_documents(document_directory).json["vanished"] == ["manual/pumps.md"]
        assert add_documents(document_directory, "--prune").json["pruned"] == ["manual/pumps.md"]
    else:
        sql(f"{method} treeshot.documents{' CASCADE' * (method == 'TRUNCATE')}")
    assert count_rows() == {}


def test_delete_document_image_shared_with_example_is_kept(
    add_documents, kb, database, write_file, sql, count_rows
):
    insert_examples(database, [make_example("red")])
    [(original,)] = sql("SELECT original FROM treeshot.images")
    path = write_file("red.png", original)
    add_documents(path)
    kb("delete", "--document", path)
    assert count_rows() == {"images": 1}
    add_documents(path)
    sql("TRUNCATE treeshot.examples CASCADE")
    assert count_rows()["images"] == 1


def test_add_documents_moved_or_same_named_file_keeps_existing_documents(
    add_documents, kb, document_directory, write_file, scorer
):
    path = write_file("a/pump.png", make_photo())
    add_documents(path, write_file("b/pump.png", make_photo("blue")))
    assert list_document_names(kb) == ["b/pump.png", "pump.png"]
    assert add_documents(path.rename(document_directory / "moved.png")).counts == {"unchanged": 1}
    assert (list_document_names(kb), len(scorer.calls)) == (["b/pump.png", "moved.png"], 2)


def test_delete_document_directory_or_unknown_name_deletes_nothing(
    add_documents, kb, document_directory, write_file
):
    add_documents(write_file("a.txt", "One."), write_file("b.txt", "Two."))
    assert "would delete 2 documents: add --yes" in kb("delete", "--document", document_directory).err
    assert "has no document 'c.txt'" in kb("delete", "--document", "c.txt").err
    assert "a document needs --document" in kb("delete", "a.txt").err
    assert list_document_names(kb) == ["a.txt", "b.txt"]


def test_add_documents_different_encoder_is_rejected_until_embedded(
    add_documents, kb, pumps_page, monkeypatch
):
    add_documents(pumps_page, "--no-describe")
    for module in ("runtime", "encoder"):
        monkeypatch.setattr(f"treeshot.{module}.TransformerEncoder", lambda *_: ColourEncoder("newer"))
    assert "embedded with colours, not newer: run `treeshot kb embed" in add_documents(pumps_page).err
    assert kb("embed", "--drop-others").json["passages"] == 3
    stats = kb("stats").json
    assert [stats[kind] for kind in ("documents", "passages", "pictures", "undescribed")] == [1, 3, 1, 1]
    assert [(entry["encoder"], entry["passages_embedded"]) for entry in stats["encoders"]] == [("newer", 3)]


def test_export_collection_with_documents_fails_unless_examples_only(
    add_documents, kb, database, pumps_page, tmp_path, add_triple
):
    insert_examples(database, [make_example("red")])
    add_documents(pumps_page)
    add_triple("Prime", "pump", "needs", "priming")
    result = kb("export", tmp_path / "backup")
    assert (result.json["examples"], result.json["left_out"]) == (1, {"documents": 1, "triples": 1})
    assert result.status == 1 and "NOT a backup of 'default': it lacks 1 documents, 1 triples" in result.err
    assert kb("export", tmp_path / "sql", "--sql").status == 1
    assert kb("export", tmp_path / "backup", "--examples-only").status == 0


def test_pg_dump_restored_database_has_documents_and_triples(
    add_documents, kb, database_url, postgres, pumps_page, add_triple, monkeypatch
):
    add_documents(pumps_page)
    add_triple("Prime", "pump", "needs", "priming")
    expected_stats = kb("stats").json
    dump = subprocess.check_output([get_executable_path("pg_dump"), "--format=custom", database_url])
    with postgres.create_database("template0") as url:
        subprocess.run([get_executable_path("pg_restore"), "--dbname", url], input=dump, check=True)
        monkeypatch.setenv("TREESHOT_DATABASE", url)
        assert (kb("stats").json, add_documents(pumps_page).counts) == (expected_stats, {"unchanged": 1})
        assert kb("delete", "--document", pumps_page, "--yes").json["triples"] == 1


CRASH_SCRIPT = """
import os, sys
from functools import partial
from tests.support.fakes import ColourEncoder, ScriptedModel
from treeshot import runtime
from treeshot.cli import main
from treeshot.store import documents

def kill_after_calls(owner, name, call_count):
    function = getattr(owner, name)
    calls = iter(range(call_count, 0, -1))
    def call_and_kill(*arguments):
        result = function(*arguments)
        return os.kill(os.getpid(), 9) if next(calls) == 1 else result
    setattr(owner, name, call_and_kill)

runtime.TransformerEncoder = lambda *_: ColourEncoder()
runtime.Models = partial(runtime.Models, scorer=ScriptedModel(lambda *_: "A plain swatch of paint."))
steps = {
    "storing": (documents, "_replace_passages", 2),
    "embedding": (ColourEncoder, "encode", 3),
    "describing": (documents, "save_description", 1),
}
kill_after_calls(*steps[sys.argv.pop()])
main()
"""


def test_add_documents_killed_at_each_step_resumes(
    add_documents, document_directory, write_file, count_rows, scorer, pytestconfig, monkeypatch
):
    monkeypatch.setenv("TREESHOT_SCORER_CONCURRENCY", "1")
    for name in "ab":
        write_file(
            f"{name}.md", "".join(f"# Part {index}\nOil bearing {name}{index}.\n" for index in range(70))
        )
    for colour in ("red", "green", "blue"):
        write_file(f"{colour}.png", make_photo(colour))

    def run_until_killed(step):
        command = [
            sys.executable,
            "-c",
            CRASH_SCRIPT,
            "kb",
            "add-documents",
            document_directory,
            "--no-graph",
            step,
        ]
        assert subprocess.run(command, cwd=pytestconfig.rootpath).returncode == -9
        return [count_rows().get(table, 0) for table in ("documents", "passages", "passage_vectors")]

    assert run_until_killed("storing") == [1, 70, 0]
    assert run_until_killed("embedding") == [5, 143, 128]
    assert run_until_killed("describing") == [5, 143, 142]
    assert (add_documents(document_directory).counts, len(scorer.calls)) == (
        {"unchanged": 5, "embedded": 3},
        2,
    )
    assert count_rows() == {"documents": 5, "passages": 143, "passage_vectors": 143, "images": 3}
