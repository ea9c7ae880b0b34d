"""The cluster controller. A pass observes the nodes, decides and stores in one transaction, then acts."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from sqlalchemy import Connection

from skyhop.common.log_limit import warn_once
from skyhop.control.clusters import meter
from skyhop.control.clusters.actions import OnNode
from skyhop.control.clusters.decide import decide
from skyhop.control.clusters.executor import Executor
from skyhop.control.clusters.jobs.assignment import LogTarget, job_target
from skyhop.control.clusters.jobs.progress import CUT_SHORT, NO_ROOM
from skyhop.control.clusters.jobs.queue_window import QueueSnapshot, QueueWindow
from skyhop.control.clusters.nodes.log_copier import MAX_LARGE_POLLS
from skyhop.control.clusters.nodes.watcher import NodeWatcher, ReadLimits
from skyhop.control.clusters.placement import quotas
from skyhop.control.clusters.step import BackendAbilities, Blocker, ClusterStep, ObservedCluster
from skyhop.control.runtime.controller import Controller
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.node.journal import job_key
from skyhop.placement.plan import ClusterPlan
from skyhop.placement.rank import place
from skyhop.providers.base import HasPorts, RemembersExit, Stoppable, SuppliesMountPoints, stop_obstacle
from skyhop.spec.errors import SkyhopError
from skyhop.spec.exhaustion import as_exhausted
from skyhop.store import rows
from skyhop.store.records import Cluster
from skyhop.wire.requests import Event

# For each worker, between passes. A pass costs more the more nodes there are, and each node wakes it.
_PACE_S = 0.0015
# Likewise for each job past the first hundred, as when a long queue is cancelled and each end wakes it.
_JOB_PACE_S, _UNPACED_JOBS = 0.0003, 100
_POLL_LIMIT_S = 2
_BACKEND_CHECK_INTERVAL_S = 10
# What ends a log, by what its job's reason says.
_LAST_LINES = {
    CUT_SHORT: b"[skyhop: output may be missing here: the node was lost before the last of it was copied]\n",
    NO_ROOM: b"[skyhop: output is missing here: the server had no room for it]\n",
}


@dataclass
class _Memory:
    """All that is kept between passes. Losing it costs only time."""

    since: float
    plan: ClusterPlan | None
    links: dict[int, NodeWatcher] = field(default_factory=dict)
    backlog: QueueWindow = field(default_factory=QueueWindow)
    following: frozenset[int] = frozenset()
    rest_until: float = 0
    unknown: Blocker | None = None


class ClusterController(Controller[str]):
    kind = "cluster"

    def __init__(self, deps: Dependencies) -> None:
        super().__init__(deps)
        self.on_change: list[Callable[[Cluster], None]] = []  # for controllers that own clusters
        self._memories: dict[str, _Memory] = {}
        self._behind: dict[str, asyncio.Event] = {}
        self._refresh: set[str] = set()
        self._backend_checked_at: dict[str, float] = {}  # by place
        self._turns = ReadLimits(asyncio.Semaphore(MAX_LARGE_POLLS), asyncio.Semaphore(MAX_LARGE_POLLS))
        deps.providers.wake = self.wake

    async def read_logs_now(self, cluster_id: str, *, wait: bool) -> None:
        """Polls the cluster's nodes at once. Logs that nobody follows are otherwise copied seldom."""
        memory = self._memories.get(cluster_id)
        links = list(memory.links.values()) if memory else []
        if not wait:
            for link in links:
                link.poll_if_writing()
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_LIMIT_S):
                for looked in [link.poll_now() for link in links]:
                    await looked.wait()

    def refresh(self, cluster_id: str) -> None:
        """Ask the back end itself, not a cache. `catch_up` waits for the answer."""
        self._refresh.add(cluster_id)
        self._behind.setdefault(cluster_id, asyncio.Event())
        self.wake(cluster_id)

    def doubt(self, clusters: Iterable[Cluster]) -> None:
        """Check in the background that their back ends still answer: a quiet watch looks like a dead one."""
        now = self._deps.clock()
        places = {
            place(each.plan.choice.offer): each.id for each in clusters if each.plan and each.established
        }
        for where, cluster_id in places.items():
            if now > self._backend_checked_at.setdefault(where, now) + _BACKEND_CHECK_INTERVAL_S:
                self._backend_checked_at[where] = now
                self._refresh.add(cluster_id)
                self.wake(cluster_id)

    @property
    def behind(self) -> Collection[str]:
        """Clusters whose records may be out of date, because the server has just started."""
        return self._behind.keys()

    async def catch_up(self, cluster_ids: Collection[str], limit_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                for event in [self._behind[key] for key in cluster_ids if key in self._behind]:
                    await event.wait()

    async def _initial_keys(self) -> Iterable[str]:
        self._behind = {each.id: asyncio.Event() for each in await self._deps.db.run(rows.find_clusters)}
        return list(self._behind)

    async def _reconcile(self, key: str) -> ClusterStep | None:
        deps, effects = self._deps, self._effects_of(key)
        if (memory := self._memories.get(key)) is None:
            cluster = await self._transact(key, lambda db: rows.cluster(db, key))
            if cluster is None:
                return None
            memory = self._memories[key] = _Memory(deps.clock(), cluster.plan)
        if (pause_s := memory.rest_until - deps.clock()) > 0:
            await asyncio.sleep(pause_s)
        seen = await self._observe(key, memory)
        step, changed = await self._decide(key, seen, memory)
        self._act(step, memory)
        if step.caught_up and step.wake_at != seen.now and key in self._behind and key not in self._refresh:
            self._behind.pop(key).set()
        if changed:
            deps.signals.notify(key)
            for listener in self.on_change:
                listener(step.cluster)
        if step.cluster.ended_at is None or effects.running:
            return step
        del self._memories[key]
        effects.clear()
        if event := self._behind.pop(key, None):
            event.set()
        return None

    async def _decide(self, key: str, seen: ObservedCluster, memory: _Memory) -> tuple[ClusterStep, bool]:
        deps, backlog, effects = self._deps, memory.backlog, self._effects_of(key)
        spans, effects.spans = effects.spans, []
        try:
            step, reading, changed = await self._transact(
                key, partial(_decide_and_store, key, seen, spans, backlog, deps.clock)
            )
        except Exception:
            backlog.is_long = False  # it may have been stored all the same
            raise
        for job in (job for job in step.jobs if job.finished):
            for line in (line for reason, line in _LAST_LINES.items() if reason in job.reason):
                with suppress(OSError):  # its reason says so too
                    deps.logs.get(key, str(job.id)).say_once("cut short", b"", line)
        if backlog.update(reading, step):
            step.requeue_now()
        workers = len(seen.nodes) - 1 if seen.nodes else 0
        extra_jobs = max(0, len(step.open_jobs) - _UNPACED_JOBS)
        memory.rest_until = seen.now + _PACE_S * workers + _JOB_PACE_S * extra_jobs
        return step, changed

    async def _observe(self, key: str, memory: _Memory) -> ObservedCluster:
        clock, effects = self._deps.clock, self._effects_of(key)
        seen = ObservedCluster(
            clock(), memory.since, outcomes=dict(effects.outcomes), running=list(effects.running)
        )
        fresh = key in self._refresh
        self._refresh.discard(key)
        if (plan := memory.plan) is None:
            return seen
        try:
            provider = self._deps.providers[plan.choice.offer.provider]
            can_supply = isinstance(provider, SuppliesMountPoints) and not provider.supplies_mount_points(
                plan
            )
            abilities = BackendAbilities(
                stop=isinstance(provider, Stoppable) and not stop_obstacle(provider, plan),
                ports=isinstance(provider, HasPorts),
                remembers_exit=plan.unattended and isinstance(provider, RemembersExit),
                supply_mount_points=can_supply and bool(plan.mount_points) and not plan.supply_mount_points,
            )
            seen = replace(seen, nodes=await provider.observe(plan, fresh=fresh), abilities=abilities)
            memory.unknown = None
        except (SkyhopError, OSError, MemoryError) as error:
            if exhausted := as_exhausted(error):
                warn_once(exhausted)
                # It never grows old, so nothing is given up for it.
                memory.unknown = Blocker(exhausted, seen.now)
            elif isinstance(error, SkyhopError):
                memory.unknown = Blocker(error, memory.unknown.since if memory.unknown else seen.now)
            else:
                raise
        views = {
            rank: replace(link.view(), following=memory.following) for rank, link in memory.links.items()
        }
        return replace(seen, now=clock(), unknown=memory.unknown, views=views)

    def _act(self, step: ClusterStep, memory: _Memory) -> None:
        deps, cluster, backlog = self._deps, step.cluster, memory.backlog
        memory.plan = cluster.plan
        memory.links = {
            rank: link for rank, link in memory.links.items() if link.uid == cluster.node_uids.get(rank)
        }
        for action in step.actions:
            if isinstance(action, OnNode) and action.rank not in memory.links:
                wake = partial(self.wake, cluster.id)
                memory.links[action.rank] = NodeWatcher(
                    cluster,
                    action.rank,
                    action.uid,
                    deps.logs,
                    wake,
                    deps.clock,
                    backlog.is_finished,
                    self._turns,
                )
        jobs = {job.id: job for job in step.open_jobs}
        memory.following = frozenset(job.id for job in jobs.values() if job.node_uids)
        targets: dict[int, dict[str, LogTarget]] = {rank: {} for rank in memory.links}
        for job in jobs.values():
            for rank in job.node_uids.keys() & targets.keys():
                targets[rank][job_key(job.id)] = job_target(cluster, job, rank)
        for rank, link in memory.links.items():
            parked = partial(_parked_target, cluster, backlog, rank)
            link.set_targets(targets[rank], parked, busy=bool(jobs or backlog.parked or backlog.has_unread))
        effects = self._effects_of(cluster.id)
        effects.keep(step.actions, Executor(deps, cluster, jobs, dict(memory.links), effects.recovered))


def _parked_target(cluster: Cluster, backlog: QueueWindow, rank: int, job_id: int) -> LogTarget | None:
    job = backlog.parked.get(job_id)
    return job_target(cluster, job, rank) if job and rank in job.node_uids else None


def _decide_and_store(
    key: str,
    seen: ObservedCluster,
    spans: Sequence[Event],
    backlog: QueueWindow,
    clock: Callable[[], float],
    db: Connection,
) -> tuple[ClusterStep, QueueSnapshot, bool]:
    waited = Event(seen.now, "span", "wait for lock: the database", duration_s=clock() - seen.now)
    cluster = rows.cluster(db, key)
    assert cluster is not None
    reading = backlog.read(db, cluster, seen)
    jobs, requests = reading.jobs, reading.requests
    step = decide(cluster, jobs, requests, quotas.enforce(db, cluster, replace(seen, unread=reading.unread)))
    meter.update(db, step.cluster, seen.nodes, seen.now)
    changed_jobs = [new for old, new in zip(jobs, step.jobs, strict=True) if new != old]
    changed_requests = [new for old, new in zip(requests, step.requests, strict=True) if new != old]
    if step.cluster != cluster:
        rows.save_cluster(db, step.cluster)
    for job in changed_jobs:
        rows.save_job(db, key, job)
    for request in changed_requests:
        rows.save_request(db, request)
    rows.add_events(db, key, [*spans, *step.events, waited] if step.events else spans)
    has_news = step.events or any(event.kind != "span" for event in spans)
    return step, reading, bool(step.cluster != cluster or changed_jobs or changed_requests or has_news)
