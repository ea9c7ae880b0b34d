"""All the reconcilers, wired to each other, for as long as a server runs."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from sqlalchemy import Connection

from skyhop.control.clusters.controller import ClusterController
from skyhop.control.gc import unused_buckets
from skyhop.control.gc.late_creates import Sweeper
from skyhop.control.gc.retention import Periods, Retention
from skyhop.control.jobs.controller import JobController
from skyhop.control.jobs.submit import Submitter
from skyhop.control.pools.controller import PoolController
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.control.services.controller import ServiceController
from skyhop.control.volumes.controller import VolumeController
from skyhop.store import managed_rows, rows, service_rows


@dataclass(frozen=True)
class Manager:
    deps: Dependencies
    clusters: ClusterController
    volumes: VolumeController
    jobs: JobController
    pools: PoolController
    submitter: Submitter
    services: ServiceController


@asynccontextmanager
async def running(deps: Dependencies, periods: Periods | None = None) -> AsyncIterator[Manager]:
    clusters = ClusterController(deps)
    volumes, jobs = VolumeController(deps, clusters), JobController(deps, clusters)
    pools = PoolController(deps, clusters, jobs)
    services = ServiceController(deps, clusters)
    volumes.users.append(_volume_users)
    async with AsyncExitStack() as stack:
        for runner in (clusters, volumes, jobs, pools, services):
            stack.push_async_callback(runner.close)
            await runner.start()
        stack.callback(asyncio.create_task(Sweeper(deps).run()).cancel)
        stack.callback(asyncio.create_task(Retention(deps, periods or Periods()).run()).cancel)
        stack.callback(asyncio.create_task(unused_buckets.run(deps)).cancel)
        yield Manager(deps, clusters, volumes, jobs, pools, Submitter(deps), services)


def _volume_users(db: Connection, name: str) -> list[str]:
    """Jobs, pools and services that will need the volume, whether or not they have a cluster now."""
    orders = [
        (f"managed job {job_id}", order) for job_id, order in managed_rows.open_orders(db, rows.encode(name))
    ]
    orders += [(f"pool {pool.name}", pool.order) for pool in managed_rows.all_pools(db)]
    orders += [(f"service {service}", order) for service, order in service_rows.orders(db)]
    users = (
        who
        for who, order in orders
        if any(mount.volume and mount.spec.name == name for mount in order.volumes)
    )
    return list(dict.fromkeys(users))
