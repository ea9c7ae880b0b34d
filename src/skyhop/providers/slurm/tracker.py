"""Keeps up with all the allocations on one Slurm cluster, with one look for all of them."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from skyhop.providers.base import NodeState, Phase
from skyhop.providers.slurm import poll, states
from skyhop.providers.slurm.login_node import LoginNode, said
from skyhop.providers.slurm.poll import SlurmJob
from skyhop.providers.slurm.states import Allocation, ObservedAllocation
from skyhop.spec.errors import ProviderError, Unreachable

# docs/slurm.md states these. Each pause grows with the time since something happened.
MIN_QUEUE_GAP_S = 1.0
QUEUE_GAPS_S = (2.0, 30.0, 60.0)  # the least and the most while something changes, and when nothing does
_NEWS_GAPS_S = (0.04, 3.0, 10.0)
_ALERT_S = 20  # how long a broken connection to a node counts as change
_KEPT_S = 900  # how long an allocation that has ended is remembered after anyone asks


@dataclass
class _Watch:
    allocation: Allocation
    sight: ObservedAllocation | None = None
    nodes: dict[int, NodeState] | None = None
    stirred_at: float = -math.inf
    alert_until: float = -math.inf
    wanted_at: float = -math.inf

    @property
    def is_live(self) -> bool:
        if not self.sight or not self.nodes:
            return False
        may_return = self.allocation.unattended and not self.sight.is_gone
        return may_return or any(node.phase != Phase.EXITED for node in self.nodes.values())

    def is_changing(self, now: float) -> bool:
        phases = {node.phase for node in (self.nodes or {}).values()}
        return self.is_live and (phases != {Phase.RUNNING} or now < self.alert_until)


def pause_s(gaps: tuple[float, float, float], quiet_s: float | None, share: float) -> float:
    """`quiet_s` is how long ago the latest changing allocation was stirred; None if none is changing."""
    least, most, idle = gaps
    return idle if quiet_s is None else min(most, max(least, quiet_s * share))


class AllocationTracker:
    def __init__(self, login: LoginNode, wake: Callable[[str], None]) -> None:
        self.login = login
        self.jobs: Sequence[SlurmJob] = ()  # all of the user's, as of the latest squeue
        self._wake = wake
        self._watches: dict[str, _Watch] = {}
        self._turn = asyncio.Lock()
        self._clock = asyncio.get_running_loop().time
        self._looked_at = self._asked_at = -math.inf  # when the latest of each began
        self._look_error: ProviderError | None = None
        self._queue_error: ProviderError | None = None
        self._stirred = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def is_failing(self) -> bool:
        return bool(self._look_error or self._queue_error)

    async def observe(self, allocation: Allocation, *, fresh: bool = False) -> dict[int, NodeState]:
        watch = self._watch(allocation)
        if fresh:
            await self.look(ask_queue=True)
        elif watch.sight is None or (self._look_error and not watch.is_live):
            await self.look()
            # After a restart, news of a running node may be from before the node died.
            if watch.is_live and watch.sight and not watch.sight.listing and not watch.is_changing(math.inf):
                await self.look(ask_queue=True)
        if error := self._look_error or (self._queue_error if watch.is_live else None):
            raise type(error)(str(error), scope=error.scope)
        return dict(watch.nodes or {})

    async def sight(self, allocation: Allocation, *, fresh: bool = False) -> ObservedAllocation:
        watch = self._watch(allocation)
        if fresh or watch.sight is None:
            await self.look()
        assert watch.sight is not None
        return watch.sight

    def stir(self, allocation: Allocation) -> None:
        """Something may have happened to it."""
        if watch := self._watches.get(allocation.folder.path):
            watch.stirred_at = self._clock()
            watch.alert_until = watch.stirred_at + _ALERT_S
            self._stirred.set()

    def forget(self, allocation: Allocation) -> None:
        self._watches.pop(allocation.folder.path, None)

    async def look(self, *, ask_queue: bool = False) -> None:
        """Returns after a look that began after this call. All who wait share one."""
        called_at = self._clock()
        while True:
            async with self._turn:
                if (self._asked_at if ask_queue else self._looked_at) > called_at:
                    break
                wait_s = self._asked_at + MIN_QUEUE_GAP_S - self._clock() if ask_queue else 0
                if wait_s <= 0:
                    await self._look(ask_queue)
                    break
            await asyncio.sleep(wait_s)
        if error := self._look_error or (self._queue_error if ask_queue else None):
            raise type(error)(str(error), scope=error.scope)

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    def _watch(self, allocation: Allocation) -> _Watch:
        watch = self._watches.setdefault(allocation.folder.path, _Watch(allocation))
        watch.allocation, watch.wanted_at = allocation, self._clock()
        return watch

    async def _look(self, ask_queue: bool) -> None:
        began_at = self._clock()
        self._watches = {
            path: watch
            for path, watch in self._watches.items()
            if watch.is_live or began_at - watch.wanted_at < _KEPT_S
        }
        watches = dict(self._watches)
        was_failing = self.is_failing
        look, error = None, None
        try:
            result = await self.login.run(poll.script(list(watches), ask_queue=ask_queue))
            if result.code:
                raise Unreachable(
                    f"Cannot see the jobs on {self.login.region}: {said(result.stderr)}. Try `squeue` there."
                )
            look = poll.parse(result.stdout, list(watches), ask_queue=ask_queue)
        except ProviderError as raised:
            error = raised
        self._looked_at, self._look_error = began_at, error
        if ask_queue:
            self._asked_at, self._queue_error = began_at, error
            self.jobs = look.jobs if look else ()
        is_news_to_all = was_failing != self.is_failing
        for path, watch in watches.items():
            if (look and self._update(watch, look, path)) or is_news_to_all:
                self._wake(watch.allocation.folder.owned.cluster_id)
        self._stirred.set()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._follow())

    def _update(self, watch: _Watch, look: poll.SlurmPoll, path: str) -> bool:
        old = watch.sight
        listing = look.listings.get(path, old.listing if old else None)
        watch.sight = ObservedAllocation(look.news[path], listing, look.now)
        if old is None or old.news != watch.sight.news:
            watch.stirred_at = self._clock()
        before, watch.nodes = watch.nodes, states.nodes(watch.allocation, watch.sight)
        return before is not None and repr(before) != repr(watch.nodes)

    def _due(self) -> tuple[float, float]:
        """When the next look is, and the next one with squeue."""
        now = self._clock()
        changing = [watch.stirred_at for watch in self._watches.values() if watch.is_changing(now)]
        if self.is_failing:
            retry_at = self._looked_at + _NEWS_GAPS_S[2]
            return retry_at, max(retry_at, self._asked_at + _NEWS_GAPS_S[2])
        if not changing:
            since = max(self._asked_at, min(watch.stirred_at for watch in self._watches.values()))
            return self._looked_at + _NEWS_GAPS_S[2], since + QUEUE_GAPS_S[2]
        latest = max(changing)
        news_at = self._looked_at + pause_s(_NEWS_GAPS_S, self._looked_at - latest, 1 / 8)
        # A job that starts at once is never asked about.
        since = max(self._asked_at, min(changing))
        return news_at, since + pause_s(QUEUE_GAPS_S, since - latest, 1 / 2)

    async def _follow(self) -> None:
        while any(watch.is_live for watch in self._watches.values()):
            self._stirred.clear()
            news_at, queue_at = self._due()
            if (wait_s := min(news_at, queue_at) - self._clock()) > 0:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._stirred.wait(), wait_s)
                continue
            with suppress(ProviderError):  # `observe` raises it
                await self.look(ask_queue=queue_at <= self._clock())
            await asyncio.sleep(_NEWS_GAPS_S[0])
