-- Example history, example origins and stale reasoning. One idempotent statement.
DO $migration$ BEGIN

PERFORM pg_advisory_xact_lock(hashtext('treeshot.migrations'));
IF EXISTS (SELECT FROM treeshot.schema_migrations WHERE name = '0005_example_history') THEN
    RETURN;
END IF;
PERFORM set_config('role', pg_get_userbyid(relowner), true) FROM pg_class WHERE oid = 'treeshot.examples'::regclass;
PERFORM set_config('search_path', extnamespace::regnamespace || ', pg_temp', true)
FROM pg_extension WHERE extname = 'vector';


---- Stale reasoning

-- True for human reasoning that was written for another answer. Shots omit it.
ALTER TABLE treeshot.examples ADD reasoning_stale boolean NOT NULL DEFAULT false;

CREATE FUNCTION treeshot.mark_stale_reasoning() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NEW.reasoning = '' OR NEW.reasoning_model IS NOT NULL THEN
        NEW.reasoning_stale := false;
    ELSIF NEW.reasoning_stale = OLD.reasoning_stale THEN
        NEW.reasoning_stale := NEW.reasoning = OLD.reasoning AND (OLD.reasoning_stale OR NEW.answer <> OLD.answer);
    END IF;
    RETURN NEW;
END $$;
-- Triggers fire in name order, so this one sees the row as `complete` leaves it.
CREATE TRIGGER mark_stale_reasoning BEFORE INSERT OR UPDATE ON treeshot.examples
FOR EACH ROW EXECUTE FUNCTION treeshot.mark_stale_reasoning();


---- An INSERT without an id takes the id of a stored example with the same problem, and so conflicts with it.

CREATE INDEX ON treeshot.examples (hashtext(question || hint), (coalesce(images[1], '')));

CREATE FUNCTION treeshot.assign_id() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    digests text[] := coalesce(array_remove(NEW.images, NULL), '{}');
BEGIN
    SELECT min(id) INTO NEW.id FROM (
        SELECT * FROM treeshot.examples
        WHERE hashtext(question || hint) = hashtext(concat(NEW.question, NEW.hint))
            AND coalesce(images[1], '') = coalesce(digests[1], '') OFFSET 0
    ) e
    WHERE (e.collection, e.images, e.question, e.choices) =
        (NEW.collection, digests, coalesce(NEW.question, ''), coalesce(array_remove(NEW.choices, NULL), '{}'))
        AND e.hint = coalesce(NEW.hint, '');
    RETURN NEW;
END $$;
CREATE TRIGGER assign_id BEFORE INSERT ON treeshot.examples
FOR EACH ROW WHEN (NEW.id IS NULL) EXECUTE FUNCTION treeshot.assign_id();


---- Origins. `example` is a row of treeshot.examples as JSON.

CREATE FUNCTION treeshot.get_problem(example jsonb) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT jsonb_build_array(example -> 'images', example -> 'question', example -> 'choices', example -> 'hint')
$$;

-- The fields that users write. Generated reasoning is excluded.
CREATE FUNCTION treeshot.get_content(example jsonb) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT jsonb_build_array(treeshot.get_problem(example), example -> 'answers', example -> 'metadata',
        CASE WHEN example ->> 'reasoning_model' IS NULL THEN example ->> 'reasoning' ELSE '' END)
$$;

CREATE FUNCTION treeshot.hash_json(value jsonb) RETURNS uuid LANGUAGE sql STABLE AS $$
    SELECT left(encode(sha256(convert_to(value::text, 'UTF8')), 'hex'), 32)::uuid
$$;

-- The version that each origin, such as a file, last stored under an id: the base of a three-way merge.
-- A row outlives its example, so that a re-import recognises a deletion. Origin '' is the last deleted version.
CREATE TABLE treeshot.example_origins (
    collection text REFERENCES treeshot.collections ON DELETE CASCADE,
    id text,
    origin text NOT NULL,
    origin_hash bigint,  -- a path can exceed the size of an index entry
    content_hash uuid NOT NULL,
    problem_hash uuid NOT NULL,
    images_hash uuid NOT NULL,
    answers_hash uuid NOT NULL,
    -- The content may include corrections, so no other origin may update it.
    is_exclusive boolean NOT NULL,
    -- The content includes stored reasoning or metadata that the origin omitted.
    is_partial boolean NOT NULL,
    PRIMARY KEY (collection, id, origin_hash)
);

-- An element of `examples` that has the key `is_partial` sets that column.
CREATE PROCEDURE treeshot.record_origin(collection_name text, origin_name text, examples jsonb[], exclusive boolean)
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO treeshot.example_origins AS o
        (collection, id, origin, origin_hash, content_hash, problem_hash, images_hash, answers_hash, is_exclusive, is_partial)
    SELECT collection_name, example ->> 'id', origin_name, hashtextextended(origin_name, 0),
        treeshot.hash_json(treeshot.get_content(example)),
        treeshot.hash_json(treeshot.get_problem(example)), treeshot.hash_json(example -> 'images'),
        treeshot.hash_json(example -> 'answers'), exclusive, example ? 'is_partial'
    FROM unnest(examples) example
    ON CONFLICT (collection, id, origin_hash) DO UPDATE SET content_hash = excluded.content_hash,
        problem_hash = excluded.problem_hash, images_hash = excluded.images_hash, answers_hash = excluded.answers_hash,
        is_exclusive = CASE WHEN o.content_hash = excluded.content_hash THEN o.is_exclusive ELSE excluded.is_exclusive END,
        is_partial = excluded.is_partial
    WHERE (o.content_hash, o.is_partial) <> (excluded.content_hash, excluded.is_partial);
END $$;


---- History. It has no foreign key to collections, so it outlives them.

CREATE FUNCTION treeshot.get_change_source() RETURNS text LANGUAGE sql STABLE AS $$
    SELECT coalesce(nullif(current_setting('treeshot.source', true), ''),
        'migration ' || nullif(current_setting('treeshot.applying', true), ''), 'sql')
$$;

CREATE TABLE treeshot.example_history (
    change bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    collection text NOT NULL,
    id text NOT NULL,
    operation text NOT NULL,  -- insert, update or delete
    previous jsonb,  -- the row before the change; null for an insert
    source text NOT NULL DEFAULT treeshot.get_change_source(),
    role text NOT NULL DEFAULT session_user,
    changed_at timestamptz NOT NULL DEFAULT now(),
    transaction_id xid8 NOT NULL DEFAULT pg_current_xact_id()
);
CREATE INDEX ON treeshot.example_history (collection, id);

CREATE TABLE treeshot.example_history_images (
    change bigint REFERENCES treeshot.example_history ON DELETE CASCADE,
    digest text REFERENCES treeshot.images,
    PRIMARY KEY (change, digest)
);
CREATE INDEX ON treeshot.example_history_images (digest);

CREATE OR REPLACE VIEW treeshot.image_uses AS
SELECT digest FROM treeshot.example_images
UNION ALL SELECT image FROM treeshot.passages WHERE image IS NOT NULL
UNION ALL SELECT digest FROM treeshot.example_history_images;

CREATE CONSTRAINT TRIGGER release AFTER DELETE ON treeshot.example_history_images INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION treeshot.release_image();

CREATE FUNCTION treeshot.retain_version() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    INSERT INTO treeshot.example_history_images
    SELECT DISTINCT NEW.change, jsonb_array_elements_text(NEW.previous -> 'images');
    IF NEW.operation = 'delete' AND EXISTS (SELECT FROM treeshot.collections WHERE name = NEW.collection) THEN
        CALL treeshot.record_origin(NEW.collection, '', ARRAY[NEW.previous], true);
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER retain_version AFTER INSERT ON treeshot.example_history
FOR EACH ROW WHEN (NEW.previous IS NOT NULL) EXECUTE FUNCTION treeshot.retain_version();

CREATE FUNCTION treeshot.record_history() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF TG_OP = 'INSERT' THEN
        INSERT INTO treeshot.example_history (collection, id, operation) SELECT collection, id, 'insert' FROM new_rows;
    ELSIF TG_OP = 'DELETE' THEN
        INSERT INTO treeshot.example_history (collection, id, operation, previous)
        SELECT collection, id, 'delete', to_jsonb(o) - 'key' FROM old_rows o;
    ELSIF TG_OP = 'TRUNCATE' THEN
        INSERT INTO treeshot.example_history (collection, id, operation, previous)
        SELECT collection, id, 'delete', to_jsonb(o) - 'key' FROM treeshot.examples o;
        -- As after the deletion of a collection, the next import has no merge base.
        DELETE FROM treeshot.example_origins;
    ELSE
        -- A new id or collection is a delete and an insert. Reasoning generated where there was none is not recorded,
        -- and neither is an update of a version that this transaction wrote.
        INSERT INTO treeshot.example_history (collection, id, operation, previous)
        SELECT collection, id, CASE WHEN o.version IS NULL THEN 'insert' WHEN n.version IS NULL THEN 'delete'
            ELSE 'update' END, o.version
        FROM (SELECT collection, id, to_jsonb(r) - 'key' AS version FROM old_rows r) o
        FULL JOIN (SELECT collection, id, to_jsonb(r) AS version FROM new_rows r) n USING (collection, id)
        WHERE o.version IS NULL OR n.version IS NULL OR (
            (treeshot.get_content(o.version) <> treeshot.get_content(n.version)
                OR o.version ->> 'reasoning' NOT IN ('', n.version ->> 'reasoning'))
            AND NOT EXISTS (SELECT FROM treeshot.example_history h WHERE h.collection = o.collection AND h.id = o.id
                AND h.transaction_id = pg_current_xact_id() AND h.changed_at = now() OFFSET 0));
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER record_inserts AFTER INSERT ON treeshot.examples REFERENCING NEW TABLE AS new_rows
EXECUTE FUNCTION treeshot.record_history();
CREATE TRIGGER record_updates AFTER UPDATE ON treeshot.examples REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows
EXECUTE FUNCTION treeshot.record_history();
CREATE TRIGGER record_deletes AFTER DELETE ON treeshot.examples REFERENCING OLD TABLE AS old_rows
EXECUTE FUNCTION treeshot.record_history();
CREATE TRIGGER record_truncation BEFORE TRUNCATE ON treeshot.examples EXECUTE FUNCTION treeshot.record_history();


---- Writing whole versions

-- Insert or overwrite examples, so that every field is exactly as provided.
CREATE FUNCTION treeshot.put_examples(examples jsonb) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    INSERT INTO treeshot.examples (collection, id, images, question, choices, hint, answers, reasoning, metadata)
    SELECT collection, id, images, question, choices, hint, answers, reasoning, metadata
    FROM jsonb_populate_recordset(NULL::treeshot.examples, put_examples.examples)
    ON CONFLICT (collection, id) DO UPDATE SET images = excluded.images, question = excluded.question,
        choices = excluded.choices, hint = excluded.hint, answers = excluded.answers, metadata = excluded.metadata,
        reasoning = excluded.reasoning;
    -- A second statement, because the triggers derive these columns when the answer or the reasoning changes.
    UPDATE treeshot.examples e SET reasoning = given.reasoning, reasoning_model = given.reasoning_model,
        reasoning_score = given.reasoning_score, reasoning_stale = given.reasoning_stale
    FROM jsonb_populate_recordset(NULL::treeshot.examples, put_examples.examples) given
    WHERE e.collection = given.collection AND e.id = given.id
        AND (e.reasoning, e.reasoning_model, e.reasoning_score, e.reasoning_stale) IS DISTINCT FROM
            (given.reasoning, given.reasoning_model, given.reasoning_score, given.reasoning_stale);
END $$;

-- One example of a `kb export --sql` file. Without `replace`, it updates only what an earlier such file stored.
CREATE PROCEDURE treeshot.load_example(fields jsonb, digests text[], replace boolean DEFAULT false)
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    given jsonb := fields || jsonb_build_object('images', digests);
    stored jsonb;
    base treeshot.example_origins;
BEGIN
    SELECT to_jsonb(e) INTO stored FROM treeshot.examples e
    WHERE collection = given ->> 'collection' AND id = given ->> 'id' FOR NO KEY UPDATE;
    SELECT * INTO base FROM treeshot.example_origins
    WHERE collection = given ->> 'collection' AND id = given ->> 'id' AND origin IN ('kb export --sql', '')
    ORDER BY origin DESC LIMIT 1;
    IF replace OR treeshot.get_content(stored) = treeshot.get_content(given) THEN
        NULL;
    ELSIF stored IS NULL THEN
        IF base.images_hash = treeshot.hash_json(given -> 'images') THEN
            RAISE WARNING 'example "%" stays deleted; a file from `kb export --sql --replace` adds it again', given ->> 'id';
            RETURN;
        END IF;
    ELSIF base.origin IS DISTINCT FROM 'kb export --sql'
            OR base.content_hash <> treeshot.hash_json(treeshot.get_content(stored))
            OR stored -> 'images' <> given -> 'images' THEN
        IF stored -> 'images' <> given -> 'images'
                AND base.images_hash IS DISTINCT FROM treeshot.hash_json(given -> 'images') THEN
            RAISE unique_violation USING
                MESSAGE = format('the id "%s" belongs to a stored example with other images', given ->> 'id'),
                HINT = 'To overwrite stored examples, write the file with `kb export --sql --replace`.';
        END IF;
        RAISE WARNING 'example "%" is kept as stored; a file from `kb export --sql --replace` overwrites it', given ->> 'id';
        RETURN;
    END IF;
    -- A row without reasoning keeps the target's generated reasoning for the same problem and answers.
    IF NOT replace AND given ->> 'reasoning' = '' AND stored ->> 'reasoning_model' IS NOT NULL
            AND treeshot.get_problem(stored) = treeshot.get_problem(given) AND stored -> 'answers' = given -> 'answers' THEN
        given := given || jsonb_build_object('reasoning', stored -> 'reasoning',
            'reasoning_model', stored -> 'reasoning_model', 'reasoning_score', stored -> 'reasoning_score');
    END IF;
    PERFORM treeshot.put_examples(jsonb_build_array(given));
    CALL treeshot.record_origin(given ->> 'collection', 'kb export --sql', ARRAY[given], true);
END $$;

INSERT INTO treeshot.schema_migrations VALUES ('0005_example_history');

END $migration$;
