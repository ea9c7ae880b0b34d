"""Managed jobs recover from what Slurm does to them, with the server on and off."""

import os
import secrets
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from tests.slurm_lab import SHARED_HOME
from tests.waiting import until

pytestmark = pytest.mark.lab


class Job:
    """Its first attempt waits to be ended, and its second succeeds."""

    def __init__(self, sky, slurm, partition, *flags):
        self.sky, self.slurm = sky, slurm
        self.tally = SHARED_HOME / f"tally-{secrets.token_hex(4)}"
        (sky.cwd / "input.txt").write_text("carried")
        run = f"""
            [ $SKYPILOT_NODE_RANK = 0 ] || exit 0
            test ! -e litter && touch litter || exit 9
            echo $SLURM_JOB_ID $(cat input.txt) >>{self.tally}
            [ $(wc -l <{self.tally}) -gt 1 ] || sleep 600
        """
        task = sky.task(run=run, workdir=".", resources={"infra": f"slurm/lab/{partition}"})
        sky.run("jobs", "launch", "-y", "-d", *flags, task)
        self.id = until(self.attempts)[0]

    def attempts(self):
        lines = self.tally.read_text().splitlines() if self.tally.exists() else []
        assert all(line.endswith(" carried") for line in lines)
        return [line.split()[0] for line in lines]

    def preempt(self):
        urgent = self.slurm.occupy("-p", "urgent", "-w", "node2", "--gres=gpu:4")
        try:
            until(lambda: self.slurm.show(urgent)["JobState"] == "RUNNING")
        finally:
            self.slurm.run("scancel", urgent)

    def reach_time_limit(self):
        # Slurm looks for jobs that are past their end twice a minute.
        self.slurm.run("scontrol", "update", f"JobId={self.id}", "TimeLimit=1")
        until(lambda: self.slurm.show(self.id)["JobState"] != "RUNNING", timeout=150, interval=1)

    def lose_node(self):
        self.slurm.lab("stop-node", 2)
        try:
            # As the controller does by itself after SlurmdTimeout.
            self.slurm.run("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=test")
        finally:
            self.slurm.lab("up")

    def die_unnoticed(self):
        """As after a restart that Slurm overlooks: nothing of it runs, and its batch script says nothing."""
        ours = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                variables = (folder / "environ").read_bytes().split(b"\0")
                if {f"SLURM_JOB_ID={self.id}".encode(), b"SLURM_CLUSTER_NAME=lab"} <= {*variables}:
                    ours[int(folder.name)] = b"slurm_script" in (folder / "cmdline").read_bytes()
        for pid, is_batch in sorted(ours.items(), key=lambda item: not item[1]):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP if is_batch else signal.SIGKILL)

    def succeeds_on_its_second_attempt(self):
        def ended():
            (row,) = self.sky.json("jobs", "queue")
            return row if row["status"].startswith(("SUCCEEDED", "FAILED", "CANCELLED")) else None

        row = until(ended, timeout=120, interval=0.5)
        assert (row["status"], row["recovery_count"], len(self.attempts())) == ("SUCCEEDED", 1, 2), row
        assert not {*self.attempts()} & {*self.slurm.jobs("")}
        self.tally.unlink()


_ON_NODE_2 = ("--gpus", "L4:1")


def _slow(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.timeout(360)])


@pytest.mark.parametrize("fault", ["preempt", _slow("lose_node"), _slow("reach_time_limit")])
def test_the_server_recovers_a_job_of_two_nodes(sky_slurm, slurm, fault):
    job = Job(sky_slurm, slurm, "main", "--num-nodes", 2, "--config", "slurm.sbatch_options.gpus-per-node=1")
    getattr(job, fault)()
    job.succeeds_on_its_second_attempt()


@pytest.mark.parametrize(
    ("fault", "partition"),
    [
        ("preempt", "short"),  # which cancels what it preempts, so the job must requeue itself
        _slow("preempt", "main"),
        _slow("lose_node", "main"),
        _slow("reach_time_limit", "main"),
    ],
)
def test_slurm_requeues_a_job_while_the_server_is_off(sky_slurm, slurm, fault, partition):
    job = Job(sky_slurm, slurm, partition, *_ON_NODE_2)
    sky_slurm.kill_server()
    getattr(job, fault)()
    assert until(lambda: job.attempts()[1:], timeout=120) == [job.id]
    until(lambda: job.id not in slurm.jobs(""))
    job.succeeds_on_its_second_attempt()


@pytest.mark.slow
@pytest.mark.parametrize("partition", ["short", "main"])
def test_the_server_and_slurm_do_not_both_restart_a_job(sky_slurm, slurm, partition):
    job = Job(sky_slurm, slurm, partition, *_ON_NODE_2)
    job.preempt()
    job.succeeds_on_its_second_attempt()


@pytest.mark.slow
def test_a_plain_scancel_is_not_undone(sky_slurm, slurm):
    job = Job(sky_slurm, slurm, "main", *_ON_NODE_2)
    sky_slurm.kill_server()
    slurm.run("scancel", job.id)
    until(lambda: slurm.show(job.id)["JobState"] == "CANCELLED")
    job.succeeds_on_its_second_attempt()


@pytest.mark.slow
def test_a_job_that_slurm_wrongly_calls_running_is_recovered(sky_slurm, slurm):
    job = Job(sky_slurm, slurm, "main")
    sky_slurm.kill_server()
    job.die_unnoticed()
    assert slurm.show(job.id)["JobState"] == "RUNNING"
    job.succeeds_on_its_second_attempt()
    assert "a node failed" in sky_slurm.run("why", 1).out
