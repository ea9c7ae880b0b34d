"""Runs a handler for each key that was woken: one pass at a time for a key, and all keys side by side."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from skyhop.common.backoff import Backoff
from skyhop.common.log_limit import warn_once
from skyhop.common.tasks import cancel_and_wait
from skyhop.spec.exhaustion import as_exhausted

_log = logging.getLogger(__name__)
K = TypeVar("K", bound=Hashable)

RETRY = Backoff(0.2, 30)  # after a pass or an effect that failed
_EXHAUSTED_PAUSE_S = 2.0


class WorkQueue(Generic[K]):
    """Hands woken keys to the handler. An idle key costs no task, and at most one timer."""

    def __init__(self, name: str, handle: Callable[[K], Awaitable[float | None]]) -> None:
        """`handle` returns the seconds after which it wants another pass, if it does."""
        self._name = name
        self._handle = handle
        self._dirty: set[K] = set()
        self._tasks: dict[K, asyncio.Task[None]] = {}
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._failures: Counter[K] = Counter()
        self._closed = False

    @property
    def depth(self) -> int:
        """How many keys have a pass that is due or under way."""
        return len(self._tasks)

    def wake(self, key: K) -> None:
        if self._closed:
            return
        self._dirty.add(key)
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(self._drain(key))

    def wake_after(self, delay_s: float | None, key: K) -> None:
        """Replaces the key's timer. None leaves it without one."""
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if delay_s is not None and not self._closed:
            self._timers[key] = asyncio.get_running_loop().call_later(max(delay_s, 0.001), self.wake, key)

    async def settle(self) -> None:
        """Waits for the passes that are due now."""
        if self._tasks:
            await asyncio.wait(list(self._tasks.values()))

    async def close(self) -> None:
        self._closed = True
        for timer in self._timers.values():
            timer.cancel()
        await cancel_and_wait(self._tasks.values())

    async def _drain(self, key: K) -> None:
        delay_s = None
        while key in self._dirty:
            self._dirty.remove(key)
            try:
                delay_s = await self._handle(key)
                self._failures.pop(key, None)
            except Exception as error:
                if exhausted := as_exhausted(error):
                    warn_once(exhausted)
                    delay_s = _EXHAUSTED_PAUSE_S
                else:
                    _log.exception("A pass over %s %s failed, and will be tried again", self._name, key)
                    self._failures[key] += 1
                    delay_s = RETRY.delay_s(self._failures[key], key)
                self._dirty.discard(key)
        self.wake_after(delay_s, key)
        del self._tasks[key]
