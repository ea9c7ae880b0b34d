"""One account in one region. A single listing serves every cluster there."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from skyhop.providers.vm.api import Instance, Item, Mark, Region, Throttled
from skyhop.spec.errors import ProviderError

T = TypeVar("T")

_THROTTLE_PATIENCE_S = 120
_FIRST_PAUSE_S = 0.05
_BUSY_PAUSE_S = 5
IDLE_PAUSE_S = 30


async def patiently(call: Callable[[], Awaitable[T]]) -> T:
    """Repeats a call while the cloud throttles it."""
    pause_s, deadline = 0.1, time.monotonic() + _THROTTLE_PATIENCE_S
    while True:
        try:
            return await call()
        except Throttled as error:
            wait_s = max(error.retry_after_s, pause_s * random.uniform(0.5, 1.5))
            if time.monotonic() + wait_s > deadline:
                raise
        await asyncio.sleep(wait_s)
        pause_s = min(15, pause_s * 2)


class InstanceCache:
    def __init__(self, region: Region, installation: str, wake: Callable[[str], None]) -> None:
        self.region = region
        self.used_at = time.monotonic()
        self._installation = installation
        self._wake = wake
        self._listing: dict[Mark, list[Instance]] = {}
        self._error: ProviderError | None = None
        self._begun = self._done = 0  # listings, by number
        self._turn = asyncio.Lock()
        self._watched: dict[Mark, bool] = {}  # whether a cluster expects a change
        self._hurry = asyncio.Event()
        self._poller: asyncio.Task[None] | None = None

    @property
    def is_watched(self) -> bool:
        return bool(self._watched)

    async def look(self, *, fresh: bool = False) -> dict[Mark, list[Instance]]:
        """This installation's instances. With `fresh`, from a listing that began after this call."""
        self.used_at = time.monotonic()
        needed = self._begun + 1 if fresh or (self._error and not self._watched) else 1
        if self._done < needed:
            async with self._turn:
                if self._done < needed:
                    await self._list()
        if self._error:
            raise self._error.with_traceback(None)
        return self._listing

    async def looks(self, limit_s: float) -> AsyncIterator[dict[Mark, list[Instance]]]:
        """Fresh listings, ever less often, the last of them after `limit_s`."""
        pause_s, deadline = _FIRST_PAUSE_S, time.monotonic() + limit_s
        while True:
            left_s = deadline - time.monotonic()
            yield await self.look(fresh=True)
            if left_s <= 0:
                return
            await asyncio.sleep(min(pause_s, left_s))
            pause_s = min(_BUSY_PAUSE_S, pause_s * 2)

    async def items(self) -> Sequence[Item]:
        found = await patiently(lambda: self.region.items(self._installation))
        return [item for item in found if item.mark.installation == self._installation]

    def watch(self, cluster: Mark, *, is_changing: bool | None = None) -> None:
        """Wake the cluster when its instances change. While `is_changing`, at every look, and often."""
        if is_changing and not self._watched.get(cluster):
            self._hurry.set()
        self._watched[cluster] = self._watched.get(cluster, False) if is_changing is None else is_changing
        if self._poller is None or self._poller.done():
            self._poller = asyncio.create_task(self._poll())

    def unwatch(self, cluster: Mark) -> None:
        self._watched.pop(cluster, None)

    async def close(self) -> None:
        if self._poller:
            self._poller.cancel()
            await asyncio.wait([self._poller])
        await self.region.close()

    async def _list(self) -> None:
        self._begun = number = self._begun + 1
        before, error_before = self._listing, str(self._error)
        try:
            found = await patiently(lambda: self.region.instances(self._installation))
        except ProviderError as error:
            self._error = error
        else:
            self._listing, self._error = {}, None
            # An instance can show on two pages, if the list moved between them.
            for instance in sorted({each.id: each for each in found}.values(), key=lambda each: each.id):
                if instance.mark.installation == self._installation:
                    self._listing.setdefault(instance.mark, []).append(instance)
        self._done = number
        marks = before.keys() | self._listing.keys()
        changed = {
            mark._replace(rank=None) for mark in marks if _gist(before, mark) != _gist(self._listing, mark)
        }
        for cluster, is_changing in self._watched.items():
            if is_changing or cluster in changed or str(self._error) != error_before:
                self._wake(cluster.cluster_id)

    async def _poll(self) -> None:
        pause_s = _FIRST_PAUSE_S
        while self._watched:
            is_busy = any(self._watched.values()) or self._error
            pause_s = min(_BUSY_PAUSE_S, pause_s * 1.5) if is_busy else IDLE_PAUSE_S
            with suppress(TimeoutError):
                await asyncio.wait_for(self._hurry.wait(), pause_s)
                self._hurry.clear()
                await asyncio.sleep(pause_s := _FIRST_PAUSE_S)
            with suppress(ProviderError):
                await self.look(fresh=True)


def _gist(listing: dict[Mark, list[Instance]], mark: Mark) -> list[object]:
    return [
        (it.id, it.state, it.public_ip, it.private_ip, it.ports, it.preempted, it.reason, str(it.failure))
        for it in listing.get(mark, ())
    ]
