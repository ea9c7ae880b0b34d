"""The base of every controller, and the controller for work that only recurs."""

from __future__ import annotations

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterable
from functools import partial
from typing import Generic, TypeVar

from sqlalchemy import Connection

from skyhop.common.histogram import Histogram
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.control.runtime.effects import Effects
from skyhop.control.runtime.result import Result
from skyhop.control.runtime.workqueue import WorkQueue
from skyhop.store.writes import RowRef, Writes

_log = logging.getLogger(__name__)
K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class Controller(ABC, Generic[K]):
    """Keeps the rows of one kind reconciled, from `start` to `close`.

    A key gets a pass at the start, when a transaction has written its row, when one of its effects has
    ended, and when its last result asked for one. A wake says nothing of why, so doubled ones do no harm.
    """

    kind: str  # of its rows, and its name in logs and metrics

    def __init__(self, deps: Dependencies) -> None:
        self.queue = WorkQueue(self.kind, self._run_pass)
        self.pass_time, self.database_wait = Histogram(), Histogram()
        self._deps = deps
        self._effects: dict[K, Effects] = {}

    @abstractmethod
    async def _initial_keys(self) -> Iterable[K]:
        """Those that need a pass when the server starts. After a crash, that is an ordinary pass."""

    @abstractmethod
    async def _reconcile(self, key: K) -> Result | None:
        """One pass. If it raises, it is tried again after a pause."""

    async def start(self) -> None:
        self._deps.db.on_commit[self.kind] = self._rows_written
        for key in await self._initial_keys():
            self.wake(key)

    async def close(self) -> None:
        """Returns once every pass and effect has ended."""
        self._deps.db.on_commit.pop(self.kind, None)
        await self.queue.close()
        await asyncio.gather(*(effects.close() for effects in self._effects.values()))

    def wake(self, key: K) -> None:
        self.queue.wake(key)

    def _rows_written(self, writes: Writes) -> None:
        """Called after a commit, with the rows of this kind."""
        for ref in writes:
            self.wake(ref.key)

    async def _transact(self, key: K, work: Callable[[Connection], T]) -> T:
        """A transaction of the key's own pass. It wakes every row that it writes, except that key's."""
        asked_at = began_at = time.perf_counter()

        def timed(db: Connection) -> T:
            nonlocal began_at
            began_at = time.perf_counter()
            return work(db)

        try:
            return await self._deps.db.run(timed, writer=RowRef(self.kind, key))
        finally:
            self.database_wait.observe(began_at - asked_at)

    def _effects_of(self, key: K) -> Effects:
        """For use within a pass. They are dropped after one that leaves them idle."""
        if key not in self._effects:
            self._effects[key] = Effects(partial(self.wake, key), self._deps.clock)
        return self._effects[key]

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
        self,
        deps: Dependencies,
        kind: str,
        work: Callable[[], Awaitable[object]],
        *,
        interval_s: float,
        first_after_s: float = 0,
    ) -> None:
        self.kind = kind
        super().__init__(deps)
        self._work, self._interval_s, self._first_after_s = work, interval_s, first_after_s

    async def _initial_keys(self) -> Iterable[str]:
        self.queue.wake_after(self._first_after_s, "all")
        return ()

    async def _reconcile(self, key: str) -> Result:
        try:
            await self._work()
        except Exception:
            _log.exception("The periodic task %s failed, and will run again", self.kind)
        now = self._deps.clock()
        return Result(now=now, wake_at=now + self._interval_s)
