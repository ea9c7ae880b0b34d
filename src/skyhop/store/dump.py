"""Every row of a database, in a form that either kind can load.

The tables are reflected, so none can be forgotten, and what is encrypted is copied unopened.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec
from sqlalchemy import Connection, MetaData, Table, delete, func, insert, select, text
from sqlalchemy.exc import OperationalError, SQLAlchemyError

from skyhop.spec.errors import SkyhopError

_OF_ONE_DATABASE = ("alembic_version", "lease")
_ROWS_PER_BATCH = 500


class Batch(msgspec.Struct, frozen=True):
    table: str
    columns: list[str]
    rows: list[tuple[Any, ...]]


def revision(db: Connection) -> str:
    return str(db.execute(text("SELECT version_num FROM alembic_version")).scalar_one())


def batches(db: Connection) -> Iterator[Batch]:
    for table in _tables(db):
        with db.execute(select(table).execution_options(yield_per=_ROWS_PER_BATCH)) as found:
            for rows in found.partitions():
                yield Batch(str(table.name), [str(name) for name in found.keys()], list(map(tuple, rows)))  # noqa: SIM118


def counters(db: Connection) -> dict[str, int]:
    """The last id that each table gave out, whose row may be gone. No id may be given twice."""
    if db.dialect.name == "sqlite":
        return {name: last for name, last in db.execute(text("SELECT name, seq FROM sqlite_sequence"))}  # noqa: C416
    last = text("SELECT coalesce(pg_sequence_last_value(CAST(:name AS regclass)), 0)")
    return {
        str(table.name): db.execute(last, {"name": sequence}).scalar_one()
        for table in _tables(db)
        if (sequence := _sequence(db, table))
    }


class Loader:
    """Fills tables that the migrations have just made."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        self._tables = {table.name: table for table in _tables(db)}
        for table in reversed(self._tables.values()):
            db.execute(delete(table))

    def add(self, batch: Batch) -> None:
        """Raises ValueError for one that is damaged."""
        if batch.table not in self._tables:
            raise SkyhopError(f"The backup has a table that this skyhop does not know: {batch.table}.")
        table = self._tables[batch.table]
        # Not the database's own words, which may quote a secret.
        misfit = ValueError(f"its rows do not fit the table {batch.table}")
        if not set(batch.columns) <= set(table.columns.keys()):
            raise misfit
        try:
            rows = [dict(zip(batch.columns, row, strict=True)) for row in batch.rows]
            self._db.execute(insert(table), rows)
        except OperationalError:  # of the connection or the disk
            raise
        except (SQLAlchemyError, ValueError, OverflowError):
            raise misfit from None

    def finish(self, last_ids: dict[str, int]) -> None:
        db = self._db
        for name, table in self._tables.items():
            if (column := table.autoincrement_column) is None:
                continue
            last = max(last_ids.get(name, 0), db.execute(select(func.max(column))).scalar() or 0)
            if db.dialect.name == "sqlite":
                values = {"name": name, "last": last}
                db.execute(text("DELETE FROM sqlite_sequence WHERE name = :name"), values)
                db.execute(text("INSERT INTO sqlite_sequence VALUES (:name, :last)"), values)
            elif last and (sequence := _sequence(db, table)):
                db.execute(text("SELECT setval(:name, :last)"), {"name": sequence, "last": last})


def _tables(db: Connection) -> list[Table]:
    found = MetaData()
    found.reflect(db)
    return [table for table in found.sorted_tables if table.name not in _OF_ONE_DATABASE]


def _sequence(db: Connection, table: Table) -> str | None:
    column = table.autoincrement_column
    return None if column is None else db.scalar(select(func.pg_get_serial_sequence(table.name, column.name)))
