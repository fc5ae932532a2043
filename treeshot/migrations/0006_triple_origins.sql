-- Case-sensitive symbols in names, the origin of each triple, and tombstones of triples and documents.
-- A single idempotent statement.
DO $migration$ BEGIN

PERFORM pg_advisory_xact_lock(hashtext('treeshot.migrations'));
IF EXISTS (SELECT FROM treeshot.schema_migrations WHERE name = '0006_triple_origins') THEN
    RETURN;
END IF;
PERFORM set_config('role', pg_get_userbyid(relowner), true) FROM pg_class WHERE oid = 'treeshot.examples'::regclass;
PERFORM set_config('search_path', 'pg_catalog, pg_temp', true);


---- Tables

-- A plain name's term is in lower case until a case variant is stored. Each variant's term then keeps its case.
ALTER TABLE treeshot.terms ADD folded_term text COLLATE "C";  -- the lower-case term; null unless it has had a variant
CREATE INDEX ON treeshot.terms USING hash (folded_term);

-- `origin` is the support that an edge has besides files and passages: 'sql', 'correction' (an UPDATE of a triple
-- that SQL did not insert, until a file has the new triple), 'unknown' (stated before origins were recorded) or null.
ALTER TABLE treeshot.edges ADD origin text DEFAULT 'unknown';
ALTER TABLE treeshot.edges ALTER origin DROP DEFAULT;
UPDATE treeshot.edges SET origin = NULL WHERE NOT stated;

-- Each load inserts a row, and deletes the row of the load that it replaces.
CREATE TABLE treeshot.triple_files (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    graph int NOT NULL REFERENCES treeshot.graphs ON DELETE CASCADE,
    name text NOT NULL,  -- the absolute path, or the value of --name
    columns text[] NOT NULL,  -- the value of --columns, which with `name` identifies the load
    digest text NOT NULL  -- SHA-256 of the content
);
CREATE INDEX ON treeshot.triple_files (graph);

CREATE TABLE treeshot.edge_files (
    edge bigint,
    file bigint NOT NULL,
    PRIMARY KEY (edge, file)
);
CREATE INDEX ON treeshot.edge_files (file);

-- Tombstones of the triples that a user deleted or corrected. Loading a file and extraction skip them.
CREATE TABLE treeshot.deleted_triples (
    graph int NOT NULL REFERENCES treeshot.graphs ON DELETE CASCADE,
    digest bytea NOT NULL,  -- see treeshot.hash_triple
    subject text NOT NULL,
    predicate text NOT NULL,
    object text NOT NULL
);
CREATE INDEX ON treeshot.deleted_triples (graph, digest);

CREATE FUNCTION treeshot.unlink_files() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off SET jit = off AS $$
BEGIN
    DELETE FROM treeshot.edge_files WHERE edge = ANY (ARRAY(SELECT key FROM touched));
    RETURN NULL;
END $$;
CREATE TRIGGER unlink_files AFTER DELETE ON treeshot.edges REFERENCING OLD TABLE AS touched
EXECUTE FUNCTION treeshot.unlink_files();

-- Tombstones of the documents that a user deleted. Adding a directory skips their files.
CREATE TABLE treeshot.deleted_documents (
    collection text NOT NULL REFERENCES treeshot.collections ON DELETE CASCADE,
    origin text NOT NULL
);
ALTER TABLE treeshot.deleted_documents REPLICA IDENTITY FULL;
CREATE INDEX ON treeshot.deleted_documents USING hash (origin);

-- The join excludes a collection that is itself being deleted.
CREATE FUNCTION treeshot.record_deleted_documents() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    INSERT INTO treeshot.deleted_documents
    SELECT collection, origin FROM touched JOIN treeshot.collections c ON c.name = collection WHERE origin IS NOT NULL;
    RETURN NULL;
END $$;
CREATE TRIGGER record_deleted_documents AFTER DELETE ON treeshot.documents REFERENCING OLD TABLE AS touched
EXECUTE FUNCTION treeshot.record_deleted_documents();


---- Letter case

-- treeshot.plain_name without case folding.
CREATE FUNCTION treeshot.normalize_name(name text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT btrim(regexp_replace(normalize(name, NFKC), '[\x01-\x20_\x85\u200b\u2028\u2029]+', '_', 'g'), '_')
$$;

-- treeshot.name_term without case folding.
CREATE FUNCTION treeshot.build_cased_term(name text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT '<kb:' || regexp_replace(string_agg(CASE WHEN letter = '_' OR letter <> lower(letter) THEN letter
        ELSE left(substr(treeshot.name_term(letter), 5), -1) END, '' ORDER BY n), '^//', '%2F/') || '>'
    FROM unnest(string_to_array(treeshot.normalize_name(name), NULL)) WITH ORDINALITY letters (letter, n)
$$;

-- The name without its ordinary words. What remains is symbols, in which case has meaning: CO, Co, mW, SHH, CoCl2.
CREATE FUNCTION treeshot.extract_symbols(name text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT regexp_replace(
        treeshot.normalize_name(name),
        '(?<![[:alnum:]])(?:[[:alpha:]]{5,}|[[:upper:]]{4}|[[:alpha:]][[:lower:]]{2,3})(?![[:alnum:]])'
            || '|(?<=_)(?:[Aa][nst]?|[Bb]y|[Dd]e|[Ii][ns]|[Oo][fnr]|[Tt]o)(?![[:alnum:]])|^[Ii]s(?![[:alnum:]])',
        '', 'g')
$$;

-- An identifier (ridley_scott, <kb:alien>) or a phrase in one case (al pacino, AL PACINO) does not give the case of
-- its symbols.
CREATE FUNCTION treeshot.is_caseless(cell text) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT (cell = lower(cell) AND cell ~ '^\s*(?:<kb:.*>|\S+_\S+)\s*$')
        OR (cell IN (lower(cell), upper(cell)) AND cell ~ '\S[ _]+\S' AND cell ~ '[[:alpha:]]{4}')
$$;

-- Whether a stored name and a cell with the same lower-case term are equal: only symbols are case-sensitive.
CREATE FUNCTION treeshot.is_same_name(name text, cell text) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT treeshot.is_caseless(name) OR treeshot.is_caseless(cell)
        OR treeshot.extract_symbols(name) = treeshot.extract_symbols(treeshot.spelling('<kb:>', btrim(cell)))
$$;

-- The key of the stored term that `cell` denotes, or null. `folded` is treeshot.term(cell).
CREATE FUNCTION treeshot.find_term(graph_id int, folded text, cell text, is_predicate boolean)
RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    candidate treeshot.terms;
    cased text;
BEGIN
    SELECT * INTO candidate FROM treeshot.terms WHERE term = folded COLLATE "C" AND graph + 0 = graph_id
        AND (kind = 'predicate') = is_predicate LIMIT 1;
    IF folded NOT LIKE '<kb:%' OR candidate.name = cell THEN
        RETURN candidate.key;
    END IF;
    cased := CASE WHEN btrim(cell) LIKE '<kb:%>' THEN btrim(cell) ELSE treeshot.build_cased_term(cell) END;
    -- The first LIMIT bounds the cost for a name that has very many case variants.
    RETURN (SELECT key FROM (
            (SELECT * FROM treeshot.terms WHERE folded_term = folded COLLATE "C" AND graph + 0 = graph_id LIMIT 20)
            UNION ALL SELECT * FROM treeshot.terms WHERE term = cased COLLATE "C" AND graph + 0 = graph_id
            UNION ALL SELECT (candidate).*
        ) variants
        WHERE (kind = 'predicate') = is_predicate AND (term = btrim(cell) AND term LIKE '<kb:%'
            OR treeshot.is_same_name(name, cell))
        ORDER BY term = cased COLLATE "C" DESC, key LIMIT 1);
END $$;

-- Like find_term for a plain name, but inserts a missing term, as a new case variant if others exist.
CREATE FUNCTION treeshot.store_name(graph_id int, folded text, cell text, is_predicate boolean)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    term_key bigint := treeshot.find_term(graph_id, folded, cell, is_predicate);
    spelling text := treeshot.spelling(folded, btrim(cell));
    has_variants boolean;
BEGIN
    IF term_key IS NOT NULL THEN
        -- The first cell that gives the case of the symbols fixes the spelling, so that later case variants stay distinct.
        IF NOT (is_predicate OR treeshot.is_caseless(cell) OR btrim(cell) LIKE '<kb:%>') THEN
            UPDATE treeshot.terms SET name = spelling
            WHERE key = term_key AND folded_term IS NULL AND treeshot.is_caseless(name)
                AND treeshot.extract_symbols(name) <> treeshot.extract_symbols(spelling);
            IF FOUND THEN
                UPDATE treeshot.names SET name = spelling WHERE entity = term_key AND edge = 0;
            END IF;
        END IF;
        RETURN term_key;
    END IF;
    UPDATE treeshot.terms SET folded_term = folded, term = treeshot.build_cased_term(name)
    WHERE term = folded COLLATE "C" AND graph + 0 = graph_id AND (kind = 'predicate') = is_predicate
        AND folded_term IS NULL;
    IF FOUND THEN
        PERFORM treeshot.log_graph_change(graph_id, 0, NULL, NULL, NULL);
    END IF;
    has_variants := EXISTS (SELECT FROM treeshot.terms
        WHERE folded_term = folded COLLATE "C" AND graph + 0 = graph_id AND (kind = 'predicate') = is_predicate);
    INSERT INTO treeshot.terms (graph, kind, term, name, role, folded_term) VALUES (
        graph_id, CASE WHEN is_predicate THEN 'predicate' ELSE 'entity' END,
        CASE WHEN has_variants THEN treeshot.build_cased_term(spelling) ELSE folded END, spelling,
        CASE WHEN is_predicate THEN treeshot.role(folded) END, CASE WHEN has_variants THEN folded END
    ) RETURNING key INTO term_key;
    IF NOT is_predicate AND spelling <> '' THEN
        INSERT INTO treeshot.names VALUES (term_key, 0, graph_id, 3, spelling, treeshot.words(spelling));
    END IF;
    RETURN term_key;
END $$;


---- Tombstones

-- Hashes the lower-case terms. A numeric object has the same digest as a value and as an entity.
CREATE FUNCTION treeshot.hash_triple(subject text, predicate text, object text, object_name text) RETURNS bytea
LANGUAGE sql STABLE AS $$
    SELECT sha256(convert_to(concat_ws(' ', subject, predicate, CASE
        WHEN object LIKE '<kb:%' AND object_name ~ '^ *-?[0-9]' THEN treeshot.term(object_name COLLATE "default", 'object')
        ELSE object END), 'UTF8'))
$$;

CREATE FUNCTION treeshot.delete_with_tombstones(edge_keys bigint[]) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off SET jit = off AS $$
DECLARE
    deleted_count bigint;
BEGIN
    INSERT INTO treeshot.deleted_triples
    SELECT e.graph, treeshot.hash_triple(coalesce(s.folded_term, s.term), coalesce(p.folded_term, p.term),
        coalesce(o.folded_term, o.term), o.name), s.name, p.name, o.name
    FROM treeshot.edges e,
        LATERAL (SELECT * FROM treeshot.terms WHERE key = e.subject OFFSET 0) s,
        LATERAL (SELECT * FROM treeshot.terms WHERE key = e.predicate OFFSET 0) p,
        LATERAL (SELECT * FROM treeshot.terms WHERE key = e.object OFFSET 0) o
    WHERE e.key = ANY (edge_keys);
    DELETE FROM treeshot.edges WHERE key = ANY (edge_keys);
    GET DIAGNOSTICS deleted_count = ROW_COUNT;
    RETURN deleted_count;
END $$;

-- These two functions run as the owner, so that a role that may call store_triples needs no further GRANT.
CREATE FUNCTION treeshot.has_tombstones(graph_id int) RETURNS boolean
LANGUAGE sql STABLE SECURITY DEFINER SET search_path FROM CURRENT AS $$
    SELECT EXISTS (SELECT FROM treeshot.deleted_triples WHERE graph = graph_id)
$$;

-- Whether the triple with these terms and cells stays deleted. With `restore`, its tombstones are removed instead.
CREATE FUNCTION treeshot.apply_tombstones(graph_id int, terms text[], cells text[], restore boolean) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    triple_digest bytea := treeshot.hash_triple(terms[1], terms[2], terms[3], cells[3]);
    matches tid[] := ARRAY(
        SELECT ctid FROM treeshot.deleted_triples WHERE graph = graph_id AND digest = triple_digest
            AND (terms[1] NOT LIKE '<kb:%' OR treeshot.is_same_name(subject, cells[1]))
            AND (terms[2] NOT LIKE '<kb:%' OR treeshot.is_same_name(predicate, cells[2]))
            AND (terms[3] NOT LIKE '<kb:%' OR treeshot.is_same_name(object, cells[3])));
BEGIN
    IF restore AND matches <> '{}' THEN
        DELETE FROM treeshot.deleted_triples WHERE ctid = ANY (matches);
    END IF;
    RETURN NOT restore AND matches <> '{}';
END $$;


---- Writing

-- Creates the graph if necessary. Other writers of the collection's graph wait until the transaction ends.
CREATE FUNCTION treeshot.lock_graph(collection_name text) RETURNS int LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    graph_id int;
BEGIN
    LOOP
        SELECT id INTO graph_id FROM treeshot.graphs WHERE collection = collection_name FOR NO KEY UPDATE;
        EXIT WHEN FOUND;
        INSERT INTO treeshot.collections VALUES (collection_name) ON CONFLICT DO NOTHING;
        INSERT INTO treeshot.graphs (collection) VALUES (collection_name) ON CONFLICT DO NOTHING;
    END LOOP;
    RETURN graph_id;
END $$;

-- Stores the triples of one source: `passage_key`, `file_id`, or else SQL with `sql_origin`. The caller holds the
-- graph's lock. `skipped` counts the triples that have a tombstone; `restore` removes those tombstones.
CREATE FUNCTION treeshot.store_edges(
    graph_id int, triples jsonb, passage_key bigint DEFAULT NULL, file_id bigint DEFAULT NULL,
    sql_origin text DEFAULT NULL, restore boolean DEFAULT true, OUT added bigint, OUT skipped bigint
) LANGUAGE plpgsql SET search_path FROM CURRENT
SET enable_seqscan = off SET enable_nestloop = off SET enable_mergejoin = off SET jit = off SET work_mem = '64MB' AS $$
#variable_conflict use_column
DECLARE
    is_prose CONSTANT boolean := passage_key IS NOT NULL;
    checks_tombstones CONSTANT boolean := treeshot.has_tombstones(graph_id);
    subjects bigint[];
    predicates bigint[];
    objects bigint[];
    edge_keys bigint[];
    numbers text[];
BEGIN
    -- A value cannot be a subject, so a number or a date that is one becomes an entity in every position.
    numbers := ARRAY(SELECT DISTINCT cell FROM jsonb_array_elements(triples) t, btrim(t ->> 0) cell WHERE cell ~ '^-?[0-9]');
    IF numbers <> '{}' THEN
        WITH promoted AS (
            UPDATE treeshot.terms SET kind = 'entity', term = treeshot.name_term(name)
            WHERE kind = 'value' AND key = ANY (ARRAY(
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
    ), accepted AS MATERIALIZED (
        SELECT * FROM spelled WHERE CASE WHEN checks_tombstones THEN NOT treeshot.apply_tombstones(
            graph_id, ARRAY[subject, predicate, object], ARRAY[s, p, o], restore) ELSE true END
    ), cells AS MATERIALIZED (
        SELECT term, verb, cell, min(n) AS n, min(role) AS role,
            term LIKE '<kb:%' AND count(*) OVER (PARTITION BY term, verb) > 1 AS has_variants,
            row_number() OVER (PARTITION BY term, verb) = 1 AS is_first
        FROM accepted, LATERAL (VALUES (subject COLLATE "C", false, s COLLATE "C"), (predicate, true, p), (object, false, o))
            listed (term, verb, cell)
        GROUP BY term, verb, cell
    ), matched AS MATERIALIZED (
        SELECT *, (SELECT t FROM treeshot.terms t WHERE t.term = cells.term AND t.graph + 0 = graph_id
            AND (t.kind = 'predicate') = cells.verb LIMIT 1) AS stored
        FROM cells
    ), classified AS MATERIALIZED (
        -- Only a plain name with more than one spelling takes the slow path, a cell at a time.
        SELECT term, verb, cell, n, role, is_first, (stored).key, term LIKE '<kb:%' AND (has_variants OR CASE
            WHEN (stored).key IS NOT NULL THEN (stored).name <> cell
            ELSE EXISTS (SELECT FROM treeshot.terms t WHERE t.folded_term = matched.term AND t.graph + 0 = graph_id OFFSET 0)
        END) AS is_slow
        FROM matched
    ), made AS (
        INSERT INTO treeshot.terms (graph, kind, term, name, role)
        SELECT graph_id, CASE WHEN verb THEN 'predicate' WHEN term LIKE '"%' THEN 'value' ELSE 'entity' END,
            term, treeshot.spelling(term, cell COLLATE "default"), CASE WHEN verb THEN role END
        FROM classified WHERE key IS NULL AND is_first AND NOT is_slow
        RETURNING key, term, kind, name
    ), named AS (
        INSERT INTO treeshot.names
        SELECT key, 0, graph_id, 3, name, treeshot.words(name) FROM made WHERE kind = 'entity' AND name <> ''
    ), keys AS MATERIALIZED (
        SELECT key, term, verb, cell FROM classified WHERE key IS NOT NULL AND NOT is_slow
        UNION ALL SELECT made.key, c.term, verb, cell FROM made JOIN classified c
            ON c.term = made.term AND verb = (kind = 'predicate')
        UNION ALL SELECT treeshot.store_name(graph_id, term COLLATE "default", cell COLLATE "default", verb),
            term, verb, cell
        FROM (SELECT * FROM classified WHERE is_slow ORDER BY n, cell OFFSET 0) ordered
    )
    SELECT array_agg(sk.key), array_agg(pk.key), array_agg(ok.key) INTO subjects, predicates, objects
    FROM accepted JOIN keys sk ON sk.term = subject AND sk.cell = s COLLATE "C" AND NOT sk.verb
        JOIN keys pk ON pk.term = predicate AND pk.cell = p COLLATE "C" AND pk.verb
        JOIN keys ok ON ok.term = object AND ok.cell = o COLLATE "C" AND NOT ok.verb;
    skipped := jsonb_array_length(triples) - coalesce(cardinality(subjects), 0);

    WITH inserted AS (
        INSERT INTO treeshot.edges (subject, predicate, object, graph, stated, origin)
        SELECT *, graph_id, NOT is_prose, sql_origin FROM unnest(subjects, predicates, objects) ORDER BY 1, 2, 3
        ON CONFLICT (subject, predicate, object) DO NOTHING RETURNING key
    )
    SELECT count(*), array_agg(key) INTO added, edge_keys FROM inserted;

    IF added < cardinality(subjects) THEN
        edge_keys := ARRAY(SELECT (SELECT key FROM treeshot.edges WHERE (subject, predicate, object) = (s, p, o))
            FROM unnest(subjects, predicates, objects) listed (s, p, o));
        UPDATE treeshot.edges SET stated = true,
            origin = CASE WHEN origin = 'sql' THEN origin ELSE coalesce(sql_origin, nullif(origin, 'correction')) END
        WHERE NOT is_prose AND key = ANY (edge_keys)
            AND (NOT stated OR origin = 'correction' OR (sql_origin IS NOT NULL AND origin IS DISTINCT FROM 'sql'));
    END IF;
    IF is_prose THEN
        INSERT INTO treeshot.edge_passages SELECT unnest(edge_keys), passage_key ON CONFLICT DO NOTHING;
    ELSIF file_id IS NOT NULL THEN
        INSERT INTO treeshot.edge_files SELECT unnest(edge_keys), file_id ON CONFLICT DO NOTHING;
    END IF;
END $$;

-- `triples` is a JSON array of [subject, predicate, object]. Returns the number that were new.
CREATE OR REPLACE FUNCTION treeshot.store_triples(collection text, triples jsonb, passage bigint DEFAULT NULL)
RETURNS bigint LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    -- Lock the passage before the graph, in the order of its deletion.
    PERFORM FROM treeshot.passages WHERE key = store_triples.passage FOR KEY SHARE;
    IF (passage IS NOT NULL AND NOT FOUND) OR coalesce(triples, '[]') = '[]' THEN
        RETURN 0;
    END IF;
    RETURN (treeshot.store_edges(treeshot.lock_graph(collection), triples, passage,
        sql_origin => CASE WHEN passage IS NULL THEN 'sql' END, restore => passage IS NULL)).added;
END $$;

-- The cell for one part of a row that is written through the view. An unchanged case-sensitive term is replaced by its name.
CREATE FUNCTION treeshot.choose_cell(name text, old_name text, term text, old_term text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN term = old_term AND term LIKE '<kb:%' AND term <> lower(term) AND name <> ''
        AND term = treeshot.build_cased_term(name) THEN name ELSE treeshot.written(name, old_name, term) END
$$;

CREATE OR REPLACE FUNCTION treeshot.write_triple() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    new_origin text := 'sql';
    added bigint;
BEGIN
    IF TG_OP <> 'INSERT' THEN
        PERFORM FROM treeshot.graphs WHERE collection = OLD.collection FOR NO KEY UPDATE;
        IF NEW IS NOT DISTINCT FROM OLD THEN
            RETURN NEW;
        END IF;
        IF EXISTS (SELECT FROM treeshot.edges WHERE key = OLD.key AND origin IS DISTINCT FROM 'sql') THEN
            new_origin := 'correction';
        END IF;
        PERFORM treeshot.delete_with_tombstones(ARRAY[OLD.key]);
        IF TG_OP = 'DELETE' THEN
            RETURN OLD;
        END IF;
    END IF;
    added := (treeshot.store_edges(treeshot.lock_graph(NEW.collection), jsonb_build_array(jsonb_build_array(
        treeshot.choose_cell(NEW.subject, OLD.subject, NEW.subject_term COLLATE "default", OLD.subject_term COLLATE "default"),
        treeshot.choose_cell(NEW.predicate, OLD.predicate, NEW.predicate_term COLLATE "default", OLD.predicate_term COLLATE "default"),
        treeshot.choose_cell(NEW.object, OLD.object, NEW.object_term COLLATE "default", OLD.object_term COLLATE "default")
    )), sql_origin => new_origin)).added;
    RETURN CASE WHEN added > 0 OR TG_OP = 'UPDATE' THEN NEW END;
END $$;

INSERT INTO treeshot.schema_migrations VALUES ('0006_triple_origins');

END $migration$;
