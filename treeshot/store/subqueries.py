"""Correlated subqueries that Postgres runs once per outer row, so that their cost does not grow with the table."""

from typing import Any

from sqlalchemy import ColumnElement, Exists, FromClause, Select, literal_column, select


def select_correlated(source: FromClause, *columns: Any) -> Select[*tuple[Any, ...]]:
    """Select `columns` from `source`. Any other table that they name belongs to an enclosing query."""
    return select(*columns).select_from(source).correlate_except(source)


def prevent_flattening[S: Select[*tuple[Any, ...]]](statement: S) -> S:
    """Add OFFSET 0, which stops the planner from turning `statement` into a join."""
    return statement.offset(literal_column("0"))


def has_row(source: FromClause, *conditions: ColumnElement[bool]) -> Exists:
    return prevent_flattening(select_correlated(source, literal_column("1")).where(*conditions)).exists()
