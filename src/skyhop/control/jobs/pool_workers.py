"""Finding a worker for a job, inside a transaction."""

from __future__ import annotations

import math
from itertools import count

from sqlalchemy import Connection

from skyhop.placement.fit import fit
from skyhop.placement.plan import ClusterPlan
from skyhop.spec.errors import ClusterDoesNotExist, ResourcesMismatchError
from skyhop.spec.types import TaskSpec
from skyhop.store import managed_rows, rows
from skyhop.store.managed import Pool, PoolWorker
from skyhop.store.records import Cluster
from skyhop.wire.statuses import ClusterStatus


def live_pool(db: Connection, name: str) -> Pool:
    pool = managed_rows.pool(db, name)
    if pool is None or pool.is_going:
        raise ClusterDoesNotExist(
            f"There is no pool named {name}. `skyhop jobs pool status` lists the pools. "
            f"To make it: skyhop jobs pool apply -p {name} FILE"
        )
    return pool


def check_fit(db: Connection, name: str, task: TaskSpec) -> None:
    """Refuses a task that no worker of the pool's present version could ever take."""
    pool = live_pool(db, name)
    clusters = (
        rows.cluster(db, each.setup.cluster_id) for each in pool.workers if each.version == pool.version
    )
    errors = []
    for plan in (cluster.plan for cluster in clusters if cluster and cluster.plan):
        try:
            share(task, plan)
        except ResourcesMismatchError as error:
            errors.append(str(error).partition(" Use another")[0])
        else:
            return
    if errors:
        raise ResourcesMismatchError(
            f"{errors[0]} That is a worker of pool {name}: ask for less, or change the pool."
        )


def find_room(db: Connection, name: str, task: TaskSpec, workdir: str | None) -> tuple[Cluster, float] | str:
    """The oldest worker with room and the share of it that the task takes, or else why there is none."""
    pool = live_pool(db, name)
    taken = rows.shares_taken(db, [worker.setup.cluster_id for worker in pool.workers])
    for worker in serving(pool):
        if taken.get(worker.setup.cluster_id, 0) < 1 and (
            cluster := rows.cluster(db, worker.setup.cluster_id)
        ):
            if cluster.plan is None or cluster.goal != "up" or cluster.status != ClusterStatus.UP:
                continue
            try:
                needed = share(task, cluster.plan)
            except ResourcesMismatchError:
                continue
            # Jobs on one worker share ~/sky_workdir, so they must not bring different ones.
            others = {job.workdir for job in rows.open_jobs(db, cluster.id)} - {None} if workdir else set()
            if taken.get(cluster.id, 0) + needed <= 1 + 1e-9 and others <= {workdir}:
                return cluster, needed
    check_fit(db, name, task)
    return f"Waiting for a free worker of pool {name}. {pool.reason}".strip()


def serving(pool: Pool) -> list[PoolWorker]:
    """The workers that take new jobs. An old version's do until enough of the new one's are ready."""
    ready = [worker for worker in pool.workers if worker.is_ready and worker.number != pool.draining]
    new = [worker for worker in ready if worker.version == pool.version]
    old = [worker for worker in ready if worker.version != pool.version]
    if pool.is_blue_green:
        return old if old and len(new) < pool.target else new[: pool.target]
    return (new + old)[: pool.target]


def share(task: TaskSpec, plan: ClusterPlan) -> float:
    """A task that names no size has the whole worker."""
    asked, has = fit(task.resources, task.num_nodes, plan, is_launch=False), plan.choice
    parts = []
    if asked.accelerator:
        parts.append(asked.accelerator.count / has.accelerator_count)
    if asked.cpus:
        parts.append(asked.cpus.value / has.cpus)
    if asked.memory and not asked.memory.per_cpu:
        parts.append(asked.memory.value / (has.memory_gb or math.inf))
    return min(1, max(parts, default=1))


def free_name(db: Connection, stem: str, number: int) -> str:
    """A cluster name that starts with a letter, and that no live cluster has."""
    stem = stem[:200] if stem[0].isalpha() else f"sky-{stem[:200]}"
    names = (f"{stem}-{number}" + f"-{extra}" * bool(extra) for extra in count())
    return next(name for name in names if rows.live_cluster(db, name) is None)
