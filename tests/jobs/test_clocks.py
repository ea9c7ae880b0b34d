"""Durations do not depend on a node's or a client's clock agreeing with the server's."""

import shutil
import time
from email.utils import formatdate

import pytest

from skyhop.cli.tables import ago
from skyhop.client import server_clock
from skyhop.node.journal import Journal
from tests.e2e.scripts import FOREVER, wait_for
from tests.jobs.managed import Jobs
from tests.skyhop_cli import Skyhop
from tests.waiting import until

DAY_S = 86400


@pytest.fixture
def skewed(tmp_path):
    """As `sky`. Its nodes' `date` is ahead by the seconds that `set_clock` is given."""
    tools, ahead = tmp_path / "tools", tmp_path / "ahead"
    tools.mkdir()
    (tools / "date").write_text(f"#!/bin/sh\necho $(($({shutil.which('date')} +%s) + $(cat {ahead})))\n")
    (tools / "date").chmod(0o755)
    sky = Skyhop(tmp_path)
    sky.env["PATH"] = f"{tools}:{sky.env['PATH']}"
    sky.set_clock = lambda seconds: ahead.write_text(str(seconds))
    yield sky
    sky.clean_up()


def test_max_duration_ends_a_job_whose_nodes_clock_is_ahead(skewed):
    skewed.set_clock(DAY_S)
    jobs = Jobs(skewed, infra="local")
    jobs.launch(jobs.task(FOREVER), flags=["-d", "--max-duration", "1s"])
    assert "--max-duration" in str(jobs.wait(1, "FAILED"))


@pytest.mark.parametrize("ahead_s", [DAY_S, -DAY_S])
def test_a_jobs_times_are_the_servers_though_the_nodes_clock_is_wrong_and_is_set(skewed, tmp_path, ahead_s):
    skewed.set_clock(ahead_s)
    script = f"sleep 3; echo slept; {wait_for(tmp_path / 'go')}"
    skewed.run("launch", "-y", "-d", "-c", "dev", "--infra", "local", script)
    until(lambda: "slept" in skewed.run("logs", "dev", 1, "--no-follow", code=None).out)
    skewed.set_clock(5 * ahead_s)
    (tmp_path / "go").touch()
    skewed.wait_for_job("dev", 1, "SUCCEEDED")
    [job] = skewed.json("queue", "dev")
    assert job["submitted_at"] <= job["start_at"] < job["end_at"] <= time.time()


@pytest.mark.parametrize("ahead_s", [DAY_S, -DAY_S])
def test_a_job_known_only_from_its_nodes_report_keeps_its_length(skewed, tmp_path, ahead_s):
    skewed.set_clock(ahead_s)
    jobs = Jobs(skewed, infra="local")
    jobs.wait(jobs.submit(jobs.task(f"{wait_for(tmp_path / 'go')}; sleep 2")), "RUNNING")
    [ready] = tmp_path.glob("**/providers/local/*/*/**/ready")
    skewed.kill_server()
    (tmp_path / "go").touch()
    until(lambda: not ready.exists())
    job = jobs.wait(1, "SUCCEEDED")
    assert 0 < job["job_duration"] <= time.time() - job["submitted_at"]


def test_the_journal_follows_a_clock_that_steps_between_two_looks():
    journal = Journal()
    journal.compare_clocks(5000, asked_at=1000.0, answered_at=1000.5)
    journal.feed(b"skyhop1 1 4990 run 7\n")
    journal.compare_clocks(60, asked_at=1060.0, answered_at=1060.5)
    journal.feed(b"skyhop1 1 59 exit run 0\n")
    part = journal.parts["1"]
    assert (part.started_at, part.ended_at) == (pytest.approx(990, abs=1), pytest.approx(1059, abs=1))


def test_a_slow_answer_does_not_move_clocks_that_agree():
    journal = Journal()
    journal.compare_clocks(1020, asked_at=1000.0, answered_at=1100.0)
    journal.feed(b"skyhop1 1 990 run 7\nskyhop1 1 995 exit run \n")
    assert (journal.parts["1"].started_at, journal.parts["1"].ending) == (990, None)


@pytest.mark.parametrize("ahead_s", [DAY_S, -DAY_S])
def test_the_client_counts_from_the_servers_time(ahead_s):
    server_now = time.time() + ahead_s
    server_clock.note(formatdate(server_now, usegmt=True))
    try:
        assert ago(server_now - 2.5 * 3600) == "2h ago"
    finally:
        server_clock.note(None)
