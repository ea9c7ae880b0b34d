"""The SSH server behind `ssh CLUSTER`. Whoever reached the API is already known, so it asks for no key."""

from __future__ import annotations

import asyncio
import logging
import re
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import asyncssh
from asyncssh.scp import run_scp_server
from asyncssh.stream import SSHTCPStreamSession

from skyhop.common.tasks import cancel_and_wait
from skyhop.node.channel import Stream
from skyhop.providers.process import SocketStream
from skyhop.server.ssh.node_login import NodeLogin, UserStream, copy, race, splice
from skyhop.server.ssh.sftp import SFTP_VERSION, NodeFiles
from skyhop.spec.errors import SkyhopError, Unreachable
from skyhop.wire.tunnels import CHUNK_BYTES, Control, Resize, Shell, Signal

_log = logging.getLogger(__name__)

_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
# What `scp -O` runs at the far end. Any other scp command is the user's own.
_LEGACY_SCP = re.compile(r"scp( -[vrpd])* -[tf] ")
# The cheapest in Python; OpenSSH would otherwise choose ChaCha20.
_CIPHERS = ("aes128-gcm@openssh.com", "aes256-gcm@openssh.com", "aes128-ctr", "aes256-ctr")
_BROKEN = (OSError, asyncssh.Error)


async def serve(client: UserStream, login: NodeLogin) -> None:
    """Serves SSH over the tunnel, until either side ends the connection."""
    ours, theirs = socket.socketpair()
    stream = SocketStream(*await asyncio.open_connection(sock=ours))
    server = _NodeSshServer(login)
    running = asyncio.create_task(server.run(theirs))
    try:
        with suppress(Unreachable):
            await race(copy(client.read, stream.write), copy(stream.read, client.write))
    finally:
        await stream.close()
        await cancel_and_wait([running])
        await server.finish()


@cache
def _host_key() -> asyncssh.SSHKey:
    """A throwaway key: the protocol needs one, and nothing checks it."""
    return asyncssh.generate_private_key("ssh-ed25519")


class _NodeSshServer(asyncssh.SSHServer):
    def __init__(self, login: NodeLogin) -> None:
        self._login = login
        self._tasks: set[asyncio.Task[Any]] = set()
        self._streams: set[Stream] = set()

    async def run(self, sock: socket.socket) -> None:
        with suppress(*_BROKEN):
            connection = await asyncssh.run_server(
                sock,
                server_factory=lambda: self,
                server_host_keys=[_host_key()],
                process_factory=self._session,
                sftp_factory=partial(NodeFiles, login=self._login),
                sftp_version=SFTP_VERSION,
                allow_scp=False,  # `_run` serves it, with `~` expanded
                encryption_algs=_CIPHERS,
                compression_algs=["none"],
                encoding=None,
                line_editor=False,
                agent_forwarding=False,
                x11_forwarding=False,
                gss_host=None,
                config=None,
            )
            try:
                await connection.wait_closed()
            finally:
                connection.abort()

    async def finish(self) -> None:
        """Waits for the channels, which end with their connection, to clean up."""
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for stream in list(self._streams):
            await stream.close()

    def connection_lost(self, exc: Exception | None) -> None:
        if exc and not isinstance(exc, _BROKEN):
            _log.error("An SSH connection failed", exc_info=exc)

    def begin_auth(self, username: str) -> bool:
        return False

    def _refuse(self, *_: Any, **__: Any) -> bool:
        return False

    # asyncssh would open these on the server's machine, not on the node.
    server_requested = unix_server_requested = unix_connection_requested = _refuse
    tun_requested = tap_requested = _refuse

    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> Any:
        node = self._login.node
        alias = f"{node.plan.name}-worker{node.rank}" if node.rank else node.plan.name  # as in `ssh ALIAS`
        names = (node.plan.node_name(node.rank), alias.lower(), f"{alias.lower()}.skyhop")
        if dest_host.lower() not in (*_LOOPBACK, node.state.ip, *names):
            raise asyncssh.ChannelOpenError(
                asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED,
                "Forwards reach the node's own ports only. Use localhost.",
            )
        return self._connect(dest_port)

    async def _connect(self, port: int) -> SSHTCPStreamSession[bytes]:
        self._track_task()
        try:
            stream = await self._login.node.forward(port)
        except SkyhopError as error:
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, str(error)) from None
        self._streams.add(stream)
        return SSHTCPStreamSession(partial(self._forward, stream))

    async def _forward(
        self, stream: Stream, reader: asyncssh.SSHReader[bytes], writer: asyncssh.SSHWriter[bytes]
    ) -> None:
        self._track_task()
        try:
            with suppress(SkyhopError, *_BROKEN):
                await race(splice(_SshChannel(reader, writer, writer), stream), writer.channel.wait_closed())
        finally:
            writer.close()
            self._streams.discard(stream)
            await stream.close()

    async def _session(self, process: asyncssh.SSHServerProcess[bytes]) -> None:
        self._track_task()
        with suppress(*_BROKEN):
            try:
                await race(self._run(process), process.channel.wait_closed())
            except SkyhopError as error:
                process.stderr.write(f"skyhop: {error}\r\n".encode())
                process.exit(255)

    async def _run(self, process: asyncssh.SSHServerProcess[bytes]) -> None:
        command, env, size = process.command, dict(process.env), None
        if process.subsystem:
            raise SkyhopError("The only subsystem is sftp.")
        if command and _LEGACY_SCP.match(command):
            files = NodeFiles(process.channel, self._login, expand_tilde=True)
            if copying := run_scp_server(files, command, process.stdin, process.stdout, process.stderr):
                await copying
            return
        if process.term_type is not None:
            env["TERM"], size = process.term_type or "dumb", Resize(*process.term_size[:2])
        shell = Shell(None if command is None else command.encode(), size, env)
        client = _SshChannel(process.stdin, process.stdout, process.stderr)
        process.exit(await self._login.run_program(shell, client))

    def _track_task(self) -> None:
        if task := asyncio.current_task():
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)


@dataclass
class _SshChannel:
    """An SSH channel as a `UserStream`."""

    _stdin: asyncssh.SSHReader[bytes]
    _stdout: asyncssh.SSHWriter[bytes]
    _stderr: asyncssh.SSHWriter[bytes]
    controls: asyncio.Queue[Control] = field(default_factory=asyncio.Queue)

    async def read(self) -> bytes:
        while True:
            try:
                return await self._stdin.read(CHUNK_BYTES)
            except asyncssh.TerminalSizeChanged as change:
                self.controls.put_nowait(Resize(change.width, change.height))
            except asyncssh.SignalReceived as received:
                self.controls.put_nowait(Signal(received.signal))
            except asyncssh.BreakReceived:
                self.controls.put_nowait(Signal("INT"))

    async def write(self, data: bytes) -> None:
        self._stdout.write(data)
        await self._stdout.drain()

    async def write_stderr(self, data: bytes) -> None:
        self._stderr.write(data)
        await self._stderr.drain()

    async def write_eof(self) -> None:
        self._stdout.write_eof()
