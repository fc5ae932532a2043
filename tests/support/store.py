import time

from tests.support.fakes import ColourEncoder, make_example
from treeshot.kb_builder.embedding import embed_collection
from treeshot.settings.storage import RetrievalSettings
from treeshot.store import examples

SETTINGS = RetrievalSettings()
ENCODER = ColourEncoder()


def make_colour_examples(count):
    """Return `count` examples whose colours range from blue to red."""
    levels = [255 * index // (count - 1) for index in range(count)]
    return [
        make_example(f"e{index}", (level, index % 7, 255 - level), "red" if level > 127 else "blue")
        for index, level in enumerate(levels)
    ]


def insert_examples(database, rows, collection="default", encoder=ENCODER, **options):
    examples.upsert_examples(database, collection, rows)
    return embed_collection(database, encoder, collection, SETTINGS, **{"recalibrate": False} | options)


def search_nearest(index, problem, collection="default", **options):
    return index.find_nearest(collection, ENCODER.encode([problem])[0], SETTINGS, **options)


def get_example_ids(hits):
    return [hit.example.id for hit in hits]


def wait_until_sync(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.05)


def is_waiting_for_lock(sql):
    """Return a row for each connection to this database that is waiting for a lock."""
    return sql(
        "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    )
