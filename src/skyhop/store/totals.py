"""How many rows there are of each kind, for the server's metrics."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from skyhop.store import rows, tables


class Totals(NamedTuple):
    clusters: Counter[str]  # by status
    managed_jobs: Counter[str]  # by status
    open_jobs: int
    open_requests: int
    leader_epoch: int


def count(db: Connection) -> Totals:
    status = tables.managed_jobs.c.status
    return Totals(
        Counter(cluster.status for cluster in rows.find_clusters(db)),
        Counter(dict(db.execute(select(status, func.count()).group_by(status)).all())),
        db.execute(select(func.count()).where(tables.jobs.c.open)).scalar_one(),
        db.execute(select(func.count()).where(tables.requests.c.open)).scalar_one(),
        db.execute(select(tables.lease.c.epoch)).scalar_one(),
    )
