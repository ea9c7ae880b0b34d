"""The pool controller."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from sqlalchemy import Connection

from skyhop.control.clusters import owned
from skyhop.control.clusters.commands import ClusterCommands
from skyhop.control.clusters.controller import ClusterController
from skyhop.control.clusters.submission import Submission
from skyhop.control.jobs.controller import JobController
from skyhop.control.pools.decide import ObservedWorker, PoolStep, decide
from skyhop.control.replicaset import members
from skyhop.control.runtime.controller import Controller
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.store import managed_rows, rows
from skyhop.store.managed import Pool, PoolWorker
from skyhop.store.owner import OwnerKind, OwnerRef
from skyhop.store.records import Cluster


def subject(name: str) -> str:
    return str(OwnerRef.pool(name))


class PoolController(Controller[str]):
    kind = "pool"

    def __init__(self, deps: Dependencies, clusters: ClusterController, jobs: JobController) -> None:
        super().__init__(deps)
        self._jobs = jobs
        clusters.on_change.append(self._cluster_changed)
        jobs.on_pool_demand.append(self.wake)

    async def _initial_keys(self) -> Iterable[str]:
        return [pool.name for pool in await self._deps.db.run(managed_rows.all_pools)]

    def _cluster_changed(self, cluster: Cluster) -> None:
        if (owner := cluster.owner_ref) and owner.kind == OwnerKind.POOL:
            self.wake(owner.name)

    async def _reconcile(self, name: str) -> PoolStep | None:
        step = await self._transact(name, partial(self._decide_and_store, name))
        self._jobs.offer_room(subject(name))
        self._deps.signals.notify(subject(name))
        return step

    def _decide_and_store(self, name: str, db: Connection) -> PoolStep | None:
        if (before := managed_rows.pool(db, name)) is None:
            return None
        now, observed = self._deps.clock(), observe_workers(db, before)
        step = decide(before, observed, managed_rows.waiting_on_pool(db, name), now)
        pool = step.pool
        for worker in pool.leaving if pool.purged else step.remove:
            members.remove(db, observed[worker.number].cluster, now, purge=pool.purged)
        numbers = range(pool.workers_made + 1, pool.workers_made + 1 + step.make)
        members.create(step, pool, numbers, partial(self._create_worker, db, pool, now))
        if pool.is_going and not pool.leaving:
            managed_rows.remove_pool(db, name)
        elif pool != before:
            managed_rows.save_pool(db, pool)
        return step

    def _create_worker(self, db: Connection, pool: Pool, now: float, number: int) -> None:
        providers, owner = self._deps.providers, OwnerRef.pool(pool.name)
        key = f"{providers.installation}/{owner}/{pool.created_at}/{number}"
        commands = ClusterCommands(db, providers, key, pool.user, now)
        attempt = owned.create(commands, pool.name, number, Submission.of(pool.order, owner))
        pool.workers += (PoolWorker(number, pool.version, attempt),)
        pool.workers_made = number


def observe_workers(db: Connection, pool: Pool) -> dict[int, ObservedWorker]:
    loaded = members.load(db, (*pool.workers, *pool.leaving))
    busy = rows.shares_taken(db, [cluster.id for cluster, _ in loaded.values()])
    return {
        number: ObservedWorker(cluster, job, cluster.id in busy) for number, (cluster, job) in loaded.items()
    }
