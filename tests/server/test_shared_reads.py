"""Callers share a read, and none gets an answer from before it asked."""

import asyncio

import pytest

from skyhop.common.tasks import TaskSet
from skyhop.control.api.context import SharedReads


class SlowDatabase:
    def __init__(self):
        self.value, self.reads, self.begun, self.may_end = "old", 0, asyncio.Event(), asyncio.Event()

    async def run(self, read):
        self.reads += 1
        answer = read(self)
        self.begun.set()
        await self.may_end.wait()
        return answer


def test_those_who_come_during_a_read_share_the_next():
    async def scenario():
        db = SlowDatabase()
        reads = SharedReads(db, TaskSet())
        first = asyncio.create_task(reads.run("key", lambda db: db.value))
        await db.begun.wait()
        db.value = "new"
        leaver, *later = (asyncio.create_task(reads.run("key", lambda db: db.value)) for _ in range(50))
        await asyncio.sleep(0)
        leaver.cancel()
        db.may_end.set()
        return await first, set(await asyncio.gather(*later)), db.reads

    assert asyncio.run(scenario()) == ("old", {"new"}, 2)


def test_a_failure_is_not_remembered():
    async def scenario():
        db = SlowDatabase()
        db.may_end.set()
        reads = SharedReads(db, TaskSet())
        with pytest.raises(ZeroDivisionError):
            await reads.run("key", lambda _: 1 / 0)
        return await reads.run("key", lambda db: db.value)

    assert asyncio.run(scenario()) == "old"
