"""Logging in to a real sshd."""

import asyncio
import os
import subprocess
from dataclasses import replace

import pytest

from skyhop.providers.remote.connections import SshConnections
from skyhop.providers.remote.destination import SshDestination
from skyhop.spec.errors import AccessDenied, InvalidRequest, Unreachable
from tests.ssh_lab import KEY, PASSWORD, address, lab, on
from tests.waiting import eventually, until

pytestmark = [pytest.mark.lab, pytest.mark.usefixtures("hosts")]


@pytest.fixture
def use(tmp_path):
    """Runs `work(remote)`, by default `hostname`, over new connections with the same pinned keys."""

    async def hostname(remote):
        return (await remote.run("uname -n", timeout_s=60)).stdout.decode().strip()

    def run(host, work=hostname, config="", **fields):
        (tmp_path / ".ssh").mkdir(exist_ok=True)
        (tmp_path / ".ssh/config").write_text(config)
        usual = {} if config else {"user": "user", "identity_file": KEY}
        target = SshDestination(host, config_files=("~/.ssh/config",), home=str(tmp_path))

        async def main():
            connections = SshConnections(tmp_path)
            try:
                return await work(connections.remote(replace(target, **usual | fields)))
            finally:
                await connections.close()

        return asyncio.run(main())

    return run


@pytest.mark.parametrize("host", [1, 2], ids=["chatty bash", "tcsh"])
def test_only_the_scripts_own_output_comes_back(use, host):
    data = bytes(range(256)) * 1000

    async def work(remote):
        assert await remote.run("cat; echo 'é!\n' >&2; exit 4", stdin=data, timeout_s=60) == (
            4,
            data,
            "é!\n\n".encode(),
        )
        hidden = await remote.run("word=hunter2; ps -eo args", timeout_s=60)
        assert b"sshd" in hidden.stdout and b"hunter2" not in hidden.stdout
        with pytest.raises(Unreachable, match=r"did not end in 0\.2 s"):
            await remote.run("sleep 600", timeout_s=0.2)

    use(address(host), work)
    until(lambda: "sleep 600" not in on(host, "ps -eo args"))


def test_many_processes_share_few_connections(use):
    async def work(remote):
        script = 'echo "$SSH_CONNECTION"; exec cat'
        channels = await asyncio.gather(*(remote.exec(["sh", "-c", script]) for _ in range(25)))
        return {await channel.read() for channel in channels}

    assert len(use(address(4), work)) == 3


def test_jump_hosts_proxy_commands_includes_and_ports(use, tmp_path):
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/more").write_text(f"Host outer\n HostName {address(1)}\n User guest\n")
    config = f"""
        Include ~/.ssh/more
        Host inner
            HostName 127.0.0.1
            Port 2222
            ProxyJump outer,guest@{address(2)}
        Host piped
            ProxyCommand ssh -F none -i {KEY} -o UserKnownHostsFile=/dev/null -o StrictHostKeyChecking=no \
                -W {address(3)}:%p guest@{address(1)}
        Host broken
            ProxyCommand sh -c 'echo token expired >&2'
        Host loop
            ProxyJump loop
        Host *
            User user
            IdentityFile {KEY}
    """
    assert use("inner", config=config) == "host2"
    assert use("piped", config=config) == "host3"
    with pytest.raises(Unreachable, match="ProxyCommand for broken failed: token expired"):
        use("broken", config=config)
    with pytest.raises(InvalidRequest, match="loops"):
        use("loop", config=config)


def test_passwords_agents_and_what_is_said_when_they_fail(use, tmp_path):
    assert use(address(1), identity_file=None, password=PASSWORD) == "host1"
    with pytest.raises(AccessDenied, match=r"user user\. The key /nowhere cannot be read"):
        use(address(1), identity_file="/nowhere")
    with pytest.raises(Unreachable, match=r"port 2222\): Connection refused"):
        use(address(1), port=2222)

    socket = tmp_path / "agent"
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            until(socket.exists)
            subprocess.run(["ssh-add", "-q", KEY], env={**os.environ, "SSH_AUTH_SOCK": socket}, check=True)
            assert use(address(1), identity_file=None, agent=str(socket)) == "host1"
        finally:
            agent.kill()


def test_a_changed_host_key_is_refused(use):
    def at(number):
        return f"Host box\n HostName {address(number)}\n HostKeyAlias box\n User user\n IdentityFile {KEY}"

    assert use("box", config=at(1)) == "host1"
    with pytest.raises(AccessDenied, match=r"has changed to SHA256:.*delete (\S+);") as caught:
        use("box", config=at(2))
    assert use("box", config=at(1)) == "host1"
    os.unlink(str(caught.value).partition("delete ")[2].partition(";")[0])
    assert use("box", config=at(2)) == "host2"


def test_an_account_that_runs_no_commands(use):
    on(4, "usermod -s /usr/sbin/nologin guest")
    try:
        with pytest.raises(AccessDenied, match=r"did not run a command.*account is currently not available"):
            use(address(4), user="guest")
    finally:
        on(4, "usermod -s /bin/bash guest")


def test_it_reconnects(use):
    async def work(remote):
        channel = await remote.exec(["sh", "-c", "echo up; exec cat"])
        await channel.read()
        await asyncio.to_thread(lab, "reboot", 4)
        with pytest.raises(Unreachable):
            await channel.read()
            await channel.wait()
        assert await eventually(lambda: remote.run("echo again", timeout_s=60)) == (0, b"again\n", b"")

    use(address(4), work)
