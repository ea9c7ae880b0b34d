"""A queue that is longer than what a pass reads of it."""

import asyncio
from collections import Counter

import pytest

from skyhop.control.clusters import controller
from skyhop.control.clusters.jobs import queue_window
from skyhop.spec.errors import AccessDenied
from skyhop.store import rows
from tests.simulation.cloud import Provider
from tests.simulation.scenario import Storm, simulate
from tests.simulation.users import task

GPUS = {"accelerators": "L4:2"}


class QueueStorm(Storm):
    async def run(self):
        users, rng = self.users, self.rng
        nodes, faults = rng.choice([1, 2, 3]), asyncio.create_task(self.faults())
        for _ in range(3):
            await self.add(nodes, is_launch=True)
            await asyncio.sleep(15)
            for _ in range(rng.randint(4, 10)):
                await self.add(rng.choice([1, 1, nodes]), is_launch=False)
            some = [rng.randint(1, len(self.cluster_jobs) or 1)]
            await users.request(lambda intake, ids=some: intake.cancel("a", ids, mine=False, everyones=False))
            await self.pause()
        await faults
        self.system.calm()
        await self.wind_up()
        self.check()

    async def add(self, size, is_launch):
        data = self.task(num_nodes=size, resources=GPUS)
        if request_id := await self.users.submit("a", data, is_launch=is_launch):
            self.cluster_jobs[request_id] = data


@pytest.mark.parametrize("seed", range(6))
def test_in_a_storm_nothing_of_it_runs_twice_is_lost_or_sticks(seed, monkeypatch):
    monkeypatch.setattr(queue_window, "WINDOW", 1)
    simulate(lambda users: QueueStorm(users).run(), seed, crash_rate=0.0005, fault_rate=0.005)


async def fill(users, count, nodes=1):
    """Behind a job that takes every node for a while. Returns the cluster's id."""
    await users.submit("a", task("first", 500, num_nodes=nodes, resources=GPUS))
    await asyncio.sleep(60)
    for number in range(count):
        await users.submit("a", task(f"t{number}", 5, resources=GPUS), is_launch=False)
    await asyncio.sleep(60)
    return users.system.read(lambda db: rows.live_cluster(db, "a")).id


def test_no_pass_reads_all_of_it_and_it_runs_in_order(monkeypatch):
    sizes, decide = [], controller.decide

    def counting(cluster, jobs, requests, seen):
        sizes.append(max(len(jobs), len(requests)))
        return decide(cluster, jobs, requests, seen)

    async def story(users):
        cluster_id = await fill(users, 60)
        await users.request(lambda intake: intake.cancel("a", [42], mine=False, everyones=False))
        await asyncio.sleep(1000)
        assert [run.token for run in users.system.cloud.runs[1:]] == [f"t{n}" for n in range(60) if n != 40]
        jobs = users.system.read(lambda db: rows.listed_jobs(db, cluster_id))
        assert Counter(job.status for job in jobs) == {"SUCCEEDED": 60, "CANCELLED": 1}
        assert users.system.log(cluster_id, 61) == ["t59 run 0 begins", "t59 run 0 ends"]

    monkeypatch.setattr(controller, "decide", counting)
    simulate(story)
    assert max(sizes) <= 3 * queue_window.WINDOW


def test_the_unread_jobs_count_when_a_node_is_chosen():
    async def story(users):
        cluster_id = await fill(users, 45, nodes=3)
        jobs = users.system.read(lambda db: rows.open_jobs(db, cluster_id))
        assert Counter(job.ranks for job in jobs[1:]) == {(0,): 15, (1,): 15, (2,): 15}

    simulate(story)


def test_all_of_it_is_lost_with_its_node():
    async def story(users):
        cluster_id, cloud = await fill(users, 30), users.system.cloud
        cloud.vanish(*cloud.all_nodes())
        await asyncio.sleep(60)
        jobs = users.system.read(lambda db: rows.listed_jobs(db, cluster_id))
        assert [(job.cause, job.finished) for job in jobs] == [("lost", True)] * 31

    simulate(story)


def test_the_ids_that_a_restore_skips_are_not_walked_through(monkeypatch):
    passes, decide = [], controller.decide

    def skip_ids(db):
        cluster = rows.live_cluster(db, "a")
        cluster.jobs_made += 5000
        rows.save_cluster(db, cluster)

    async def story(users):
        await users.submit("a", task("first", 500))
        users.system.read(skip_ids)  # while that job is yet to be delivered
        await asyncio.sleep(60)
        await users.submit("a", task("second", 5), is_launch=False)
        await asyncio.sleep(60)
        assert [run.token for run in users.system.cloud.runs] == ["first", "second"]

    monkeypatch.setattr(controller, "decide", lambda *args: passes.append(1) or decide(*args))
    simulate(story)
    assert len(passes) < 100


def test_a_launch_at_its_end_fails_if_its_ports_cannot_be_opened(monkeypatch):
    async def refuse(provider, plan):
        raise AccessDenied("No ports.")

    async def story(users):
        await users.submit("a", task("first", 500))
        await asyncio.sleep(60)
        execs = (users.submit("a", task(f"t{n}", 5), is_launch=False) for n in range(4))
        *_, launch = await asyncio.gather(*execs, users.submit("a", task("web", 5, resources={"ports": 80})))
        await asyncio.sleep(60)
        assert users.system.read(lambda db: rows.request(db, launch)).status == "FAILED"

    monkeypatch.setattr(queue_window, "WINDOW", 1)
    for name in ("open_ports", "endpoints"):
        monkeypatch.setattr(Provider, name, refuse, raising=False)
    simulate(story)
