from treeshot.store import schema


def test_table_definitions_in_migrated_database_have_all_their_columns(sql):
    actual = set(
        sql("SELECT table_name, column_name FROM information_schema.columns WHERE table_schema = 'treeshot'")
    )
    tables = schema.METADATA.tables.values()
    assert {(table.name, column.name) for table in tables for column in table.columns} <= actual
    assert {table.name for table in tables} == {table_name for table_name, _ in actual}
