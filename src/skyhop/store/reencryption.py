"""Encrypts a whole database with a key: one that was plain, or one that had another key."""

from __future__ import annotations

from typing import Any

from sqlalchemy import Column, Connection, Text, bindparam, select, tuple_, type_coerce, update

from skyhop.store import encryption
from skyhop.store.rows import save_setting, setting
from skyhop.store.tables import metadata

_KEY_CHECK = "sealed"  # a known text, encrypted as the rows are
_COMPACTED = "compacted"  # the file has been rewritten since the rows were encrypted
_PAGE = 100


def key_check(db: Connection) -> str | None:
    """An encrypted text that tells whether a key is this database's. None if it has never had one."""
    return setting(db, _KEY_CHECK)


def use_key(db: Connection, key: str, old_key: str | None) -> None:
    """Encrypts all rows with `key`, unless that is their `old_key`, which is None for plain rows."""
    if key == old_key:
        encryption.use_key(key)
        return
    encryption.use_key(key, old_key)
    for table in metadata.tables.values():
        for column in table.columns:
            if isinstance(column.type, encryption.Encrypted):
                _rewrite(db, column)
    save_setting(db, _COMPACTED, None)
    save_setting(db, _KEY_CHECK, encryption.encrypt(_KEY_CHECK))


def needs_compaction(db: Connection) -> bool:
    """Whether unused parts of the file may still hold rows as they were before `use_key`."""
    return setting(db, _COMPACTED) is None


def save_compacted(db: Connection) -> None:
    save_setting(db, _COMPACTED, "yes")


def _rewrite(db: Connection, column: Column[Any]) -> None:
    """Reads and writes back every value, which the column's type thereby decrypts and encrypts."""
    keys = list(column.table.primary_key)
    names = [f"key_{key.name}" for key in keys]
    first = select(column, *keys).where(type_coerce(column, Text).is_not(None)).order_by(*keys).limit(_PAGE)
    save = update(column.table).where(*(key == bindparam(f"key_{key.name}") for key in keys))
    query = first
    while page := db.execute(query).all():
        db.execute(save, [dict(zip([column.name, *names], row, strict=True)) for row in page])
        query = first.where(tuple_(*keys) > tuple(page[-1][1:]))
