"""What else a name may mean, when no cluster has it."""

from __future__ import annotations

import re

from sqlalchemy import Connection

from skyhop.control.principal import Principal
from skyhop.store import managed_rows, rows, service_rows
from skyhop.wire.jobs import JobsQuery


def namesake(db: Connection, me: Principal, name: str) -> str | None:
    """What it is and which command takes it, of the things that the caller may see."""
    service = service_rows.service(db, name)
    if service and me.sees(service.user, service.workspace):
        return f"It is a service: use `skyhop serve` with status, logs or down {name}."
    pool = managed_rows.pool(db, name)
    if pool and me.sees(pool.user, pool.order.access.workspace):
        return f"It is a pool: use `skyhop jobs pool` with status, logs or down {name}."
    if worker := re.fullmatch(r"(.+)-worker(\d+)", name):
        cluster = rows.live_cluster(db, worker[1])
        if cluster and me.sees(cluster.user, cluster.spec.access.workspace):
            return f"For that node of {cluster.name}, write: {cluster.name} --node {worker[2]}"
    for job in managed_rows.find_jobs(db, JobsQuery(name=name, limit=1), me.name):
        return f"It is a managed job: use `skyhop jobs` with logs or cancel {job.id}."
    return None
