"""The hosts of lab/ssh-lab, which is started if it is not running. Import the fixtures to use them."""

import os
import subprocess
from functools import cache
from pathlib import Path

import pytest
import yaml

from tests.skyhop_cli import Skyhop

SCRIPT = Path(__file__).parent.parent / "lab/ssh-lab"
KEY = str(Path(os.environ.get("SSH_LAB", "/var/tmp/ssh-lab"), "key"))
PASSWORD = "lab-password"
TINY = {"cpus": 0.05, "memory": 0.05}


def address(number):
    return f"172.28.0.{10 + number}"


def lab(*args):
    done = subprocess.run([SCRIPT, *map(str, args)], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, f"ssh-lab {args}: {done.stdout}{done.stderr}"
    return done.stdout


def on(number, script):
    """The output of a script that root runs on a host."""
    return lab("on", number, "sh", "-c", script)


def leftovers(number, user="user"):
    """Whatever skyhop has on a host: files, nodes' processes and containers."""
    found = on(number, f"ls -d /home/{user}/.skyhop*; grep -lz ^SKYHOP_ /proc/[0-9]*/environ; true").split()
    return found + (on(3, "docker ps -aq").split() if number == 3 else [])


@cache
def start():
    lab("up", 4)


def write_pools(sky, **pools):
    """Each pool is a list of hosts, or its whole entry."""
    login = {"user": "user", "identity_file": KEY}
    entries = {name: login | {"hosts": p} if isinstance(p, list) else p for name, p in pools.items()}
    (sky.user_home / ".sky").mkdir(exist_ok=True)
    (sky.user_home / ".sky/ssh_node_pools.yaml").write_text(yaml.safe_dump(entries, sort_keys=False))


@pytest.fixture
def hosts():
    start()


@pytest.fixture
def sky_ssh(hosts, tmp_path):
    """As `sky`, with pools `gpus` (hosts 1 and 2), `docker` (3) and `spare` (4, which tests may break)."""
    command = Skyhop(tmp_path)
    write_pools(command, gpus=[address(1), address(2)], docker=[address(3)], spare=[address(4)])
    try:
        command.run("ssh", "up")
        yield command
    finally:
        command.clean_up()
