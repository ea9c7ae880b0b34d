"""One pass over a pool: how many workers it should have, and which to make and remove. Pure."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field

from msgspec.structs import replace

from skyhop.control.jobs.pool_workers import serving
from skyhop.control.replicaset.hysteresis import follow
from skyhop.control.runtime.result import Result
from skyhop.store.managed import Pool, PoolWorker
from skyhop.store.records import Cluster, Job
from skyhop.wire.statuses import ClusterStatus, JobStatus

MAX_FAILURES = 3
_STALLED_S = 15
_NO_ROOM = "There is no room for new workers beside the old ones. Apply it again with --mode rolling."


@dataclass(frozen=True)
class ObservedWorker:
    cluster: Cluster
    setup: Job
    is_busy: bool


@dataclass
class PoolStep(Result):
    pool: Pool
    make: int = 0
    remove: list[PoolWorker] = field(default_factory=list)


def decide(pool: Pool, seen: Mapping[int, ObservedWorker], waiting_jobs: int, now: float) -> PoolStep:
    """`seen` is by worker number."""
    pool = copy(pool)
    decision = PoolStep(pool, now=now)
    pool.leaving = tuple(
        w for w in pool.leaving if w.number in seen and seen[w.number].cluster.ended_at is None
    )
    examined = [_examine(decision, worker, seen.get(worker.number), now) for worker in pool.workers]
    pool.workers = tuple(worker for worker in examined if worker)
    _aim(decision, waiting_jobs, busy=sum(seen[worker.number].is_busy for worker in pool.workers), now=now)
    current = [worker for worker in pool.workers if worker.version == pool.version]
    _make_room(decision, current, seen, now)
    # Busy workers first, so that those which are kept are the ones in use.
    pool.workers = tuple(sorted(pool.workers, key=lambda worker: not seen[worker.number].is_busy))
    kept = {
        *serving(pool),
        *sorted(current, key=lambda w: (not w.is_ready, not seen[w.number].is_busy))[: pool.target],
    }
    spare = [w for w in pool.workers if pool.is_going or not (w in kept or seen[w.number].is_busy)]
    pool.workers = tuple(
        sorted((worker for worker in pool.workers if worker not in spare), key=lambda w: w.number)
    )
    decision.remove += spare
    pool.leaving += tuple(decision.remove)
    if len(current) < pool.target and pool.failures < MAX_FAILURES:
        if now >= pool.retry_at:
            decision.make = pool.target - len(current)
        else:
            decision.requeue_at(pool.retry_at)
    return decision


def _make_room(
    decision: PoolStep, current: list[PoolWorker], seen: Mapping[int, ObservedWorker], now: float
) -> None:
    """A pool that holds all the room can only be updated by giving some of it up first."""
    pool = decision.pool
    old = [worker for worker in pool.workers if worker.version != pool.version]
    stalled = [
        worker.setup.made_at + _STALLED_S for worker in current if not seen[worker.number].cluster.has_room
    ]
    is_starting = any(not worker.is_ready and seen[worker.number].cluster.has_room for worker in current)
    if pool.reason == _NO_ROOM:
        pool.reason = ""
    if not (old and stalled) or pool.failures:
        pool.draining = None
    elif now < min(stalled):
        decision.requeue_at(min(stalled))
    elif pool.is_blue_green:
        pool.reason = _NO_ROOM
    elif not (pool.leaving or is_starting or now < pool.retry_at or pool.draining in [w.number for w in old]):
        pool.draining = min(old, key=lambda worker: seen[worker.number].is_busy).number
    if pool.leaving and old and stalled:  # the room that is being freed gets time to be taken
        pool.retry_at = now + _STALLED_S
    decision.requeue_at(pool.retry_at)


def _examine(
    decision: PoolStep, worker: PoolWorker, seen: ObservedWorker | None, now: float
) -> PoolWorker | None:
    """The worker as it now stands, or None if it is no more use."""
    pool = decision.pool
    if seen is None:
        return None
    cluster, setup = seen.cluster, seen.setup
    silent_until = None if cluster.silent_since is None else cluster.silent_since + pool.lost_after_s
    is_lost = cluster.goal != "up" or (cluster.status == ClusterStatus.INIT and not cluster.bringing_up)
    if setup.finished and setup.status != JobStatus.SUCCEEDED:
        if worker.version == pool.version and (
            cluster.unschedulable or setup.cause not in ("lost", "cancelled")
        ):
            # Workers that fail side by side count once.
            pool.failures += now >= pool.retry_at and worker.setup.made_at >= pool.retry_at
            pool.retry_at, pool.last_failed = now + 2**pool.failures, worker
            pool.reason = f"Worker {worker.number} failed. {setup.reason}"
        else:
            pool.retry_at = max(pool.retry_at, now + 2)
    elif not is_lost and (silent_until is None or now < silent_until):
        if silent_until is not None:
            decision.requeue_at(silent_until)
        if setup.finished and not worker.is_ready and worker.version == pool.version:
            pool.failures, pool.reason, pool.last_failed = 0, "", None
        return replace(worker, is_ready=setup.finished)
    decision.remove.append(worker)
    return None


def _aim(decision: PoolStep, waiting_jobs: int, *, busy: int, now: float) -> None:
    pool = decision.pool
    if pool.is_going:
        pool.target = 0
        return
    pool.target = min(pool.max_workers, max(pool.min_workers, pool.target))
    is_long = waiting_jobs > pool.queue_threshold or (waiting_jobs and not pool.target)
    wanted = busy + waiting_jobs if is_long else busy if not waiting_jobs else pool.target
    wanted = min(pool.max_workers, max(pool.min_workers, wanted))
    if wanted == pool.target or (is_long and wanted < pool.target):
        pool.drift = None
        return
    up_delay_s = pool.upscale_delay_s if pool.target else 0  # with no worker at all, waiting cannot help
    pool.drift, due = follow(
        pool.drift, wanted - pool.target, now, up_delay_s=up_delay_s, down_delay_s=pool.downscale_delay_s
    )
    if now >= due:
        pool.target, pool.drift = wanted, None
    else:
        decision.requeue_at(due)
