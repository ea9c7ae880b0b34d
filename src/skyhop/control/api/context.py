"""What every command and query is given: the controllers, and who is calling."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any, TypeVar

from msgspec import Meta
from sqlalchemy import Connection

from skyhop.common.tasks import TaskSet
from skyhop.control.manager import Manager
from skyhop.control.principal import Principal
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.placement.plan import Access
from skyhop.store.database import Database
from skyhop.wire.home import Home
from skyhop.wire.requests import Caller

T = TypeVar("T")

# How long a reply waits for a server that has just started to learn what happened while it was off.
CATCH_UP_S = 8

Globs = Annotated[Sequence[str], Meta(description="Names, which may be globs.")]
Offset = Annotated[int, Meta(ge=0, lt=2**63)]


@dataclass(frozen=True)
class CallContext(ABC):
    manager: Manager
    home: Home
    started_at: float  # of the server
    shared_reads: SharedReads
    me: Principal

    @abstractmethod
    def access(self, caller: Caller) -> Access:
        """The variables and config that hold for what the client sent."""

    @abstractmethod
    def warn(self, warning: str) -> None: ...

    @abstractmethod
    async def has_caller_left(self) -> bool: ...

    @property
    def deps(self) -> Dependencies:
        return self.manager.deps

    @property
    def db(self) -> Database:
        return self.manager.deps.db

    def now(self) -> float:
        return self.manager.deps.clock()

    def startup_left_s(self, limit_s: float) -> float:
        """What is left of `limit_s` since the server started.

        A wait that is counted so lets a back end which hangs slow only the first calls.
        """
        return self.started_at + limit_s - self.now()

    async def wait_for_all(
        self, subjects: Iterable[str], pending: Callable[[], Awaitable[list[T]]], timeout_s: float
    ) -> list[T]:
        """Calls `pending` after each change to `subjects`, until it is empty. On a timeout, returns it."""
        deadline = self.now() + timeout_s
        with self.deps.signals.watch(*subjects) as changed:
            while (found := await pending()) and (left_s := deadline - self.now()) > 0:
                await changed.wait(left_s)
        return found


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether a listing includes `name`, given globs. With none, it includes everything."""
    return not patterns or name in patterns or any(fnmatchcase(name, pattern) for pattern in patterns)


class SharedReads:
    """Lets many callers who ask the database the same at once share one answer.

    It is no cache: a caller joins only a read that has not begun, and so sees every earlier write.
    """

    def __init__(self, db: Database) -> None:
        self._db = db
        self._waiting: dict[str, asyncio.Task[Any]] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._tasks = TaskSet()

    async def run(self, key: str, read: Callable[[Connection], T]) -> T:
        """`key` is one of a few fixed names, and stands for `read`. Do not change what comes back."""
        if key not in self._waiting:
            self._waiting[key] = self._tasks.spawn(self._read(key, read))
        answer: T = await asyncio.shield(self._waiting[key])
        return answer

    async def close(self) -> None:
        await self._tasks.close()

    async def _read(self, key: str, read: Callable[[Connection], T]) -> T:
        async with self._locks[key]:
            del self._waiting[key]
            return await self._db.run(read)
