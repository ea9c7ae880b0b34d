"""OpenSSH's own clients and rsync, through the generated config."""

import os
import random
import shutil
import socket
import struct

import pytest

from tests.ports import free_port
from tests.tunnels.clusters import fetch, running
from tests.waiting import until

pytestmark = pytest.mark.lab


def make_tree(folder):
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "sub dir").mkdir(parents=True)
    files = {"big": random.Random(0).randbytes(9 << 20), "empty": b"", "sub dir/it's $x": b"odd"}
    for name, content in files.items():
        (folder / name).write_bytes(content)
        os.utime(folder / name, (10**9, 10**9))
    (folder / "big").chmod(0o444)
    (folder / "empty").chmod(0o755)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        str(path.relative_to(folder)): (hash(path.read_bytes()), path.stat().st_mode, path.stat().st_mtime)
        for path in files
    }


def test_ssh_prints_only_what_the_command_does(cluster):
    said = cluster.tool("ssh", cluster.name, "cat; echo err >&2; exit 3", stdin=b"in\0", code=3)
    assert said == (b"in\0", b"err\n")
    # How editors start their server.
    assert b"worker1" in cluster.tool("ssh", "-T", f"{cluster.name}-worker1", stdin=b"hostname; pwd\n")[0]
    assert b"/dev/pts/" in cluster.tool("ssh", "-tt", f"{cluster.name}.skyhop", "tty")[0]


def test_a_killed_ssh_leaves_nothing(cluster):
    with running(cluster.start_tool("ssh", cluster.name, "sleep 600 & echo $$ $!; wait")) as process:
        pids = process.stdout.readline().decode().split()
    cluster.wait_until_gone(*pids)


@pytest.mark.parametrize("protocol", ["-s", "-O"])
def test_scp_there_and_back(cluster, protocol):
    sent, there = cluster.sky.cwd / "sent", f"{cluster.name}:~/copy{protocol}"
    make_tree(sent)
    assert cluster.tool("scp", protocol, "-rp", sent, there) == (b"", b"")
    assert cluster.tool("scp", protocol, "-rp", there, f"back{protocol}") == (b"", b"")
    assert contents(cluster.sky.cwd / f"back{protocol}") == contents(sent)
    assert b"No such file" in cluster.tool("scp", protocol, f"{cluster.name}:missing", ".", code=1)[1]
    for name in ("big", "sub dir/it's $x"):
        assert cluster.tool("scp", protocol, sent / name, f"{cluster.name}:/dev/full", code=1)[1]


def test_sftp(cluster):
    (cluster.sky.cwd / "note").write_text("12345")
    batch = b"mkdir box\ncd box\nput note\nrename note kept\nls -l\nget kept\nrm kept\ncd ..\nrmdir box\n"
    out, _ = cluster.tool("sftp", "-b", "-", cluster.name, stdin=batch)
    assert b"-rw-r--r--" in out
    assert (cluster.sky.cwd / "kept").read_text() == "12345"


@pytest.mark.parametrize("kind", ["local", "sshd"])
def test_rsync_there_and_back(request, kind):
    cluster = request.getfixturevalue(kind)
    make_tree(cluster.sky.cwd / "sent")
    assert cluster.tool("rsync", "-a", "sent/", f"{cluster.name}:mirror") == (b"", b"")
    assert cluster.tool("rsync", "-a", f"{cluster.name}:mirror/", "mirrored") == (b"", b"")
    assert contents(cluster.sky.cwd / "mirrored") == contents(cluster.sky.cwd / "sent")


def test_local_and_dynamic_forwards_reach_the_node_only(cluster):
    plain, socks = free_port(), free_port()

    def through_socks(host, port):
        def greet(connection):
            connection.sendall(b"\5\1\0")
            connection.recv(2, socket.MSG_WAITALL)
            connection.sendall(b"\5\1\0\3" + bytes([len(host)]) + host + struct.pack("!H", port))
            connection.recv(10, socket.MSG_WAITALL)

        return fetch(socks, greet)

    with cluster.web_server() as port:
        forwards = ("-L", f"127.0.0.1:{plain}:localhost:{port}", "-D", f"127.0.0.1:{socks}")
        with running(cluster.start_tool("ssh", "-N", *forwards, cluster.name)):
            until(lambda: fetch(plain))
            assert through_socks(b"127.0.0.1", port)
            assert through_socks(cluster.name.encode(), port)
            assert not through_socks(b"elsewhere.invalid", port)
            until(lambda: cluster.holds() == 2)  # the web server's, and this one
    until(lambda: cluster.holds() == 0)
