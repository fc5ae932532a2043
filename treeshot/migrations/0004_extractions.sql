-- Which passages have been read for the graph. One statement, which does nothing a second time.
DO $migration$ BEGIN

PERFORM pg_advisory_xact_lock(hashtext('treeshot.migrations'));
IF EXISTS (SELECT FROM treeshot.schema_migrations WHERE name = '0004_extractions') THEN
    RETURN;
END IF;
PERFORM set_config('role', pg_get_userbyid(relowner), true) FROM pg_class WHERE oid = 'treeshot.examples'::regclass;

-- Delete a row to have its passage read again. What is found then replaces what was found before.
CREATE TABLE treeshot.extractions (
    passage bigint PRIMARY KEY REFERENCES treeshot.passages ON DELETE CASCADE,
    model text NOT NULL
);

INSERT INTO treeshot.schema_migrations VALUES ('0004_extractions');

END $migration$;
