"""Walking over clusters that have ended, of which there can be far more than fit in memory."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from functools import partial

from sqlalchemy import Connection, select

from skyhop.store import rows
from skyhop.store.database import Database
from skyhop.store.records import Cluster
from skyhop.store.tables import clusters

_PAGE = 200


async def clusters_since(db: Database, ended_since: float, pause_s: float = 0) -> AsyncIterator[Cluster]:
    """Those that have not ended, and then those that did so lately. One that ends meanwhile comes twice."""
    for cluster in await db.run(rows.find_clusters):
        yield cluster
    after = (ended_since, "")
    while page := await db.run(partial(_page, *after)):
        for cluster in page:
            yield cluster
        after = (page[-1].ended_at or 0, page[-1].id)
        if pause_s and len(page) == _PAGE:
            await asyncio.sleep(pause_s)


def _page(ended_at: float, cluster_id: str, db: Connection) -> list[Cluster]:
    columns = clusters.c
    later = (columns.ended_at >= ended_at) & ((columns.ended_at > ended_at) | (columns.id > cluster_id))
    query = select(columns.doc).where(later).order_by(columns.ended_at, columns.id)
    return rows.decode_all(db, Cluster, query.limit(_PAGE))
