-- The knowledge base. One statement, so it applies whole or not at all, and a second run does nothing.
DO $migration$ BEGIN

PERFORM pg_advisory_xact_lock(hashtext('treeshot.migrations'));
-- A catalogue query, unlike to_regclass, sees what was committed while we waited for the lock.
IF EXISTS (SELECT FROM pg_tables WHERE schemaname = 'treeshot' AND tablename = 'schema_migrations') THEN
    RETURN;
END IF;

IF NOT EXISTS (SELECT FROM pg_extension WHERE extname = 'vector') THEN
    CREATE EXTENSION vector;
END IF;
IF (SELECT string_to_array(extversion, '.')::int[] < '{0,8}' FROM pg_extension WHERE extname = 'vector') THEN
    RAISE 'treeshot needs pgvector 0.8 or later' USING HINT = 'Install it, then run ALTER EXTENSION vector UPDATE.';
END IF;
-- Hosted databases keep extensions in a schema of their own.
PERFORM set_config('search_path', extnamespace::regnamespace || ', pg_temp', true)
FROM pg_extension WHERE extname = 'vector';
IF to_regnamespace('treeshot') IS NULL THEN
    CREATE SCHEMA treeshot;
END IF;


---- Ledgers

CREATE TABLE treeshot.schema_migrations (
    name text PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
);

-- A team's own files. One applied by psql has no checksum until `treeshot migrate --dir` next sees it.
CREATE TABLE treeshot.migrations (
    name text PRIMARY KEY,
    checksum text,
    applied_at timestamptz NOT NULL DEFAULT now()
);

-- Record a team's file under its name without ".sql". False if it was applied before.
CREATE FUNCTION treeshot.record_migration(name text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    applying text := nullif(current_setting('treeshot.applying', true), '');
BEGIN
    IF applying = name THEN
        RETURN true;  -- `treeshot migrate` has just recorded it
    ELSIF applying <> name THEN
        RAISE 'the file records itself as "%", but its name is "%"', name, applying;
    END IF;
    PERFORM pg_advisory_xact_lock(hashtext('treeshot.migrations'));
    INSERT INTO treeshot.migrations VALUES (record_migration.name) ON CONFLICT DO NOTHING;
    RETURN FOUND;
END $$;

-- The same for a file between BEGIN and COMMIT: a second run fails, so that none of it is applied.
CREATE PROCEDURE treeshot.begin_migration(name text) LANGUAGE plpgsql AS $$
BEGIN
    IF NOT treeshot.record_migration(name) THEN
        RAISE 'migration "%" is already applied', name;
    END IF;
END $$;


---- What people write

CREATE TABLE treeshot.collections (
    name text PRIMARY KEY CONSTRAINT collection_name_has_1_to_200_characters CHECK (length(name) BETWEEN 1 AND 200),
    defaults jsonb NOT NULL DEFAULT '{}' CHECK (jsonb_typeof(defaults) = 'object')
);

CREATE TABLE treeshot.images (
    digest text PRIMARY KEY,  -- SHA-256 of `original`, in hex
    original bytea NOT NULL,
    -- The rest is null until the image is first decoded. `normalised` stays null if `original` will do.
    normalised bytea,
    mime text,
    width int,
    height int
);
ALTER TABLE treeshot.images ALTER original SET STORAGE EXTERNAL, ALTER normalised SET STORAGE EXTERNAL;

CREATE TABLE treeshot.examples (
    collection text NOT NULL DEFAULT 'default' REFERENCES treeshot.collections ON DELETE CASCADE,
    id text NOT NULL CONSTRAINT id_has_1_to_500_characters CHECK (length(id) BETWEEN 1 AND 500),
    images text[] NOT NULL DEFAULT '{}',
    question text NOT NULL DEFAULT '',
    choices text[] NOT NULL DEFAULT '{}',
    hint text NOT NULL DEFAULT '',
    answer text NOT NULL,  -- always answers[1]; set either
    answers text[] NOT NULL,
    reasoning text NOT NULL DEFAULT '',
    -- Null for a person's reasoning. Set, with no reasoning, when the model tried and none verified.
    reasoning_model text,
    reasoning_score double precision,
    metadata jsonb NOT NULL DEFAULT '{}' CONSTRAINT metadata_is_an_object CHECK (jsonb_typeof(metadata) = 'object'),
    key bigint GENERATED ALWAYS AS IDENTITY UNIQUE,
    PRIMARY KEY (collection, id)
);

-- Store an image once, and give the digest that goes in examples.images.
CREATE FUNCTION treeshot.image(content bytea) RETURNS text LANGUAGE plpgsql STRICT SET enable_seqscan = off AS $$
DECLARE
    hash text := encode(sha256(content), 'hex');
BEGIN
    PERFORM FROM treeshot.images WHERE digest = hash FOR KEY SHARE;
    IF NOT FOUND THEN
        INSERT INTO treeshot.images VALUES (hash, content) ON CONFLICT DO NOTHING;
    END IF;
    RETURN hash;
END $$;


---- What the database and treeshot keep up

CREATE TABLE treeshot.example_images (
    example bigint REFERENCES treeshot.examples (key) ON DELETE CASCADE,
    digest text REFERENCES treeshot.images,
    PRIMARY KEY (example, digest)
);
CREATE INDEX ON treeshot.example_images (digest);

-- A collection's counters are the sums of its rows here, so that no writer waits for another.
-- `revision` counts every change; `drift` those that make a calibration stale.
CREATE TABLE treeshot.changes (
    collection text NOT NULL,
    revision bigint NOT NULL,
    drift bigint NOT NULL
);
CREATE INDEX ON treeshot.changes (collection);
-- It has no key, so under logical replication every DELETE from it would be refused.
ALTER TABLE treeshot.changes REPLICA IDENTITY FULL;

-- One encoder's vectors for one collection.
CREATE TABLE treeshot.spaces (
    id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    collection text NOT NULL REFERENCES treeshot.collections ON DELETE CASCADE,
    encoder text NOT NULL,
    dimensions int NOT NULL CONSTRAINT encoders_have_at_most_4000_dimensions CHECK (dimensions <= 4000),
    finished boolean NOT NULL DEFAULT false,  -- it has at some time covered the whole collection
    calibration jsonb NOT NULL DEFAULT '{}',
    calibrated_drift bigint NOT NULL DEFAULT -1,
    calibrated_size bigint NOT NULL DEFAULT 0,
    calibrated_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (collection, encoder)
);

CREATE TABLE treeshot.embeddings (
    space int REFERENCES treeshot.spaces ON DELETE CASCADE,
    example bigint REFERENCES treeshot.examples (key) ON DELETE CASCADE,
    stamp bigint NOT NULL,  -- a hash of `vectors`, by which processes cache them
    pooled halfvec NOT NULL,
    vectors bytea NOT NULL,
    PRIMARY KEY (space, example)
);
CREATE INDEX ON treeshot.embeddings (example);
ALTER TABLE treeshot.embeddings ALTER pooled SET STORAGE MAIN, ALTER vectors SET STORAGE EXTERNAL;

CREATE TABLE treeshot.embedding_queue (
    space int REFERENCES treeshot.spaces ON DELETE CASCADE,
    example bigint REFERENCES treeshot.examples (key) ON DELETE CASCADE,
    fault text,  -- why it cannot be embedded; it is tried again when its problem changes
    PRIMARY KEY (space, example)
);
CREATE INDEX ON treeshot.embedding_queue (example);

-- No foreign key: a worker holds its rows for minutes, and a correction must not wait for that.
CREATE TABLE treeshot.reasoning_queue (
    collection text,
    example bigint,
    PRIMARY KEY (collection, example)
);

CREATE VIEW treeshot.revisions AS
SELECT collection, sum(revision)::bigint AS revision, sum(drift)::bigint AS drift
FROM treeshot.changes GROUP BY collection;

CREATE FUNCTION treeshot.count_change(name text, changed bigint, drifted bigint) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path FROM CURRENT AS $$
    WITH folded AS (
        DELETE FROM treeshot.changes
        WHERE ctid = ANY (ARRAY(SELECT ctid FROM treeshot.changes WHERE collection = name FOR UPDATE SKIP LOCKED))
        RETURNING revision, drift
    )
    INSERT INTO treeshot.changes
    SELECT name, changed + coalesce(sum(revision), 0), drifted + coalesce(sum(drift), 0) FROM folded
$$;


---- Triggers. They run as the schema's owner, so an editor needs rights on examples and images alone.
-- Those that run for each row forbid table scans: a plan made while the tables were small is kept as they grow.

CREATE FUNCTION treeshot.problem(e treeshot.examples) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT jsonb_build_array(e.images, e.question, e.choices, e.hint)
$$;

CREATE FUNCTION treeshot.complete_example() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    NEW.images := coalesce(array_remove(NEW.images, NULL), '{}');
    NEW.choices := coalesce(array_remove(NEW.choices, NULL), '{}');
    NEW.question := coalesce(NEW.question, '');
    NEW.hint := coalesce(NEW.hint, '');
    NEW.reasoning := coalesce(NEW.reasoning, '');
    NEW.metadata := coalesce(NEW.metadata, '{}');
    IF NEW.id IS NULL THEN
        NEW.id := left(encode(sha256(convert_to(treeshot.problem(NEW)::text, 'UTF8')), 'hex'), 16);
    END IF;

    IF NEW.answer IS DISTINCT FROM OLD.answer AND NEW.answers IS NOT DISTINCT FROM OLD.answers THEN
        NEW.answers := ARRAY[NEW.answer];
    ELSIF NEW.answer IS DISTINCT FROM OLD.answer AND NEW.answer IS DISTINCT FROM NEW.answers[1] THEN
        NEW.answers := NEW.answer || array_remove(NEW.answers, NEW.answer);
    END IF;
    NEW.answers := array_remove(NEW.answers, NULL);
    NEW.answer := NEW.answers[1];
    IF btrim(coalesce(NEW.answer, '')) = '' THEN
        RAISE check_violation USING MESSAGE = format('example "%s" has no answer', NEW.id);
    ELSIF NEW.choices <> '{}' AND NEW.answer <> ALL (NEW.choices) THEN
        RAISE check_violation USING
            MESSAGE = format('the answer of example "%s" is not one of its choices', NEW.id),
            HINT = 'Give the option''s text, not its letter or number.';
    ELSIF NEW.images = '{}' AND btrim(NEW.question) = '' THEN
        RAISE check_violation USING MESSAGE = format('example "%s" has neither a question nor an image', NEW.id);
    END IF;

    IF NEW.collection IS DISTINCT FROM OLD.collection THEN
        INSERT INTO treeshot.collections VALUES (NEW.collection) ON CONFLICT DO NOTHING;
    END IF;
    IF TG_OP = 'UPDATE' AND (NEW.reasoning_model, NEW.reasoning_score)
            IS NOT DISTINCT FROM (OLD.reasoning_model, OLD.reasoning_score) THEN
        IF NEW.reasoning <> OLD.reasoning THEN  -- a person rewrote it
            NEW.reasoning_model := NULL;
            NEW.reasoning_score := NULL;
        ELSIF OLD.reasoning_model IS NOT NULL
                AND (treeshot.problem(NEW), NEW.answers) <> (treeshot.problem(OLD), OLD.answers) THEN
            NEW.reasoning := '';
            NEW.reasoning_model := NULL;
            NEW.reasoning_score := NULL;
        END IF;
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER complete BEFORE INSERT OR UPDATE ON treeshot.examples
FOR EACH ROW EXECUTE FUNCTION treeshot.complete_example();

CREATE FUNCTION treeshot.queue_problem() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    IF TG_OP = 'UPDATE' THEN
        -- Waits for a worker that is encoding the old problem, and keeps others off until we commit.
        DELETE FROM treeshot.embedding_queue WHERE example = NEW.key;
        DELETE FROM treeshot.embeddings WHERE example = NEW.key;
        DELETE FROM treeshot.example_images WHERE example = NEW.key AND digest <> ALL (NEW.images);
    END IF;
    IF EXISTS (SELECT FROM unnest(NEW.images) d WHERE NOT EXISTS (SELECT FROM treeshot.images WHERE digest = d)) THEN
        RAISE foreign_key_violation USING
            MESSAGE = format('example "%s" names an image that is not stored', NEW.id),
            HINT = 'Write images as ARRAY[treeshot.image(bytes)], not as paths or URLs.';
    END IF;
    INSERT INTO treeshot.example_images SELECT NEW.key, unnest(NEW.images) ON CONFLICT DO NOTHING;
    INSERT INTO treeshot.embedding_queue SELECT id, NEW.key FROM treeshot.spaces WHERE collection = NEW.collection;
    RETURN NULL;
END $$;
CREATE TRIGGER queue_new AFTER INSERT ON treeshot.examples
FOR EACH ROW EXECUTE FUNCTION treeshot.queue_problem();
CREATE TRIGGER queue_changed AFTER UPDATE ON treeshot.examples
FOR EACH ROW WHEN ((OLD.collection, treeshot.problem(OLD)) <> (NEW.collection, treeshot.problem(NEW)))
EXECUTE FUNCTION treeshot.queue_problem();

CREATE FUNCTION treeshot.count_changes() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    IF TG_OP = 'TRUNCATE' THEN
        PERFORM treeshot.count_change(name, 1, 1) FROM treeshot.collections;
        DELETE FROM treeshot.images;
    ELSIF TG_OP = 'UPDATE' THEN
        PERFORM treeshot.count_change(collection, count(DISTINCT key), count(DISTINCT key) FILTER (WHERE drifted))
        FROM (
            SELECT *, count(*) OVER (PARTITION BY key, collection, images, question, choices, hint, answers) = 1
                AS drifted
            FROM (TABLE former UNION ALL TABLE touched) versions
        ) marked
        GROUP BY collection;
    ELSE
        PERFORM treeshot.count_change(collection, count(*), count(*)) FROM touched GROUP BY collection;
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER count_inserts AFTER INSERT ON treeshot.examples REFERENCING NEW TABLE AS touched
EXECUTE FUNCTION treeshot.count_changes();
CREATE TRIGGER count_updates AFTER UPDATE ON treeshot.examples REFERENCING OLD TABLE AS former NEW TABLE AS touched
EXECUTE FUNCTION treeshot.count_changes();
CREATE TRIGGER count_deletes AFTER DELETE ON treeshot.examples REFERENCING OLD TABLE AS touched
EXECUTE FUNCTION treeshot.count_changes();
CREATE TRIGGER count_truncation AFTER TRUNCATE ON treeshot.examples EXECUTE FUNCTION treeshot.count_changes();

CREATE FUNCTION treeshot.release_image() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    -- Whoever holds the image is about to use it.
    PERFORM FROM treeshot.images WHERE digest = OLD.digest FOR UPDATE SKIP LOCKED;
    IF FOUND AND NOT EXISTS (SELECT FROM treeshot.example_images WHERE digest = OLD.digest) THEN
        DELETE FROM treeshot.images WHERE digest = OLD.digest;
    END IF;
    RETURN NULL;
END $$;
-- At commit, so that one transaction may delete an example and give its image to another.
CREATE CONSTRAINT TRIGGER release AFTER DELETE ON treeshot.example_images INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION treeshot.release_image();

CREATE FUNCTION treeshot.refuse_new_content() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'a stored image cannot be changed' USING HINT = 'Set the example''s images to ARRAY[treeshot.image(bytes)].';
END $$;
CREATE TRIGGER keep_content BEFORE UPDATE OF digest, original ON treeshot.images
EXECUTE FUNCTION treeshot.refuse_new_content();

-- Each space has an index of its own, so that a small collection is never crowded out by a large one.
CREATE FUNCTION treeshot.index_space() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    IF TG_OP = 'DELETE' THEN
        -- While this waits, as for a backup, so does all retrieval. An index left behind stays empty.
        BEGIN
            SET LOCAL lock_timeout = '500ms';
            EXECUTE format('DROP INDEX IF EXISTS treeshot.space_%s', OLD.id);
            SET LOCAL lock_timeout TO DEFAULT;
        EXCEPTION WHEN lock_not_available THEN
            NULL;
        END;
        RETURN NULL;
    END IF;
    -- An example being written now has not seen this space, so wait for it and queue it here.
    LOCK treeshot.examples IN SHARE MODE;
    EXECUTE format(
        'CREATE INDEX space_%1$s ON treeshot.embeddings USING hnsw ((pooled::halfvec(%2$s)) halfvec_ip_ops)
         WITH (m = 16, ef_construction = 100) WHERE space = %1$s', NEW.id, NEW.dimensions);
    INSERT INTO treeshot.embedding_queue SELECT NEW.id, key FROM treeshot.examples WHERE collection = NEW.collection;
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER index_space AFTER INSERT OR DELETE ON treeshot.spaces INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION treeshot.index_space();


---- Retrieval

-- A space's nearest rows by pooled vector, in one round trip.
CREATE FUNCTION treeshot.shortlist(space_id int, query text, size int, breadth int, hidden text[] DEFAULT '{}')
RETURNS TABLE (example bigint, stamp bigint, similarity double precision)
LANGUAGE plpgsql SET search_path FROM CURRENT SET jit = off SET enable_sort = on AS $$
DECLARE
    target halfvec := query;
    space treeshot.spaces := (SELECT s FROM treeshot.spaces s WHERE s.id = space_id);
    keys bigint[] := ARRAY(
        SELECT e.key FROM treeshot.examples e WHERE e.collection = space.collection AND e.id = ANY (hidden));
    scan text := 'SELECT example, stamp, -(%1$s <#> $1) FROM treeshot.embeddings
                  WHERE space = %2$s AND example <> ALL (%3$L::bigint[]) ORDER BY %1$s <#> $1 %4$s LIMIT $2';
    found_rows int;
BEGIN
    -- Up to a few thousand rows, reading them all is as quick as the index, and exact.
    IF space.calibrated_size > 3000 OR EXISTS (
        SELECT FROM treeshot.embeddings v WHERE v.space = space_id ORDER BY v.example OFFSET 3000
    ) THEN
        PERFORM set_config('hnsw.ef_search', least(greatest(breadth, size), 1000)::text, true),
                set_config('hnsw.iterative_scan', 'relaxed_order', true),
                set_config('enable_sort', 'off', true);
        RETURN QUERY EXECUTE format(scan, format('pooled::halfvec(%s)', space.dimensions), space_id, keys, '')
        USING target, size;
        GET DIAGNOSTICS found_rows = ROW_COUNT;
        IF found_rows = size THEN
            RETURN;
        END IF;
        -- The graph led to too few live rows. The caller keeps the best of both lists.
        PERFORM set_config('enable_sort', 'on', true);
    END IF;
    RETURN QUERY EXECUTE format(scan, 'pooled', space_id, keys, ', example') USING target, size;
END $$;

INSERT INTO treeshot.schema_migrations VALUES ('0001_knowledge_base');

END $migration$;
