"""Deletes storage that is not persistent, once nothing uses it. With none of that, it sleeps."""

from __future__ import annotations

import logging
from functools import partial

from sqlalchemy import Connection

from skyhop.control.buckets import named
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.spec.errors import SkyhopError
from skyhop.store import rows, storage
from skyhop.store.storage import NamedStorage

_log = logging.getLogger(__name__)

_LOOK_S = 3
_RETRY_S = 300
# How long a launch may take from claiming its storage to being stored, and from filling it to claiming it.
_ADMISSION_S = 120
_FILLING_S = 6 * 3600


async def run(deps: Dependencies) -> None:
    retry_at: dict[str, float] = {}
    with deps.signals.watch(named.SUBJECT) as changed:
        while True:
            waiting = True
            try:
                waiting = await _sweep(deps, retry_at)
            except Exception:
                _log.exception("Looking for unused storage failed")
            await changed.wait(_LOOK_S if waiting else None)


async def _sweep(deps: Dependencies, retry_at: dict[str, float]) -> bool:
    """Whether there is any to look at again."""

    def look(db: Connection) -> tuple[list[NamedStorage], dict[str, list[str]]]:
        passing = [row for row in storage.find(db) if row.is_ours and not row.persistent]
        return passing, named.users(db) if passing else {}

    passing, users = await deps.db.run(look)
    for row in passing:
        if row.name not in users and retry_at.get(row.name, 0) <= deps.clock():
            try:
                await named.delete(deps, row.name, partial(_is_over, deps.clock()))
            except SkyhopError as error:
                _log.warning("Cannot delete the storage %s: %s", row.name, error)
                retry_at[row.name] = deps.clock() + _RETRY_S
    return bool(passing)


def _is_over(now: float, db: Connection, row: NamedStorage) -> bool:
    if row.persistent or row.name in named.users(db):
        return False
    if now > row.claimed_at + (_ADMISSION_S if row.is_admitted else _FILLING_S):
        return True
    # Then the launch that claimed it last has come and gone.
    return row.is_admitted and any(
        cluster.created_at >= row.claimed_at and any(use.storage == row.name for use in cluster.buckets)
        for cluster in rows.find_clusters(db, ended_since=row.claimed_at)
    )
