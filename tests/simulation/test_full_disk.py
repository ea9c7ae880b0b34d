"""A server with no room for output does not keep nodes for ever that would end by themselves."""

import asyncio
import errno

import pytest

from skyhop.control.clusters.nodes.log_copier import DISK_FULL_TIMEOUT_S
from skyhop.spec.types import Autostop
from skyhop.store import rows
from skyhop.store.logs import LogSpace
from skyhop.wire.statuses import JobStatus
from tests.simulation.scenario import simulate
from tests.simulation.users import task

NO_ROOM = "The server had no room for the last of its output, which is given up."
CUT_SHORT = "Its node was lost or removed before the server could copy the last of its output."
AUTODOWN = Autostop(1, down=True)


@pytest.fixture(autouse=True)
def full_disk(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(LogSpace, "check_room", refuse)
    monkeypatch.setattr("skyhop.control.clusters.nodes.watcher.RETRY_S", 60)


async def start(users, **options):
    system = users.system
    await users.submit("a", task("first", 30, 3, num_nodes=2), **options)
    await users.until(lambda: any(each.jobs for each in system.cloud.all_nodes()))
    [cluster] = system.read(rows.find_clusters)
    return cluster.id, lambda: system.read(lambda db: rows.job(db, cluster.id, 1))


@pytest.mark.parametrize(("off_s", "reason"), [(0, NO_ROOM), (600, CUT_SHORT)], ids=["running", "ended"])
def test_autostop_waits_for_an_hour(off_s, reason):
    async def scenario(users):
        system = users.system
        cluster_id, job = await start(users, autostop=AUTODOWN)
        await users.until(lambda: job().status == JobStatus.RUNNING)
        if off_s:
            system.kill_server(off_s)
        await asyncio.sleep(DISK_FULL_TIMEOUT_S)
        assert not job().finished and system.cloud.all_nodes()
        await users.until(lambda: not system.cloud.all_nodes())
        assert (job().status, job().exit_code) == (JobStatus.FAILED, 3) and job().reason.endswith(reason)
        assert system.control.deps.logs.get(cluster_id, "1").read(0).startswith(b"[skyhop: ")

    simulate(scenario)


def test_a_managed_job_ends_with_its_own_result():
    async def scenario(users):
        [job_id] = await users.launch_jobs([task("first", 30)])
        await users.until_closed([job_id])
        assert users.status(job_id).value == "SUCCEEDED" and len(users.system.cloud.runs) == 1
        await users.until(lambda: not users.system.cloud.all_nodes())

    simulate(scenario)


def test_a_cluster_without_autostop_gives_nothing_up(monkeypatch):
    async def scenario(users):
        cluster_id, job = await start(users)
        await asyncio.sleep(2 * DISK_FULL_TIMEOUT_S)
        assert not job().finished
        monkeypatch.setattr(LogSpace, "check_room", lambda *_: None)
        await users.until(lambda: job().finished)
        assert "first run 0 begins" in users.system.log(cluster_id, 1)

    simulate(scenario)
