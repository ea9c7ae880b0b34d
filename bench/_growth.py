"""The same work at its usual size and at ten times it."""

import os
import re
import subprocess
import sys
from pathlib import Path

from bench import Row, sandbox, times

LOCAL = ("-y", "--infra", "local")
# With room for noise.
WITH_THE_WORK, FLAT = times(13), times(2)


def tenfold(title, usual, measure):
    """`measure(sky, size)` yields each figure's name, value, unit and target."""
    figures = []
    for size in (usual, 10 * usual):
        with sandbox() as sky:
            figures.append(list(measure(sky, size)))
    for (_, small, *_), (name, large, unit, target) in zip(*figures, strict=True):
        yield Row(f"{title}: {name}", large, small, "a tenth of it", target, unit)


def server_peak(sky):
    status = Path(f"/proc/{sky.home.address().pid}/status").read_text()
    return "server's peak", int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024, "MiB", FLAT


def cpu_s(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def server_cpu(sky):
    return cpu_s(sky.home.address().pid)


def script(sky, source):
    subprocess.run(
        [sys.executable, "-c", f"import skyhop as sky\n{source}"], env=sky.env, cwd=sky.cwd, check=True
    )
