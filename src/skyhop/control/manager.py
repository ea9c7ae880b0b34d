"""All the controllers, wired to each other, for as long as a server runs."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection

from skyhop.control.clusters.controller import ClusterController
from skyhop.control.gc import late_creates, retention
from skyhop.control.gc.late_creates import Sweeper
from skyhop.control.gc.retention import Periods, Retention
from skyhop.control.gc.unused_buckets import UnusedBucketController
from skyhop.control.jobs.controller import JobController
from skyhop.control.jobs.submit import Submitter
from skyhop.control.pools.controller import PoolController
from skyhop.control.runtime.controller import Controller, Periodic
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
    controllers: tuple[Controller[Any], ...]  # all of them, with the garbage collectors


@asynccontextmanager
async def running(deps: Dependencies, periods: Periods | None = None) -> AsyncIterator[Manager]:
    clusters = ClusterController(deps)
    volumes, jobs = VolumeController(deps, clusters), JobController(deps, clusters)
    pools = PoolController(deps, clusters, jobs)
    services = ServiceController(deps, clusters)
    volumes.users.append(_volume_users)
    collectors = (
        UnusedBucketController(deps),
        Periodic(deps, "late_creates", Sweeper(deps).apply, interval_s=late_creates.INTERVAL_S),
        Periodic(
            deps,
            "retention",
            Retention(deps, periods or Periods()).apply,
            interval_s=retention.INTERVAL_S,
            first_after_s=retention.FIRST_AFTER_S,
        ),
    )
    controllers = (clusters, volumes, jobs, pools, services, *collectors)
    async with AsyncExitStack() as stack:
        for controller in controllers:
            stack.push_async_callback(controller.close)
            await controller.start()
        yield Manager(deps, clusters, volumes, jobs, pools, Submitter(deps), services, controllers)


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
