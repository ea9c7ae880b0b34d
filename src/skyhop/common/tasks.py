"""Background tasks that have an owner, which cancels them and waits for them."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

_log = logging.getLogger(__name__)
_T = TypeVar("_T")


async def cancel_and_wait(tasks: Iterable[asyncio.Future[Any] | None]) -> None:
    """Cancels the tasks, and returns once they have ended. Their errors are dropped."""
    others = [task for task in tasks if task is not None and task is not asyncio.current_task()]
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


def kill_group(process: asyncio.subprocess.Process) -> None:
    """Kills a child that leads its own process group, and whatever it started, unless it has ended."""
    if process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


async def gather_all(work: Iterable[Awaitable[_T]]) -> list[_T]:
    """Runs them at once. Unlike `asyncio.gather`, it raises the first error only when all have ended."""
    tasks = [asyncio.ensure_future(each) for each in work]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]


class TaskSet:
    """The background tasks of one object or `async with` block, which end with it.

    Unlike in an `asyncio.TaskGroup`, a task that fails is logged and the others go on.
    """

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    async def close(self) -> None:
        await cancel_and_wait(self._tasks)

    def __len__(self) -> int:
        return len(self._tasks)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            _log.error("A background task failed", exc_info=error)


class SharedCall(Generic[_T]):
    """A call that runs once for all who ask meanwhile. A result, but no error, is kept for `ttl_s`.

    A caller that is cancelled leaves the call running for the others.
    """

    def __init__(self, call: Callable[[], Awaitable[_T]], *, ttl_s: float = 0) -> None:
        self._call, self._ttl_s = call, ttl_s
        self._task: asyncio.Task[_T] | None = None
        self._expires_at = 0.0

    async def get(self) -> _T:
        if self._task is None or (self._task.done() and time.monotonic() >= self._expires_at):
            self._task = asyncio.create_task(self._run())
            # Marks the error as retrieved, in case every caller has left.
            self._task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._task)

    def expire(self) -> None:
        self._expires_at = 0.0

    async def close(self) -> None:
        await cancel_and_wait([self._task])

    async def _run(self) -> _T:
        result = await self._call()
        self._expires_at = time.monotonic() + self._ttl_s
        return result
