"""asyncssh's base classes act on the machine that they run on, which is the server and not the node."""

import asyncio
import inspect
import tempfile

import asyncssh
import pytest

from skyhop.server.ssh import bridge
from skyhop.server.ssh.sftp import NodeFiles
from tests.skyhop_cli import BIN

# Read in asyncssh's source: these only compute, or call methods that are overridden.
TOUCH_NO_DISK = {"convert_attrs", "_to_sftpname", "format_longname", "map_path", "reverse_map_path"}


def inherited(ours, base):
    return {name for name, _ in inspect.getmembers(base, inspect.isfunction)} - vars(ours).keys()


def test_every_disk_method_is_overridden():
    assert inherited(NodeFiles, asyncssh.SFTPServer) == TOUCH_NO_DISK


def test_every_kind_of_request_is_decided_here():
    left = {
        name for name in inherited(bridge._NodeSshServer, asyncssh.SSHServer) if name.endswith("_requested")
    }
    assert left == {"session_requested"}  # `process_factory` takes its place


def test_a_later_versions_open_is_refused(tmp_path):
    with pytest.raises(asyncssh.SFTPOpUnsupported):
        NodeFiles(None, None).open56(
            bytes(tmp_path / "f"), asyncssh.ACE4_WRITE_DATA, asyncssh.FXF_CREATE_NEW, asyncssh.SFTPAttrs()
        )
    assert not (tmp_path / "f").exists()


def test_a_client_gets_version_3_and_no_socket_of_the_server(cluster):
    async def main(folder):
        env = [f"{name}={value}" for name, value in cluster.sky.env.items()]
        proxy = ["env", *env, str(BIN / "skyhop"), "ssh-proxy", cluster.name]
        options = {"known_hosts": None, "config": None, "client_keys": None, "agent_path": None}
        async with (
            await asyncio.start_unix_server(lambda _, writer: writer.close(), f"{folder}/open"),
            asyncssh.connect(cluster.name, proxy_command=proxy, **options) as connection,
        ):
            async with connection.start_sftp_client(sftp_version=6) as sftp:
                assert sftp.version == 3
            with pytest.raises(asyncssh.ChannelOpenError):
                await connection.open_unix_connection(f"{folder}/open")
            with pytest.raises(asyncssh.ChannelListenError):
                await connection.start_unix_server(lambda: None, f"{folder}/new")
            with pytest.raises(asyncssh.ChannelListenError):
                await connection.start_server(lambda *_: None, "127.0.0.1", 0)

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short enough for a socket
        asyncio.run(main(folder))
