"""Ten times the usual workdir and log, on `local`. It needs 16 GB of disk."""

import os
import subprocess
import sys

from bench._growth import FLAT, LOCAL, WITH_THE_WORK, server_peak, tenfold
from tests.skyhop_cli import BIN

MB = 10**6
# A process's peak includes its parent's at the fork, so the parent must be small.
WEIGH = """
import os, sys, time
started, quiet = time.perf_counter(), [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(time.perf_counter() - started, usage.ru_maxrss / 1024)
sys.exit(status != 0)
"""


def rows(options):
    yield from tenfold("200,000 files", 20_000, many_files)
    yield from tenfold("5 GB workdir", 500 * MB, large_files)
    yield from tenfold("5 GB log", 500 * MB, many_lines)
    yield from tenfold("100 MB line", 10 * MB, one_line)


def many_files(sky, count):
    for number in range(count):
        (folder := sky.cwd / str(number // 200)).mkdir(exist_ok=True)
        (folder / f"{number}.txt").write_text(f"{number}\n" * 20)
    # The list of files is held in memory.
    yield from _sync(sky, WITH_THE_WORK)


def large_files(sky, size):
    for number in range(10):
        with open(sky.cwd / f"{number}.bin", "wb") as file:
            for _ in range(size // 10 // MB):
                file.write(os.urandom(16) * (MB // 16))
    yield from _sync(sky, FLAT)


def many_lines(sky, size):
    yield from _output(sky, f"yes {'x' * 99} | head -c {size}")


def one_line(sky, size):
    yield from _output(sky, f"head -c {size} /dev/zero | tr '\\0' x")


def _sync(sky, memory_target):
    sky.run("api", "start")
    launch_s, launch_mib = _weigh(sky, "launch", *LOCAL, "-c", "big", "--workdir", ".", "true")
    _, (again_s, again_mib), _ = sorted(
        _weigh(sky, "exec", "big", "--workdir", ".", "true") for _ in range(3)
    )
    yield "launch", launch_s, "s", WITH_THE_WORK
    yield "sync again", again_s, "s", WITH_THE_WORK
    yield "client's peak", max(launch_mib, again_mib), "MiB", memory_target
    yield *server_peak(sky)[:3], memory_target


def _output(sky, command):
    """One reader follows it to its end, beside another that has stopped reading."""
    go = sky.cwd / "go"
    sky.run("launch", *LOCAL, "-c", "loud", "-d", f"echo; until [ -e {go} ]; do sleep 0.05; done; {command}")
    with sky.start("logs", "loud") as stalled:
        stalled.stdout.readline()
        go.touch()
        follow_s, follow_mib = _weigh(sky, "logs", "loud", "--tail", 0)
        yield "write and follow", follow_s, "s", WITH_THE_WORK
        yield "last line", _weigh(sky, "logs", "loud", "--tail", 1)[0], "s", WITH_THE_WORK
        yield "client's peak", follow_mib, "MiB", FLAT
        yield server_peak(sky)
        assert stalled.poll() is None
        stalled.kill()


def _weigh(sky, *args):
    """A command's seconds, and its peak in MiB."""
    argv = [sys.executable, "-S", "-c", WEIGH, BIN / "skyhop", *map(str, args)]
    done = subprocess.run(argv, env=sky.env, cwd=sky.cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return [float(figure) for figure in done.stdout.split()]
