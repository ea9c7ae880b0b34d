"""The managed jobs' loop. A job that waits or runs undisturbed costs no task, no timer and no pass."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from sqlalchemy import Connection

from skyhop.control.clusters.controller import ClusterController
from skyhop.control.jobs import callbacks
from skyhop.control.jobs.apply import Applier
from skyhop.control.jobs.decide import decide, status
from skyhop.control.jobs.scheduler import Scheduler
from skyhop.control.jobs.step import JobStep, ObservedJob
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.control.runtime.effects import Effects
from skyhop.control.runtime.workqueue import WorkQueue
from skyhop.store import managed_rows, rows
from skyhop.store.managed import Attempt, ManagedJob
from skyhop.store.owner import OwnerKind
from skyhop.store.records import Cluster

_STREAM_GAP_S = 0.05
_STREAM_HOLD_S = 5
# Each job of a stream earns it this much leeway for a hiccup, up to the most. Without it, one slow write
# would start every job so far, and their launches would then keep the stream slow.
_LEEWAY_S, _MAX_LEEWAY_S = 0.005, 0.45


class JobController:
    def __init__(self, deps: Dependencies, clusters: ClusterController) -> None:
        self.on_pool_demand: list[Callable[[str], None]] = []
        self._deps = deps
        self._clusters = clusters
        self._queue = WorkQueue(self._pass)
        self._scheduler = Scheduler(self.wake)
        self._users: dict[str, set[int]] = {}  # the jobs on each pool worker, by its cluster's id
        self._room_appeared: set[int] = set()
        self._callbacks: dict[int, Effects] = {}
        self._arrivals: list[ManagedJob] = []
        self._arrivals_since = self._last_added_at = self._leeway_s = 0.0
        self._intake_timer: asyncio.TimerHandle | None = None
        clusters.on_change.append(self._cluster_changed)

    async def start(self) -> None:
        jobs = await self._deps.db.run(managed_rows.open_jobs)
        self._scheduler.restore(jobs)
        for job in jobs:
            if not _only_waits(job):
                self.wake(job.id)

    async def close(self) -> None:
        await self._queue.close()
        await asyncio.gather(*(effects.close() for effects in self._callbacks.values()))

    def wake(self, job_id: int) -> None:
        self._queue.wake(str(job_id))

    def added(self, jobs: Collection[ManagedJob]) -> None:
        """A lone submission starts at once. A stream of them is taken in first, and then started in order."""
        now, loop = self._deps.clock(), asyncio.get_running_loop()
        if not self._arrivals:
            self._arrivals_since = now
        self._arrivals += jobs
        if self._intake_timer:
            self._intake_timer.cancel()
        left_s = self._leeway_s - max(0, now - self._last_added_at - _STREAM_GAP_S)
        self._leeway_s = 0 if left_s < 0 else min(_MAX_LEEWAY_S, left_s + _LEEWAY_S)
        if left_s < 0 or now - self._arrivals_since > _STREAM_HOLD_S:
            self._take_in()
        else:
            self._intake_timer = loop.call_later(_STREAM_GAP_S + self._leeway_s, self._take_in)
        self._last_added_at = now

    def _take_in(self) -> None:
        jobs, self._arrivals = self._arrivals, []
        for job in sorted(jobs, key=lambda job: -job.priority):
            self._scheduler.report(job)
        for pool in {job.pool for job in jobs if job.pool}:
            self._pool_changed(pool)

    def offer_room(self, backend: str | None = None) -> None:
        """Have the first job of each lane look again."""
        for job_id in self._scheduler.seekers(backend):
            self._room_appeared.add(job_id)
            self.wake(job_id)

    async def settle(self) -> None:
        """Wait for the passes that are due now."""
        await self._queue.settle()

    def _cluster_changed(self, cluster: Cluster) -> None:
        if (owner := cluster.owner_ref) and owner.kind == OwnerKind.JOB:
            self.wake(int(owner.name))
        for job_id in self._users.get(cluster.id, ()):
            self.wake(job_id)
        if cluster.ended_at is not None and cluster.was_up:
            self.offer_room()

    def _pool_changed(self, name: str) -> None:
        for listener in self.on_pool_demand:
            listener(name)

    async def _pass(self, key: str) -> float | None:
        deps, job_id = self._deps, int(key)
        has_turn = self._scheduler.has_turn(job_id)
        given = ObservedJob(
            deps.clock(),
            has_turn=has_turn,
            outranked=self._scheduler.is_outranked(job_id),
            room_appeared=job_id in self._room_appeared,
            behind=self._clusters.behind,
            callback_done=self._callback_done(job_id),
        )
        self._room_appeared.discard(job_id)
        try:
            done = await deps.db.run(partial(self._decide_and_store, job_id, given))
        except Exception:
            if given.room_appeared:  # nobody would say so again
                self._room_appeared.add(job_id)
            raise
        if done is None:
            self._scheduler.forget(job_id)
            return None
        before, sheet, woken = done
        job = sheet.job
        self._scheduler.report(job, had_turn=has_turn)
        self._keep_callbacks(job)
        for cluster_id in woken:
            self._clusters.wake(cluster_id)
        if job.pool is not None:
            self._track(before, job)
        if job != before:
            deps.signals.notify(managed_rows.subject(job_id))
        if sheet.wake_at == sheet.now:
            self.wake(job_id)
        return None if sheet.wake_at is None else sheet.wake_at - deps.clock()

    def _decide_and_store(
        self, job_id: int, given: ObservedJob, db: Connection
    ) -> tuple[ManagedJob, JobStep, list[str]] | None:
        job = managed_rows.job(db, job_id)
        if job is None or job.closed_at is not None:
            return None
        found = {
            attempt: (cluster, queued)
            for attempt in _attempts(job)
            if (cluster := rows.cluster(db, attempt.cluster_id))
            and (queued := rows.job(db, attempt.cluster_id, attempt.job_id))
        }
        sheet = decide(job, replace(given, rows=found))
        applier = Applier(db, self._deps.providers, sheet)
        for change in sheet.changes:
            applier.apply(change)
        if sheet.job != job:
            managed_rows.save_job(db, sheet.job, status(sheet.job))
        rows.add_events(db, managed_rows.subject(job_id), sheet.events)
        return job, sheet, applier.woken

    def _track(self, before: ManagedJob, job: ManagedJob) -> None:
        assert job.pool is not None
        now_on = {attempt.cluster_id for attempt in _attempts(job)}
        for cluster_id in {attempt.cluster_id for attempt in _attempts(before)} - now_on:
            self._users.get(cluster_id, set()).discard(job.id)
            if not self._users.get(cluster_id):
                self._users.pop(cluster_id, None)
        for cluster_id in now_on:
            if job.id not in self._users.setdefault(cluster_id, set()):
                self._users[cluster_id].add(job.id)
                self.wake(job.id)  # its worker may have changed before anyone knew to tell it
        if status(job) != status(before):
            self._pool_changed(job.pool)

    def _callback_done(self, job_id: int) -> tuple[int, str] | None:
        outcomes = self._callbacks[job_id].outcomes if job_id in self._callbacks else {}
        for effect, outcome in outcomes.items():
            if isinstance(effect, callbacks.Callback):
                return effect.serial, outcome.value or str(outcome.error or "")
        return None

    def _keep_callbacks(self, job: ManagedJob) -> None:
        """One at a time, in order. One that a crash cuts off runs again."""
        if not job.callbacks:
            self._callbacks.pop(job.id, None)
            return
        serial, index, new_status = job.callbacks[0]

        async def perform(_: callbacks.Callback) -> str:
            orders = await self._deps.db.run(lambda db: managed_rows.orders(db, job.id))
            return await callbacks.run(job, index, new_status, orders[index])

        effects = self._callbacks.setdefault(job.id, Effects(partial(self.wake, job.id), self._deps.clock))
        effects.keep([callbacks.Callback(serial)], perform)


def _attempts(job: ManagedJob) -> list[Attempt]:
    return [attempt for task in job.tasks for attempt in (task.attempt, task.leaving) if attempt]


def _only_waits(job: ManagedJob) -> bool:
    untouched = not any(task.tries or task.cancel_reason or task.verdict for task in job.tasks)
    return job.turn == "waiting" and untouched and not job.callbacks
