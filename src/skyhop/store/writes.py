"""Which rows a transaction wrote. `Database.run` announces them after the commit, which wakes controllers.

Every function that stores a row which a controller reads calls `record`, so no command can forget a wake.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Connection

T = TypeVar("T")


class RowRef(NamedTuple):
    kind: str  # that of its controller: "cluster", "job", "pool", "service", "volume" or "storage"
    key: Any  # its id or name


# Each row that was written. The value is the row itself where its controller needs that, as for a new job.
Writes = dict[RowRef, Any]


def record(db: Connection, kind: str, key: str | int, new_row: object = None) -> None:
    if (writes := db.info.get(__name__)) is not None and writes.get(ref := RowRef(kind, key)) is None:
        writes[ref] = new_row


def record_subject(db: Connection, subject: str) -> None:
    """For a request, whose subject is a cluster's id or such as `volume/data`."""
    kind, _, key = subject.rpartition("/")
    record(db, kind or "cluster", key)


def run_and_record(work: Callable[[Connection], T], db: Connection) -> tuple[T, Writes]:
    """Each call starts a new record, so a transaction that runs again leaves nothing of its first try."""
    info = db.info
    writes = info[__name__] = Writes()
    try:
        return work(db), writes
    finally:
        info.pop(__name__, None)
