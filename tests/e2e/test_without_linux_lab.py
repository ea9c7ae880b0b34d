"""The client, the server and `local`, without what macOS lacks. `lab/macos-lab` takes that away."""

import os
import subprocess
import urllib.request
from pathlib import Path

import pytest

from tests.e2e.scripts import FOREVER, ON_LOCAL, is_alive, said
from tests.serving.driving import Service
from tests.skyhop_cli import BIN, Skyhop
from tests.trees import fill, open_folder
from tests.waiting import until

pytestmark = pytest.mark.lab
LAB = Path(__file__).parents[2] / "lab" / "macos-lab"


@pytest.fixture(scope="module")
def mac():
    subprocess.run([LAB, "install"], check=True)
    with open_folder() as folder:
        # As /tmp and /var are there, the home is behind a link. Its real path is too long for a socket.
        (folder / ("private" * 15)).mkdir()
        (folder / "var").symlink_to("private" * 15)
        command = Skyhop(folder / "var", PATH=f"{BIN}{os.pathsep}/usr/bin")
        command.wrapper = (LAB, "run")
        yield command
        command.clean_up()


def test_a_cluster_runs_cancels_and_leaves_nothing(mac, flags):
    fill(mac.cwd / "code", {"é " + "n" * 120: "uploaded\n", "link": Path("é " + "n" * 120)})
    run = "test ! -e /proc/self && cat link"
    launched = mac.run("launch", "-y", "-c", "two", *ON_LOCAL, "--num-nodes", 2, "--workdir", "code", run)
    assert said(launched) == ["uploaded"] * 2
    assert mac.run("ssh", "two", "--", "cat sky_workdir/link").out == "uploaded\n"

    daemon = f"nohup {FOREVER} >/dev/null 2>&1 & echo $! >{flags['daemon']}; sleep 0.1"
    mac.run("exec", "two", daemon)
    mac.run("exec", "two", "-d", f"{FOREVER} & echo $! >{flags['child']}; wait")
    child = flags.read("child")
    mac.run("cancel", "-y", "two", 3)
    until(lambda: not is_alive(child))

    assert is_alive(flags.read("daemon"))
    mac.run("down", "-y", "two")
    until(lambda: not is_alive(flags.read("daemon")), timeout=10)


def test_a_service_answers(mac):
    web = Service(mac, "web", infra="local")
    web.up(replicas=1)
    web.settled(1, 1)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(web.endpoint) as reply:
        assert reply.status == 200
    web.down()
