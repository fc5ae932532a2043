"""Build the statement with which concurrent workers claim disjoint rows of a queue table."""

from typing import Any

from sqlalchemy import Column, Integer, Select, Table, bindparam


def build_claim[S: Select[*tuple[Any, ...]]](
    statement: S, queue_key: Column[int], item_table: Table | None = None
) -> S:
    """Restrict `statement` to the first `:limit` unlocked queue rows by `queue_key`, and lock them.

    The joined rows of `item_table`, if provided, cannot be deleted until the transaction ends.
    """
    statement = statement.order_by(queue_key).limit(bindparam("limit", type_=Integer))
    if item_table is not None:
        statement = statement.with_for_update(read=True, key_share=True, of=item_table, skip_locked=True)
    # Core renders only one locking clause.
    return statement.suffix_with(f"FOR UPDATE OF {queue_key.table.name} SKIP LOCKED")
