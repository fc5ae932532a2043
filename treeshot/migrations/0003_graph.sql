-- The knowledge graph. One statement, so it applies whole or not at all, and a second run does nothing.
DO $migration$ BEGIN

PERFORM pg_advisory_xact_lock(hashtext('treeshot.migrations'));
IF EXISTS (SELECT FROM treeshot.schema_migrations WHERE name = '0003_graph') THEN
    RETURN;
END IF;
PERFORM set_config('role', pg_get_userbyid(relowner), true) FROM pg_class WHERE oid = 'treeshot.examples'::regclass;
PERFORM set_config('search_path', 'pg_catalog, pg_temp', true);


---- Tables. Write through the view `triples` or the function `store_triples`.
-- Triggers stand in for most foreign keys, whose checks, a row at a time, would triple a load.

-- A writer holds its collection's row until it commits, so revisions commit in order.
CREATE TABLE treeshot.graphs (
    id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    collection text NOT NULL UNIQUE REFERENCES treeshot.collections ON DELETE CASCADE,
    revision bigint NOT NULL DEFAULT 0,
    stamp uuid NOT NULL DEFAULT gen_random_uuid(),  -- of the revision, whose number a restored backup would reuse
    size bigint NOT NULL DEFAULT 0
);

CREATE TABLE treeshot.terms (
    key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    graph int NOT NULL,
    kind text NOT NULL,  -- entity, predicate or value
    term text COLLATE "C" NOT NULL,  -- as N-Triples and SPARQL write it
    name text NOT NULL,  -- as first spelled
    role text  -- of a predicate that tells what its subject is called or is: see treeshot.role
);
CREATE INDEX ON treeshot.terms USING hash (term);
CREATE INDEX ON treeshot.terms (graph, kind);

CREATE TABLE treeshot.edges (
    key bigint GENERATED ALWAYS AS IDENTITY UNIQUE,
    subject bigint,
    predicate bigint,
    object bigint,
    graph int NOT NULL,
    stated boolean NOT NULL,  -- a person added it, so it outlives its passages
    PRIMARY KEY (subject, predicate, object)
);
CREATE INDEX ON treeshot.edges (object, predicate, subject);
CREATE INDEX ON treeshot.edges (graph, predicate);

CREATE TABLE treeshot.edge_passages (
    edge bigint,
    passage bigint REFERENCES treeshot.passages (key) ON DELETE CASCADE,
    PRIMARY KEY (edge, passage)
);
CREATE INDEX ON treeshot.edge_passages (passage);

-- What entities are called. The lowest rank is shown; an entity's own spelling has edge 0.
CREATE TABLE treeshot.names (
    entity bigint,
    edge bigint,
    graph int NOT NULL,
    rank int NOT NULL,
    name text NOT NULL,
    words text COLLATE "C" NOT NULL,
    PRIMARY KEY (entity, edge)
);
CREATE INDEX ON treeshot.names (graph, words);
CREATE INDEX ON treeshot.names (graph, reverse(words));
CREATE INDEX ON treeshot.names USING gin (string_to_array(words, ' ')) WITH (gin_pending_list_limit = 256);

-- What recent revisions did. One that is missing was too large to list.
CREATE TABLE treeshot.graph_changes (
    graph int REFERENCES treeshot.graphs ON DELETE CASCADE,
    revision bigint,
    former uuid NOT NULL,  -- the stamp before it
    size int NOT NULL,
    removed text NOT NULL,  -- N-Triples
    added bigint[] NOT NULL,  -- edges
    PRIMARY KEY (graph, revision)
);


---- From text to terms

-- Names that are equal in this form are one entity. Punctuation counts: C, C++ and C# are three.
CREATE FUNCTION treeshot.plain_name(name text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT btrim(regexp_replace(lower(normalize(name, NFKC)), '[\x01-\x20_\x85\u200b\u2028\u2029]+', '_', 'g'), '_')
$$;

-- The form in which names are looked up: no case, accents or punctuation, and each CJK character a word.
CREATE FUNCTION treeshot.words(name text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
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

CREATE FUNCTION treeshot.name_term(name text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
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
END $$;

-- `place` is subject, predicate, object, or text for the object of a label or a description.
CREATE FUNCTION treeshot.term(cell text, place text DEFAULT 'subject') RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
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
END $$;

-- A value's text, the last part of an IRI, or a plain name as given. A blank node has none.
CREATE FUNCTION treeshot.spelling(term text, cell text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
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
END $$;

-- A bare "label" may be a record company or a class, so it names only what is an id.
CREATE FUNCTION treeshot.role(predicate text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN predicate ~* '(?:rdf-schema#label|rdfs:label|[:#]preflabel|type[./]object[./]name|[:/#]name)>$'
            AND predicate !~ '^<kb:.*(?<!object)/name>$' THEN 'name'
        WHEN predicate ~* '(?:[:#]altlabel|[:/]alternatename|topic[./]alias|[:/#]alias|[:/#]also_known_as)>$' THEN 'alias'
        WHEN predicate ~* '(?:rdf-schema#comment|rdfs:comment|topic\.description|[:/#]description|core#definition)>$'
            THEN 'description'
        WHEN predicate ~* '^<kb:label>$|^<(?!kb:).*[/#]label>$' THEN 'label'
    END
$$;

CREATE FUNCTION treeshot.is_id(term text) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT term ~* '^<blank:|[:/#](?:[mg][./][0-9][0-9a-z_]*|[qp][0-9]+|[a-z]{1,10}[_:-]?[0-9]{3,})>$'
$$;

CREATE FUNCTION treeshot.edge_role(role text, subject text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN role <> 'label' THEN role WHEN role = 'label' AND treeshot.is_id(subject) THEN 'name' END
$$;

CREATE FUNCTION treeshot.node(graph_id int, wanted text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT key FROM treeshot.terms
        WHERE term = wanted COLLATE "C" AND graph + 0 = graph_id AND kind <> 'predicate' LIMIT 1);
END $$;

CREATE FUNCTION treeshot.statement(subject bigint, predicate bigint, object bigint) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT term FROM treeshot.terms WHERE key = subject) || ' '
        || (SELECT term FROM treeshot.terms WHERE key = predicate) || ' '
        || (SELECT term FROM treeshot.terms WHERE key = object) || E' .\n';
END $$;


---- Writing. These run as the schema's owner, and forbid the plans that suit only small tables.

-- `triples` is a JSON array of [subject, predicate, object]. Gives the number that were new.
CREATE FUNCTION treeshot.store_triples(collection text, triples jsonb, passage bigint DEFAULT NULL) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT
SET enable_seqscan = off SET enable_nestloop = off SET enable_mergejoin = off SET jit = off SET work_mem = '64MB' AS $$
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

CREATE FUNCTION treeshot.log_graph_change(graph_id int, growth bigint, size bigint, removed text, added bigint[])
RETURNS void LANGUAGE sql SET search_path FROM CURRENT AS $$
    INSERT INTO treeshot.graph_changes SELECT id, revision + 1, stamp, $3, removed, added
    FROM treeshot.graphs WHERE id = graph_id AND $3 IS NOT NULL FOR NO KEY UPDATE;
    WITH revised AS (
        UPDATE treeshot.graphs g SET revision = revision + 1, stamp = DEFAULT, size = g.size + growth
        WHERE id = graph_id RETURNING revision
    )
    DELETE FROM treeshot.graph_changes WHERE graph = graph_id
        AND revision <= (SELECT revision - CASE WHEN $3 IS NULL THEN 0 ELSE 10000 END FROM revised);
    SELECT treeshot.count_change(collection, greatest(abs(growth), 1), 0) FROM treeshot.graphs WHERE id = graph_id
$$;

CREATE FUNCTION treeshot.follow_edges() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off SET jit = off AS $$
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
END $$;
CREATE TRIGGER follow_inserts AFTER INSERT ON treeshot.edges REFERENCING NEW TABLE AS touched
EXECUTE FUNCTION treeshot.follow_edges();
CREATE TRIGGER follow_deletes AFTER DELETE ON treeshot.edges REFERENCING OLD TABLE AS touched
EXECUTE FUNCTION treeshot.follow_edges();

CREATE FUNCTION treeshot.drop_unsupported() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off SET jit = off AS $$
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
CREATE TRIGGER drop_unsupported AFTER DELETE ON treeshot.edge_passages REFERENCING OLD TABLE AS touched
EXECUTE FUNCTION treeshot.drop_unsupported();
CREATE TRIGGER drop_extracted AFTER TRUNCATE ON treeshot.edge_passages EXECUTE FUNCTION treeshot.drop_unsupported();

CREATE FUNCTION treeshot.drop_graph() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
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
CREATE TRIGGER drop_graph AFTER DELETE ON treeshot.graphs FOR EACH ROW EXECUTE FUNCTION treeshot.drop_graph();
CREATE TRIGGER drop_graphs AFTER TRUNCATE ON treeshot.graphs EXECUTE FUNCTION treeshot.drop_graph();


---- What people read and write

CREATE VIEW treeshot.triples AS
SELECT g.collection, s.name AS subject, p.name AS predicate, o.name AS object,
    s.term AS subject_term, p.term AS predicate_term, o.term AS object_term, e.stated, e.key
FROM treeshot.edges e JOIN treeshot.graphs g ON g.id = e.graph JOIN treeshot.terms s ON s.key = e.subject
    JOIN treeshot.terms p ON p.key = e.predicate JOIN treeshot.terms o ON o.key = e.object;
ALTER VIEW treeshot.triples ALTER collection SET DEFAULT 'default';

-- A changed name counts; else the term, unless the name says as much and keeps its spelling too.
CREATE FUNCTION treeshot.written(name text, former text, term text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN term IS NULL OR (former IS NOT NULL AND name IS DISTINCT FROM former) THEN name
        WHEN term LIKE '<kb:%' AND name <> '' AND treeshot.term(name, 'object') = term THEN name ELSE term END
$$;

CREATE FUNCTION treeshot.write_triple() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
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
CREATE TRIGGER write INSTEAD OF INSERT OR UPDATE OR DELETE ON treeshot.triples
FOR EACH ROW EXECUTE FUNCTION treeshot.write_triple();

INSERT INTO treeshot.schema_migrations VALUES ('0003_graph');

END $migration$;
