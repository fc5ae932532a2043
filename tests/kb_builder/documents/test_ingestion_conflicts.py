"""`kb add-documents` overwrites neither a different document nor a change made by SQL."""

import pytest

from tests.support.documents import make_photo
from treeshot.errors import BadInput
from treeshot.store import documents
from treeshot.store.documents import Document, Passage

PAGE = "# Pumps\n\nPrime the pump.\n\n![A seal](seal.png)\n\n# Valves\n\nCheck valves yearly.\n"
INSERT = "INSERT INTO treeshot.passages (document, text) SELECT key, 'Added by SQL.' FROM treeshot.documents"
DELETE = "DELETE FROM treeshot.passages WHERE text = 'Prime the pump.'"
DROP_RECORD = "UPDATE treeshot.documents SET fingerprint = split_part(fingerprint, chr(10), 1)"
"""Restores the fingerprint format that has no import record."""


@pytest.fixture
def page(write_file, add_documents):
    write_file("seal.png", make_photo())
    path = write_file("pumps.md", PAGE)
    add_documents(path)
    return path


@pytest.mark.parametrize("statement", [INSERT, DELETE])
@pytest.mark.parametrize("has_record", [True, False])
def test_add_documents_sql_edit_survives_until_replace(
    add_documents, page, sql, list_passage_texts, statement, has_record
):
    if not has_record:
        sql(DROP_RECORD)
    sql(statement)
    expected = list_passage_texts()
    result = add_documents(page)
    assert (result.status, result.json["unchanged"], list_passage_texts()) == (0, 1, expected)
    page.write_text(PAGE.replace("yearly", "monthly"))
    result = add_documents(page)
    assert (result.status, list_passage_texts()) == (1, expected)
    assert "--replace" in result.err
    assert add_documents(page, "--replace").json["updated"] == 1
    assert list_passage_texts() == [
        "Prime the pump.",
        "A seal\nA plain swatch of paint.",
        "Check valves monthly.",
    ]


@pytest.mark.parametrize(("statements", "status"), [([DROP_RECORD], 0), ([DROP_RECORD, INSERT], 1)])
def test_add_documents_edited_file_without_record_updates_unless_sql_inserted(
    add_documents, page, sql, list_passage_texts, statements, status
):
    for statement in statements:
        sql(statement)
    page.write_text(PAGE.replace("yearly", "monthly"))
    assert add_documents(page).status == status
    assert ("Check valves monthly." in list_passage_texts()) == (status == 0)


def test_add_documents_same_edit_in_file_and_sql_is_no_conflict(
    add_documents, write_file, sql, list_passage_texts
):
    path = write_file("a.md", "# A\n\nPrime the pump.\n\n# B\n\nOil it.")
    add_documents(path)
    sql(DELETE)
    path.write_text("# B\n\nOil it.")
    assert add_documents(path).status == 0
    path.write_text("# B\n\nOil it weekly.")
    assert (add_documents(path).status, list_passage_texts()) == (0, ["Oil it weekly."])


def test_add_documents_name_and_url_set_by_sql_survive_edit_and_move(
    add_documents, write_file, document_directory, sql
):
    markup = "<link rel=canonical href='https://example.com/{0}'><p>Version {0}.</p>"
    query = "SELECT name, url FROM treeshot.documents"
    add_documents(write_file("a.html", markup.format(1)))
    add_documents(write_file("a.html", markup.format(2)))
    assert sql(query) == [("a.html", "https://example.com/2")]
    sql("UPDATE treeshot.documents SET name = 'Handbook', url = 'https://example.com/sql'")
    path = write_file("a.html", markup.format(3))
    assert add_documents(path).json["updated"] == 1
    add_documents(path.rename(document_directory / "b.html"))
    assert sql(query) == [("Handbook", "https://example.com/sql")]
    add_documents(document_directory / "b.html", "--replace")
    assert sql(query) == [("Handbook", "https://example.com/3")]


def test_add_documents_url_without_record_follows_base_url(add_documents, page, sql):
    add_documents(page, "--base-url", "https://example.com/old")
    sql(DROP_RECORD)
    add_documents(page)
    assert sql("SELECT url FROM treeshot.documents") == [("https://example.com/old/pumps.md",)]
    add_documents(page, "--base-url", "https://example.com/new")
    assert sql("SELECT url FROM treeshot.documents") == [("https://example.com/new/pumps.md",)]


def test_add_documents_prune_keeps_same_name_from_another_directory(
    add_documents, write_file, document_directory, list_passage_texts
):
    first_path = write_file("a/docs/notes.txt", "From a.")
    write_file("b/docs/notes.txt", "From b.")
    add_documents(document_directory / "a/docs")
    first_path.unlink()
    result = add_documents(document_directory / "b/docs", "--prune")
    assert (result.json["pruned"], sorted(list_passage_texts())) == ([], ["From a.", "From b."])
    assert "kb delete --document" in result.err


def test_add_documents_emptied_file_keeps_passages_until_replace(
    add_documents, write_file, list_passage_texts
):
    add_documents(write_file("a.txt", "Oil it."))
    assert (add_documents(path := write_file("a.txt", "")).status, list_passage_texts()) == (1, ["Oil it."])
    assert (add_documents(path, "--replace").status, list_passage_texts()) == (0, [])


def test_add_documents_page_added_again_alone_keeps_parent_directory_images(
    add_documents, write_file, document_directory
):
    write_file("images/seal.png", make_photo())
    path = write_file("pages/a.md", "Text.\n\n![A seal](../images/seal.png)")
    add_documents(document_directory)
    result = add_documents(path)
    assert (result.counts, result.json["pictures"]) == ({"unchanged": 1}, 1)


@pytest.mark.parametrize("use_sql", [True, False])
def test_add_documents_deleted_document_stays_deleted_until_requested(
    add_documents, kb, page, document_directory, sql, use_sql
):
    for restoring_arguments in ([page], [document_directory, "--replace"]):
        if use_sql:
            sql("DELETE FROM treeshot.documents")
        else:
            assert kb("delete", "--document", page).status == 0
        result = add_documents(document_directory)
        assert (result.status, result.json["documents"]) == (0, 0)
        assert "was deleted" in result.err
        assert add_documents(*restoring_arguments).json["added"] == 1
        assert sql("SELECT * FROM treeshot.deleted_documents") == []


def test_add_documents_pruned_file_or_deleted_collection_is_added_again(
    add_documents, kb, write_file, document_directory
):
    write_file("a.txt", "Oil it.")
    path = write_file("b.txt", "Prime it.")
    add_documents(document_directory)
    path.unlink()
    assert add_documents(document_directory, "--prune").json["pruned"] == ["manual/b.txt"]
    write_file("b.txt", "Prime it.")
    assert add_documents(document_directory).json["added"] == 1
    kb("delete", "--document", path)
    assert kb("delete", "--all", "--yes").status == 0
    assert add_documents(document_directory).json["added"] == 2


def test_save_name_taken_by_another_origin_is_rejected(database, list_passage_texts):
    documents.save_document(database, "default", Document("a.txt", origin="/one/a.txt"), [Passage("One.")])
    with pytest.raises(BadInput, match="another document"):
        documents.save_document(
            database, "default", Document("a.txt", origin="/two/a.txt"), [Passage("Two.")]
        )
    assert list_passage_texts() == ["One."]
