"""Thousands of managed jobs, through the real server and store on a simulated back end."""

import subprocess
import sys
import time

from bench import Row, at_most, median, sandbox
from bench._growth import cpu_s
from bench.measuring import ROOT
from tests.simulation.users import task
from tests.waiting import until

RUNNING, WAITING, SUBMITTED = 2000, 10000, 1000
IDLE_S = 60  # one round of the connections' heartbeats
SUBMIT = f"""
import time, skyhop as sky
task, started = sky.Task.from_yaml("task.yaml"), time.perf_counter()
for _ in range({SUBMITTED}):
    sky.get(sky.jobs.launch(task))
print(time.perf_counter() - started)
"""


def rows(options):
    with sandbox() as sky:
        command = [sys.executable, "-m", "bench._simulated_server", str(RUNNING), "--detached"]
        server = subprocess.Popen(command, env=sky.env, cwd=ROOT)
        try:
            until(sky.home.address)
            yield from measure(sky, server.pid, options.rounds)
        finally:
            server.kill()
            server.wait()
            # Its nodes died with it, and the usual server would not know their provider.
            (sky.home.path / "state.db").unlink()


def measure(sky, pid, rounds):
    sky.task(**task("job", 86400))
    done = subprocess.run(
        [sys.executable, "-c", SUBMIT], env=sky.env, cwd=sky.cwd, capture_output=True, check=True
    )
    yield Row(f"submit {SUBMITTED:,} jobs through the SDK", float(done.stdout), target=at_most(5))
    for count in (RUNNING - SUBMITTED, WAITING):
        sky.run("jobs", "launch", "-y", "task.yaml", "--num-jobs", count)
    until(lambda: f"{RUNNING} RUNNING" in sky.run("jobs", "queue", "-l", 1).out, timeout=900, interval=2)
    time.sleep(10)
    before = cpu_s(pid)
    time.sleep(IDLE_S)
    name = f"{RUNNING:,} running, {WAITING:,} waiting"
    yield Row(f"{name}: CPU", 100 * (cpu_s(pid) - before) / IDLE_S, target=at_most(10), unit="%")
    yield Row(f"{name}: memory", sky.server_mib(), target=at_most(500), unit="MiB")
    yield Row(
        f"{name}: jobs queue", median(lambda: sky.seconds("jobs", "queue"), rounds), target=at_most(0.3)
    )
