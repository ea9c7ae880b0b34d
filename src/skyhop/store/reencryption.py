"""Encrypts a whole database with a key: one that was plain, or one that had another key."""

from __future__ import annotations

from typing import Any

from sqlalchemy import (
    Column,
    Connection,
    Text,
    bindparam,
    delete,
    insert,
    select,
    tuple_,
    type_coerce,
    update,
)

from skyhop.store import encryption
from skyhop.store.tables import metadata, settings

_PROOF = "sealed"  # a known text, encrypted as the rows are
_COMPACTED = "compacted"  # the file has been rewritten since the rows were encrypted
_PAGE = 100


def proof(db: Connection) -> str | None:
    """What tells whether a key is this database's. None if it has never had one."""
    found: str | None = db.scalar(select(settings.c.value).where(settings.c.key == _PROOF))
    return found


def adopt(db: Connection, key: str, old_key: str | None) -> None:
    """Puts `key` in use. `old_key` opens the rows now, and is None if they are plain."""
    if key == old_key:
        encryption.use_key(key)
        return
    encryption.use_key(key, old_key)
    for table in metadata.tables.values():
        for column in table.columns:
            if isinstance(column.type, encryption.Encrypted):
                _rewrite(db, column)
    db.execute(delete(settings).where(settings.c.key.in_([_PROOF, _COMPACTED])))
    db.execute(insert(settings).values(key=_PROOF, value=encryption.seal(_PROOF)))


def has_remains(db: Connection) -> bool:
    """Whether unused parts of the file may still hold rows as they were before `adopt`."""
    return db.scalar(select(settings.c.value).where(settings.c.key == _COMPACTED)) is None


def note_no_remains(db: Connection) -> None:
    db.execute(delete(settings).where(settings.c.key == _COMPACTED))
    db.execute(insert(settings).values(key=_COMPACTED, value="yes"))


def _rewrite(db: Connection, column: Column[Any]) -> None:
    """The column's type decrypts each value as it is read, and encrypts it as it is written."""
    keys = list(column.table.primary_key)
    names = [f"key_{key.name}" for key in keys]
    first = select(column, *keys).where(type_coerce(column, Text).is_not(None)).order_by(*keys).limit(_PAGE)
    save = update(column.table).where(*(key == bindparam(f"key_{key.name}") for key in keys))
    query = first
    while page := db.execute(query).all():
        db.execute(save, [dict(zip([column.name, *names], row, strict=True)) for row in page])
        query = first.where(tuple_(*keys) > tuple(page[-1][1:]))
