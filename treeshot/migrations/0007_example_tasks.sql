-- An example's task: its system prompt and output schema. One idempotent statement.
DO $migration$ BEGIN

PERFORM pg_advisory_xact_lock(hashtext('treeshot.migrations'));
IF EXISTS (SELECT FROM treeshot.schema_migrations WHERE name = '0007_example_tasks') THEN
    RETURN;
END IF;
PERFORM set_config('role', pg_get_userbyid(relowner), true) FROM pg_class WHERE oid = 'treeshot.examples'::regclass;
PERFORM set_config('search_path', extnamespace::regnamespace || ', pg_temp', true)
FROM pg_extension WHERE extname = 'vector';

-- Empty means absent or unknown. `schema` is text, because jsonb would reorder its properties.
ALTER TABLE treeshot.examples
    ADD system text NOT NULL DEFAULT '',
    ADD schema text NOT NULL DEFAULT ''
        CONSTRAINT schema_is_a_json_object CHECK (json_typeof(nullif(schema, '')::json) = 'object');

CREATE FUNCTION treeshot.complete_task() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.system := coalesce(NEW.system, '');
    NEW.schema := coalesce(NEW.schema, '');
    RETURN NEW;
END $$;
CREATE TRIGGER complete_task BEFORE INSERT OR UPDATE ON treeshot.examples
FOR EACH ROW WHEN (NEW.system IS NULL OR NEW.schema IS NULL) EXECUTE FUNCTION treeshot.complete_task();


---- Hashes. `example` is a row of treeshot.examples as JSON; a version from before this migration lacks the new keys.

-- An empty array if there is no task, so that appending it leaves the hashes of such examples unchanged.
CREATE FUNCTION treeshot.get_task(example jsonb) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN concat(example ->> 'system', example ->> 'schema') = '' THEN '[]'
        ELSE jsonb_build_array(coalesce(example ->> 'system', ''), coalesce(example ->> 'schema', '')) END
$$;

CREATE OR REPLACE FUNCTION treeshot.get_content(example jsonb) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT jsonb_build_array(treeshot.get_problem(example), example -> 'answers', example -> 'metadata',
        CASE WHEN example ->> 'reasoning_model' IS NULL THEN example ->> 'reasoning' ELSE '' END)
        || treeshot.get_task(example)
$$;

CREATE FUNCTION treeshot.derive_id(example jsonb) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT left(encode(sha256(convert_to(
        (treeshot.get_problem(example) || treeshot.get_task(example))::text, 'UTF8')), 'hex'), 16)
$$;

-- True if `given` has the task of `stored`, or only fills in its empty fields.
CREATE FUNCTION treeshot.extends_task(given jsonb, stored jsonb) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT stored ->> 'system' IN ('', given ->> 'system') AND stored ->> 'schema' IN ('', given ->> 'schema')
$$;

-- An INSERT without an id takes the id of a stored example with the same problem and task, or else their hash.
CREATE OR REPLACE FUNCTION treeshot.assign_id() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    NEW.images := coalesce(array_remove(NEW.images, NULL), '{}');
    NEW.choices := coalesce(array_remove(NEW.choices, NULL), '{}');
    NEW.question := coalesce(NEW.question, '');
    NEW.hint := coalesce(NEW.hint, '');
    SELECT coalesce(min(id), treeshot.derive_id(to_jsonb(NEW))) INTO NEW.id FROM (
        SELECT * FROM treeshot.examples
        WHERE hashtext(question || hint) = hashtext(NEW.question || NEW.hint)
            AND coalesce(images[1], '') = coalesce(NEW.images[1], '') OFFSET 0
    ) e
    WHERE (e.collection, e.images, e.question, e.choices, e.hint, e.system, e.schema) = (NEW.collection, NEW.images,
        NEW.question, NEW.choices, NEW.hint, coalesce(NEW.system, ''), coalesce(NEW.schema, ''));
    RETURN NEW;
END $$;


---- A new task makes the calibration stale. It is not embedded, so treeshot.problem is unchanged.

CREATE OR REPLACE FUNCTION treeshot.count_changes() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    IF TG_OP = 'UPDATE' THEN
        PERFORM treeshot.count_change(collection, count(DISTINCT key), count(DISTINCT key) FILTER (WHERE drifted))
        FROM (
            SELECT *, count(*) OVER (
                PARTITION BY key, collection, images, question, choices, hint, answers, system, schema) = 1 AS drifted
            FROM (TABLE former UNION ALL TABLE touched) versions
        ) marked
        GROUP BY collection;
    ELSE
        PERFORM treeshot.count_change(collection, count(*), count(*)) FROM touched GROUP BY collection;
    END IF;
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION treeshot.put_examples(examples jsonb) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    INSERT INTO treeshot.examples
        (collection, id, images, question, choices, hint, system, schema, answers, reasoning, metadata)
    SELECT collection, id, images, question, choices, hint, system, schema, answers, reasoning, metadata
    FROM jsonb_populate_recordset(NULL::treeshot.examples, put_examples.examples)
    ON CONFLICT (collection, id) DO UPDATE SET images = excluded.images, question = excluded.question,
        choices = excluded.choices, hint = excluded.hint, system = excluded.system, schema = excluded.schema,
        answers = excluded.answers, metadata = excluded.metadata, reasoning = excluded.reasoning;
    -- A second statement, because the triggers derive these columns when the answer or the reasoning changes.
    UPDATE treeshot.examples e SET reasoning = given.reasoning, reasoning_model = given.reasoning_model,
        reasoning_score = given.reasoning_score, reasoning_stale = given.reasoning_stale
    FROM jsonb_populate_recordset(NULL::treeshot.examples, put_examples.examples) given
    WHERE e.collection = given.collection AND e.id = given.id
        AND (e.reasoning, e.reasoning_model, e.reasoning_score, e.reasoning_stale) IS DISTINCT FROM
            (given.reasoning, given.reasoning_model, given.reasoning_score, given.reasoning_stale);
END $$;

INSERT INTO treeshot.schema_migrations VALUES ('0007_example_tasks');

END $migration$;
