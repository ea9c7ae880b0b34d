"""The base of every controller, with its work queue, and the controller for work that only recurs."""

from __future__ import annotations

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterable
from functools import partial
from typing import Generic, TypeVar

from sqlalchemy import Connection

from skyhop.common.histogram import Histogram
from skyhop.common.log_limit import warn_once
from skyhop.common.tasks import cancel_and_wait
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.control.runtime.effects import RETRY, Effects
from skyhop.control.runtime.result import PassResult
from skyhop.spec.exhaustion import as_exhausted
from skyhop.store.writes import Writes

_log = logging.getLogger(__name__)
K = TypeVar("K", bound=Hashable)
T = TypeVar("T")
_Work = Callable[[], Awaitable[object]]

_EXHAUSTED_PAUSE_S = 2.0


class Controller(ABC, Generic[K]):
    """Keeps the rows of one kind reconciled, from `start` to `close`.

    A key gets a pass at the start, when a transaction has written its row, when one of its effects has
    ended, and when its last result asked for one. A wake says nothing of why, so doubled ones do no harm.
    Each key has one pass at a time, and all keys run side by side. An idle one costs at most a timer.
    """

    kind: str  # of its rows, and its name in logs and metrics

    def __init__(self, deps: Dependencies) -> None:
        self.pass_time, self.database_wait = Histogram(), Histogram()
        self._deps = deps
        self._effects: dict[K, Effects] = {}
        self._dirty: set[K] = set()
        self._tasks: dict[K, asyncio.Task[None]] = {}
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._failures: Counter[K] = Counter()
        self._closed = False

    @abstractmethod
    async def _initial_keys(self) -> Iterable[K]:
        """The keys that need a pass when the server starts. After a crash, that is an ordinary pass."""

    @abstractmethod
    async def _reconcile(self, key: K) -> PassResult | None:
        """One pass. If it raises, it is tried again after a pause."""

    async def start(self) -> None:
        self._deps.db.on_commit[self.kind] = self._rows_written
        for key in await self._initial_keys():
            self.wake(key)

    async def close(self) -> None:
        """Returns once every pass and effect has ended."""
        self._deps.db.on_commit.pop(self.kind, None)
        self._closed = True
        for timer in self._timers.values():
            timer.cancel()
        await cancel_and_wait(self._tasks.values())
        await asyncio.gather(*(effects.close() for effects in self._effects.values()))

    def wake(self, key: K) -> None:
        if self._closed:
            return
        self._dirty.add(key)
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(self._drain(key))

    @property
    def queue_depth(self) -> int:
        """How many keys have a pass that is due or under way."""
        return len(self._tasks)

    async def settle(self) -> None:
        """Waits for the passes that are due now."""
        if self._tasks:
            await asyncio.wait(list(self._tasks.values()))

    def _rows_written(self, writes: Writes) -> None:
        """Called after a commit, with the rows of this kind."""
        for key in writes:
            self.wake(key)

    async def _transact(self, key: K, work: Callable[[Connection], T]) -> T:
        """A transaction of the key's own pass. It wakes every row that it writes, except that key's."""
        asked_at = began_at = time.perf_counter()

        def timed(db: Connection) -> T:
            nonlocal began_at
            began_at = time.perf_counter()
            return work(db)

        try:
            return await self._deps.db.run(timed, writer=(self.kind, key))
        finally:
            self.database_wait.observe(began_at - asked_at)

    def _effects_of(self, key: K) -> Effects:
        """The key's effects, for use within a pass. They are dropped after one that leaves them idle."""
        if key not in self._effects:
            self._effects[key] = Effects(partial(self.wake, key), self._deps.clock)
        return self._effects[key]

    def _set_timer(self, key: K, delay_s: float | None) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if delay_s is not None and not self._closed:
            self._timers[key] = asyncio.get_running_loop().call_later(max(delay_s, 0.001), self.wake, key)

    async def _drain(self, key: K) -> None:
        delay_s = None
        while key in self._dirty:
            self._dirty.remove(key)
            try:
                delay_s = await self._run_pass(key)
                self._failures.pop(key, None)
            except Exception as error:
                if exhausted := as_exhausted(error):
                    warn_once(exhausted)
                    delay_s = _EXHAUSTED_PAUSE_S
                else:
                    _log.exception("A pass over %s %s failed, and will be tried again", self.kind, key)
                    self._failures[key] += 1
                    delay_s = RETRY.delay_s(self._failures[key], key)
                self._dirty.discard(key)
        self._set_timer(key, delay_s)
        del self._tasks[key]

    async def _run_pass(self, key: K) -> float | None:
        """Returns the seconds until the next pass is due, if one is."""
        began_at = time.perf_counter()
        try:
            result = await self._reconcile(key)
        finally:
            self.pass_time.observe(took_s := time.perf_counter() - began_at)
        effects = self._effects.get(key)
        if effects and effects.is_idle:
            del self._effects[key]
        if result and result.wake_at == result.now:
            self.wake(key)
        deadlines = (result.wake_at if result else None, effects.retry_at if effects else None)
        delay_s = min((at - self._deps.clock() for at in deadlines if at is not None), default=None)
        if _log.isEnabledFor(logging.DEBUG):
            next_pass = "on a change" if delay_s is None else f"in {max(delay_s, 0):.3f} s"
            _log.debug("Pass over %s %s took %.1f ms; next %s", self.kind, key, took_s * 1000, next_pass)
        return delay_s


class Periodic(Controller[str]):
    """Runs `work` again and again, with a pause between the runs. One that fails is logged."""

    def __init__(
        self, deps: Dependencies, kind: str, work: _Work, *, interval_s: float, first_after_s: float = 0
    ) -> None:
        self.kind = kind
        super().__init__(deps)
        self._work, self._interval_s, self._first_after_s = work, interval_s, first_after_s

    async def _initial_keys(self) -> Iterable[str]:
        self._set_timer("all", self._first_after_s)
        return ()

    async def _reconcile(self, key: str) -> PassResult:
        try:
            await self._work()
        except Exception:
            _log.exception("The periodic task %s failed, and will run again", self.kind)
        now = self._deps.clock()
        return PassResult(now=now, wake_at=now + self._interval_s)
