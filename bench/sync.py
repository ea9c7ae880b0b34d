"""How long `exec` takes to put 20,000 files on a local node, beside tar and rsync on the same disk."""

import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

from skyhop.client.api import api_stop
from skyhop.client.clusters import down
from skyhop.client.launching import exec as execute
from skyhop.client.launching import launch
from skyhop.client.requests import get
from skyhop.spec.objects import Resources, Task

# About as long as the usual one for Python.
GITIGNORE = [*(f"*.e{n}" for n in range(30)), *(f"name{n}/" for n in range(90)), "*.py[cod]", "docs/_build/"]


def measure(files=20_000, rounds=3) -> dict:
    """The median seconds of each step. Every round has a new cluster and new contents."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.dict(os.environ, HOME=scratch, SKYHOP_HOME=f"{scratch}/state"),
    ):
        try:
            results = [_round(Path(scratch, f"round{n}"), files) for n in range(rounds)]
        finally:
            api_stop()
    return {name: round(statistics.median(each[name] for each in results), 3) for name in results[0]}


def _round(folder, files):
    source, copy = _workdir(folder / "source", files), folder / "copy"
    copy.mkdir()
    task = Task(run="true", workdir=str(source))

    def sync():
        get(execute(task, folder.name))

    def shell(command):
        return lambda: subprocess.run(["sh", "-c", command, "sh", source, copy], check=True)

    get(launch(Task(resources=Resources(infra="local")), folder.name))
    try:
        times = {
            "tar_s": _timed(shell('tar -C "$1" -cf - . | tar -C "$2" -xf -')),
            "new_s": _timed(sync),
            "rsync_unchanged_s": _timed(shell('rsync -a "$1"/ "$2"')),
            "unchanged_s": _timed(sync),
        }
        (source / "edited.py").write_text("pass")
        return times | {"one_edit_s": _timed(sync)}
    finally:
        get(down(folder.name))


def _workdir(top, files):
    chance = random.Random(str(top))
    for n in range(files):
        path = top / f"package{n // 1000}/module{n // 20}/file_{n}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(chance.randbytes(chance.randrange(100, 4000)))
    (top / ".gitignore").write_text("\n".join(GITIGNORE))
    return top


def _timed(step):
    os.sync()
    started = time.perf_counter()
    step()
    return time.perf_counter() - started


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
