"""Walking over clusters that have ended, of which there can be far more than fit in memory."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from functools import partial

from sqlalchemy import Connection, delete, insert, select

from skyhop.store import rows
from skyhop.store.database import Database
from skyhop.store.records import Cluster
from skyhop.store.tables import clusters, settings

_PAGE = 200
_ERASED_UNTIL = "credentials_erased_until"


async def clusters_since(db: Database, ended_since: float, pause_s: float = 0) -> AsyncIterator[Cluster]:
    """Those that have not ended, and then those that did so lately. One that ends meanwhile comes twice."""
    for cluster in await db.run(rows.find_clusters):
        yield cluster
    after = (ended_since, "")
    while page := await db.run(partial(ended_after, *after)):
        for cluster in page:
            yield cluster
        after = (page[-1].ended_at or 0, page[-1].id)
        if pause_s and len(page) == _PAGE:
            await asyncio.sleep(pause_s)


def erased_until(db: Connection) -> float:
    """The clusters that ended before this time have lost their credentials."""
    return float(db.scalar(select(settings.c.value).where(settings.c.key == _ERASED_UNTIL)) or 0)


def note_erased_until(db: Connection, moment: float) -> None:
    db.execute(delete(settings).where(settings.c.key == _ERASED_UNTIL))
    db.execute(insert(settings).values(key=_ERASED_UNTIL, value=repr(moment)))


def ended_after(ended_at: float, cluster_id: str, db: Connection) -> list[Cluster]:
    """One page, in the order of their ends and ids."""
    columns = clusters.c
    later = (columns.ended_at >= ended_at) & ((columns.ended_at > ended_at) | (columns.id > cluster_id))
    query = select(columns.doc).where(later).order_by(columns.ended_at, columns.id)
    return rows.decode_all(db, Cluster, query.limit(_PAGE))
