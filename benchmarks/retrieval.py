"""Measure retrieval, excluding encoding: latency against MaxSim in SQL and against size, and recall.

    python benchmarks/retrieval.py fill --data-dir DIR [--rows 200000]     slow, once, resumable
    python benchmarks/retrieval.py run --data-dir DIR [--queries 100]
    python benchmarks/retrieval.py recall --data-dir DIR --collection NAME  on an existing collection

Recall is the fraction of the exact top 20, by final score over all rows, that retrieval returns. The
synthetic rows have vectors of the real dimensions but no image bytes, and occupy about 9 GB.
"""

import argparse
import statistics
import sys
import time
from functools import cache

import numpy as np
from pgvector import HalfVector
from pgvector.psycopg import register_vector

from treeshot.encoder import IMAGE_GRID_SIZE, IMAGE_WEIGHT, MAX_TEXT_TOKENS, Embedding, Vectors
from treeshot.encoder.vectors import normalise_vectors
from treeshot.migrations import runner
from treeshot.settings import load_settings
from treeshot.settings.storage import RetrievalSettings
from treeshot.store import embedding_queue, retrieval, spaces, vectors
from treeshot.store.database import Database

ENCODER_NAME = "synthetic"
IMAGE_WIDTH = 768
TEXT_WIDTH = 384
LATENT_FEATURE_COUNT = 24
ROWS_PER_CLASS = 200
QUESTION_COUNT = 40
FIRST_QUERY_INDEX = 10**9


def sample_unit_vectors(rng, *shape):
    return normalise_vectors(rng.standard_normal(shape, dtype=np.float32))


@cache
def get_seeded_vectors(*seed, shape):
    return sample_unit_vectors(np.random.default_rng(seed), *shape)


def generate_embedding(row_index, size):
    """Return the embedding of row `row_index` in a collection of `size` rows.

    Images form classes of about 200 rows, and classes form families of 20. Within a class, images differ by
    independent noise and in 24 latent features, which affect both the pooled vector and the tokens. Two
    thirds of the rows repeat one of 40 standard questions verbatim.
    """
    rng = np.random.default_rng([size, row_index])
    class_index = int(rng.integers(max(1, size // ROWS_PER_CLASS)))
    centre = (
        0.7 * get_seeded_vectors(0, shape=(IMAGE_WIDTH,))
        + 0.4 * get_seeded_vectors(1, class_index // 20, shape=(IMAGE_WIDTH,))
        + 0.4 * get_seeded_vectors(2, class_index, shape=(IMAGE_WIDTH,))
        + 0.35
        * sample_unit_vectors(rng, LATENT_FEATURE_COUNT)
        @ get_seeded_vectors(3, class_index // 20, shape=(LATENT_FEATURE_COUNT, IMAGE_WIDTH))
    )
    cells = IMAGE_GRID_SIZE**2, IMAGE_WIDTH
    image = Vectors(
        normalise_vectors(centre + 0.2 * sample_unit_vectors(rng, IMAGE_WIDTH)),
        normalise_vectors(
            centre + 0.4 * get_seeded_vectors(4, shape=cells) + 0.5 * sample_unit_vectors(rng, *cells)
        ),
    )
    question_rng = np.random.default_rng([5, class_index % QUESTION_COUNT])
    sentence = question_rng.integers(2000, size=question_rng.integers(8, MAX_TEXT_TOKENS + 1))
    if rng.random() < 1 / 3:
        sentence[rng.integers(len(sentence), size=3)] = rng.integers(2000, size=3)
    word_vectors = get_seeded_vectors(6, shape=(2000, TEXT_WIDTH))[sentence]
    return Embedding(
        image,
        Vectors(
            normalise_vectors(word_vectors.mean(axis=0)),
            normalise_vectors(word_vectors + word_vectors.mean(axis=0)),
        ),
    )


def get_collection_sizes(rows):
    """Return the row count by collection name. Every second row of `halved` is deleted after indexing."""
    return {"medium": rows // 10, "halved": rows // 10, "small": rows * 12 // 1000, "large": rows}


def fill_database(database: Database, rows):
    with database.connect_unchecked() as connection:
        runner.apply_builtin_migrations(connection)
        connection.execute(
            """SET synchronous_commit = off; SET maintenance_work_mem = '2GB';
            SET max_parallel_maintenance_workers = 0;
            CREATE TABLE IF NOT EXISTS filled (name text, size int, index_sql text, done boolean);
            -- Deleted rows stay in the index, as they do until the next vacuum.
            ALTER TABLE treeshot.embeddings SET (autovacuum_enabled = false)"""
        )
        for name, size in get_collection_sizes(rows).items():
            fill_collection(database, connection, name, size)
        # Simulate autovacuum. Before a vacuum, the first read of each page also writes it.
        connection.execute("VACUUM (ANALYZE, INDEX_CLEANUP OFF)")


def fill_collection(database: Database, connection, name, size):
    connection.execute("INSERT INTO treeshot.collections VALUES (%s) ON CONFLICT DO NOTHING", [name])
    space = spaces.create_space(database, name, ENCODER_NAME, IMAGE_WIDTH + TEXT_WIDTH)
    index = f"treeshot.space_{space.id}"
    if not connection.execute("SELECT FROM filled WHERE name = %s", [name]).rowcount:
        with connection.transaction():
            connection.execute(
                "INSERT INTO filled VALUES (%s, %s, pg_get_indexdef(%s::regclass))", [name, size, index]
            )
            connection.execute(f"DROP INDEX {index}")
    size, index_sql, done = connection.execute(
        "SELECT size, index_sql, done FROM filled WHERE name = %s", [name]
    ).fetchone()
    if done:
        return
    [stored_count] = connection.execute(
        "SELECT count(*) FROM treeshot.embeddings WHERE space = %s", [space.id]
    ).fetchone()
    for start in range(stored_count, size, 5000):
        copy_rows(connection, space, range(start, min(size, start + 5000)), size)
        print(f"{name}: {min(size, start + 5000)}/{size}", file=sys.stderr)
    with connection.transaction():
        connection.execute(index_sql)
        if name == "halved":
            connection.execute(
                "DELETE FROM treeshot.examples WHERE collection = 'halved' AND id::int % 2 = 0"
            )
        connection.execute("UPDATE filled SET done = true WHERE name = %s", [name])
    embedding_queue.mark_finished(database, space)
    spaces.save_calibration(database, space, {}, spaces.get_state(database, name).drift)
    print(f"{name}: indexed", file=sys.stderr)


def copy_rows(connection, space: spaces.Space, row_indexes, size):
    with connection.transaction():
        connection.execute("SET LOCAL session_replication_role = replica")  # no triggers
        keys = connection.execute(
            """INSERT INTO treeshot.examples (collection, id, question, answer, answers)
            SELECT %s, n, 'What is this?', 'a', '{a}' FROM generate_series(%s::int, %s::int) n RETURNING key""",
            [space.collection, row_indexes[0], row_indexes[-1]],
        ).fetchall()
        with connection.cursor().copy("COPY treeshot.embeddings FROM STDIN (FORMAT BINARY)") as copy:
            copy.set_types(["int4", "int8", "int8", "bytea", "bytea"])
            for (key,), row_index in zip(keys, row_indexes, strict=True):
                packed = vectors.pack_embedding(embedding := generate_embedding(row_index, size))
                pooled = HalfVector(vectors.perturb_vector(embedding.get_pooled_vector(), key)).to_binary()
                copy.write_row([space.id, key, vectors.compute_stamp(packed), pooled, packed])


def fetch_vectors(connection, space: spaces.Space, keys):
    sql = "SELECT example, vectors FROM treeshot.embeddings WHERE space = %s AND example = ANY(%s)"
    return dict(connection.execute(sql, [space.id, keys], binary=True).fetchall())


def iterate_exact_scores(
    connection, space: spaces.Space, queries: list[Embedding], excluded_keys, settings: RetrievalSettings
):
    """Yield each query's top scores over all rows, skipping only rows that a MaxSim of 1 could not promote."""
    query_vectors = np.stack([query.get_pooled_vector() for query in queries])
    keys = []
    pooled = []
    with connection.transaction(), connection.cursor("everything", binary=True) as cursor:
        cursor.execute("SELECT example, pooled FROM treeshot.embeddings WHERE space = %s", [space.id])
        while rows := cursor.fetchmany(5000):
            keys += [key for key, _ in rows]
            block = np.stack([HalfVector.from_binary(vector).to_numpy() for _, vector in rows])
            pooled.append(query_vectors @ block.astype(np.float32).T)
    weight = settings.token_weight
    top_count = settings.candidates
    for query, excluded_key, similarities in zip(queries, excluded_keys, np.hstack(pooled), strict=True):
        order = np.argsort(-similarities)
        top_scores = []
        for start in range(0, len(order), 250):
            if (
                len(top_scores) == top_count
                and (1 - weight) * similarities[order[start]] + weight + 0.005 < top_scores[-1]
            ):
                break
            packed_by_key = fetch_vectors(
                connection, space, [keys[i] for i in order[start : start + 250] if keys[i] != excluded_key]
            )
            if packed_by_key:
                top_scores = sorted(
                    [*top_scores, *vectors.score_embeddings(query, list(packed_by_key.values()), weight)[0]],
                    reverse=True,
                )[:top_count]
        yield top_scores


def measure_recall(
    database: Database,
    space: spaces.Space,
    queries: list[Embedding],
    settings: RetrievalSettings,
    excluded_rows=None,
):
    """Return the mean recall of `queries`. A row that ties with the lowest exact top score counts as a hit."""
    index = retrieval.ExampleIndex(database, space.encoder)
    excluded_rows = excluded_rows or [(None, "")] * len(queries)
    recalls = []
    with database.connect_unchecked() as connection:
        exact = iterate_exact_scores(connection, space, queries, [key for key, _ in excluded_rows], settings)
        for query, (_, example_id), top_scores in zip(queries, excluded_rows, exact, strict=True):
            hits = index.find_nearest(space.collection, query, settings, {example_id})
            recalls.append(
                sum(hit.similarity.score >= top_scores[-1] - 1e-6 for hit in hits) / len(top_scores)
            )
    return statistics.mean(recalls)


MAXSIM = (
    "coalesce((SELECT avg((SELECT max(-(q <#> d)) FROM unnest(t.{0}) d)) FROM unnest((TABLE {0}s)) q), 0)"
)
MAXSIM_IN_SQL = f"""
    WITH images AS MATERIALIZED (SELECT %(image)b::halfvec[]), texts AS MATERIALIZED (SELECT %(text)b::halfvec[])
    SELECT s.example, (1 - %(weight)s) * s.similarity + %(weight)s * (
        {IMAGE_WEIGHT} * {MAXSIM.format("image")} + {1 - IMAGE_WEIGHT} * {MAXSIM.format("text")}) AS score
    FROM treeshot.shortlist(%(space)s, %(pooled)s::text, %(size)s, %(breadth)s) s,
        LATERAL (SELECT image[:] AS image, text[:] AS text FROM tokens WHERE example = s.example OFFSET 0) t
    ORDER BY score DESC LIMIT %(top)s"""


def to_halfvecs(modality: Vectors):
    return [HalfVector(token) for token in modality.tokens]


def prepare_sql_tokens(
    database: Database, connection, space: spaces.Space, queries: list[Embedding], settings: RetrievalSettings
):
    """Create the SQL baseline's table. It has only the shortlisted rows, uncompressed, so it fits in memory."""
    with database.connect() as checked_connection:
        keys = sorted(
            {
                key
                for query in queries
                for key in retrieval.fetch_shortlist(checked_connection, space, query, settings)
            }
        )
    register_vector(connection)
    connection.execute(
        """SET temp_buffers = '1GB'; SET jit = off;
        CREATE TEMP TABLE tokens (example bigint PRIMARY KEY,
            image halfvec[] STORAGE EXTERNAL, text halfvec[] STORAGE EXTERNAL)"""
    )
    for start in range(0, len(keys), 1000):
        packed_by_key = fetch_vectors(connection, space, keys[start : start + 1000])
        with connection.cursor().copy("COPY tokens FROM STDIN (FORMAT BINARY)") as copy:
            copy.set_types(["int8", "halfvec[]", "halfvec[]"])
            for key, packed in packed_by_key.items():
                embedding = vectors.unpack_embedding(packed)
                copy.write_row([key, to_halfvecs(embedding.image), to_halfvecs(embedding.text)])
    connection.execute("ANALYZE tokens")


def query_maxsim_in_sql(connection, space: spaces.Space, query: Embedding, settings: RetrievalSettings):
    parameters = {
        "image": to_halfvecs(query.image),
        "text": to_halfvecs(query.text),
        "pooled": HalfVector(query.get_pooled_vector()),
        "weight": settings.token_weight,
        "space": space.id,
        "size": settings.shortlist,
        "breadth": settings.ef_search,
        "top": settings.candidates,
    }
    return connection.execute(MAXSIM_IN_SQL, parameters).fetchall()


def time_call(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return 1000 * (time.perf_counter() - start), result


def run_benchmark(database: Database, count, settings: RetrievalSettings):
    with database.connect_unchecked() as connection:
        sizes = dict(connection.execute("SELECT name, size FROM filled WHERE done").fetchall())
        spaces_by_name = {
            name: spaces.get_state(database, name).get_serving_space(ENCODER_NAME) for name in sizes
        }
        queries = {
            name: [generate_embedding(FIRST_QUERY_INDEX + n, size) for n in range(3 * count)]
            for name, size in sizes.items()
        }
        print("| collection | rows | top-20 recall |\n|---|---|---|")
        for name in sizes:
            mean_recall = measure_recall(database, spaces_by_name[name], queries[name][:count], settings)
            print(f"| {name} | {spaces_by_name[name].calibrated_size:,} | {mean_recall:.3f} |", flush=True)

        prepare_sql_tokens(
            database, connection, spaces_by_name["medium"], queries["medium"][2 * count :], settings
        )
        print(
            "\n| pass | method | rows | median ms | p95 ms | ratio to the row above |\n|---|---|---|---|---|---|"
        )
        for title in ("first: disk as found", "second: pages in memory"):
            previous_median = None
            for name, latencies_ms in time_pass(
                database, connection, spaces_by_name["medium"], queries, settings
            ).items():
                method, rows = (
                    ("MaxSim in SQL", sizes["medium"]) if name == "sql" else ("treeshot", sizes[name])
                )
                median, p95 = np.quantile(latencies_ms[-count:], [0.5, 0.95])
                ratio = f"{median / previous_median:.2f}" if previous_median else ""
                previous_median = median
                print(f"| {title} | {method} | {rows:,} | {median:.1f} | {p95:.1f} | {ratio} |", flush=True)


def time_pass(
    database: Database,
    connection,
    medium_space,
    queries: dict[str, list[Embedding]],
    settings: RetrievalSettings,
):
    """Return latencies by method. The first two thirds of `queries` only warm treeshot's caches."""
    indexes = {name: retrieval.ExampleIndex(database, ENCODER_NAME) for name in ("medium", "large")}
    times = {name: [] for name in ["sql", *indexes]}
    for n, query in enumerate(queries["medium"]):
        hits = {}
        for name, index in indexes.items():
            elapsed_ms, hits[name] = time_call(index.find_nearest, name, queries[name][n], settings)
            times[name].append(elapsed_ms)
        if n >= 2 * len(queries["medium"]) // 3:
            elapsed_ms, rows = time_call(query_maxsim_in_sql, connection, medium_space, query, settings)
            times["sql"].append(elapsed_ms)
            treeshot_scores = [hit.similarity.score for hit in hits["medium"]]
            np.testing.assert_allclose([score for _, score in rows], treeshot_scores, atol=5e-3)
    return times


def print_collection_recall(database: Database, names, count, settings: RetrievalSettings):
    """Print the leave-one-out recall of `count` examples from each collection in `names`."""
    print("| collection | encoder | rows | top-20 recall |\n|---|---|---|---|")
    for name in names:
        for space in spaces.get_state(database, name).spaces.values():
            with database.connect() as checked_connection, database.connect_unchecked() as connection:
                excluded_rows = [
                    (row.key, row.id) for row in spaces.sample_examples(checked_connection, space, count)
                ]
                packed = fetch_vectors(connection, space, [key for key, _ in excluded_rows])
            mean_recall = measure_recall(
                database,
                space,
                [vectors.unpack_embedding(packed[key]) for key, _ in excluded_rows],
                settings,
                excluded_rows,
            )
            print(f"| {name} | {space.encoder} | {space.calibrated_size:,} | {mean_recall:.3f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=["fill", "run", "recall"])
    location_group = parser.add_mutually_exclusive_group(required=True)
    location_group.add_argument("--data-dir")
    location_group.add_argument("--database")
    parser.add_argument("--collection", action="append", help="for recall; may be repeated")
    parser.add_argument("--rows", type=int, default=200_000, help="for fill: rows of the large collection")
    parser.add_argument("--queries", type=int, default=100)
    arguments = parser.parse_args()
    settings = load_settings(data_dir=arguments.data_dir).model_copy(update={"database": None})
    if arguments.database:
        settings = load_settings(database=arguments.database)
    with Database(settings) as database:
        if arguments.step == "fill":
            fill_database(database, arguments.rows)
        elif arguments.step == "run":
            run_benchmark(database, arguments.queries, settings.retrieval)
        else:
            print_collection_recall(
                database, arguments.collection or ["default"], arguments.queries, settings.retrieval
            )


if __name__ == "__main__":
    main()
