"""The commands on pools: their part of admission, and the changes to their rows."""

from __future__ import annotations

from dataclasses import dataclass

from msgspec.structs import replace
from sqlalchemy import Connection

from skyhop.control.admission.chain import Admission, parse_one
from skyhop.control.admission.policy import Occasion
from skyhop.control.jobs.commands import mark_cancelled
from skyhop.control.jobs.pool_workers import live_pool
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.placement.plan import Access
from skyhop.spec.errors import ClusterNotUpError, InvalidTaskError
from skyhop.spec.names import check_cluster_name
from skyhop.spec.types import TaskSpec
from skyhop.store import managed_rows
from skyhop.store.managed import AdmittedTask, Pool
from skyhop.wire.jobs import PoolApplyCall

MAX_WORKERS = 10_000


@dataclass(kw_only=True)
class _PoolAdmission(Admission):
    reads = ("pool",)
    why_no_autostop = "use min_workers and max_workers to free idle workers."

    has_size: bool  # from --workers

    def validate(self, task: TaskSpec) -> TaskSpec:
        if task.pool is None and not self.has_size:
            raise InvalidTaskError(
                "The task has no `pool` section.", hint="Add `pool: {workers: 2}`, or give --workers."
            )
        if task.run:
            self.warnings.append("`run` is ignored: workers run `setup`, and each job brings its own `run`.")
        return replace(task, run=None)


async def admit(
    deps: Dependencies, call: PoolApplyCall, access: Access, user: str
) -> tuple[AdmittedTask | None, list[str]]:
    """The workers' task, unless the call only changes their number, and warnings."""
    if call.task is None:
        check_cluster_name(call.name)
        return None, []
    occasion, has_size = Occasion("jobs.pool_apply", user), call.workers is not None
    admission = _PoolAdmission(deps, call.name, access, call.uploads, occasion, has_size=has_size)
    [admitted] = await admission.admit([parse_one(call.name, call.task)])
    return admitted, admission.warnings


def apply(db: Connection, call: PoolApplyCall, admitted: AdmittedTask | None, user: str, now: float) -> None:
    """Creates or updates a pool. Its workers are replaced only if more than their number has changed."""
    pool = managed_rows.pool(db, call.name)
    if pool and pool.is_deleting:
        raise ClusterNotUpError(f"Pool {call.name} is still being removed.", hint="Try again in a moment.")
    if admitted is None:
        pool, sizes = live_pool(db, call.name), {}
        if call.workers is None:
            raise InvalidTaskError("Give a task file, or --workers.")
    else:
        sizes, admitted = admitted.task.pool or {}, replace(admitted, task=replace(admitted.task, pool=None))
        pool = pool or Pool(call.name, user, now, admitted, 0, 0, 0)
        if admitted.identity() != pool.admitted.identity():
            pool.version += 1
        pool.admitted, pool.lost_after_s = admitted, admitted.lost_after_s()
    fixed = sizes.get("workers") if call.workers is None else call.workers
    pool.min_workers = sizes["min_workers"] if fixed is None else fixed
    pool.max_workers = sizes["max_workers"] if fixed is None else fixed
    if pool.max_workers > MAX_WORKERS:
        raise InvalidTaskError(f"A pool has at most {MAX_WORKERS} workers.")
    pool.queue_threshold = sizes.get("queue_length_threshold", 1)
    pool.upscale_delay_s = sizes.get("upscale_delay_seconds", 0)
    pool.downscale_delay_s = sizes.get("downscale_delay_seconds", 0)
    pool.is_blue_green = call.mode == "blue_green"
    pool.target, pool.last_failed = pool.clamp(pool.target), None
    pool.reset_failures()
    managed_rows.save_pool(db, pool)


def down(db: Connection, name: str, *, purge: bool) -> None:
    """Marks the pool for removal, and cancels its jobs."""
    pool = managed_rows.pool(db, name) or live_pool(db, name)
    pool.is_deleting, pool.purged = True, pool.purged or purge
    managed_rows.save_pool(db, pool)
    for job in managed_rows.open_jobs(db, name):
        mark_cancelled(db, job, f"Pool {name} was removed.")
