"""SQL queries that import and export tests use to inspect stored examples."""

SELECT_EXAMPLES = """SELECT id, images, question, choices, hint, answers, reasoning, reasoning_model, reasoning_score,
    reasoning_stale, metadata, system, schema,
    ARRAY(SELECT original FROM treeshot.images WHERE digest = ANY(images) ORDER BY digest)
    FROM treeshot.examples ORDER BY id"""


SELECT_ANSWERS = "SELECT answer FROM treeshot.examples ORDER BY id"
