import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fakes import ColourEncoder, make_example
from tests.support.store import (
    ENCODER,
    SETTINGS,
    get_example_ids,
    insert_examples,
    is_waiting_for_lock,
    make_colour_examples,
    search_nearest,
    wait_until_sync,
)
from treeshot.errors import TreeshotError
from treeshot.kb_builder import embedding
from treeshot.kb_builder.embedding import embed_collection, embed_pending
from treeshot.store import collections, embedding_queue, examples, spaces
from treeshot.store.database import execute_sql
from treeshot.store.retrieval import ExampleIndex


class RecordingEncoder(ColourEncoder):
    """Records the problems that have images, and calls `on_batch` for each batch that has any."""

    def __init__(self, name=ENCODER.name, on_batch=lambda: None):
        super().__init__(name)
        self.encoded_problems = []
        self.on_batch = on_batch

    def encode(self, problems):
        if image_problems := [problem for problem in problems if problem.images]:
            self.encoded_problems += image_problems
            self.on_batch()
        return super().encode(problems)


def test_embed_with_recalibration_reports_progress_and_encodes_each_example_once(database):
    encoder = RecordingEncoder()
    reports = []
    result = insert_examples(
        database,
        make_colour_examples(70),
        encoder=encoder,
        recalibrate=True,
        advance=lambda *report: reports.append(report),
    )
    assert (result.example_count, len(encoder.encoded_problems)) == (70, 70)
    assert reports == [(0, 70), (32, 70), (64, 70), (70, 70)]
    assert ExampleIndex(database, encoder.name).get_space_by_name("default").calibration["trust"]


def test_probes_for_sampled_example_exclude_that_example(database):
    insert_examples(database, make_colour_examples(12))
    space = spaces.get_state(database, "default").get_serving_space(ENCODER.name)
    probes = list(ExampleIndex(database, ENCODER.name).sample_neighbours(space, 5, SETTINGS))
    assert len(probes) == 5
    assert all(len(hits) == 11 and probe.id not in get_example_ids(hits) for probe, hits in probes)


def test_embed_with_ids_skips_other_queued_examples(database):
    index = ExampleIndex(database, ENCODER.name)
    assert (
        insert_examples(
            database, rows := make_colour_examples(20), ids=["e7"], recalibrate=True
        ).example_count
        == 1
    )
    assert get_example_ids(search_nearest(index, rows[0].problem)) == ["e7"]
    assert embed_pending(database, ENCODER, SETTINGS) > 0
    wait_until_sync(lambda: not embed_pending(database, ENCODER, SETTINGS))
    assert index.get_space_by_name("default").calibration["trust"]


def test_embed_with_concurrent_workers_encodes_each_example_once(database):
    examples.upsert_examples(database, "default", make_colour_examples(96))
    barrier = threading.Barrier(3, timeout=120)
    workers = [RecordingEncoder(on_batch=barrier.wait) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        results = pool.map(
            lambda worker: embed_collection(database, worker, "default", SETTINGS, recalibrate=False), workers
        )
        assert [result.example_count for result in results] == [32, 32, 32]
    assert len({problem for worker in workers for problem in worker.encoded_problems}) == 96


CRASHING_SCRIPT = """
import os, sys
from tests.support.fakes import ColourEncoder
from treeshot.kb_builder.embedding import embed_collection
from treeshot.settings import load_settings
from treeshot.store.database import Database

class CrashingEncoder(ColourEncoder):
    calls = 0
    def encode(self, problems):
        self.calls += 1
        if self.calls == 3:
            os.kill(os.getpid(), 9)
        return super().encode(problems)

settings = load_settings(database=sys.argv[1])
embed_collection(Database(settings), CrashingEncoder(), "default", settings.retrieval)
"""


def test_embed_after_sigkill_resumes(database, database_url, sql, pytestconfig):
    examples.upsert_examples(database, "default", make_colour_examples(70))
    assert (
        subprocess.run(
            [sys.executable, "-c", CRASHING_SCRIPT, database_url], cwd=pytestconfig.rootpath
        ).returncode
        == -9
    )
    assert insert_examples(database, []).example_count == 70 - 32
    assert sql("SELECT count(*) FROM treeshot.embeddings") == [(70,)]


def change_during_encoding(database, sql, change):
    """Embed one example, and run `change` in another thread while it is being encoded."""
    with ThreadPoolExecutor() as pool:
        futures = []

        def submit_change():
            if not futures:
                futures.append(pool.submit(change))
                wait_until_sync(lambda: futures[0].done() or is_waiting_for_lock(sql))

        insert_examples(database, [make_example("a")], encoder=RecordingEncoder(on_batch=submit_change))
        futures[0].result()


def test_embed_when_problem_changes_during_encoding_discards_old_vector(database, sql):
    changed_example = make_example("a", "blue", question="Which animal?")
    change_during_encoding(
        database, sql, lambda: examples.upsert_examples(database, "default", [changed_example])
    )
    embed_pending(database, ENCODER, SETTINGS)
    [hit] = search_nearest(ExampleIndex(database, ENCODER.name), changed_example.problem)
    assert hit.similarity.score == pytest.approx(1, abs=0.01)


def test_delete_collection_during_encoding_succeeds(database, sql):
    change_during_encoding(database, sql, lambda: collections.delete_collection(database, "default"))
    assert sql("SELECT count(*) FROM treeshot.embeddings") == [(0,)]
    assert sql("SELECT indexname FROM pg_indexes WHERE indexname ~ '^space_[0-9]'") == []


def test_create_space_during_concurrent_insert_queues_the_row(database, sql):
    examples.upsert_examples(database, "default", [make_example("a")])
    with ThreadPoolExecutor() as pool:
        with database.transaction() as connection:
            execute_sql(connection, "INSERT INTO treeshot.examples (question, answer) VALUES ('late', 'a')")
            future = pool.submit(insert_examples, database, [])
            wait_until_sync(lambda: future.done() or is_waiting_for_lock(sql))
        assert future.result().example_count == 2


def test_new_encoder_until_reembedded_is_rejected_while_old_one_serves(database, sql):
    insert_examples(database, rows := make_colour_examples(40))
    old_index = ExampleIndex(database, ENCODER.name)
    new_index = ExampleIndex(database, "newer")
    expected_message = "embedded with colours, not newer: run `treeshot kb embed --collection default`"

    def assert_only_old_encoder_serves():
        assert get_example_ids(search_nearest(old_index, rows[0].problem))[0] == "e0"
        with pytest.raises(TreeshotError, match=expected_message):
            new_index.get_space_by_name("default")
        with pytest.raises(TreeshotError, match=expected_message):
            spaces.drop_other_spaces(database, "default", "newer")

    encoder = RecordingEncoder("newer", assert_only_old_encoder_serves)
    with pytest.raises(TreeshotError, match=expected_message):
        insert_examples(database, [], encoder=encoder)
    assert embed_pending(database, encoder, SETTINGS) == 0
    assert insert_examples(database, [], encoder=encoder, new_encoder=True).example_count == 40
    assert search_nearest(new_index, rows[0].problem) == search_nearest(old_index, rows[0].problem)

    assert spaces.drop_other_spaces(database, "default", "newer") == ["colours"]
    assert sql("SELECT count(*) FROM treeshot.embeddings") == [(40,)]
    with pytest.raises(TreeshotError, match="embedded with newer, not colours"):
        old_index.get_space_by_name("default")


def test_recalibration_after_small_change_waits_for_the_interval(database, sql, monkeypatch):
    insert_examples(database, make_colour_examples(60), recalibrate=True)
    sql("UPDATE treeshot.examples SET answer = 'pink' WHERE id = 'e1'")
    embed_pending(database, ENCODER, SETTINGS)
    assert spaces.get_state(database, "default").is_stale(ENCODER.name)
    monkeypatch.setattr(embedding, "_RECALIBRATE_SECONDS", 0)
    embed_pending(database, ENCODER, SETTINGS)
    assert not spaces.get_state(database, "default").is_stale(ENCODER.name)


def test_claim_during_alter_table_does_not_deadlock(database, sql, monkeypatch):
    def read_after_alter(*arguments, read_batch=embedding_queue._read_batch):
        alter_futures.append(pool.submit(alter_table))
        wait_until_sync(lambda: is_waiting_for_lock(sql))
        return pool.submit(read_batch, *arguments).result(20)

    def alter_table():
        with database.connect() as connection:
            connection.exec_driver_sql("ALTER TABLE treeshot.examples ADD CHECK (answer <> 'unknown')")

    monkeypatch.setattr(embedding_queue, "_read_batch", read_after_alter)
    alter_futures = []
    with ThreadPoolExecutor() as pool:
        assert insert_examples(database, make_colour_examples(2)).example_count == 2
    alter_futures[0].result()
