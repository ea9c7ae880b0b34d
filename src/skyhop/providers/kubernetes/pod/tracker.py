"""Follows all of this installation's pods in one namespace through one watch, and wakes their clusters."""

from __future__ import annotations

import asyncio
import math
import re
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from skyhop.providers.base import Host, NodeState, Owned, Phase
from skyhop.providers.kubernetes import ownership
from skyhop.providers.kubernetes.client.api import KubeApi
from skyhop.providers.kubernetes.client.informer import Informer
from skyhop.providers.kubernetes.client.objects import EVENT, POD, Json, dig, is_finished, name_of
from skyhop.providers.kubernetes.kube_nodes import NodeCapacity
from skyhop.providers.kubernetes.pod import early_ready
from skyhop.providers.kubernetes.pod.diagnosis import (
    Diagnosis,
    PendingTimeouts,
    PodEvent,
    diagnose,
    has_ended,
)
from skyhop.providers.kubernetes.pod.mounts import NODE_ROOT
from skyhop.spec.errors import ProviderError, Unreachable
from skyhop.spec.exhaustion import raise_if_exhausted

IDLE_S = 60.0
_ABANDONED_S = 3600.0  # for a broken watch that nobody asks about
# A busy namespace has thousands of events, and most pods have started before the old ones are needed.
_OLD_EVENTS_WAIT_S = 2.0
_ROOM_WAIT_S = 5.0
_OUR_POD = re.compile(r"-[0-9a-f]{8}-(head|worker\d+)(-[a-z0-9]{5})?$")


@dataclass
class _Node:
    pod: Json
    clocks: dict[str, tuple[float, str]] = field(default_factory=dict)  # when each began, and its first text
    eviction: list[PodEvent] | None = None  # looked up once, if the pod ends and does not say why
    seen: object = None  # what the cluster was last woken for
    judged: tuple[Json, NodeState] | None = None  # stands until the pod changes or is reconsidered
    timer: asyncio.TimerHandle | None = None
    early: early_ready.EarlyAddress | None = None

    @cached_property
    def subjects(self) -> list[str]:
        """What its events are about. A pod's volumes never change."""
        volumes = self.pod["spec"].get("volumes") or ()
        claims = (dig(volume, "persistentVolumeClaim", "claimName") for volume in volumes)
        return [self.pod["metadata"]["uid"], *filter(None, claims)]

    def stop_timer(self) -> None:
        if self.timer:
            self.timer.cancel()


@dataclass
class _Cluster:
    nodes: dict[int, _Node] = field(default_factory=dict)
    limits: PendingTimeouts | None = None  # set once it has been observed
    size: int = 0
    absent: set[int] = field(default_factory=set)  # confirmed by a live list
    epoch: int = 0  # rises whenever such a confirmation goes out of date
    room: NodeCapacity | None = None
    asked_for_room: bool = False
    observed_at: float = 0.0


def _slim_pod(pod: Json) -> Json:
    meta, spec = pod["metadata"], pod["spec"]
    for key in ("managedFields", "resourceVersion"):
        meta.pop(key, None)
    for key in ("containers", "initContainers"):
        kept = ("name", "image", "resources", "restartPolicy", "lifecycle")
        spec[key] = [{k: container[k] for k in kept if k in container} for container in spec.get(key) or ()]
    return pod


def _made_at(pod: Json) -> str:
    return str(pod["metadata"].get("creationTimestamp"))


def _slim_event(event: Json) -> Json | None:
    about = event.get("involvedObject") or {}
    if about.get("kind") != "PersistentVolumeClaim" and not _OUR_POD.search(about.get("name", "")):
        return None
    count = dig(event, "series", "count") or event.get("count") or 1
    return {
        "name": name_of(event),
        "about": about.get("uid") if about["kind"] == "Pod" else about["name"],
        "part": about.get("fieldPath"),
        "order": (
            dig(event, "series", "lastObservedTime")
            or event.get("lastTimestamp")
            or event.get("eventTime")
            or ""
        ),
        "event": PodEvent(event.get("reason", ""), event.get("message", "")[:2000], count),
    }


class PodTracker:
    def __init__(
        self, api: KubeApi, namespace: str, host: Host, room: Callable[[], Awaitable[NodeCapacity]]
    ) -> None:
        self._api, self._namespace, self._host, self._room = api, namespace, host, room
        self._clusters: dict[Owned, _Cluster] = {}
        self._pending: set[tuple[Owned, int]] = set()
        self._events: dict[str, dict[str, Json]] = {}  # by pod uid or claim name, then by the event's name
        self._event_mirror: Informer | None = None
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._used_at = time.monotonic()
        query = ownership.selector(ownership.owner_labels(host.installation))
        self._mirror = Informer(
            api,
            POD.path(namespace),
            query,
            keep=_slim_pod,
            on_change=self._pod_changed,
            on_health=self._wake_all,
        )
        self._own(self._mirror.task)

    def touch(self) -> None:
        self._used_at = time.monotonic()

    def prune(self) -> None:
        """Drops clusters that have no pods, and that nobody has asked about for long."""
        stale_before = time.monotonic() - _ABANDONED_S
        for owned, cluster in list(self._clusters.items()):
            if not cluster.nodes and cluster.observed_at < stale_before and not self._mirror.error:
                del self._clusters[owned]

    def idle(self) -> bool:
        unused_s = time.monotonic() - self._used_at
        followed = [cluster for cluster in self._clusters.values() if cluster.limits]
        if self._mirror.error and followed:
            return unused_s > _ABANDONED_S
        return unused_s > IDLE_S and not any(cluster.nodes for cluster in followed)

    async def close(self, *, wake: bool = False) -> None:
        """With `wake`, clusters that wait for the watch to heal get to open another."""
        if wake and self._mirror.error:
            self._wake_all()
        for cluster in self._clusters.values():
            cluster.limits = None
            for node in cluster.nodes.values():
                node.stop_timer()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def creating(self, owned: Owned) -> None:
        """Call before and after making pods, whose absence may have been confirmed."""
        if cluster := self._clusters.get(owned):
            cluster.absent.clear()
            cluster.epoch += 1
        self._mirror.hurry()

    def forget(self, owned: Owned) -> None:
        if cluster := self._clusters.get(owned):
            cluster.limits = None
            if not cluster.nodes:
                del self._clusters[owned]

    async def observe(
        self, owned: Owned, num_nodes: int, limits: Callable[[], PendingTimeouts], *, fresh: bool
    ) -> dict[int, NodeState]:
        cluster = self._clusters.setdefault(owned, _Cluster())
        cluster.observed_at, cluster.size = time.monotonic(), num_nodes
        known = cluster.limits = cluster.limits or limits()
        if not fresh:
            await self._mirror.current()
        live: dict[int, Json] = {}
        if fresh or any(
            rank not in cluster.nodes and rank not in cluster.absent for rank in range(num_nodes)
        ):
            epoch = cluster.epoch
            live = {
                rank: pod
                for pod in await self._list_or_distrust(owned)
                if (rank := ownership.rank_of(pod)) is not None
            }
            self._mirror.hurry()
            if epoch == cluster.epoch:
                cluster.absent = set(range(num_nodes)) - live.keys()
        await self._ask_about_evictions(cluster, known)
        states = {rank: self._refresh(owned, cluster, rank, known) for rank in list(cluster.nodes)}
        for rank, pod in live.items():
            if fresh or rank not in states:  # the watch may be behind
                cached = cluster.nodes.get(rank)
                same = cached and cached.pod["metadata"]["uid"] == pod["metadata"]["uid"]
                node = replace(cached, pod=pod) if cached and same else _Node(pod)
                states[rank] = self._judge(cluster, node, known)[0]
        return {rank: states[rank] for rank in sorted(live if fresh else states)}

    async def _ask_about_evictions(self, cluster: _Cluster, limits: PendingTimeouts) -> None:
        """A pod that is evicted for using too much disk, and exits cleanly, shows that only in an event."""

        async def ask(node: _Node) -> None:
            query = {"fieldSelector": f"involvedObject.uid={node.pod['metadata']['uid']},reason=Evicted"}
            events: list[Json] = []
            try:
                events = await self._api.items(EVENT.path(self._namespace), query)
            except ProviderError as error:
                raise_if_exhausted(error)
            node.eviction = [PodEvent("Evicted", event.get("message", "")) for event in events]

        ended = (node for node in cluster.nodes.values() if node.eviction is None and has_ended(node.pod))
        await asyncio.gather(*(ask(node) for node in ended if not diagnose(node.pod, (), limits).text))

    async def _list_or_distrust(self, owned: Owned) -> list[Json]:
        try:
            return await self.list_pods(owned)
        except Unreachable as error:
            self._mirror.distrust(error)
            raise

    async def list_pods(self, owned: Owned) -> list[Json]:
        """Oldest first."""
        query = ownership.selector(ownership.owner_labels(self._host.installation, owned))
        pages = self._api.pages(POD.path(self._namespace), query)
        return sorted([_slim_pod(pod) async for page in pages for pod in page["items"]], key=_made_at)

    async def latest_name(self, owned: Owned) -> str | None:
        """Of a Job's pod, which Kubernetes names."""
        if (cluster := self._clusters.get(owned)) and (node := cluster.nodes.get(0)):
            return name_of(node.pod)
        return next(map(name_of, reversed(await self.list_pods(owned))), None)

    async def until_ended(self, owned: Owned, uids: Collection[str], timeout_s: float) -> None:
        """Returns when the watch shows each of these pods finished or gone, or the time is up."""
        with suppress(TimeoutError, ProviderError):
            async with asyncio.timeout(timeout_s):
                await self._mirror.current()
                while (cluster := self._clusters.get(owned)) and any(
                    node.pod["metadata"]["uid"] in uids and not is_finished(node.pod)
                    for node in cluster.nodes.values()
                ):
                    await self._changed.wait()

    def _own(self, work: asyncio.Task[None] | Coroutine[Any, Any, None]) -> None:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _wake_all(self) -> None:
        for owned, cluster in list(self._clusters.items()):
            if cluster.limits:
                self._host.wake(owned.cluster_id)

    def _pod_changed(self, pod: Json, present: bool) -> None:
        owned, rank = ownership.owner_of(pod), ownership.rank_of(pod)
        if owned is None or rank is None:
            return
        cluster = self._clusters.setdefault(owned, _Cluster())
        node = cluster.nodes.get(rank)
        is_known = node is not None and node.pod["metadata"]["uid"] == pod["metadata"]["uid"]
        if node and not is_known and (not present or _made_at(pod) < _made_at(node.pod)):
            return  # a Job keeps the pods that it has replaced
        if node and not (present and is_known):
            cluster.nodes.pop(rank).stop_timer()
            self._set_pending(owned, rank, False)
        if present:
            cluster.nodes.setdefault(rank, _Node(pod)).pod = pod
            cluster.absent.discard(rank)
            self._reconsider(owned, rank)
        elif cluster.limits:
            self._host.wake(owned.cluster_id)
        elif not cluster.nodes:
            del self._clusters[owned]
        self._changed.set()
        self._changed = asyncio.Event()

    def _event_changed(self, event: Json, present: bool) -> None:
        about = event["about"]
        known = self._events.setdefault(about, {})
        known.pop(event["name"], None)
        if present:
            known[event["name"]] = event
        elif not known:
            del self._events[about]
        for owned, rank in list(self._pending):
            cluster = self._clusters[owned]
            if about in (node := cluster.nodes[rank]).subjects:
                may_ask = node.early is None and early_ready.is_worth_having(cluster.size, len(self._pending))
                if may_ask and early_ready.is_last_start(node.pod, event):
                    node.early = early_ready.EarlyAddress()
                    self._own(self._ask_address(owned, node))
                self._reconsider(owned, rank)

    async def _ask_address(self, owned: Owned, node: _Node) -> None:
        node.early = await early_ready.ask(self._api, node.pod)
        self._reconsider(owned, 0)

    def _reconsider(self, owned: Owned, rank: int) -> None:
        cluster = self._clusters.get(owned)
        if cluster and rank in cluster.nodes:
            cluster.nodes[rank].judged = None
            if cluster.limits:
                self._refresh(owned, cluster, rank, cluster.limits)

    def _refresh(self, owned: Owned, cluster: _Cluster, rank: int, limits: PendingTimeouts) -> NodeState:
        """The node's state. Wakes the cluster if that is news, and sets up for its next change."""
        node = cluster.nodes[rank]
        if node.judged and node.judged[0] is node.pod:
            return node.judged[1]
        state, cause, due = self._judge(cluster, node, limits)
        now = time.monotonic()
        self._set_pending(owned, rank, state.phase is Phase.PENDING)
        if state.phase is Phase.PENDING and self._event_mirror is None:
            path = EVENT.path(self._namespace)
            self._event_mirror = Informer(
                self._api,
                path,
                {},
                keep=_slim_event,
                on_change=self._event_changed,
                put_off_s=_OLD_EVENTS_WAIT_S,
            )
            self._own(self._event_mirror.task)
        if cause.wants_room and not cluster.asked_for_room:
            cluster.asked_for_room = True
            self._own(self._measure_room(owned, cluster))
        node.stop_timer()
        if due < math.inf:
            node.timer = asyncio.get_running_loop().call_later(
                due - now + 0.01, self._reconsider, owned, rank
            )
        node.judged = (node.pod, state) if state.phase in (Phase.PENDING, Phase.RUNNING) else None
        seen, node.seen = (
            node.seen,
            (state.phase, state.ip, state.reason, state.seeks_room, state.failure is None),
        )
        if seen != node.seen:
            self._host.wake(owned.cluster_id)
        return state

    def _judge(
        self, cluster: _Cluster, node: _Node, limits: PendingTimeouts
    ) -> tuple[NodeState, Diagnosis, float]:
        """Also gives the time at which it must be judged again, if nothing changes."""
        pod, now = node.pod, time.monotonic()
        records = [event for subject in node.subjects for event in self._events.get(subject, {}).values()]
        # An event's name ends in the time at which it was first raised, which orders those of one second.
        records.sort(key=lambda record: (record["order"][:19], record["name"].rpartition(".")[2]))
        cause = diagnose(pod, node.eviction or [record["event"] for record in records], limits, cluster.room)
        early = node.early or early_ready.EarlyAddress()
        is_ahead = bool(early.ip) and cause.phase is Phase.PENDING
        if is_ahead:
            cause = early.cause(now)
        began, first_text = node.clocks.setdefault(cause.clock, (now, cause.text))
        text, due = first_text if cause.steady else cause.text, began + cause.patience_s
        if cause.wants_room and cluster.room is None:  # the figures are a moment away
            text, due = "Waiting for a node with room.", max(due, began + _ROOM_WAIT_S + 1)
        failure = None
        if now >= due:
            waited = f" Gave up after {cause.patience_s:.0f} s." if cause.patience_s >= 5 else ""
            where = f"Pod {name_of(pod)} in context {self._api.name!r}"
            failure, due = (
                cause.error(f"{where} did not start. {text}{waited} {cause.advice}".strip()),
                math.inf,
            )
        if is_ahead and now < early.until:
            due = early.until
        ip = dig(pod, "status", "podIP") or early.ip
        state = NodeState(
            uid=pod["metadata"]["uid"],
            phase=cause.phase,
            root=NODE_ROOT,
            ip=ip,
            machine=dig(pod, "spec", "nodeName") or "",
            reason=text,
            out_of_memory=cause.out_of_memory,
            grace_s=dig(pod, "metadata", "deletionGracePeriodSeconds"),
            failure=failure,
            # An autoscaler or a queue should see all that is wanted, not one node at a time.
            seeks_room=cause.phase is Phase.PENDING
            and not dig(pod, "spec", "nodeName")
            and not limits.has_queue,
        )
        return state, cause, due

    def _set_pending(self, owned: Owned, rank: int, pending: bool) -> None:
        if pending:
            self._pending.add((owned, rank))
            return
        self._pending.discard((owned, rank))
        if not self._pending and self._event_mirror:
            self._event_mirror.task.cancel()
            self._event_mirror = None
            self._events.clear()

    async def _measure_room(self, owned: Owned, cluster: _Cluster) -> None:
        measuring = asyncio.ensure_future(self._room())
        try:
            for timeout in (
                _ROOM_WAIT_S,
                None,
            ):  # on a large cluster, say what is known and add the figures later
                await asyncio.wait([measuring], timeout=timeout)
                known = measuring.done() and not measuring.cancelled() and not measuring.exception()
                cluster.room = measuring.result() if known else (None, None)
                for rank in list(cluster.nodes):
                    self._reconsider(owned, rank)
        finally:
            measuring.cancel()
