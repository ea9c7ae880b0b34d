"""A launch on the Slurm lab, beside a bare sbatch."""

import os
import subprocess
import time

from bench import Options, Row, plus
from bench.measuring import MARK, median, sandbox
from tests.slurm_lab import LOCAL_PATH, RUN, SlurmLab
from tests.waiting import until


def bare_sbatch(sky, prefix, folder) -> float:
    """Seconds from submitting to the job's first line in its file."""
    output = folder / f"bench-{os.urandom(4).hex()}.out"
    started = time.perf_counter()
    command = f"sbatch --output={output} --mem=100 --wrap='echo {MARK}'"
    subprocess.run([*prefix, command], env=sky.env, check=True, capture_output=True)
    until(lambda: output.exists() and MARK in output.read_text(), interval=0.002)
    taken = time.perf_counter() - started
    output.unlink()
    return taken


def launch(sky) -> float:
    taken = sky.first_line("launch", "-y", "-c", "bench", "--infra", "slurm", "--", f"echo {MARK}")
    sky.run("down", "-y", "bench")
    return taken


def measure(sky, name, prefix, folder, rounds) -> Row:
    def settled(step):
        # Slurm starts jobs on a one-second beat, so each run begins at another point of it.
        time.sleep(1 + os.urandom(1)[0] / 256)
        return step()

    launch(sky)  # starts the server, and logs in
    floor = median(lambda: settled(lambda: bare_sbatch(sky, prefix, folder)), rounds)
    return Row(name, median(lambda: settled(lambda: launch(sky)), rounds), floor, "sbatch", plus(1.5))


def rows(options: Options):
    lab = SlurmLab()
    lab.lab("up")
    with sandbox(PATH=LOCAL_PATH) as sky:
        yield measure(sky, "launch to first line, on the login node", ["sh", "-c"], sky.cwd, options.rounds)
    with sandbox() as sky:
        lab.add_login_node(sky.user_home)
        # One connection is kept, as skyhop keeps one.
        settings = (
            *(f"UserKnownHostsFile={sky.cwd}/known", "StrictHostKeyChecking=accept-new"),
            *("ControlMaster=auto", f"ControlPath={sky.cwd}/control", "ControlPersist=60"),
        )
        ssh = ["ssh", "-F", str(RUN / "config"), *(f"-o{each}" for each in settings)]
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run([*ssh, "lab", "true"], check=True, **quiet)
        try:
            name = "launch to first line, through the login node"
            yield measure(sky, name, [*ssh, "lab"], RUN / "home" / "ada", options.rounds)
        finally:
            subprocess.run([*ssh, "-O", "exit", "lab"], check=False, **quiet)
