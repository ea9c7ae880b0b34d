"""The pool controller."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace
from sqlalchemy import Connection

from skyhop.control.clusters.commands import ClusterCommands, take_down
from skyhop.control.clusters.controller import ClusterController
from skyhop.control.clusters.submission import Submission
from skyhop.control.jobs.controller import JobController
from skyhop.control.jobs.pool_workers import free_name
from skyhop.control.pools.decide import MAX_FAILURES, ObservedWorker, PoolStep, decide
from skyhop.control.runtime.controller import Controller
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.spec.errors import SkyhopError
from skyhop.store import managed_rows, rows
from skyhop.store.managed import Attempt, Pool, PoolWorker
from skyhop.store.owner import OwnerKind, OwnerRef
from skyhop.store.records import Cluster

# In one transaction; a large pool takes several passes, and holds nobody else up.
_MAKE_AT_ONCE = 20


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
        decision = await self._transact(name, partial(self._decide_and_store, name))
        self._jobs.offer_room(subject(name))
        self._deps.signals.notify(subject(name))
        return decision

    def _decide_and_store(self, name: str, db: Connection) -> PoolStep | None:
        if (before := managed_rows.pool(db, name)) is None:
            return None
        now, seen = self._deps.clock(), look(db, before)
        decision = decide(before, seen, managed_rows.waiting_on_pool(db, name), now)
        pool = decision.pool
        for worker in pool.leaving if pool.purged else decision.remove:
            cluster = seen[worker.number].cluster
            take_down(cluster, now)
            cluster.purged |= pool.purged
            rows.save_cluster(db, cluster)
        try:
            for _ in range(min(decision.make, _MAKE_AT_ONCE)):
                self._make_worker(db, pool, now)
        except SkyhopError as error:
            pool.failures, pool.reason = MAX_FAILURES, str(error)
        if pool.is_going and not pool.leaving:
            managed_rows.remove_pool(db, name)
        elif pool != before:
            managed_rows.save_pool(db, pool)
        return decision

    def _make_worker(self, db: Connection, pool: Pool, now: float) -> None:
        order, number = pool.order, pool.workers_made + 1
        key = f"{self._deps.providers.installation}/{subject(pool.name)}/{pool.created_at}/{number}"
        submission = Submission(
            order.task, order.access, order.uploads, order.volumes, owner=OwnerRef.pool(pool.name)
        )
        wanted = replace(submission.wanted(), wait_policy="room")
        intake = ClusterCommands(db, self._deps.providers, key, pool.user, now)
        cluster, setup, _ = intake.enqueue(free_name(db, pool.name, number), submission, wanted)
        pool.workers += (PoolWorker(number, pool.version, Attempt(cluster.id, cluster.name, setup.id, now)),)
        pool.workers_made = number


def look(db: Connection, pool: Pool) -> dict[int, ObservedWorker]:
    workers = (*pool.workers, *pool.leaving)
    taken = rows.shares_taken(db, [worker.setup.cluster_id for worker in workers])
    return {
        worker.number: ObservedWorker(cluster, setup, cluster.id in taken)
        for worker in workers
        if (cluster := rows.cluster(db, worker.setup.cluster_id))
        and (setup := rows.job(db, cluster.id, worker.setup.job_id))
    }
