-- pg_dump of a database that the release before documents made. It stands for users' data: never edit it.
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET client_min_messages = warning;
CREATE SCHEMA treeshot;
CREATE EXTENSION IF NOT EXISTS vector WITH SCHEMA public;
CREATE PROCEDURE treeshot.begin_migration(IN name text)
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF NOT treeshot.record_migration(name) THEN
        RAISE 'migration "%" is already applied', name;
    END IF;
END $$;
CREATE FUNCTION treeshot.complete_example() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'public', 'pg_temp'
    AS $$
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
CREATE FUNCTION treeshot.count_change(name text, changed bigint, drifted bigint) RETURNS void
    LANGUAGE sql SECURITY DEFINER
    SET search_path TO 'public', 'pg_temp'
    AS $$
    WITH folded AS (
        DELETE FROM treeshot.changes
        WHERE ctid = ANY (ARRAY(SELECT ctid FROM treeshot.changes WHERE collection = name FOR UPDATE SKIP LOCKED))
        RETURNING revision, drift
    )
    INSERT INTO treeshot.changes
    SELECT name, changed + coalesce(sum(revision), 0), drifted + coalesce(sum(drift), 0) FROM folded
$$;
CREATE FUNCTION treeshot.count_changes() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'public', 'pg_temp'
    AS $$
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
CREATE FUNCTION treeshot.image(content bytea) RETURNS text
    LANGUAGE plpgsql STRICT
    SET enable_seqscan TO 'off'
    AS $$
DECLARE
    hash text := encode(sha256(content), 'hex');
BEGIN
    PERFORM FROM treeshot.images WHERE digest = hash FOR KEY SHARE;
    IF NOT FOUND THEN
        INSERT INTO treeshot.images VALUES (hash, content) ON CONFLICT DO NOTHING;
    END IF;
    RETURN hash;
END $$;
CREATE FUNCTION treeshot.index_space() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'public', 'pg_temp'
    AS $_$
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
END $_$;
CREATE TABLE treeshot.examples (
    collection text DEFAULT 'default'::text NOT NULL,
    id text NOT NULL,
    images text[] DEFAULT '{}'::text[] NOT NULL,
    question text DEFAULT ''::text NOT NULL,
    choices text[] DEFAULT '{}'::text[] NOT NULL,
    hint text DEFAULT ''::text NOT NULL,
    answer text NOT NULL,
    answers text[] NOT NULL,
    reasoning text DEFAULT ''::text NOT NULL,
    reasoning_model text,
    reasoning_score double precision,
    metadata jsonb DEFAULT '{}'::jsonb NOT NULL,
    key bigint NOT NULL,
    CONSTRAINT id_has_1_to_500_characters CHECK (((length(id) >= 1) AND (length(id) <= 500))),
    CONSTRAINT metadata_is_an_object CHECK ((jsonb_typeof(metadata) = 'object'::text))
);
CREATE FUNCTION treeshot.problem(e treeshot.examples) RETURNS jsonb
    LANGUAGE sql STABLE
    AS $$
    SELECT jsonb_build_array(e.images, e.question, e.choices, e.hint)
$$;
CREATE FUNCTION treeshot.queue_problem() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'public', 'pg_temp'
    SET enable_seqscan TO 'off'
    AS $$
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
CREATE FUNCTION treeshot.record_migration(name text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION treeshot.refuse_new_content() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
BEGIN
    RAISE 'a stored image cannot be changed' USING HINT = 'Set the example''s images to ARRAY[treeshot.image(bytes)].';
END $$;
CREATE FUNCTION treeshot.release_image() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'public', 'pg_temp'
    SET enable_seqscan TO 'off'
    AS $$
BEGIN
    -- Whoever holds the image is about to use it.
    PERFORM FROM treeshot.images WHERE digest = OLD.digest FOR UPDATE SKIP LOCKED;
    IF FOUND AND NOT EXISTS (SELECT FROM treeshot.example_images WHERE digest = OLD.digest) THEN
        DELETE FROM treeshot.images WHERE digest = OLD.digest;
    END IF;
    RETURN NULL;
END $$;
CREATE FUNCTION treeshot.shortlist(space_id integer, query text, size integer, breadth integer, hidden text[] DEFAULT '{}'::text[]) RETURNS TABLE(example bigint, stamp bigint, similarity double precision)
    LANGUAGE plpgsql
    SET search_path TO 'public', 'pg_temp'
    SET jit TO 'off'
    SET enable_sort TO 'on'
    AS $_$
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
END $_$;
CREATE TABLE treeshot.changes (
    collection text NOT NULL,
    revision bigint NOT NULL,
    drift bigint NOT NULL
);
ALTER TABLE ONLY treeshot.changes REPLICA IDENTITY FULL;
CREATE TABLE treeshot.collections (
    name text NOT NULL,
    defaults jsonb DEFAULT '{}'::jsonb NOT NULL,
    CONSTRAINT collection_name_has_1_to_200_characters CHECK (((length(name) >= 1) AND (length(name) <= 200))),
    CONSTRAINT collections_defaults_check CHECK ((jsonb_typeof(defaults) = 'object'::text))
);
CREATE TABLE treeshot.embedding_queue (
    space integer NOT NULL,
    example bigint NOT NULL,
    fault text
);
CREATE TABLE treeshot.embeddings (
    space integer NOT NULL,
    example bigint NOT NULL,
    stamp bigint NOT NULL,
    pooled public.halfvec NOT NULL,
    vectors bytea NOT NULL
);
ALTER TABLE ONLY treeshot.embeddings ALTER COLUMN pooled SET STORAGE MAIN;
ALTER TABLE ONLY treeshot.embeddings ALTER COLUMN vectors SET STORAGE EXTERNAL;
CREATE TABLE treeshot.example_images (
    example bigint NOT NULL,
    digest text NOT NULL
);
ALTER TABLE treeshot.examples ALTER COLUMN key ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME treeshot.examples_key_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE treeshot.images (
    digest text NOT NULL,
    original bytea NOT NULL,
    normalised bytea,
    mime text,
    width integer,
    height integer
);
ALTER TABLE ONLY treeshot.images ALTER COLUMN original SET STORAGE EXTERNAL;
ALTER TABLE ONLY treeshot.images ALTER COLUMN normalised SET STORAGE EXTERNAL;
CREATE TABLE treeshot.migrations (
    name text NOT NULL,
    checksum text,
    applied_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE TABLE treeshot.reasoning_queue (
    collection text NOT NULL,
    example bigint NOT NULL
);
CREATE VIEW treeshot.revisions AS
 SELECT collection,
    (sum(revision))::bigint AS revision,
    (sum(drift))::bigint AS drift
   FROM treeshot.changes
  GROUP BY collection;
CREATE TABLE treeshot.schema_migrations (
    name text NOT NULL,
    applied_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE TABLE treeshot.spaces (
    id integer NOT NULL,
    collection text NOT NULL,
    encoder text NOT NULL,
    dimensions integer NOT NULL,
    finished boolean DEFAULT false NOT NULL,
    calibration jsonb DEFAULT '{}'::jsonb NOT NULL,
    calibrated_drift bigint DEFAULT '-1'::integer NOT NULL,
    calibrated_size bigint DEFAULT 0 NOT NULL,
    calibrated_at timestamp with time zone DEFAULT now() NOT NULL,
    CONSTRAINT encoders_have_at_most_4000_dimensions CHECK ((dimensions <= 4000))
);
ALTER TABLE treeshot.spaces ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME treeshot.spaces_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
INSERT INTO treeshot.changes VALUES ('default', 8, 4);
INSERT INTO treeshot.changes VALUES ('waiting', 1, 1);
INSERT INTO treeshot.collections VALUES ('default', '{"shots": 2}');
INSERT INTO treeshot.collections VALUES ('waiting', '{}');
INSERT INTO treeshot.embeddings VALUES (1, 1, 2890087025801431629, '[-0.4008789,-0.41259766,0.4111328,0.07080078,-0.036987305,0.15258789,-0.064208984,-0.16760254,0.087768555,0.09222412,0.18688965,0.0769043,0.02331543,0.17370605,-0.0055389404,0.14440918,-0.15759277,-0.16137695,0.041107178,-0.21948242,0.002790451,-0.11529541,-0.091796875,0.047973633,0.19482422,0.015853882,-0.123291016,-0.21887207,-0.09753418,-0.12927246,0.04284668,-0.19396973,6.651878e-05,-0.13952637,0.042785645,0.12756348]', '\x040000000400000020000000040000009ab89ab89a38c62db85b943b81817f14b85b943b81817f14b85b943b81817f14b85b943b81817f14bbaad33232addeb3c72f423023341b2f5e28fc3374a1713237b351b3592bf4b4f69053b165b0072c7b34452587b110b562b0ccb1a92b67b4839938b21b2cf331c5ce3e3bd91cf49b357e48fe30410bc6f3af2a05cab2e9bfe8fcc081f0273f9ef9c35e173c842e3b637e17f1c2d25e06f4fa3c7fc7a495c335e53f56740b3b11bade28f0d3fbbb4d74fa813bf911e6eafff210302e1fcf35cb007fc004d9e514232bf7b206dfd2f710a5e93e4d812a3ba300d6cb702c1814ae69f91ed3f0b08bff1c890a64cb81ded88b0b9a1b2939dc');
INSERT INTO treeshot.embeddings VALUES (1, 2, 9211960954905495054, '[0.0033550262,-0.69628906,0.0022201538,0.111328125,-0.038208008,0.14770508,-0.062469482,-0.17358398,0.088256836,0.09552002,0.18603516,0.07495117,0.021728516,0.18115234,-0.0070228577,0.14440918,-0.15722656,-0.16247559,0.03591919,-0.21582031,0.0025691986,-0.11859131,-0.09680176,0.045898438,0.19165039,0.011451721,-0.11755371,-0.22595215,-0.097595215,-0.1307373,0.04458618,-0.20300293,-0.0059547424,-0.1352539,0.046447754,0.1328125]', '\x04000000040000002000000004000000ff9be7bbff1bff30a9d8fe3bff810114a9d8fe3bff810114a9d8fe3bff810114a9d8fe3bff810114bbaad33232addeb3c72f423023341b2f5e28fc3374a1713237b351b3592bf4b4f69053b165b0072c7b34452587b110b562b0ccb1a92b67b4839938b21b2cf331c5ce3e3bd91cf49b357e48fe30410bc6f3af2a05cab2e9bfe8fcc081f0273f9ef9c35e173c842e3b637e17f1c2d25e06f4fa3c7fc7a495c335e53f56740b3b11bade28f0d3fbbb4d74fa813bf911e6eafff210302e1fcf35cb007fc004d9e514232bf7b206dfd2f710a5e93e4d812a3ba300d6cb702c1814ae69f91ed3f0b08bff1c890a64cb81ded88b0b9a1b2939dc');
INSERT INTO treeshot.embeddings VALUES (1, 3, -5352691944976851084, '[0.41455078,-0.39916992,-0.40795898,0.06335449,-0.0362854,0.15576172,-0.059631348,-0.17053223,0.08532715,0.09399414,0.18115234,0.079589844,0.018722534,0.1739502,-0.008255005,0.14208984,-0.1607666,-0.16467285,0.040740967,-0.21740723,0.0023212433,-0.12011719,-0.10467529,0.040893555,0.19580078,0.012641907,-0.12359619,-0.21960449,-0.09692383,-0.1340332,0.04046631,-0.18945312,0.0029449463,-0.13537598,0.043670654,0.13439941]', '\x04000000040000002000000004000000a0388db8a0b8cd2dab20953b7f838114ab20953b7f838114ab20953b7f838114ab20953b7f838114bbaad33232addeb3c72f423023341b2f5e28fc3374a1713237b351b3592bf4b4f69053b165b0072c7b34452587b110b562b0ccb1a92b67b4839938b21b2cf331c5ce3e3bd91cf49b357e48fe30410bc6f3af2a05cab2e9bfe8fcc081f0273f9ef9c35e173c842e3b637e17f1c2d25e06f4fa3c7fc7a495c335e53f56740b3b11bade28f0d3fbbb4d74fa813bf911e6eafff210302e1fcf35cb007fc004d9e514232bf7b206dfd2f710a5e93e4d812a3ba300d6cb702c1814ae69f91ed3f0b08bff1c890a64cb81ded88b0b9a1b2939dc');
INSERT INTO treeshot.example_images VALUES (1, '6ab9a1785b6346023152fc320b0c421cb505d1127244f83988bf77e7df87069e');
INSERT INTO treeshot.example_images VALUES (2, '449a09d4c4feb1ae0cf7f50c5f2f3907aa7c2cdf06b6fa0693c928865ebbcec7');
INSERT INTO treeshot.example_images VALUES (3, '7d45b9fe95fd7383185ac56090b90ba0a1e60ff0cc3f8a535b3cee3438b0cf3d');
INSERT INTO treeshot.example_images VALUES (4, '6ab9a1785b6346023152fc320b0c421cb505d1127244f83988bf77e7df87069e');
INSERT INTO treeshot.examples OVERRIDING SYSTEM VALUE VALUES ('default', 'e2', '{7d45b9fe95fd7383185ac56090b90ba0a1e60ff0cc3f8a535b3cee3438b0cf3d}', 'What colour is this?', '{}', '', 'red', '{red}', '', NULL, NULL, '{}', 3);
INSERT INTO treeshot.examples OVERRIDING SYSTEM VALUE VALUES ('default', 'e1', '{449a09d4c4feb1ae0cf7f50c5f2f3907aa7c2cdf06b6fa0693c928865ebbcec7}', 'What colour is this?', '{}', '', 'blue', '{blue}', 'It is dark.', 'scripted', 0.9, '{}', 2);
INSERT INTO treeshot.examples OVERRIDING SYSTEM VALUE VALUES ('default', 'e0', '{6ab9a1785b6346023152fc320b0c421cb505d1127244f83988bf77e7df87069e}', 'What colour is this?', '{}', '', 'blue!', '{blue!}', '', NULL, NULL, '{}', 1);
INSERT INTO treeshot.examples OVERRIDING SYSTEM VALUE VALUES ('waiting', 'e0', '{6ab9a1785b6346023152fc320b0c421cb505d1127244f83988bf77e7df87069e}', 'What colour is this?', '{}', '', 'blue', '{blue}', '', NULL, NULL, '{}', 4);
INSERT INTO treeshot.images VALUES ('449a09d4c4feb1ae0cf7f50c5f2f3907aa7c2cdf06b6fa0693c928865ebbcec7', '\x89504e470d0a1a0a0000000d4948445200000020000000200802000000fc18eda30000002949444154789cedcd4101000004c0401427ba12fc6e0176d939f159bdde010000000000000000c0610baee20140fcbc15580000000049454e44ae426082', NULL, 'image/png', 32, 32);
INSERT INTO treeshot.images VALUES ('6ab9a1785b6346023152fc320b0c421cb505d1127244f83988bf77e7df87069e', '\x89504e470d0a1a0a0000000d4948445200000020000000200802000000fc18eda30000002949444154789cedcd3101000008c3b0817fcf6002be544053c9e4b37ebd03000000000000000080c316a1c6013fbc1fb1dd0000000049454e44ae426082', NULL, 'image/png', 32, 32);
INSERT INTO treeshot.images VALUES ('7d45b9fe95fd7383185ac56090b90ba0a1e60ff0cc3f8a535b3cee3438b0cf3d', '\x89504e470d0a1a0a0000000d4948445200000020000000200802000000fc18eda30000002849444154789cedcd3101000008c330c0bf6730c1be5440d33b152dbc070000000000000000007f1dbc0001411992c6570000000049454e44ae426082', NULL, 'image/png', 32, 32);
INSERT INTO treeshot.migrations VALUES ('0002_documents', 'a95722688e6bcb0a06f00257e4b76653ee957bfe678b183a6a0306c06b5b675f', '2027-01-04 01:09:50.787437+00');
INSERT INTO treeshot.schema_migrations VALUES ('0001_knowledge_base', '2027-01-04 01:09:50.680076+00');
INSERT INTO treeshot.spaces OVERRIDING SYSTEM VALUE VALUES (1, 'default', 'colours', 36, true, '{"trust": null, "text_floor": -1.0, "image_alike": -1.0, "image_floor": -1.0}', 4, 3, '2027-01-04 01:09:50.805847+00');
SELECT pg_catalog.setval('treeshot.examples_key_seq', 4, true);
SELECT pg_catalog.setval('treeshot.spaces_id_seq', 1, true);
ALTER TABLE ONLY treeshot.collections
    ADD CONSTRAINT collections_pkey PRIMARY KEY (name);
ALTER TABLE ONLY treeshot.embedding_queue
    ADD CONSTRAINT embedding_queue_pkey PRIMARY KEY (space, example);
ALTER TABLE ONLY treeshot.embeddings
    ADD CONSTRAINT embeddings_pkey PRIMARY KEY (space, example);
ALTER TABLE ONLY treeshot.example_images
    ADD CONSTRAINT example_images_pkey PRIMARY KEY (example, digest);
ALTER TABLE ONLY treeshot.examples
    ADD CONSTRAINT examples_key_key UNIQUE (key);
ALTER TABLE ONLY treeshot.examples
    ADD CONSTRAINT examples_pkey PRIMARY KEY (collection, id);
ALTER TABLE ONLY treeshot.images
    ADD CONSTRAINT images_pkey PRIMARY KEY (digest);
ALTER TABLE ONLY treeshot.migrations
    ADD CONSTRAINT migrations_pkey PRIMARY KEY (name);
ALTER TABLE ONLY treeshot.reasoning_queue
    ADD CONSTRAINT reasoning_queue_pkey PRIMARY KEY (collection, example);
ALTER TABLE ONLY treeshot.schema_migrations
    ADD CONSTRAINT schema_migrations_pkey PRIMARY KEY (name);
ALTER TABLE ONLY treeshot.spaces
    ADD CONSTRAINT spaces_collection_encoder_key UNIQUE (collection, encoder);
ALTER TABLE ONLY treeshot.spaces
    ADD CONSTRAINT spaces_pkey PRIMARY KEY (id);
CREATE INDEX changes_collection_idx ON treeshot.changes USING btree (collection);
CREATE INDEX embedding_queue_example_idx ON treeshot.embedding_queue USING btree (example);
CREATE INDEX embeddings_example_idx ON treeshot.embeddings USING btree (example);
CREATE INDEX example_images_digest_idx ON treeshot.example_images USING btree (digest);
CREATE INDEX space_1 ON treeshot.embeddings USING hnsw (((pooled)::public.halfvec(36)) public.halfvec_ip_ops) WITH (m='16', ef_construction='100') WHERE (space = 1);
CREATE TRIGGER complete BEFORE INSERT OR UPDATE ON treeshot.examples FOR EACH ROW EXECUTE FUNCTION treeshot.complete_example();
CREATE TRIGGER count_deletes AFTER DELETE ON treeshot.examples REFERENCING OLD TABLE AS touched FOR EACH STATEMENT EXECUTE FUNCTION treeshot.count_changes();
CREATE TRIGGER count_inserts AFTER INSERT ON treeshot.examples REFERENCING NEW TABLE AS touched FOR EACH STATEMENT EXECUTE FUNCTION treeshot.count_changes();
CREATE TRIGGER count_truncation AFTER TRUNCATE ON treeshot.examples FOR EACH STATEMENT EXECUTE FUNCTION treeshot.count_changes();
CREATE TRIGGER count_updates AFTER UPDATE ON treeshot.examples REFERENCING OLD TABLE AS former NEW TABLE AS touched FOR EACH STATEMENT EXECUTE FUNCTION treeshot.count_changes();
CREATE CONSTRAINT TRIGGER index_space AFTER INSERT OR DELETE ON treeshot.spaces DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION treeshot.index_space();
CREATE TRIGGER keep_content BEFORE UPDATE OF digest, original ON treeshot.images FOR EACH STATEMENT EXECUTE FUNCTION treeshot.refuse_new_content();
CREATE TRIGGER queue_changed AFTER UPDATE ON treeshot.examples FOR EACH ROW WHEN (((old.collection <> new.collection) OR (treeshot.problem(old.*) <> treeshot.problem(new.*)))) EXECUTE FUNCTION treeshot.queue_problem();
CREATE TRIGGER queue_new AFTER INSERT ON treeshot.examples FOR EACH ROW EXECUTE FUNCTION treeshot.queue_problem();
CREATE CONSTRAINT TRIGGER release AFTER DELETE ON treeshot.example_images DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION treeshot.release_image();
ALTER TABLE ONLY treeshot.embedding_queue
    ADD CONSTRAINT embedding_queue_example_fkey FOREIGN KEY (example) REFERENCES treeshot.examples(key) ON DELETE CASCADE;
ALTER TABLE ONLY treeshot.embedding_queue
    ADD CONSTRAINT embedding_queue_space_fkey FOREIGN KEY (space) REFERENCES treeshot.spaces(id) ON DELETE CASCADE;
ALTER TABLE ONLY treeshot.embeddings
    ADD CONSTRAINT embeddings_example_fkey FOREIGN KEY (example) REFERENCES treeshot.examples(key) ON DELETE CASCADE;
ALTER TABLE ONLY treeshot.embeddings
    ADD CONSTRAINT embeddings_space_fkey FOREIGN KEY (space) REFERENCES treeshot.spaces(id) ON DELETE CASCADE;
ALTER TABLE ONLY treeshot.example_images
    ADD CONSTRAINT example_images_digest_fkey FOREIGN KEY (digest) REFERENCES treeshot.images(digest);
ALTER TABLE ONLY treeshot.example_images
    ADD CONSTRAINT example_images_example_fkey FOREIGN KEY (example) REFERENCES treeshot.examples(key) ON DELETE CASCADE;
ALTER TABLE ONLY treeshot.examples
    ADD CONSTRAINT examples_collection_fkey FOREIGN KEY (collection) REFERENCES treeshot.collections(name) ON DELETE CASCADE;
ALTER TABLE ONLY treeshot.spaces
    ADD CONSTRAINT spaces_collection_fkey FOREIGN KEY (collection) REFERENCES treeshot.collections(name) ON DELETE CASCADE;
