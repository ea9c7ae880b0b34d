"""What the login node says of a supervisor that was killed."""

import asyncio
import subprocess
from pathlib import Path

from skyhop.node.journal import Journal, job_key
from skyhop.node.report import read_report
from skyhop.providers.base import Owned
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
    printed = subprocess.run(["sh"], input=folder.last_report(1, 0), capture_output=True, check=True).stdout

    async def read():
        return [piece.data async for piece in read_report(streamed([printed]), journal)]

    journal = Journal()
    assert asyncio.run(read()) == [b"last words\n"]
    assert journal.parts[key].ending == "exit"
