"""What a host says of a node that has ended."""

import asyncio
import subprocess

import pytest

from skyhop.node.journal import Journal, job_key
from skyhop.node.report import read_report
from skyhop.providers.remote.hardware import Hardware
from skyhop.providers.remote.nodes import NodeName, report_script
from tests.trees import fill, streamed


@pytest.mark.parametrize("report", ["cut sho", "skyhop1 node 3 retired \n"])
def test_its_files_are_read_whether_or_not_its_supervisor_was_killed(tmp_path, report):
    name, key = NodeName("here", "cluster", 1, 0), job_key(1)
    files = {
        "report": report,
        f"node/unsent/{key}": "",
        f"node/jobs/{key}/run.log": "last words\n",
        "node/journal": f"skyhop1 {key} 1 run 7\nskyhop1 {key} 2 exit run 3\n",
    }
    fill(tmp_path / str(name), files)
    script = report_script(Hardware(str(tmp_path), "", 0, 0), name)
    printed = subprocess.run(["sh", "-c", script], capture_output=True, check=True).stdout

    async def read():
        return [piece.data async for piece in read_report(streamed([printed]), journal)]

    journal = Journal()
    assert asyncio.run(read()) == [b"last words\n"]
    assert journal.parts[key].code == 3
