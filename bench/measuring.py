"""A throwaway home with its own server, and the clocks and scales that benchmarks share."""

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.skyhop_cli import BIN, Skyhop

ROOT = Path(__file__).parent.parent
MARK = "the-job-speaks"


class Sandbox(Skyhop):
    """The tests' driver of the installed command (`run`, `json`, `task`, `configure`), with a clock."""

    def first_line(self, *args, mark: str = MARK, count: int = 1) -> float:
        return first_line([BIN / "skyhop", *args], mark=mark, count=count, env=self.env, cwd=self.cwd)

    def seconds(self, *args) -> float:
        return seconds(lambda: self.run(*args))

    def server_mib(self) -> float:
        return memory_mib([self.home.address().pid])


@contextmanager
def sandbox(**env: str) -> Iterator[Sandbox]:
    """Afterwards its clusters are down, its server has stopped and its folder is gone."""
    with tempfile.TemporaryDirectory(prefix="skyhop-bench-") as folder:
        sky = Sandbox(Path(folder), **env)
        try:
            yield sky
        finally:
            sky.clean_up()


def lab_up(name: str) -> None:
    """Start `lab/NAME-lab` unless it is running, and take on the variables that it exports."""
    script = 'set -e; exports=$("$0" up); eval "$exports"; env -0'
    listed = subprocess.check_output(["bash", "-c", script, ROOT / f"lab/{name}-lab"], text=True)
    os.environ.update(entry.split("=", 1) for entry in listed.split("\0") if entry)


def lab_down(name: str) -> None:
    subprocess.run([ROOT / f"lab/{name}-lab", "down"], check=True)


def first_line(argv: Iterable, *, mark: str = MARK, count: int = 1, **popen) -> float:
    """Seconds from starting a command to its `count`th line that holds `mark`. It must then succeed.

    A line that holds `echo` does not count: tools repeat the command before they run it.
    """
    argv, lines, taken = [str(each) for each in argv], [], None
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    started = time.perf_counter()
    with subprocess.Popen(argv, text=True, errors="replace", **pipes, **popen) as process:
        for line in process.stdout:
            lines.append(line)
            count -= mark in line and "echo" not in line
            if count == 0 and taken is None:
                taken = time.perf_counter() - started
    if taken is None or process.returncode:
        raise RuntimeError(f"{argv} exited with {process.returncode} after:\n{''.join(lines[-30:])}")
    return taken


def seconds(step: Callable[[], object]) -> float:
    started = time.perf_counter()
    step()
    return time.perf_counter() - started


def median(measure: Callable[[], float], rounds: int) -> float:
    return statistics.median(measure() for _ in range(rounds))


def across_a_tick(rounds: int, *steps: Callable[[], float]) -> list[float]:
    """The mean of each step, taking turns. A kubelet looks at its containers once a second, and back-to-back
    rounds would all meet it at the same point of that second, so they are started all over it."""
    taken = [[time.sleep(number / rounds) or step() for step in steps] for number in range(rounds)]
    return [statistics.mean(column) for column in zip(*taken, strict=True)]


def until_quiet(limit_s: int = 30) -> None:
    """Waits for a second in which three quarters of the machine are idle, or says that none came."""
    if not Path("/proc/stat").exists():
        return

    def idle_s() -> float:
        return int(Path("/proc/stat").read_text().split()[4]) / os.sysconf("SC_CLK_TCK")

    for _ in range(limit_s):
        before = idle_s()
        time.sleep(1)
        if idle_s() - before > 0.75 * os.cpu_count():
            return
    print("The machine is busy with something else, so the next figures are too high.", flush=True)


def memory_mib(pids: Iterable[int]) -> float:
    """The proportional set size of these processes together. Linux only."""
    lines = []
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            lines += Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    if not lines:
        raise RuntimeError("None of the processes to weigh is running.")
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024
