"""What the login node says of a supervisor that was killed."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

from skyhop.node.journal import Journal, job_key
from skyhop.node.report import read_report
from skyhop.providers.base import Owned
from skyhop.providers.slurm import sbatch
from skyhop.providers.slurm.folder import AllocationFolder
from tests.trees import fill, streamed


def test_output_and_results_come_from_its_files(tmp_path):
    folder, key = AllocationFolder(str(tmp_path), Owned("cluster", 1)), job_key(1)
    files = {
        "report": "cut sho",
        f"root/unsent/{key}": "",
        f"root/jobs/{key}/run.log": "last words\n",
        "root/journal": f"skyhop1 {key} 1 run 7\nskyhop1 {key} 2 exit run 3\n",
    }
    fill(Path(folder.node(1, 0)), files)
    printed = subprocess.run(
        ["sh"], input=folder.last_report_script(1, 0), capture_output=True, check=True
    ).stdout

    async def read():
        return [piece.data async for piece in read_report(streamed([printed]), journal)]

    journal = Journal()
    assert asyncio.run(read()) == [b"last words\n"]
    assert journal.parts[key].ending == "exit"


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm's nodes run Linux")
def test_a_step_on_a_restarted_node_needs_only_what_an_old_plan_defines(tmp_path):
    node = tmp_path / "start-0/0"
    for folder in (node / "root", tmp_path / "news"):
        folder.mkdir(parents=True)
    (tmp_path / "plan.sh").write_text(f'folder={tmp_path}\ncontain() {{ exec "$@"; }}\nsleep() {{ :; }}\n')
    argv = ["sh", "-c", sbatch.enter_script(), "sh", tmp_path, node, tmp_path, "echo", "ran"]
    assert subprocess.check_output(argv) == b"ran\n"

    (node / "root/ready").touch()
    os.mkfifo(node / "root/wake")  # which nothing reads
    assert subprocess.run(argv, capture_output=True, check=False).returncode == 1
    assert (tmp_path / "news/0.over").read_text() == "NODE FAILURE\n"
