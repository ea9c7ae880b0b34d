"""The controller runtime: what wakes a key, and what is left when it closes."""

import asyncio
import threading
from contextlib import closing
from types import SimpleNamespace

from skyhop.control.runtime.controller import Controller, Periodic
from skyhop.control.runtime.effects import Effect
from skyhop.control.runtime.result import PassResult
from skyhop.store import writes
from skyhop.store.database import Database
from tests.simulation.clock import VirtualLoop


class Widgets(Controller):
    kind = "widget"

    def __init__(self, deps, reconcile):
        super().__init__(deps)
        self.passes, self._work = [], reconcile

    async def _initial_keys(self):
        return []

    async def _reconcile(self, key):
        self.passes.append(key)
        return await self._work(self, key)


async def do_nothing(*_):
    return None


def write(*keys):
    return lambda db: [writes.record(db, "widget", key) for key in keys]


def run(test, reconcile=do_nothing, *, threaded=False):
    """In virtual time, unless the database has its thread."""

    async def main():
        deps = SimpleNamespace(db=db, clock=asyncio.get_running_loop().time)
        widgets = Widgets(deps, reconcile)
        await widgets.start()
        try:
            await test(deps, widgets)
        finally:
            await widgets.close()
        assert asyncio.all_tasks() == {asyncio.current_task()}

    with (
        closing(Database.open(None, threaded=threaded)) as db,
        asyncio.Runner(loop_factory=None if threaded else VirtualLoop) as runner,
    ):
        runner.run(main())


def test_a_commit_wakes_the_rows_that_it_wrote_and_a_rollback_none():
    def fail(db):
        write("lost")(db)
        raise ValueError

    async def test(deps, widgets):
        await asyncio.gather(deps.db.run(fail), return_exceptions=True)
        await deps.db.run(lambda db: (write("a", "b", "a")(db), writes.record(db, "other", "c")))
        await asyncio.sleep(60)
        assert widgets.passes == ["a", "b"]

    run(test)


def test_a_pass_wakes_the_other_rows_that_it_wrote_but_not_its_own():
    async def reconcile(widgets, key):
        await widgets._transact(key, write(key, "child"))

    async def test(deps, widgets):
        await deps.db.run(write("parent"))
        await asyncio.sleep(60)
        assert widgets.passes == ["parent", "child"]

    run(test, reconcile)


def test_a_transaction_that_runs_twice_wakes_only_what_its_last_try_wrote():
    async def test(deps, widgets):
        once, keys = deps.db.run_now, ["first", "second"]
        deps.db.run_now = lambda work: [once(work), once(work)][-1]
        await deps.db.run(lambda db: write(keys.pop(0))(db))
        await asyncio.sleep(60)
        assert widgets.passes == ["second"]

    run(test)


def test_a_command_whose_caller_is_cancelled_during_the_commit_still_wakes():
    began, cancelled, woken = threading.Event(), threading.Event(), asyncio.Event()

    async def reconcile(*_):
        woken.set()

    async def test(deps, _):
        command = asyncio.create_task(
            deps.db.run(lambda db: (began.set(), cancelled.wait(10), write("a")(db)))
        )
        await asyncio.to_thread(began.wait, 10)
        command.cancel()
        await asyncio.wait([command])
        cancelled.set()
        await asyncio.wait_for(woken.wait(), 10)

    run(test, reconcile, threaded=True)


def test_the_earliest_deadline_ahead_brings_the_next_pass():
    times = []

    async def reconcile(widgets, _):
        times.append(now := asyncio.get_running_loop().time())
        result = PassResult(now=now)
        for offset_s in (-5, 30, 10):
            result.requeue_at(times[0] + offset_s)
        return result

    async def test(_, widgets):
        widgets.wake("a")
        await asyncio.sleep(600)
        assert [round(at - times[0]) for at in times] == [0, 10, 30]

    run(test, reconcile)


def test_closing_waits_for_effects():
    ended = []

    async def perform(_):
        try:
            await asyncio.sleep(3600)
        finally:
            await asyncio.sleep(1)
            ended.append(True)

    async def reconcile(widgets, key):
        widgets._effects_of(key).keep([Effect()], perform)

    async def test(_, widgets):
        widgets.wake("a")
        await asyncio.sleep(1)

    run(test, reconcile)
    assert ended


def test_a_periodic_task_outlives_its_failures():
    runs = []

    async def test(deps, _):
        async def fail():
            runs.append(round(deps.clock() - began))
            raise ValueError

        began, periodic = deps.clock(), Periodic(deps, "chore", fail, interval_s=100, first_after_s=10)
        await periodic.start()
        await asyncio.sleep(250)
        await periodic.close()
        await asyncio.sleep(250)

    run(test)
    assert runs == [10, 110, 210]
