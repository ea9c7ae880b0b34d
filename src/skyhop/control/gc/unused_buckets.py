"""Deletes storage that is not persistent, once nothing uses it. While there is none, nothing runs."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from functools import partial

from sqlalchemy import Connection

from skyhop.control.buckets import named
from skyhop.control.runtime.controller import Controller
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.control.runtime.result import PassResult
from skyhop.spec.errors import SkyhopError
from skyhop.store import rows, storage
from skyhop.store.storage import NamedStorage
from skyhop.store.writes import Writes

_log = logging.getLogger(__name__)

_INTERVAL_S = 3
_RETRY_S = 300
# How long a launch may take from claiming its storage to being stored, and from filling it to claiming it.
_ADMISSION_S = 120
_FILLING_S = 6 * 3600


class UnusedBucketController(Controller[str]):
    """Deletes unused temporary storage. One pass serves all rows, since one search finds all their users."""

    kind = "storage"

    def __init__(self, deps: Dependencies) -> None:
        super().__init__(deps)
        self._retry_at: dict[str, float] = {}

    async def _initial_keys(self) -> Iterable[str]:
        return ["all"]

    def _rows_written(self, writes: Writes) -> None:
        self.wake("all")

    async def _reconcile(self, key: str) -> PassResult | None:
        deps = self._deps
        temporary, users = await self._transact(key, _temporary_with_users)
        for row in temporary:
            if row.name not in users and self._retry_at.get(row.name, 0) <= deps.clock():
                try:
                    await named.delete(deps, row.name, partial(_is_unused, deps.clock()))
                except SkyhopError as error:
                    _log.warning("Cannot delete the storage %s: %s", row.name, error)
                    self._retry_at[row.name] = deps.clock() + _RETRY_S
        now = deps.clock()
        return PassResult(now=now, wake_at=now + _INTERVAL_S) if temporary else None


def _temporary_with_users(db: Connection) -> tuple[list[NamedStorage], dict[str, list[str]]]:
    temporary = [row for row in storage.find(db) if row.is_ours and not row.persistent]
    return temporary, named.users(db) if temporary else {}


def _is_unused(now: float, db: Connection, row: NamedStorage) -> bool:
    if row.persistent or row.name in named.users(db):
        return False
    if now > row.claimed_at + (_ADMISSION_S if row.is_admitted else _FILLING_S):
        return True
    # Sooner, if the launch that claimed it last made its cluster, which no longer uses it.
    return row.is_admitted and any(
        cluster.created_at >= row.claimed_at and any(use.storage == row.name for use in cluster.buckets)
        for cluster in rows.find_clusters(db, ended_since=row.claimed_at)
    )
