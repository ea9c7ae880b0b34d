"""Runs a handler for each key that was woken: one pass at a time for a key, and all keys side by side."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable

from skyhop.common.log_limit import warn_once
from skyhop.spec.exhaustion import as_exhausted

_log = logging.getLogger(__name__)
_MAX_BACKOFF_S = 30
_EXHAUSTED_PAUSE_S = 2.0


def backoff_s(failures: int) -> float:
    return min(_MAX_BACKOFF_S, 0.1 * 2.0 ** min(failures, 16))


class WorkQueue:
    """A key that is not being handled costs no task, only at most one timer."""

    def __init__(self, handle: Callable[[str], Awaitable[float | None]]) -> None:
        """`handle` returns the seconds after which it wants another pass, if it does."""
        self._handle = handle
        self._dirty: set[str] = set()
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._failures: dict[str, int] = {}
        self._closed = False

    def wake(self, key: str) -> None:
        if self._closed:
            return
        self._dirty.add(key)
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(self._drain(key))

    async def settle(self) -> None:
        """Wait for the passes that are due now."""
        if self._tasks:
            await asyncio.wait(list(self._tasks.values()))

    async def close(self) -> None:
        self._closed = True
        for timer in self._timers.values():
            timer.cancel()
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _drain(self, key: str) -> None:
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
                    _log.exception("A pass over %s failed, and will be tried again", key)
                    self._failures[key] = self._failures.get(key, 0) + 1
                    delay_s = backoff_s(self._failures[key])
                self._dirty.discard(key)
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if delay_s is not None:
            self._timers[key] = asyncio.get_running_loop().call_later(max(delay_s, 0.001), self.wake, key)
        del self._tasks[key]
