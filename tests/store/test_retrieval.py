import numpy as np
import pytest

from tests.support.fakes import make_example
from tests.support.store import (
    ENCODER,
    SETTINGS,
    get_example_ids,
    insert_examples,
    make_colour_examples,
    search_nearest,
)
from treeshot.encoder import IMAGE_WEIGHT, Embedding, Vectors
from treeshot.errors import TreeshotError
from treeshot.settings.storage import StorageSettings
from treeshot.store import image_storage, retrieval, spaces, vectors
from treeshot.store.database import Database, execute_sql, fetch_binary
from treeshot.store.retrieval import ExampleIndex
from treeshot.types import Example, Problem

WIDTH = 48


def normalise_rows(rows):
    return (rows / np.linalg.norm(rows, axis=-1, keepdims=True)).astype(np.float32)


def compute_expected_score(query, stored, weight=SETTINGS.token_weight):
    def score_modality(query_vectors, stored_vectors):
        maxsim = (
            (query_vectors.tokens @ stored_vectors.tokens.T).max(axis=1).mean()
            if len(query_vectors.tokens) and len(stored_vectors.tokens)
            else 0
        )
        return (1 - weight) * query_vectors.pooled @ stored_vectors.pooled + weight * maxsim

    return IMAGE_WEIGHT * score_modality(query.image, stored.image) + (1 - IMAGE_WEIGHT) * score_modality(
        query.text, stored.text
    )


@pytest.mark.parametrize("weight", [0, 0.25, 1])
def test_score_of_packed_vectors_matches_the_formula(weight):
    rng = np.random.default_rng(0)

    def make_vectors(count, width):
        tokens = rng.normal(size=(count, width))
        tokens[:, 0] += 8  # real encoders have such outlying dimensions
        return Vectors(normalise_rows(rng.normal(size=width)) * bool(count), normalise_rows(tokens))

    stored = [
        Embedding(make_vectors(image_tokens, 768), make_vectors(text_tokens, 384))
        for image_tokens, text_tokens in [(16, 9), (0, 32), (32, 0), (16, 1)]
    ]
    for query in stored:
        score, image, text, _ = vectors.score_embeddings(
            query, [vectors.pack_embedding(embedding) for embedding in stored], weight
        )
        assert score == pytest.approx(
            [compute_expected_score(query, embedding, weight) for embedding in stored], abs=1e-3
        )
        assert image == pytest.approx(
            [query.image.pooled @ embedding.image.pooled for embedding in stored], abs=1e-3
        )
        assert text == pytest.approx(
            [query.text.pooled @ embedding.text.pooled for embedding in stored], abs=1e-3
        )


def test_nearest_with_image_and_question_ranks_by_both(database):
    insert_examples(
        database,
        [
            make_example("image", "red", question="How many legs has it?"),
            make_example("both", "red"),
            make_example("text", "blue"),
            make_example("neither", "blue", question="How many legs has it?"),
        ],
    )
    index = ExampleIndex(database, ENCODER.name)
    query = make_example("q", "red").problem
    result_ids = get_example_ids(search_nearest(index, query))
    assert (result_ids[0], result_ids[-1]) == ("both", "neither")
    assert get_example_ids(search_nearest(index, query, exclude_ids={"both", "absent\0"})) == result_ids[1:]


def test_caches_when_full_stay_bounded_and_change_no_result(database, monkeypatch):
    insert_examples(database, rows := make_colour_examples(30))
    expected = search_nearest(ExampleIndex(database, ENCODER.name), rows[3].problem)
    monkeypatch.setattr(retrieval, "VECTOR_CACHE_BYTES", 2000)
    monkeypatch.setattr(retrieval, "IMAGE_CACHE_BYTES", 10)
    index = ExampleIndex(database, ENCODER.name)
    for _ in range(2):
        assert (hits := search_nearest(index, rows[3].problem)) == expected
        assert all(hit.example.problem.images[0].data for hit in hits)
    assert 0 < index._vector_cache._items.currsize <= 2000


def test_index_with_unknown_or_unembedded_collection_names_the_command(database, sql):
    index = ExampleIndex(database, ENCODER.name)
    with pytest.raises(TreeshotError, match="no collection named 'default'"):
        index.get_space_by_name("default")
    sql("INSERT INTO treeshot.examples (question, answer) VALUES ('?', 'a')")
    with pytest.raises(TreeshotError, match="treeshot kb embed --collection default"):
        index.get_space_by_name("default")


def test_nearest_when_example_is_deleted_during_search_omits_it(database, sql, monkeypatch):
    def load_after_delete(*arguments, load=image_storage.load_images):
        sql("DELETE FROM treeshot.examples WHERE id = 'e0'")
        sql("DELETE FROM treeshot.example_history")  # which would retain the image
        return load(*arguments)

    insert_examples(database, rows := make_colour_examples(2))
    monkeypatch.setattr(image_storage, image_storage.load_images.__name__, load_after_delete)
    assert get_example_ids(search_nearest(ExampleIndex(database, ENCODER.name), rows[0].problem)) == ["e1"]


class ClusterEncoder:
    """An encoder with one text vector and 30 image clusters. Names that start with "same" share one image vector."""

    name = "clusters"
    centres = normalise_rows(np.random.default_rng(0).normal(size=(31, WIDTH)))

    def encode(self, problems):
        return [self.encode_name(problem.question) for problem in problems]

    def encode_name(self, name):
        rng = np.random.default_rng(list(name.encode()))
        common = self.centres[-1]
        cluster_vector = self.centres[rng.integers(30)] + 0.5 * normalise_rows(rng.normal(size=WIDTH))
        image = normalise_rows(common + (self.centres[0] if name.startswith("same") else cluster_vector))
        return Embedding(Vectors(image, image[None]), Vectors(common, common[None]))


@pytest.fixture(scope="module")
def large_database(postgres):
    """`large` is too large to be searched without its index, and `small` holds 1% of the rows."""
    names = {
        "large": [f"same {n}" for n in range(2500)] + [f"row {n}" for n in range(2000)],
        "small": [f"other {n}" for n in range(45)],
    }
    with postgres.create_database() as url, Database(StorageSettings(database=url)) as database:
        for collection, members in names.items():
            insert_examples(
                database,
                [Example(name, Problem(name), ("a",)) for name in members],
                collection,
                ClusterEncoder(),
            )
        with database.connect() as connection:
            execute_sql(connection, "ALTER TABLE treeshot.embeddings SET (autovacuum_enabled = false)")
        yield database


def measure_recall(database, collection):
    encoder = ClusterEncoder()
    index = ExampleIndex(database, ClusterEncoder.name)
    recalls = []
    with database.connect() as connection:
        names = execute_sql(
            connection, "SELECT id FROM treeshot.examples WHERE collection = :c", c=collection
        ).scalars()
        image_vectors = {name: encoder.encode_name(name).image.pooled for name in names}
    image_matrix = np.stack(list(image_vectors.values()))
    for n in range(50):
        query = encoder.encode_name(f"query {n}")
        threshold = np.sort(image_matrix @ query.image.pooled)[-20] - 1e-3
        result_ids = get_example_ids(index.find_nearest(collection, query, SETTINGS))
        recalls.append(sum(image_vectors[name] @ query.image.pooled >= threshold for name in result_ids) / 20)
    return np.mean(recalls)


def test_shortlist_in_large_collection_uses_the_hnsw_index(large_database):
    space = spaces.get_state(large_database, "large").get_serving_space(ClusterEncoder.name)
    with large_database.transaction() as connection:
        scan_count_sql = f"SELECT pg_stat_get_xact_numscans('treeshot.space_{space.id}'::regclass)"
        initial_scan_count = execute_sql(connection, scan_count_sql).scalar()
        assert (
            len(retrieval.fetch_shortlist(connection, space, ClusterEncoder().encode_name("q"), SETTINGS))
            == 100
        )
        assert execute_sql(connection, scan_count_sql).scalar() == initial_scan_count + 1


def test_recall_with_duplicates_small_collection_or_deletes_stays_high(large_database):
    assert measure_recall(large_database, "large") >= 0.98
    assert measure_recall(large_database, "small") == 1
    with large_database.connect() as connection:
        execute_sql(
            connection, "UPDATE treeshot.spaces SET calibrated_size = 4500"
        )  # so the index stays in use
        execute_sql(connection, "DELETE FROM treeshot.examples WHERE collection = 'large' AND key % 2 = 0")
    assert measure_recall(large_database, "large") >= 0.98


def test_stored_pooled_vector_in_binary_transfer_keeps_its_half_precision_values(database):
    insert_examples(database, rows := make_colour_examples(2))
    with database.connect() as connection:
        stored = fetch_binary(connection, "SELECT example, pooled FROM treeshot.embeddings ORDER BY example")
    for (key, pooled), embedding in zip(stored, ENCODER.encode([row.problem for row in rows]), strict=True):
        expected = vectors.perturb_vector(embedding.get_pooled_vector(), key).astype(np.float16)
        np.testing.assert_array_equal(pooled.to_numpy(), expected)
