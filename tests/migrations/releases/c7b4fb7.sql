-- pg_dump of a database that release c7b4fb7 wrote. It stands for users' data: never edit it.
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
CREATE FUNCTION treeshot.complete_document() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'public', 'pg_temp'
    AS $$
BEGIN
    INSERT INTO treeshot.collections VALUES (NEW.collection) ON CONFLICT DO NOTHING;
    RETURN NEW;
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
CREATE FUNCTION treeshot.complete_passage() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'public', 'pg_temp'
    SET enable_seqscan TO 'off'
    AS $$
BEGIN
    NEW.collection := (SELECT collection FROM treeshot.documents WHERE key = NEW.document);
    NEW.pairs := treeshot.pairs(NEW.heading || ' ' || NEW.text);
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
CREATE FUNCTION treeshot.count_document_changes() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'public', 'pg_temp'
    AS $$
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
CREATE FUNCTION treeshot.count_truncation() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'public', 'pg_temp'
    AS $$
BEGIN
    PERFORM treeshot.count_change(name, 1, 1) FROM treeshot.collections;
    PERFORM treeshot.sweep_images();
    RETURN NULL;
END $$;
CREATE FUNCTION treeshot.drop_graph() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    IF TG_OP = 'TRUNCATE' THEN
        DELETE FROM treeshot.edges;
        PERFORM treeshot.count_change(name, 1, 0) FROM treeshot.collections;
    ELSE
        PERFORM treeshot.count_change(OLD.collection, 1, 0);
        DELETE FROM treeshot.names WHERE graph = OLD.id;
        DELETE FROM treeshot.edges WHERE graph = OLD.id;
    END IF;
    RETURN NULL;
END $$;
CREATE FUNCTION treeshot.drop_unsupported() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    AS $$
DECLARE
    doubted bigint[];
BEGIN
    IF TG_OP = 'TRUNCATE' THEN
        doubted := ARRAY(SELECT key FROM treeshot.edges WHERE NOT stated);
    ELSE
        doubted := ARRAY(SELECT DISTINCT edge FROM touched);
    END IF;
    IF doubted <> '{}' THEN
        PERFORM FROM treeshot.graphs WHERE id IN (SELECT graph FROM treeshot.edges WHERE key = ANY (doubted))
        ORDER BY id FOR NO KEY UPDATE;
        DELETE FROM treeshot.edges e WHERE key = ANY (doubted) AND NOT stated
            AND NOT EXISTS (SELECT FROM treeshot.edge_passages WHERE edge = e.key);
    END IF;
    RETURN NULL;
END $$;
CREATE FUNCTION treeshot.edge_role(role text, subject text) RETURNS text
    LANGUAGE sql IMMUTABLE
    AS $$
    SELECT CASE WHEN role <> 'label' THEN role WHEN role = 'label' AND treeshot.is_id(subject) THEN 'name' END
$$;
CREATE FUNCTION treeshot.follow_edges() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    AS $_$
BEGIN
    IF NOT EXISTS (SELECT FROM touched) THEN
        RETURN NULL;
    END IF;
    IF (SELECT count(*) FROM touched) > 50000 THEN
        PERFORM treeshot.log_graph_change(graph, CASE TG_OP WHEN 'INSERT' THEN count(*) ELSE -count(*) END, NULL, NULL, NULL)
        FROM touched GROUP BY graph ORDER BY graph;
    ELSIF TG_OP = 'INSERT' THEN
        PERFORM treeshot.log_graph_change(graph, count(*), count(*), '', array_agg(key))
        FROM touched GROUP BY graph ORDER BY graph;
    ELSE
        -- To the engine 1.5 and 1.50 are one value, so the numbers that stay beside a removed one are added again.
        PERFORM treeshot.log_graph_change(
            graph, -count(*), count(*), string_agg(treeshot.statement(subject, predicate, object), ''), ARRAY(
                SELECT twin FROM (
                    SELECT DISTINCT subject, predicate FROM touched t WHERE t.graph = gone.graph
                        AND (SELECT term LIKE '"%>' FROM treeshot.terms WHERE key = t.object)
                ) typed, LATERAL (SELECT key AS twin FROM treeshot.edges e
                    WHERE e.subject = typed.subject AND e.predicate = typed.predicate OFFSET 0) twins
            )
        ) FROM touched gone GROUP BY graph ORDER BY graph;
    END IF;
    IF TG_OP = 'INSERT' THEN
        INSERT INTO treeshot.names
        SELECT e.subject, e.key, e.graph,
            CASE WHEN p.role = 'alias' THEN 4 WHEN o.term ~ '"(?:@en(?:-.*)?)?$' THEN 1 ELSE 2 END,
            o.name, treeshot.words(o.name)
        FROM touched e
        JOIN (SELECT key, (SELECT role FROM treeshot.terms WHERE key = used.key)
            FROM (SELECT DISTINCT predicate AS key FROM touched) used OFFSET 0) p
            ON p.key = e.predicate AND p.role <> 'description',
        LATERAL (SELECT term, name FROM treeshot.terms WHERE key = e.object AND kind = 'value' AND name <> ''
            AND treeshot.edge_role(p.role, (SELECT term FROM treeshot.terms WHERE key = e.subject)) IS NOT NULL OFFSET 0) o;
        RETURN NULL;
    END IF;
    DELETE FROM treeshot.edge_passages WHERE edge = ANY (ARRAY(SELECT key FROM touched));
    DELETE FROM treeshot.names WHERE entity = ANY (ARRAY(SELECT DISTINCT subject FROM touched))
        AND edge IN (SELECT key FROM touched);
    WITH unused AS (
        DELETE FROM treeshot.terms WHERE key = ANY (ARRAY(
            SELECT key FROM (SELECT subject FROM touched UNION SELECT object FROM touched) nodes (key)
            WHERE NOT EXISTS (SELECT FROM treeshot.edges WHERE subject = nodes.key OFFSET 0)
                AND NOT EXISTS (SELECT FROM treeshot.edges WHERE object = nodes.key OFFSET 0)
            UNION ALL
            SELECT predicate FROM (SELECT DISTINCT graph, predicate FROM touched) verbs
            WHERE NOT EXISTS (SELECT FROM treeshot.edges WHERE graph = verbs.graph AND predicate = verbs.predicate OFFSET 0)
        )) RETURNING key
    )
    DELETE FROM treeshot.names WHERE entity = ANY (ARRAY(SELECT key FROM unused));
    RETURN NULL;
END $_$;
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
CREATE FUNCTION treeshot.index_passages(space_id integer, modality text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'public', 'pg_temp'
    SET maintenance_work_mem TO '256MB'
    AS $_$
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
END $_$;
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
CREATE FUNCTION treeshot.is_id(term text) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    AS $_$
    SELECT term ~* '^<blank:|[:/#](?:[mg][./][0-9][0-9a-z_]*|[qp][0-9]+|[a-z]{1,10}[_:-]?[0-9]{3,})>$'
$_$;
CREATE FUNCTION treeshot.log_graph_change(graph_id integer, growth bigint, size bigint, removed text, added bigint[]) RETURNS void
    LANGUAGE sql
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $_$
    INSERT INTO treeshot.graph_changes SELECT id, revision + 1, stamp, $3, removed, added
    FROM treeshot.graphs WHERE id = graph_id AND $3 IS NOT NULL FOR NO KEY UPDATE;
    WITH revised AS (
        UPDATE treeshot.graphs g SET revision = revision + 1, stamp = DEFAULT, size = g.size + growth
        WHERE id = graph_id RETURNING revision
    )
    DELETE FROM treeshot.graph_changes WHERE graph = graph_id
        AND revision <= (SELECT revision - CASE WHEN $3 IS NULL THEN 0 ELSE 10000 END FROM revised);
    SELECT treeshot.count_change(collection, greatest(abs(growth), 1), 0) FROM treeshot.graphs WHERE id = graph_id
$_$;
CREATE FUNCTION treeshot.match_passages(space_id integer, words text, picture text, question text, size integer, breadth integer) RETURNS TABLE(passage bigint, by_words double precision, by_picture double precision, by_pairs double precision)
    LANGUAGE plpgsql
    SET search_path TO 'public', 'pg_temp'
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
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
CREATE FUNCTION treeshot.name_term(name text) RETURNS text
    LANGUAGE plpgsql IMMUTABLE
    AS $_$
DECLARE
    plain text := treeshot.plain_name(name);
    unfit CONSTANT text := '[^!$&-;=?@a-z_~\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\U00010000-\U0001fffd\U00020000-\U0002fffd]';
BEGIN
    IF coalesce(plain, '') = '' THEN
        RAISE check_violation USING MESSAGE = 'a triple needs a subject, a predicate and an object';
    ELSIF plain ~ unfit THEN
        SELECT string_agg(CASE WHEN c !~ unfit THEN c
            ELSE regexp_replace(upper(encode(convert_to(c, 'UTF8'), 'hex')), '..', '%\&', 'g') END, '' ORDER BY n)
        INTO plain FROM unnest(string_to_array(plain, NULL)) WITH ORDINALITY letters (c, n);
    END IF;
    RETURN '<kb:' || CASE WHEN plain LIKE '//%' THEN '%2F' || substr(plain, 2) ELSE plain END || '>';
END $_$;
CREATE FUNCTION treeshot.nearest_passages(space_id integer, modality text, query text, size integer, breadth integer) RETURNS SETOF bigint
    LANGUAGE plpgsql STRICT
    SET search_path TO 'public', 'pg_temp'
    SET jit TO 'off'
    SET enable_sort TO 'on'
    AS $_$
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
END $_$;
CREATE FUNCTION treeshot.node(graph_id integer, wanted text) RETURNS bigint
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN (SELECT key FROM treeshot.terms
        WHERE term = wanted COLLATE "C" AND graph + 0 = graph_id AND kind <> 'predicate' LIMIT 1);
END $$;
CREATE FUNCTION treeshot.pairs(words text) RETURNS text[]
    LANGUAGE sql IMMUTABLE
    AS $$
    SELECT array_agg(DISTINCT substr(run[1], n, 2) COLLATE "C")
    FROM regexp_matches(words, '[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]{2,}', 'g') run,
        generate_series(1, length(run[1]) - 1) n
    WHERE octet_length(words) > length(words)
$$;
CREATE FUNCTION treeshot.plain_name(name text) RETURNS text
    LANGUAGE sql IMMUTABLE
    AS $$
    SELECT btrim(regexp_replace(lower(normalize(name, NFKC)), '[\x01-\x20_\x85\u200b\u2028\u2029]+', '_', 'g'), '_')
$$;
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
CREATE FUNCTION treeshot.refuse_rewriting() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
BEGIN
    RAISE check_violation USING MESSAGE = TG_ARGV[0], HINT = 'Delete the row and insert a new one.';
END $$;
CREATE FUNCTION treeshot.release_image() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'public', 'pg_temp'
    SET enable_seqscan TO 'off'
    AS $$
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
CREATE FUNCTION treeshot.role(predicate text) RETURNS text
    LANGUAGE sql IMMUTABLE
    AS $_$
    SELECT CASE
        WHEN predicate ~* '(?:rdf-schema#label|rdfs:label|[:#]preflabel|type[./]object[./]name|[:/#]name)>$'
            AND predicate !~ '^<kb:.*(?<!object)/name>$' THEN 'name'
        WHEN predicate ~* '(?:[:#]altlabel|[:/]alternatename|topic[./]alias|[:/#]alias|[:/#]also_known_as)>$' THEN 'alias'
        WHEN predicate ~* '(?:rdf-schema#comment|rdfs:comment|topic\.description|[:/#]description|core#definition)>$'
            THEN 'description'
        WHEN predicate ~* '^<kb:label>$|^<(?!kb:).*[/#]label>$' THEN 'label'
    END
$_$;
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
CREATE FUNCTION treeshot.spelling(term text, cell text) RETURNS text
    LANGUAGE plpgsql IMMUTABLE
    AS $_$
BEGIN
    IF term LIKE '"%' THEN
        RETURN left(term, length(term) - strpos(reverse(term), '"') + 1)::json #>> '{}';
    ELSIF term LIKE '<kb:%' THEN
        RETURN CASE WHEN cell LIKE '<kb:%>' THEN left(substr(cell, 5), -1) ELSE btrim(cell, E' \t\r\n') END;
    ELSIF term LIKE '<blank:%' THEN
        RETURN '';
    END IF;
    cell := coalesce(substring(term FROM '([^/#<]+)[/#]*>$'), '');
    IF cell LIKE '%\%%' THEN
        BEGIN
            RETURN convert_from(string_agg(CASE WHEN part[1] LIKE '\%__' THEN decode(substr(part[1], 2), 'hex')
                ELSE convert_to(part[1], 'UTF8') END, '' ORDER BY n), 'UTF8')
            FROM regexp_matches(cell, '%[0-9a-fA-F]{2}|.', 'g') WITH ORDINALITY parts (part, n);
        EXCEPTION WHEN character_not_in_repertoire THEN
            NULL;
        END;
    END IF;
    RETURN cell;
END $_$;
CREATE FUNCTION treeshot.statement(subject bigint, predicate bigint, object bigint) RETURNS text
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN (SELECT term FROM treeshot.terms WHERE key = subject) || ' '
        || (SELECT term FROM treeshot.terms WHERE key = predicate) || ' '
        || (SELECT term FROM treeshot.terms WHERE key = object) || E' .\n';
END $$;
CREATE FUNCTION treeshot.store_triples(collection text, triples jsonb, passage bigint DEFAULT NULL::bigint) RETURNS bigint
    LANGUAGE plpgsql
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET enable_seqscan TO 'off'
    SET enable_nestloop TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET work_mem TO '64MB'
    AS $$
#variable_conflict use_column
DECLARE
    graph_id int;
    subjects bigint[];
    predicates bigint[];
    objects bigint[];
    added bigint;
    known bigint[];
    numbers text[];
BEGIN
    -- The passage before the graph, as its deletion locks them.
    PERFORM FROM treeshot.passages WHERE key = store_triples.passage FOR KEY SHARE;
    IF (store_triples.passage IS NOT NULL AND NOT FOUND) OR triples = '[]' THEN
        RETURN 0;
    END IF;
    LOOP
        SELECT id INTO graph_id FROM treeshot.graphs WHERE collection = store_triples.collection FOR NO KEY UPDATE;
        EXIT WHEN FOUND;
        INSERT INTO treeshot.collections VALUES (store_triples.collection) ON CONFLICT DO NOTHING;
        INSERT INTO treeshot.graphs (collection) VALUES (store_triples.collection) ON CONFLICT DO NOTHING;
    END LOOP;

    -- A value cannot be a subject, so a number or a date that is one becomes an entity wherever it stands.
    numbers := ARRAY(SELECT DISTINCT cell FROM jsonb_array_elements(triples) t, btrim(t ->> 0) cell WHERE cell ~ '^-?[0-9]');
    IF numbers <> '{}' THEN
        WITH promoted AS (
            UPDATE treeshot.terms SET kind = 'entity', term = treeshot.name_term(name) WHERE key = ANY (ARRAY(
                SELECT treeshot.node(graph_id, treeshot.term(cell, 'object')) FROM unnest(numbers) cell
                WHERE treeshot.node(graph_id, treeshot.term(cell)) IS NULL
            )) RETURNING key, name
        )
        INSERT INTO treeshot.names SELECT key, 0, graph_id, 3, name, treeshot.words(name) FROM promoted;
        IF FOUND THEN
            PERFORM treeshot.log_graph_change(graph_id, 0, NULL, NULL, NULL);
        END IF;
    END IF;

    WITH given AS (
        SELECT n, t ->> 0 AS s, coalesce(t ->> 1, '') AS p, t ->> 2 AS o
        FROM jsonb_array_elements(triples) WITH ORDINALITY listed (t, n)
    ), verbs AS MATERIALIZED (
        SELECT p, term, treeshot.role(term) AS role
        FROM (SELECT p, treeshot.term(p, 'predicate') AS term FROM given GROUP BY p) distinct_predicates
    ), started AS MATERIALIZED (
        SELECT n, s, p, o, treeshot.term(s) AS subject, term AS predicate, role FROM given JOIN verbs USING (p)
    ), spelled AS MATERIALIZED (
        SELECT *, treeshot.term(o, CASE
            WHEN treeshot.edge_role(role, subject) IS NOT NULL THEN 'text'
            WHEN o !~ '^ *-?[0-9]' THEN 'object'
            WHEN btrim(o) IN (SELECT unnest(numbers)) OR treeshot.node(graph_id, treeshot.term(o)) IS NOT NULL THEN 'subject'
            ELSE 'object' END) AS object
        FROM started
    ), wanted AS MATERIALIZED (
        SELECT *, (SELECT key FROM treeshot.terms t WHERE t.term = firsts.term AND t.graph + 0 = graph_id
            AND (t.kind = 'predicate') = firsts.verb LIMIT 1) AS key
        FROM (
            SELECT DISTINCT ON (term, verb) term, verb, cell, role
            FROM spelled, LATERAL (VALUES (subject COLLATE "C", false, s), (predicate, true, p), (object, false, o))
                cells (term, verb, cell)
            ORDER BY term, verb, n
        ) firsts
    ), made AS (
        INSERT INTO treeshot.terms (graph, kind, term, name, role)
        SELECT graph_id, CASE WHEN verb THEN 'predicate' WHEN term LIKE '"%' THEN 'value' ELSE 'entity' END,
            term, treeshot.spelling(term, cell), CASE WHEN verb THEN role END
        FROM wanted WHERE key IS NULL
        RETURNING key, term, kind, name
    ), named AS (
        INSERT INTO treeshot.names
        SELECT key, 0, graph_id, 3, name, treeshot.words(name) FROM made WHERE kind = 'entity' AND name <> ''
    ), keys AS (
        SELECT key, term, verb FROM wanted WHERE key IS NOT NULL
        UNION ALL SELECT key, term, kind = 'predicate' FROM made
    )
    SELECT array_agg(s.key), array_agg(p.key), array_agg(o.key) INTO subjects, predicates, objects
    FROM spelled JOIN keys s ON s.term = subject AND NOT s.verb JOIN keys p ON p.term = predicate AND p.verb
        JOIN keys o ON o.term = object AND NOT o.verb;

    INSERT INTO treeshot.edges (subject, predicate, object, graph, stated)
    SELECT *, graph_id, store_triples.passage IS NULL FROM unnest(subjects, predicates, objects) ORDER BY 1, 2, 3
    ON CONFLICT (subject, predicate, object) DO NOTHING;
    GET DIAGNOSTICS added = ROW_COUNT;

    IF store_triples.passage IS NOT NULL OR added < cardinality(subjects) THEN
        SELECT array_agg((SELECT key FROM treeshot.edges WHERE (subject, predicate, object) = (s, p, o)
            AND (store_triples.passage IS NOT NULL OR NOT stated)))
        INTO known FROM unnest(subjects, predicates, objects) listed (s, p, o);
        known := array_remove(known, NULL);
        IF store_triples.passage IS NULL THEN
            UPDATE treeshot.edges SET stated = true WHERE key = ANY (known);
        ELSE
            INSERT INTO treeshot.edge_passages SELECT unnest(known), store_triples.passage ON CONFLICT DO NOTHING;
        END IF;
    END IF;
    RETURN added;
END $$;
CREATE FUNCTION treeshot.sweep_images() RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'public', 'pg_temp'
    AS $$
DECLARE
    held text[] := ARRAY(
        SELECT digest FROM treeshot.images i
        WHERE NOT EXISTS (SELECT FROM treeshot.image_uses u WHERE u.digest = i.digest) FOR UPDATE SKIP LOCKED);
BEGIN
    DELETE FROM treeshot.images i
    WHERE digest = ANY (held) AND NOT EXISTS (SELECT FROM treeshot.image_uses u WHERE u.digest = i.digest);
END $$;
CREATE FUNCTION treeshot.term(cell text, place text DEFAULT 'subject'::text) RETURNS text
    LANGUAGE plpgsql IMMUTABLE
    AS $_$
DECLARE
    iri CONSTANT text := '[a-zA-Z][a-zA-Z0-9+.-]*:[^\x01-\x20<>"{}|^`\\]*';
    xsd CONSTANT text := '^^<http://www.w3.org/2001/XMLSchema#';
    suffix text;
BEGIN
    IF place <> 'text' AND length(cell) <= 500 AND cell ~ '^[a-zA-Z][a-zA-Z0-9.]*(?:[ _][a-zA-Z0-9.]+)*$' THEN
        RETURN '<kb:' || replace(lower(cell COLLATE "C"), ' ', '_') || '>';
    END IF;
    cell := btrim(cell, E' \t\r\n');
    IF cell ~ ('^<' || iri || '>$') THEN
        RETURN CASE WHEN cell ~ '^<kb:[^%]*$' THEN lower(cell) ELSE cell END;
    ELSIF place <> 'text' AND cell ~ '^https?://' AND cell ~ ('^' || iri || '$') THEN
        RETURN '<' || cell || '>';
    ELSIF place IN ('subject', 'predicate') OR coalesce(cell, '') = '' THEN
        RETURN treeshot.name_term(cell);
    ELSIF cell ~ ('^"(?:[^"\\\x01-\x1f]|\\[tbnrf"\\]|\\u(?!0000|[dD][89a-fA-F])[0-9a-fA-F]{4})*"'
            || '(?:@[a-zA-Z]{2,8}(?:-[a-zA-Z0-9]{1,8})*|\^\^<' || iri || '>)?$') THEN
        suffix := reverse(split_part(reverse(cell), '"', 1));
        RETURN to_json(left(cell, length(cell) - length(suffix))::json #>> '{}')::text
            || CASE WHEN suffix = xsd || 'string>' THEN '' WHEN suffix LIKE '@%' THEN lower(suffix) ELSE suffix END;
    ELSIF place = 'text' OR length(cell) > 500 THEN
        RETURN to_json(cell)::text;
    END IF;
    suffix := CASE
        WHEN cell ~ '^-?(?:0|[1-9][0-9]{0,17})$' THEN 'integer'
        WHEN cell ~ '^-?(?:0|[1-9][0-9]{0,17})\.[0-9]{1,18}$' THEN 'decimal'
        WHEN cell ~ '^-?[0-9](?:\.[0-9]+)?[eE][+-][0-9]{1,3}$' THEN 'double'
        WHEN cell ~ '^[0-9]{4}-[01][0-9]-[0-3][0-9]$' THEN 'date'
        WHEN cell ~ '^[0-9]{4}-[01][0-9]-[0-3][0-9][T ][0-9]{2}:[0-9]{2}:[0-9]{2}(?:\.[0-9]+)?(?:Z|[+-][0-9:]{5})?$'
            THEN 'dateTime'
    END;
    RETURN coalesce('"' || replace(cell, ' ', 'T') || '"' || xsd || suffix || '>', treeshot.name_term(cell));
END $_$;
CREATE FUNCTION treeshot.track_space() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'public', 'pg_temp'
    AS $_$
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
END $_$;
CREATE FUNCTION treeshot.words(name text) RETURNS text
    LANGUAGE sql IMMUTABLE
    AS $$
    SELECT left(btrim(regexp_replace(
        CASE WHEN octet_length(name) = length(name) THEN lower(name) ELSE regexp_replace(
            replace(translate(
                lower(regexp_replace(normalize(name, NFKD), '[\u0300-\u036f]', '', 'g')), 'øłđħıς', 'oldhiσ'
            ), 'ß', 'ss'),
            '[\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]', ' \& ', 'g'
        ) END,
        '[\x01-\x2f\x3a-\x40\x5b-\x60\x7b-\xbf\u2000-\u206f\u3000-\u3004\u3008-\u3020\u30fb]+', ' ', 'g'
    )), 400)
$$;
CREATE FUNCTION treeshot.write_triple() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET enable_seqscan TO 'off'
    AS $$
DECLARE
    added bigint;
BEGIN
    IF TG_OP <> 'INSERT' THEN
        PERFORM FROM treeshot.graphs WHERE collection = OLD.collection FOR NO KEY UPDATE;
        IF NEW IS NOT DISTINCT FROM OLD THEN
            RETURN NEW;
        END IF;
        DELETE FROM treeshot.edges WHERE key = OLD.key;
        IF TG_OP = 'DELETE' THEN
            RETURN OLD;
        END IF;
    END IF;
    added := treeshot.store_triples(NEW.collection, jsonb_build_array(jsonb_build_array(
        treeshot.written(NEW.subject, OLD.subject, NEW.subject_term),
        treeshot.written(NEW.predicate, OLD.predicate, NEW.predicate_term),
        treeshot.written(NEW.object, OLD.object, NEW.object_term)
    )));
    RETURN CASE WHEN added > 0 OR TG_OP = 'UPDATE' THEN NEW END;
END $$;
CREATE FUNCTION treeshot.written(name text, former text, term text) RETURNS text
    LANGUAGE sql IMMUTABLE
    AS $$
    SELECT CASE WHEN term IS NULL OR (former IS NOT NULL AND name IS DISTINCT FROM former) THEN name
        WHEN term LIKE '<kb:%' AND name <> '' AND treeshot.term(name, 'object') = term THEN name ELSE term END
$$;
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
CREATE TABLE treeshot.documents (
    collection text DEFAULT 'default'::text NOT NULL,
    name text NOT NULL,
    url text DEFAULT ''::text NOT NULL,
    origin text,
    fingerprint text,
    key bigint NOT NULL,
    CONSTRAINT document_name_has_1_to_600_characters CHECK (((length(name) >= 1) AND (length(name) <= 600)))
);
ALTER TABLE treeshot.documents ALTER COLUMN key ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME treeshot.documents_key_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE treeshot.edge_passages (
    edge bigint NOT NULL,
    passage bigint NOT NULL
);
CREATE TABLE treeshot.edges (
    key bigint NOT NULL,
    subject bigint NOT NULL,
    predicate bigint NOT NULL,
    object bigint NOT NULL,
    graph integer NOT NULL,
    stated boolean NOT NULL
);
ALTER TABLE treeshot.edges ALTER COLUMN key ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME treeshot.edges_key_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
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
CREATE TABLE treeshot.extractions (
    passage bigint NOT NULL,
    model text NOT NULL
);
CREATE TABLE treeshot.graph_changes (
    graph integer NOT NULL,
    revision bigint NOT NULL,
    former uuid NOT NULL,
    size integer NOT NULL,
    removed text NOT NULL,
    added bigint[] NOT NULL
);
CREATE TABLE treeshot.graphs (
    id integer NOT NULL,
    collection text NOT NULL,
    revision bigint DEFAULT 0 NOT NULL,
    stamp uuid DEFAULT gen_random_uuid() NOT NULL,
    size bigint DEFAULT 0 NOT NULL
);
ALTER TABLE treeshot.graphs ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME treeshot.graphs_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE treeshot.passages (
    key bigint NOT NULL,
    document bigint NOT NULL,
    collection text NOT NULL,
    "position" integer DEFAULT 0 NOT NULL,
    page integer,
    heading text DEFAULT ''::text NOT NULL,
    text text NOT NULL,
    image text,
    surroundings text DEFAULT ''::text NOT NULL,
    described_by text,
    pairs text[]
);
CREATE VIEW treeshot.image_uses AS
 SELECT example_images.digest
   FROM treeshot.example_images
UNION ALL
 SELECT passages.image AS digest
   FROM treeshot.passages
  WHERE (passages.image IS NOT NULL);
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
CREATE TABLE treeshot.names (
    entity bigint NOT NULL,
    edge bigint NOT NULL,
    graph integer NOT NULL,
    rank integer NOT NULL,
    name text NOT NULL,
    words text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE treeshot.passage_queue (
    space integer NOT NULL,
    passage bigint NOT NULL
);
CREATE TABLE treeshot.passage_vectors (
    space integer NOT NULL,
    passage bigint NOT NULL,
    text public.halfvec,
    image public.halfvec
);
ALTER TABLE ONLY treeshot.passage_vectors ALTER COLUMN text SET STORAGE MAIN;
ALTER TABLE ONLY treeshot.passage_vectors ALTER COLUMN image SET STORAGE MAIN;
ALTER TABLE treeshot.passages ALTER COLUMN key ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME treeshot.passages_key_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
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
CREATE TABLE treeshot.terms (
    key bigint NOT NULL,
    graph integer NOT NULL,
    kind text NOT NULL,
    term text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL,
    role text
);
ALTER TABLE treeshot.terms ALTER COLUMN key ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME treeshot.terms_key_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE VIEW treeshot.triples AS
 SELECT g.collection,
    s.name AS subject,
    p.name AS predicate,
    o.name AS object,
    s.term AS subject_term,
    p.term AS predicate_term,
    o.term AS object_term,
    e.stated,
    e.key
   FROM ((((treeshot.edges e
     JOIN treeshot.graphs g ON ((g.id = e.graph)))
     JOIN treeshot.terms s ON ((s.key = e.subject)))
     JOIN treeshot.terms p ON ((p.key = e.predicate)))
     JOIN treeshot.terms o ON ((o.key = e.object)));
ALTER TABLE ONLY treeshot.triples ALTER COLUMN collection SET DEFAULT 'default'::text;
INSERT INTO treeshot.changes VALUES ('default', 24, 8);
INSERT INTO treeshot.changes VALUES ('waiting', 1, 1);
INSERT INTO treeshot.collections VALUES ('default', '{"shots": 2}');
INSERT INTO treeshot.collections VALUES ('waiting', '{}');
INSERT INTO treeshot.documents OVERRIDING SYSTEM VALUE VALUES ('default', 'manual', 'https://example.com/manual', NULL, NULL, 1);
INSERT INTO treeshot.edge_passages VALUES (1, 2);
INSERT INTO treeshot.edges OVERRIDING SYSTEM VALUE VALUES (1, 1, 2, 3, 1, false);
INSERT INTO treeshot.edges OVERRIDING SYSTEM VALUE VALUES (2, 6, 12, 4, 1, true);
INSERT INTO treeshot.edges OVERRIDING SYSTEM VALUE VALUES (3, 10, 8, 9, 1, true);
INSERT INTO treeshot.edges OVERRIDING SYSTEM VALUE VALUES (4, 11, 7, 5, 1, true);
INSERT INTO treeshot.embeddings VALUES (1, 1, 2890087025801431629, '[-0.4008789,-0.41259766,0.4111328,0.07080078,-0.036987305,0.15258789,-0.064208984,-0.16760254,0.087768555,0.09222412,0.18688965,0.0769043,0.02331543,0.17370605,-0.0055389404,0.14440918,-0.15759277,-0.16137695,0.041107178,-0.21948242,0.002790451,-0.11529541,-0.091796875,0.047973633,0.19482422,0.015853882,-0.123291016,-0.21887207,-0.09753418,-0.12927246,0.04284668,-0.19396973,6.651878e-05,-0.13952637,0.042785645,0.12756348]', '\x040000000400000020000000040000009ab89ab89a38c62db85b943b81817f14b85b943b81817f14b85b943b81817f14b85b943b81817f14bbaad33232addeb3c72f423023341b2f5e28fc3374a1713237b351b3592bf4b4f69053b165b0072c7b34452587b110b562b0ccb1a92b67b4839938b21b2cf331c5ce3e3bd91cf49b357e48fe30410bc6f3af2a05cab2e9bfe8fcc081f0273f9ef9c35e173c842e3b637e17f1c2d25e06f4fa3c7fc7a495c335e53f56740b3b11bade28f0d3fbbb4d74fa813bf911e6eafff210302e1fcf35cb007fc004d9e514232bf7b206dfd2f710a5e93e4d812a3ba300d6cb702c1814ae69f91ed3f0b08bff1c890a64cb81ded88b0b9a1b2939dc');
INSERT INTO treeshot.embeddings VALUES (1, 2, 9211960954905495054, '[0.0033550262,-0.69628906,0.0022201538,0.111328125,-0.038208008,0.14770508,-0.062469482,-0.17358398,0.088256836,0.09552002,0.18603516,0.07495117,0.021728516,0.18115234,-0.0070228577,0.14440918,-0.15722656,-0.16247559,0.03591919,-0.21582031,0.0025691986,-0.11859131,-0.09680176,0.045898438,0.19165039,0.011451721,-0.11755371,-0.22595215,-0.097595215,-0.1307373,0.04458618,-0.20300293,-0.0059547424,-0.1352539,0.046447754,0.1328125]', '\x04000000040000002000000004000000ff9be7bbff1bff30a9d8fe3bff810114a9d8fe3bff810114a9d8fe3bff810114a9d8fe3bff810114bbaad33232addeb3c72f423023341b2f5e28fc3374a1713237b351b3592bf4b4f69053b165b0072c7b34452587b110b562b0ccb1a92b67b4839938b21b2cf331c5ce3e3bd91cf49b357e48fe30410bc6f3af2a05cab2e9bfe8fcc081f0273f9ef9c35e173c842e3b637e17f1c2d25e06f4fa3c7fc7a495c335e53f56740b3b11bade28f0d3fbbb4d74fa813bf911e6eafff210302e1fcf35cb007fc004d9e514232bf7b206dfd2f710a5e93e4d812a3ba300d6cb702c1814ae69f91ed3f0b08bff1c890a64cb81ded88b0b9a1b2939dc');
INSERT INTO treeshot.embeddings VALUES (1, 3, -5352691944976851084, '[0.41455078,-0.39916992,-0.40795898,0.06335449,-0.0362854,0.15576172,-0.059631348,-0.17053223,0.08532715,0.09399414,0.18115234,0.079589844,0.018722534,0.1739502,-0.008255005,0.14208984,-0.1607666,-0.16467285,0.040740967,-0.21740723,0.0023212433,-0.12011719,-0.10467529,0.040893555,0.19580078,0.012641907,-0.12359619,-0.21960449,-0.09692383,-0.1340332,0.04046631,-0.18945312,0.0029449463,-0.13537598,0.043670654,0.13439941]', '\x04000000040000002000000004000000a0388db8a0b8cd2dab20953b7f838114ab20953b7f838114ab20953b7f838114ab20953b7f838114bbaad33232addeb3c72f423023341b2f5e28fc3374a1713237b351b3592bf4b4f69053b165b0072c7b34452587b110b562b0ccb1a92b67b4839938b21b2cf331c5ce3e3bd91cf49b357e48fe30410bc6f3af2a05cab2e9bfe8fcc081f0273f9ef9c35e173c842e3b637e17f1c2d25e06f4fa3c7fc7a495c335e53f56740b3b11bade28f0d3fbbb4d74fa813bf911e6eafff210302e1fcf35cb007fc004d9e514232bf7b206dfd2f710a5e93e4d812a3ba300d6cb702c1814ae69f91ed3f0b08bff1c890a64cb81ded88b0b9a1b2939dc');
INSERT INTO treeshot.embeddings VALUES (1, 4, 1742211690929060317, '[-0.4963379,-0.0062789917,-0.4987793,0.08050537,-0.08105469,-0.008888245,-0.10253906,-0.25024414,0.09576416,-0.06100464,-0.030029297,-0.095214844,0.059570312,-0.0025081635,-0.14758301,0.21484375,0.0029258728,-0.15893555,0.17028809,0.19091797,0.16467285,0.096191406,1.1920929e-05,-0.13110352,0.17810059,0.05630493,0.20080566,-0.07183838,-0.036834717,-0.19165039,0.1060791,-0.03717041,-0.009086609,-0.040740967,-0.047851562,0.21166992]', '\x040000000400000020000000060000009fb9a5199fb90e2ffa54b53b81008114fa54b53b81008114fa54b53b81008114fa54b53b81008114deafcb9ecbb0b0b5783013ad68a96eb0a92dea19c0b2dd3462201cb3bc334d3473338230418fd9b103342e2d8f343daee0a946b48d307daab59dabababacd93477c35b3bb69ab8c95341d42805e0feddd51b1c12150a0b1d4b0c10e87fec219ff814185933446e3bc981e435cb25ebae34e95c34fde51e3811f101e02c0f3ee6f8074a1aba2f01e774fa813bf911e6eafff210302e1fcf35cb007fc004d9e514232bf7b206dfd2f710a5e93e10b45a3bfc213599ecc7add997f6ce377fd0ebf53b1b2f38ca1c1314e5d8ed1411c6aefbf5045d3b436ce7f107f626d24434c300d2dde52c1b32cb812dbb7512c42af4db0eff1007c80a503b084f13ba49b848fce2ecc92923d0ea7f063d1cc8f70bd333bb903a4721401b2a');
INSERT INTO treeshot.embeddings VALUES (1, 5, -2038216046738353333, '[0.4025879,0.39941406,-0.40722656,0.061309814,-0.040618896,0.15307617,-0.054138184,-0.17553711,0.095336914,0.094055176,0.18469238,0.08074951,0.019927979,0.1751709,-0.008560181,0.14221191,-0.1595459,-0.16149902,0.041534424,-0.22277832,-0.004219055,-0.11682129,-0.0993042,0.043762207,0.20007324,0.017959595,-0.12158203,-0.22668457,-0.103515625,-0.12371826,0.042114258,-0.19787598,-0.0046806335,-0.14086914,0.041778564,0.1282959]', '\x040000000400000020000000040000009a389a389ab8c62db85b943b7f7f8114b85b943b7f7f8114b85b943b7f7f8114b85b943b7f7f8114bbaad33232addeb3c72f423023341b2f5e28fc3374a1713237b351b3592bf4b4f69053b165b0072c7b34452587b110b562b0ccb1a92b67b4839938b21b2cf331c5ce3e3bd91cf49b357e48fe30410bc6f3af2a05cab2e9bfe8fcc081f0273f9ef9c35e173c842e3b637e17f1c2d25e06f4fa3c7fc7a495c335e53f56740b3b11bade28f0d3fbbb4d74fa813bf911e6eafff210302e1fcf35cb007fc004d9e514232bf7b206dfd2f710a5e93e4d812a3ba300d6cb702c1814ae69f91ed3f0b08bff1c890a64cb81ded88b0b9a1b2939dc');
INSERT INTO treeshot.example_images VALUES (1, '80f25a8f7d3b0f0516ac4a63b7311963fd3abf03a435e168d8b8b525fcae12ca');
INSERT INTO treeshot.example_images VALUES (2, 'd445554cf6f61b4cf70157da81c34d31681bcc9567b8f819bda7d85a3d6ca3dc');
INSERT INTO treeshot.example_images VALUES (3, 'ffbbadd0c8937e2ed074215bbdb150977dfe9337346f5b623646b1794b7e0089');
INSERT INTO treeshot.example_images VALUES (4, '5e9b3f5ff4f410f39d23b172105883ea1387d6ae5032c5688e064112ff07e78f');
INSERT INTO treeshot.example_images VALUES (5, '5a027f3a955eb66b79e9ae9c0a5c0e9dbf06602db2aeffe1fcb65f6b45f26e3b');
INSERT INTO treeshot.example_images VALUES (7, '80f25a8f7d3b0f0516ac4a63b7311963fd3abf03a435e168d8b8b525fcae12ca');
INSERT INTO treeshot.examples OVERRIDING SYSTEM VALUE VALUES ('default', 'e2', '{ffbbadd0c8937e2ed074215bbdb150977dfe9337346f5b623646b1794b7e0089}', 'What colour is this?', '{}', '', 'red', '{red}', '', NULL, NULL, '{}', 3);
INSERT INTO treeshot.examples OVERRIDING SYSTEM VALUE VALUES ('default', 'choice', '{5e9b3f5ff4f410f39d23b172105883ea1387d6ae5032c5688e064112ff07e78f}', 'Which hue is shown?', '{green,red}', '', 'green', '{green}', 'It is the colour of grass.', NULL, NULL, '{}', 4);
INSERT INTO treeshot.examples OVERRIDING SYSTEM VALUE VALUES ('default', 'yellow', '{5a027f3a955eb66b79e9ae9c0a5c0e9dbf06602db2aeffe1fcb65f6b45f26e3b}', 'What colour is this?', '{}', '', 'yellow', '{yellow}', '', NULL, NULL, '{}', 5);
INSERT INTO treeshot.examples OVERRIDING SYSTEM VALUE VALUES ('default', 'e1', '{d445554cf6f61b4cf70157da81c34d31681bcc9567b8f819bda7d85a3d6ca3dc}', 'What colour is this?', '{}', '', 'blue', '{blue}', 'It is dark.', 'small', 0.9, '{}', 2);
INSERT INTO treeshot.examples OVERRIDING SYSTEM VALUE VALUES ('default', 'e0', '{80f25a8f7d3b0f0516ac4a63b7311963fd3abf03a435e168d8b8b525fcae12ca}', 'What colour is this?', '{}', '', 'navy', '{navy}', '', NULL, NULL, '{}', 1);
INSERT INTO treeshot.examples OVERRIDING SYSTEM VALUE VALUES ('waiting', 'e0', '{80f25a8f7d3b0f0516ac4a63b7311963fd3abf03a435e168d8b8b525fcae12ca}', 'What colour is this?', '{}', '', 'blue', '{blue}', '', NULL, NULL, '{}', 7);
INSERT INTO treeshot.extractions VALUES (2, 'small');
INSERT INTO treeshot.graph_changes VALUES (1, 1, '0195b306-b733-4c36-b992-1c1cf780b1a5', 1, '', '{1}');
INSERT INTO treeshot.graph_changes VALUES (1, 2, '9a8b3511-1485-42a0-af1a-6fd60b665e68', 3, '', '{2,3,4}');
INSERT INTO treeshot.graphs OVERRIDING SYSTEM VALUE VALUES (1, 'default', 2, 'b039bd5d-564f-4fbf-b99d-440abb39e75a', 4);
INSERT INTO treeshot.images VALUES ('5a027f3a955eb66b79e9ae9c0a5c0e9dbf06602db2aeffe1fcb65f6b45f26e3b', '\x89504e470d0a1a0a0000000d4948445200000020000000200802000000fc18eda30000003549444154789cedd1410d000008c3c0817fcf43425ffc7a024652a6cdabfd9d8f07983f402642264226422642264226422642260a39b65a023e0a77ab760000000049454e44ae426082', NULL, 'image/png', 32, 32);
INSERT INTO treeshot.images VALUES ('5e9b3f5ff4f410f39d23b172105883ea1387d6ae5032c5688e064112ff07e78f', '\x89504e470d0a1a0a0000000d4948445200000020000000200802000000fc18eda30000003549444154789cedd1410d000008c3c08172a423a1affd7a0246522697aaedcec703cc1f20132113211321132113211321132113853c9f8900c0be7327500000000049454e44ae426082', NULL, 'image/png', 32, 32);
INSERT INTO treeshot.images VALUES ('80f25a8f7d3b0f0516ac4a63b7311963fd3abf03a435e168d8b8b525fcae12ca', '\x89504e470d0a1a0a0000000d4948445200000020000000200802000000fc18eda30000003749444154789cedd1310d00300cc440b7fc39a710dc259b0fc047720e0c9beeea3a1df8d00f54895489548954895489548954895489300fa1c6013ff26ed2a50000000049454e44ae426082', NULL, 'image/png', 32, 32);
INSERT INTO treeshot.images VALUES ('d445554cf6f61b4cf70157da81c34d31681bcc9567b8f819bda7d85a3d6ca3dc', '\x89504e470d0a1a0a0000000d4948445200000020000000200802000000fc18eda30000003849444154789cedd1c10d003008c3c0c0e2ede88c603efc7c0304c9d4ab9f4b7dba1e0f2cf803642264226422642264226422642264a29001aee20140102393e50000000049454e44ae426082', NULL, 'image/png', 32, 32);
INSERT INTO treeshot.images VALUES ('ffbbadd0c8937e2ed074215bbdb150977dfe9337346f5b623646b1794b7e0089', '\x89504e470d0a1a0a0000000d4948445200000020000000200802000000fc18eda30000003549444154789cedd1410d000008c3c031ff9e41425ffc7a024652669b57fd9d8f07983f402642264226422642264226422642260a39bc0001419844dc330000000049454e44ae426082', NULL, 'image/png', 32, 32);
INSERT INTO treeshot.images VALUES ('db5259d243a5915b1e90f3d63ce114960ba54b2308f78f71867b2896f51553ba', '\x89504e470d0a1a0a0000000d4948445200000020000000200802000000fc18eda30000003549444154789cedd0b10d00300cc3b0b497f7f49ea0291b79800de8bcd97597f7c74192284994244a122589924449a224519268ca07a00900c09523f46f0000000049454e44ae426082', NULL, 'image/png', 32, 32);
INSERT INTO treeshot.names VALUES (1, 0, 1, 3, 'Acme', 'acme');
INSERT INTO treeshot.names VALUES (3, 0, 1, 3, 'Oslo', 'oslo');
INSERT INTO treeshot.names VALUES (5, 0, 1, 3, 'Ada Pike', 'ada pike');
INSERT INTO treeshot.names VALUES (6, 0, 1, 3, 'Alien', 'alien');
INSERT INTO treeshot.names VALUES (9, 0, 1, 3, 'priming', 'priming');
INSERT INTO treeshot.names VALUES (10, 0, 1, 3, 'pump', 'pump');
INSERT INTO treeshot.names VALUES (11, 0, 1, 3, 'Red Sky', 'red sky');
INSERT INTO treeshot.passage_vectors VALUES (1, 1, '[0.13012695,-0.18786621,-0.093566895,0.27905273,0.3071289,-0.29052734,-0.064575195,0.05722046,-0.19616699,-0.22180176,0.17126465,-0.1517334,0.0066833496,0.18713379,-0.33618164,0.04034424,0.032165527,-0.16052246,-0.030212402,0.09753418,0.009147644,-0.107788086,0.031066895,-0.15209961,-0.006252289,-0.28808594,-0.21276855,0.091918945,0.10211182,-0.3984375,0.0103302,-0.078125]', NULL);
INSERT INTO treeshot.passage_vectors VALUES (1, 2, '[0.10601807,-0.27001953,-0.04574585,0.040374756,0.0473938,-0.35791016,0.09631348,0.14294434,0.19140625,0.32226562,-0.359375,-0.0056419373,-0.18164062,-0.03048706,-0.15710449,-0.18481445,0.009010315,0.20800781,0.0075912476,-0.053588867,0.30639648,-0.1796875,-0.15820312,-0.15942383,0.060577393,-0.12890625,0.14257812,0.12200928,0.17248535,-0.2319336,0.02720642,-0.16491699]', NULL);
INSERT INTO treeshot.passage_vectors VALUES (1, 3, '[0.23022461,0.22912598,0.0058898926,-0.32763672,0.15063477,-0.00242424,0.26416016,0.12841797,-0.15478516,0.01878357,-0.34570312,0.037994385,-0.13110352,-0.15393066,-0.081604004,0.4345703,0.016174316,0.08880615,0.0637207,-0.009346008,-0.09100342,0.16455078,-0.01361084,0.21936035,0.09295654,-0.12878418,-0.13549805,0.29370117,-0.12988281,-0.00052785873,0.10321045,0.2076416]', '[0.022216797,-0.7001953,-0.7055664,0.109191895]');
INSERT INTO treeshot.passages OVERRIDING SYSTEM VALUE VALUES (1, 1, 'default', 0, 1, 'Pumps', 'Prime the pump before starting it.', NULL, '', NULL, NULL);
INSERT INTO treeshot.passages OVERRIDING SYSTEM VALUE VALUES (2, 1, 'default', 1, 2, 'History', 'Acme was founded in Oslo.', NULL, '', NULL, NULL);
INSERT INTO treeshot.passages OVERRIDING SYSTEM VALUE VALUES (3, 1, 'default', 2, NULL, '', 'A red valve.', 'db5259d243a5915b1e90f3d63ce114960ba54b2308f78f71867b2896f51553ba', '', NULL, NULL);
INSERT INTO treeshot.schema_migrations VALUES ('0001_knowledge_base', '2027-01-08 15:34:56.378539+00');
INSERT INTO treeshot.schema_migrations VALUES ('0002_documents', '2027-01-08 15:34:56.605063+00');
INSERT INTO treeshot.schema_migrations VALUES ('0003_graph', '2027-01-08 15:34:56.659099+00');
INSERT INTO treeshot.schema_migrations VALUES ('0004_extractions', '2027-01-08 15:34:56.728288+00');
INSERT INTO treeshot.spaces OVERRIDING SYSTEM VALUE VALUES (1, 'default', 'colours', 36, true, '{"trust": null, "text_floor": -1.0, "image_alike": -1.0, "image_floor": -1.0}', 8, 5, '2027-01-08 15:34:57.272979+00');
INSERT INTO treeshot.terms OVERRIDING SYSTEM VALUE VALUES (1, 1, 'entity', '<kb:acme>', 'Acme', NULL);
INSERT INTO treeshot.terms OVERRIDING SYSTEM VALUE VALUES (2, 1, 'predicate', '<kb:founded_in>', 'founded in', NULL);
INSERT INTO treeshot.terms OVERRIDING SYSTEM VALUE VALUES (3, 1, 'entity', '<kb:oslo>', 'Oslo', NULL);
INSERT INTO treeshot.terms OVERRIDING SYSTEM VALUE VALUES (4, 1, 'value', '"1978"^^<http://www.w3.org/2001/XMLSchema#integer>', '1978', NULL);
INSERT INTO treeshot.terms OVERRIDING SYSTEM VALUE VALUES (5, 1, 'entity', '<kb:ada_pike>', 'Ada Pike', NULL);
INSERT INTO treeshot.terms OVERRIDING SYSTEM VALUE VALUES (6, 1, 'entity', '<kb:alien>', 'Alien', NULL);
INSERT INTO treeshot.terms OVERRIDING SYSTEM VALUE VALUES (7, 1, 'predicate', '<kb:director>', 'director', NULL);
INSERT INTO treeshot.terms OVERRIDING SYSTEM VALUE VALUES (8, 1, 'predicate', '<kb:needs>', 'needs', NULL);
INSERT INTO treeshot.terms OVERRIDING SYSTEM VALUE VALUES (9, 1, 'entity', '<kb:priming>', 'priming', NULL);
INSERT INTO treeshot.terms OVERRIDING SYSTEM VALUE VALUES (10, 1, 'entity', '<kb:pump>', 'pump', NULL);
INSERT INTO treeshot.terms OVERRIDING SYSTEM VALUE VALUES (11, 1, 'entity', '<kb:red_sky>', 'Red Sky', NULL);
INSERT INTO treeshot.terms OVERRIDING SYSTEM VALUE VALUES (12, 1, 'predicate', '<kb:released>', 'released', NULL);
SELECT pg_catalog.setval('treeshot.documents_key_seq', 1, true);
SELECT pg_catalog.setval('treeshot.edges_key_seq', 4, true);
SELECT pg_catalog.setval('treeshot.examples_key_seq', 7, true);
SELECT pg_catalog.setval('treeshot.graphs_id_seq', 1, true);
SELECT pg_catalog.setval('treeshot.passages_key_seq', 3, true);
SELECT pg_catalog.setval('treeshot.spaces_id_seq', 1, true);
SELECT pg_catalog.setval('treeshot.terms_key_seq', 12, true);
ALTER TABLE ONLY treeshot.collections
    ADD CONSTRAINT collections_pkey PRIMARY KEY (name);
ALTER TABLE ONLY treeshot.documents
    ADD CONSTRAINT documents_key_key UNIQUE (key);
ALTER TABLE ONLY treeshot.documents
    ADD CONSTRAINT documents_pkey PRIMARY KEY (collection, name);
ALTER TABLE ONLY treeshot.edge_passages
    ADD CONSTRAINT edge_passages_pkey PRIMARY KEY (edge, passage);
ALTER TABLE ONLY treeshot.edges
    ADD CONSTRAINT edges_key_key UNIQUE (key);
ALTER TABLE ONLY treeshot.edges
    ADD CONSTRAINT edges_pkey PRIMARY KEY (subject, predicate, object);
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
ALTER TABLE ONLY treeshot.extractions
    ADD CONSTRAINT extractions_pkey PRIMARY KEY (passage);
ALTER TABLE ONLY treeshot.graph_changes
    ADD CONSTRAINT graph_changes_pkey PRIMARY KEY (graph, revision);
ALTER TABLE ONLY treeshot.graphs
    ADD CONSTRAINT graphs_collection_key UNIQUE (collection);
ALTER TABLE ONLY treeshot.graphs
    ADD CONSTRAINT graphs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY treeshot.images
    ADD CONSTRAINT images_pkey PRIMARY KEY (digest);
ALTER TABLE ONLY treeshot.migrations
    ADD CONSTRAINT migrations_pkey PRIMARY KEY (name);
ALTER TABLE ONLY treeshot.names
    ADD CONSTRAINT names_pkey PRIMARY KEY (entity, edge);
ALTER TABLE ONLY treeshot.passage_queue
    ADD CONSTRAINT passage_queue_pkey PRIMARY KEY (space, passage);
ALTER TABLE ONLY treeshot.passage_vectors
    ADD CONSTRAINT passage_vectors_pkey PRIMARY KEY (space, passage);
ALTER TABLE ONLY treeshot.passages
    ADD CONSTRAINT passages_pkey PRIMARY KEY (key);
ALTER TABLE ONLY treeshot.reasoning_queue
    ADD CONSTRAINT reasoning_queue_pkey PRIMARY KEY (collection, example);
ALTER TABLE ONLY treeshot.schema_migrations
    ADD CONSTRAINT schema_migrations_pkey PRIMARY KEY (name);
ALTER TABLE ONLY treeshot.spaces
    ADD CONSTRAINT spaces_collection_encoder_key UNIQUE (collection, encoder);
ALTER TABLE ONLY treeshot.spaces
    ADD CONSTRAINT spaces_pkey PRIMARY KEY (id);
ALTER TABLE ONLY treeshot.terms
    ADD CONSTRAINT terms_pkey PRIMARY KEY (key);
CREATE INDEX changes_collection_idx ON treeshot.changes USING btree (collection);
CREATE INDEX edge_passages_passage_idx ON treeshot.edge_passages USING btree (passage);
CREATE INDEX edges_graph_predicate_idx ON treeshot.edges USING btree (graph, predicate);
CREATE INDEX edges_object_predicate_subject_idx ON treeshot.edges USING btree (object, predicate, subject);
CREATE INDEX embedding_queue_example_idx ON treeshot.embedding_queue USING btree (example);
CREATE INDEX embeddings_example_idx ON treeshot.embeddings USING btree (example);
CREATE INDEX example_images_digest_idx ON treeshot.example_images USING btree (digest);
CREATE INDEX names_graph_reverse_idx ON treeshot.names USING btree (graph, reverse(words));
CREATE INDEX names_graph_words_idx ON treeshot.names USING btree (graph, words);
CREATE INDEX names_string_to_array_idx ON treeshot.names USING gin (string_to_array(words, ' '::text)) WITH (gin_pending_list_limit='256');
CREATE INDEX passage_queue_passage_idx ON treeshot.passage_queue USING btree (passage);
CREATE INDEX passage_vectors_passage_idx ON treeshot.passage_vectors USING btree (passage);
CREATE INDEX passage_vectors_space_passage_idx ON treeshot.passage_vectors USING btree (space, passage) WHERE (image IS NOT NULL);
CREATE INDEX passages_collection_key_idx ON treeshot.passages USING btree (collection, key);
CREATE INDEX passages_document_idx ON treeshot.passages USING btree (document);
CREATE INDEX passages_image_idx ON treeshot.passages USING btree (image) WHERE (image IS NOT NULL);
CREATE INDEX passages_pairs_idx ON treeshot.passages USING gin (pairs) WITH (gin_pending_list_limit='256') WHERE (pairs IS NOT NULL);
CREATE INDEX space_1 ON treeshot.embeddings USING hnsw (((pooled)::public.halfvec(36)) public.halfvec_ip_ops) WITH (m='16', ef_construction='100') WHERE (space = 1);
CREATE INDEX terms_graph_kind_idx ON treeshot.terms USING btree (graph, kind);
CREATE INDEX terms_term_idx ON treeshot.terms USING hash (term);
CREATE TRIGGER complete BEFORE INSERT ON treeshot.documents FOR EACH ROW EXECUTE FUNCTION treeshot.complete_document();
CREATE TRIGGER complete BEFORE INSERT OR UPDATE ON treeshot.examples FOR EACH ROW EXECUTE FUNCTION treeshot.complete_example();
CREATE TRIGGER complete BEFORE INSERT ON treeshot.passages FOR EACH ROW EXECUTE FUNCTION treeshot.complete_passage();
CREATE TRIGGER count_deletes AFTER DELETE ON treeshot.examples REFERENCING OLD TABLE AS touched FOR EACH STATEMENT EXECUTE FUNCTION treeshot.count_changes();
CREATE TRIGGER count_deletes AFTER DELETE ON treeshot.passages REFERENCING OLD TABLE AS touched FOR EACH STATEMENT EXECUTE FUNCTION treeshot.count_document_changes();
CREATE TRIGGER count_inserts AFTER INSERT ON treeshot.examples REFERENCING NEW TABLE AS touched FOR EACH STATEMENT EXECUTE FUNCTION treeshot.count_changes();
CREATE TRIGGER count_inserts AFTER INSERT ON treeshot.passages REFERENCING NEW TABLE AS touched FOR EACH STATEMENT EXECUTE FUNCTION treeshot.count_document_changes();
CREATE TRIGGER count_truncation AFTER TRUNCATE ON treeshot.examples FOR EACH STATEMENT EXECUTE FUNCTION treeshot.count_truncation();
CREATE TRIGGER count_truncation AFTER TRUNCATE ON treeshot.passages FOR EACH STATEMENT EXECUTE FUNCTION treeshot.count_document_changes();
CREATE TRIGGER count_updates AFTER UPDATE ON treeshot.documents REFERENCING NEW TABLE AS touched FOR EACH STATEMENT EXECUTE FUNCTION treeshot.count_document_changes();
CREATE TRIGGER count_updates AFTER UPDATE ON treeshot.examples REFERENCING OLD TABLE AS former NEW TABLE AS touched FOR EACH STATEMENT EXECUTE FUNCTION treeshot.count_changes();
CREATE TRIGGER count_updates AFTER UPDATE ON treeshot.passages REFERENCING NEW TABLE AS touched FOR EACH STATEMENT EXECUTE FUNCTION treeshot.count_document_changes();
CREATE TRIGGER drop_extracted AFTER TRUNCATE ON treeshot.edge_passages FOR EACH STATEMENT EXECUTE FUNCTION treeshot.drop_unsupported();
CREATE TRIGGER drop_graph AFTER DELETE ON treeshot.graphs FOR EACH ROW EXECUTE FUNCTION treeshot.drop_graph();
CREATE TRIGGER drop_graphs AFTER TRUNCATE ON treeshot.graphs FOR EACH STATEMENT EXECUTE FUNCTION treeshot.drop_graph();
CREATE TRIGGER drop_unsupported AFTER DELETE ON treeshot.edge_passages REFERENCING OLD TABLE AS touched FOR EACH STATEMENT EXECUTE FUNCTION treeshot.drop_unsupported();
CREATE TRIGGER follow_deletes AFTER DELETE ON treeshot.edges REFERENCING OLD TABLE AS touched FOR EACH STATEMENT EXECUTE FUNCTION treeshot.follow_edges();
CREATE TRIGGER follow_inserts AFTER INSERT ON treeshot.edges REFERENCING NEW TABLE AS touched FOR EACH STATEMENT EXECUTE FUNCTION treeshot.follow_edges();
CREATE CONSTRAINT TRIGGER index_space AFTER INSERT OR DELETE ON treeshot.spaces DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION treeshot.index_space();
CREATE TRIGGER keep_collection BEFORE UPDATE OF collection ON treeshot.documents FOR EACH ROW WHEN ((old.collection <> new.collection)) EXECUTE FUNCTION treeshot.refuse_rewriting('a document cannot move to another collection');
CREATE TRIGGER keep_content BEFORE UPDATE OF digest, original ON treeshot.images FOR EACH STATEMENT EXECUTE FUNCTION treeshot.refuse_new_content();
CREATE TRIGGER keep_content BEFORE UPDATE OF document, collection, heading, text, image, pairs ON treeshot.passages FOR EACH STATEMENT EXECUTE FUNCTION treeshot.refuse_rewriting('what a passage says cannot be changed');
CREATE TRIGGER queue_changed AFTER UPDATE ON treeshot.examples FOR EACH ROW WHEN (((old.collection <> new.collection) OR (treeshot.problem(old.*) <> treeshot.problem(new.*)))) EXECUTE FUNCTION treeshot.queue_problem();
CREATE TRIGGER queue_new AFTER INSERT ON treeshot.examples FOR EACH ROW EXECUTE FUNCTION treeshot.queue_problem();
CREATE CONSTRAINT TRIGGER release AFTER DELETE ON treeshot.example_images DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION treeshot.release_image();
CREATE CONSTRAINT TRIGGER release AFTER DELETE ON treeshot.passages DEFERRABLE INITIALLY DEFERRED FOR EACH ROW WHEN ((old.image IS NOT NULL)) EXECUTE FUNCTION treeshot.release_image();
CREATE CONSTRAINT TRIGGER track_space AFTER INSERT OR DELETE ON treeshot.spaces DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION treeshot.track_space();
CREATE TRIGGER write INSTEAD OF INSERT OR DELETE OR UPDATE ON treeshot.triples FOR EACH ROW EXECUTE FUNCTION treeshot.write_triple();
ALTER TABLE ONLY treeshot.documents
    ADD CONSTRAINT documents_collection_fkey FOREIGN KEY (collection) REFERENCES treeshot.collections(name) ON DELETE CASCADE;
ALTER TABLE ONLY treeshot.edge_passages
    ADD CONSTRAINT edge_passages_passage_fkey FOREIGN KEY (passage) REFERENCES treeshot.passages(key) ON DELETE CASCADE;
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
ALTER TABLE ONLY treeshot.extractions
    ADD CONSTRAINT extractions_passage_fkey FOREIGN KEY (passage) REFERENCES treeshot.passages(key) ON DELETE CASCADE;
ALTER TABLE ONLY treeshot.graph_changes
    ADD CONSTRAINT graph_changes_graph_fkey FOREIGN KEY (graph) REFERENCES treeshot.graphs(id) ON DELETE CASCADE;
ALTER TABLE ONLY treeshot.graphs
    ADD CONSTRAINT graphs_collection_fkey FOREIGN KEY (collection) REFERENCES treeshot.collections(name) ON DELETE CASCADE;
ALTER TABLE ONLY treeshot.passage_queue
    ADD CONSTRAINT passage_queue_passage_fkey FOREIGN KEY (passage) REFERENCES treeshot.passages(key) ON DELETE CASCADE;
ALTER TABLE ONLY treeshot.passage_queue
    ADD CONSTRAINT passage_queue_space_fkey FOREIGN KEY (space) REFERENCES treeshot.spaces(id) ON DELETE CASCADE;
ALTER TABLE ONLY treeshot.passage_vectors
    ADD CONSTRAINT passage_vectors_passage_fkey FOREIGN KEY (passage) REFERENCES treeshot.passages(key) ON DELETE CASCADE;
ALTER TABLE ONLY treeshot.passage_vectors
    ADD CONSTRAINT passage_vectors_space_fkey FOREIGN KEY (space) REFERENCES treeshot.spaces(id) ON DELETE CASCADE;
ALTER TABLE ONLY treeshot.passages
    ADD CONSTRAINT passages_document_fkey FOREIGN KEY (document) REFERENCES treeshot.documents(key) ON DELETE CASCADE;
ALTER TABLE ONLY treeshot.passages
    ADD CONSTRAINT passages_image_fkey FOREIGN KEY (image) REFERENCES treeshot.images(digest);
ALTER TABLE ONLY treeshot.spaces
    ADD CONSTRAINT spaces_collection_fkey FOREIGN KEY (collection) REFERENCES treeshot.collections(name) ON DELETE CASCADE;
