-- Documents, their passages, and the passages' vectors. One statement, which does nothing a second time.
DO $migration$ BEGIN

PERFORM pg_advisory_xact_lock(hashtext('treeshot.migrations'));
IF EXISTS (SELECT FROM treeshot.schema_migrations WHERE name = '0002_documents') THEN
    RETURN;
END IF;
-- Whoever applies this, what it makes belongs to the owner of the rest.
PERFORM set_config('role', pg_get_userbyid(relowner), true) FROM pg_class WHERE oid = 'treeshot.examples'::regclass;
PERFORM set_config('search_path', extnamespace::regnamespace || ', pg_temp', true)
FROM pg_extension WHERE extname = 'vector';


CREATE TABLE treeshot.documents (
    collection text NOT NULL DEFAULT 'default' REFERENCES treeshot.collections ON DELETE CASCADE,
    name text NOT NULL CONSTRAINT document_name_has_1_to_600_characters CHECK (length(name) BETWEEN 1 AND 600),
    url text NOT NULL DEFAULT '',
    origin text,  -- the file that it was read from, which no reply ever shows
    fingerprint text,  -- of that file and of how it was split
    key bigint GENERATED ALWAYS AS IDENTITY UNIQUE,
    PRIMARY KEY (collection, name)
);

-- What a key says never changes: new words are a new row. So whatever was derived from a key stays true.
CREATE TABLE treeshot.passages (
    key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    document bigint NOT NULL REFERENCES treeshot.documents (key) ON DELETE CASCADE,
    collection text NOT NULL,  -- the document's; filled in by a trigger
    position int NOT NULL DEFAULT 0,
    page int,
    heading text NOT NULL DEFAULT '',  -- the headings above it, outermost first
    text text NOT NULL,  -- for a picture, its caption and then its description
    image text REFERENCES treeshot.images,
    surroundings text NOT NULL DEFAULT '',  -- the text around a picture
    described_by text,  -- null until a model has described the picture
    pairs text[]  -- see treeshot.pairs; filled in by a trigger
);
CREATE INDEX ON treeshot.passages (document);
CREATE INDEX ON treeshot.passages (collection, key);
CREATE INDEX ON treeshot.passages (image) WHERE image IS NOT NULL;
CREATE INDEX ON treeshot.passages USING gin (pairs) WITH (gin_pending_list_limit = 256) WHERE pairs IS NOT NULL;

-- Neighbouring characters of Chinese, Japanese and Korean, which stand in for words. Null if there are none.
CREATE FUNCTION treeshot.pairs(words text) RETURNS text[] LANGUAGE sql IMMUTABLE AS $$
    SELECT array_agg(DISTINCT substr(run[1], n, 2) COLLATE "C")
    FROM regexp_matches(words, '[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]{2,}', 'g') run,
        generate_series(1, length(run[1]) - 1) n
    WHERE octet_length(words) > length(words)
$$;

CREATE TABLE treeshot.passage_vectors (
    space int REFERENCES treeshot.spaces ON DELETE CASCADE,
    passage bigint REFERENCES treeshot.passages ON DELETE CASCADE,
    text halfvec,
    image halfvec,
    PRIMARY KEY (space, passage)
);
CREATE INDEX ON treeshot.passage_vectors (passage);
CREATE INDEX ON treeshot.passage_vectors (space, passage) WHERE image IS NOT NULL;
ALTER TABLE treeshot.passage_vectors ALTER text SET STORAGE MAIN, ALTER image SET STORAGE MAIN;

CREATE TABLE treeshot.passage_queue (
    space int REFERENCES treeshot.spaces ON DELETE CASCADE,
    passage bigint REFERENCES treeshot.passages ON DELETE CASCADE,
    PRIMARY KEY (space, passage)
);
CREATE INDEX ON treeshot.passage_queue (passage);


---- Triggers

CREATE FUNCTION treeshot.complete_document() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    INSERT INTO treeshot.collections VALUES (NEW.collection) ON CONFLICT DO NOTHING;
    RETURN NEW;
END $$;
CREATE TRIGGER complete BEFORE INSERT ON treeshot.documents
FOR EACH ROW EXECUTE FUNCTION treeshot.complete_document();

CREATE FUNCTION treeshot.complete_passage() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    NEW.collection := (SELECT collection FROM treeshot.documents WHERE key = NEW.document);
    NEW.pairs := treeshot.pairs(NEW.heading || ' ' || NEW.text);
    RETURN NEW;
END $$;
CREATE TRIGGER complete BEFORE INSERT ON treeshot.passages
FOR EACH ROW EXECUTE FUNCTION treeshot.complete_passage();

CREATE FUNCTION treeshot.refuse_rewriting() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE check_violation USING MESSAGE = TG_ARGV[0], HINT = 'Delete the row and insert a new one.';
END $$;
CREATE TRIGGER keep_collection BEFORE UPDATE OF collection ON treeshot.documents
FOR EACH ROW WHEN (OLD.collection <> NEW.collection)
EXECUTE FUNCTION treeshot.refuse_rewriting('a document cannot move to another collection');
CREATE TRIGGER keep_content BEFORE UPDATE OF document, collection, heading, text, image, pairs ON treeshot.passages
EXECUTE FUNCTION treeshot.refuse_rewriting('what a passage says cannot be changed');

CREATE FUNCTION treeshot.count_document_changes() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    IF TG_OP = 'TRUNCATE' THEN
        PERFORM treeshot.count_change(name, 1, 0) FROM treeshot.collections;
        PERFORM treeshot.sweep_images();
        RETURN NULL;
    END IF;
    IF TG_OP = 'INSERT' THEN
        INSERT INTO treeshot.passage_queue SELECT s.id, key FROM touched JOIN treeshot.spaces s USING (collection);
    END IF;
    PERFORM treeshot.count_change(collection, count(*), 0) FROM touched GROUP BY collection;
    RETURN NULL;
END $$;
CREATE TRIGGER count_inserts AFTER INSERT ON treeshot.passages REFERENCING NEW TABLE AS touched
EXECUTE FUNCTION treeshot.count_document_changes();
CREATE TRIGGER count_updates AFTER UPDATE ON treeshot.passages REFERENCING NEW TABLE AS touched
EXECUTE FUNCTION treeshot.count_document_changes();
CREATE TRIGGER count_deletes AFTER DELETE ON treeshot.passages REFERENCING OLD TABLE AS touched
EXECUTE FUNCTION treeshot.count_document_changes();
CREATE TRIGGER count_truncation AFTER TRUNCATE ON treeshot.passages
EXECUTE FUNCTION treeshot.count_document_changes();
CREATE TRIGGER count_updates AFTER UPDATE ON treeshot.documents REFERENCING NEW TABLE AS touched
EXECUTE FUNCTION treeshot.count_document_changes();


---- Images, which examples and passages now share

CREATE VIEW treeshot.image_uses AS
SELECT digest FROM treeshot.example_images UNION ALL SELECT image FROM treeshot.passages WHERE image IS NOT NULL;

-- Remove the images that nothing uses. Whoever holds one is about to use it.
CREATE FUNCTION treeshot.sweep_images() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    held text[] := ARRAY(
        SELECT digest FROM treeshot.images i
        WHERE NOT EXISTS (SELECT FROM treeshot.image_uses u WHERE u.digest = i.digest) FOR UPDATE SKIP LOCKED);
BEGIN
    DELETE FROM treeshot.images i
    WHERE digest = ANY (held) AND NOT EXISTS (SELECT FROM treeshot.image_uses u WHERE u.digest = i.digest);
END $$;

CREATE OR REPLACE FUNCTION treeshot.release_image() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    released text;
BEGIN
    IF TG_TABLE_NAME = 'passages' THEN
        released := OLD.image;
    ELSE
        released := OLD.digest;
    END IF;
    PERFORM FROM treeshot.images WHERE digest = released FOR UPDATE SKIP LOCKED;
    IF FOUND AND NOT EXISTS (SELECT FROM treeshot.image_uses WHERE digest = released) THEN
        DELETE FROM treeshot.images WHERE digest = released;
    END IF;
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER release AFTER DELETE ON treeshot.passages INITIALLY DEFERRED
FOR EACH ROW WHEN (OLD.image IS NOT NULL) EXECUTE FUNCTION treeshot.release_image();

-- Emptying the examples used to remove every image.
CREATE FUNCTION treeshot.count_truncation() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM treeshot.count_change(name, 1, 1) FROM treeshot.collections;
    PERFORM treeshot.sweep_images();
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER count_truncation AFTER TRUNCATE ON treeshot.examples
EXECUTE FUNCTION treeshot.count_truncation();


---- Retrieval

CREATE FUNCTION treeshot.track_space() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    IF TG_OP = 'DELETE' THEN
        -- While this waits, as for a backup, so does all retrieval. An index left behind stays empty.
        BEGIN
            SET LOCAL lock_timeout = '500ms';
            EXECUTE format('DROP INDEX IF EXISTS treeshot.passage_text_%1$s, treeshot.passage_image_%1$s', OLD.id);
            SET LOCAL lock_timeout TO DEFAULT;
        EXCEPTION WHEN lock_not_available THEN
            NULL;
        END;
        RETURN NULL;
    END IF;
    -- A passage being written now has not seen this space, so wait for it and queue it here.
    LOCK treeshot.passages IN SHARE MODE;
    INSERT INTO treeshot.passage_queue SELECT NEW.id, key FROM treeshot.passages WHERE collection = NEW.collection;
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER track_space AFTER INSERT OR DELETE ON treeshot.spaces INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION treeshot.track_space();

-- Give a space an index for its 'text' or 'image' vectors, once it has too many to read them all.
-- Each space has its own, so that a small collection is never crowded out by a large one.
CREATE FUNCTION treeshot.index_passages(space_id int, modality text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET maintenance_work_mem = '256MB' AS $$
DECLARE
    name text := format('passage_%s_%s', modality, space_id);
    width int;
BEGIN
    IF to_regclass(format('treeshot.%I', name)) IS NOT NULL THEN
        RETURN;
    END IF;
    EXECUTE format(
        'SELECT vector_dims(%1$I) FROM treeshot.passage_vectors WHERE space = %2$s AND %1$I IS NOT NULL
         OFFSET 5000 LIMIT 1', modality, space_id) INTO width;
    IF width IS NOT NULL AND pg_try_advisory_xact_lock(hashtext('treeshot.index_passages'), space_id) THEN
        EXECUTE format(
            'CREATE INDEX IF NOT EXISTS %1$I ON treeshot.passage_vectors
             USING hnsw ((%2$I::halfvec(%3$s)) halfvec_ip_ops) WITH (m = 16, ef_construction = 100)
             WHERE space = %4$s AND %2$I IS NOT NULL', name, modality, width, space_id);
    END IF;
END $$;

CREATE FUNCTION treeshot.nearest_passages(space_id int, modality text, query text, size int, breadth int)
RETURNS SETOF bigint LANGUAGE plpgsql STRICT SET search_path FROM CURRENT SET jit = off SET enable_sort = on AS $$
DECLARE
    target halfvec := query;
    scan text := 'SELECT passage FROM treeshot.passage_vectors WHERE space = %1$s AND %2$I IS NOT NULL
                  ORDER BY %2$I%3$s <#> $1 %4$s LIMIT $2';
    found_rows int;
BEGIN
    IF to_regclass(format('treeshot.%I', format('passage_%s_%s', modality, space_id))) IS NOT NULL THEN
        PERFORM set_config('hnsw.ef_search', least(greatest(breadth, size), 1000)::text, true),
                set_config('hnsw.iterative_scan', 'relaxed_order', true),
                set_config('enable_sort', 'off', true);
        RETURN QUERY EXECUTE format(scan, space_id, modality, format('::halfvec(%s)', vector_dims(target)), '')
        USING target, size;
        GET DIAGNOSTICS found_rows = ROW_COUNT;
        IF found_rows = size THEN
            RETURN;
        END IF;
        -- The graph led to too few live rows. The caller keeps the best of both lists.
        PERFORM set_config('enable_sort', 'on', true);
    END IF;
    RETURN QUERY EXECUTE format(scan, space_id, modality, '', ', passage') USING target, size;
END $$;

-- The nearest by words, by picture and by pairs of characters, each with all three measures. Any query may be null.
-- The third is the share of the question's pairs that a passage has, in which rare pairs weigh more.
CREATE FUNCTION treeshot.match_passages(space_id int, words text, picture text, question text, size int, breadth int)
RETURNS TABLE (passage bigint, by_words double precision, by_picture double precision, by_pairs double precision)
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
DECLARE
    by_text halfvec := words;
    by_image halfvec := picture;
    asked text[] := treeshot.pairs(question);
    weights double precision[];
    sharing bigint[];
BEGIN
    IF asked IS NOT NULL THEN
        WITH held AS MATERIALIZED (
            SELECT pair, ARRAY(
                SELECT key FROM treeshot.passages WHERE pairs @> ARRAY[pair]
                    AND collection || '' = (SELECT collection FROM treeshot.spaces WHERE id = space_id) LIMIT 200
            ) AS holders FROM unnest(asked) pair
        ), weighed AS (
            SELECT *, ln(1 + 200::float / greatest(cardinality(holders), 1)) AS weight FROM held
        )
        SELECT array_agg(pair), array_agg(weight / (SELECT sum(weight) FROM weighed)), ARRAY(
            SELECT key FROM weighed, unnest(holders) key GROUP BY key ORDER BY sum(weight) DESC, key LIMIT 4 * size
        ) INTO asked, weights, sharing FROM weighed;
    END IF;
    RETURN QUERY
    SELECT passage, -(v.text <#> by_text), -(v.image <#> by_image), (
        SELECT coalesce(sum(weight), 0) FROM unnest(asked, weights) listed (pair, weight)
        WHERE pair = ANY ((SELECT pairs FROM treeshot.passages WHERE key = v.passage)::text[])
    )
    FROM treeshot.passage_vectors v WHERE space = space_id AND passage = ANY (sharing || ARRAY(
        SELECT treeshot.nearest_passages(space_id, 'text', words, size, breadth)
        UNION SELECT treeshot.nearest_passages(space_id, 'image', picture, size, breadth)));
END $$;

INSERT INTO treeshot.schema_migrations VALUES ('0002_documents');

END $migration$;
