"""SSH behind a proxy that stops passing on its open connections."""

import asyncio
import sys
from pathlib import Path

import pytest

from skyhop.spec.errors import Unreachable
from tests.e2e.relay import Relay
from tests.providers.ssh.test_connections_lab import use  # noqa: F401
from tests.skyhop_cli import Skyhop
from tests.ssh_lab import KEY, TINY, address, write_pools
from tests.waiting import until

pytestmark = [pytest.mark.lab, pytest.mark.usefixtures("hosts")]

# Like many, it does not end when its input does.
_PIPE = """
import os, socket, sys, threading
open(sys.argv[2], "a").write(f"{os.getpid()} ")
far = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
def send():
    while data := os.read(0, 9999):
        far.sendall(data)
threading.Thread(target=send, daemon=True).start()
while data := far.recv(9999):
    os.write(1, data)
"""


@pytest.fixture
def relay(hosts):
    with Relay(address(1), 22) as relay:
        yield relay


@pytest.mark.parametrize("host", ["direct", "jumped", "piped"])
def test_a_silent_login_breaks_and_the_next_command_works(use, relay, tmp_path, monkeypatch, host):  # noqa: F811
    monkeypatch.setattr("skyhop.providers.remote.login._KEEPALIVE_S", 0.5)
    (tmp_path / "pipe.py").write_text(_PIPE)
    config = f"""
        Host direct
            HostName 127.0.0.1
            Port {relay.port}
        Host jumped
            HostName {address(2)}
            ProxyJump direct
        Host piped
            ProxyCommand {sys.executable} {tmp_path}/pipe.py {relay.port} {tmp_path}/pids
        Host *
            User user
            IdentityFile {KEY}
    """

    async def work(remote):
        channels = await asyncio.gather(*(remote.exec(["cat"]) for _ in range(12)))  # on two logins
        relay.silence()
        with pytest.raises(Unreachable):
            await channels[0].read()
        return (await remote.run("echo again", timeout_s=60)).stdout

    assert use(host, work, config=config) == b"again\n"
    if host == "piped":
        first = Path("/proc", (tmp_path / "pids").read_text().split()[0], "cmdline")
        until(lambda: not first.exists() or not first.read_bytes())


@pytest.mark.slow
def test_commands_work_after_the_open_connections_go_silent(relay, tmp_path):
    sky = Skyhop(tmp_path)
    (sky.user_home / ".ssh").mkdir()
    (sky.user_home / ".ssh/config").write_text(f"Host relayed\n HostName 127.0.0.1\n Port {relay.port}\n")
    write_pools(sky, far=["relayed"])
    task = sky.task(resources={"infra": "ssh/far", **TINY}, run="echo launched")
    try:
        sky.run("ssh", "up")
        sky.run("launch", "-y", "-c", "old", task)
        relay.silence()
        assert "launched" in sky.run("launch", "-y", "-c", "new", task).out
        relay.silence(swallow=True)
        assert "again" in sky.run("exec", "old", "echo again").out
        sky.run("exec", "old", "-d", "sleep 2; echo late")
        relay.silence()
        assert "late" in sky.run("logs", "old", 3).out
    finally:
        sky.clean_up()
