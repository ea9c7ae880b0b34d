"""Connects to a replica: at its own address once that is verified, else through the provider's port forward.

A private address means one host on the cluster's network and another on a laptop's, and a pod's is soon
given to the next pod. So no request goes to an address until the node itself has shown a connection from
this process in its table. The shell that showed it stays open, so the address is dropped when the node ends.
"""

from __future__ import annotations

import asyncio
import ipaddress
import logging
import os
import re
import socket
from collections.abc import Callable, Collection
from contextlib import AsyncExitStack, ExitStack, suppress
from typing import TypeVar

from skyhop.balancer.messages import ReplicaOrder
from skyhop.common.tasks import TaskSet, cancel_and_wait
from skyhop.node.channel import Channel, Stream
from skyhop.providers.base import NeverConnected
from skyhop.providers.registry import Providers
from skyhop.spec.errors import SkyhopError, Unreachable
from skyhop.spec.exhaustion import as_exhausted, raise_if_exhausted

_log = logging.getLogger(__name__)

_CONNECT_S = 2  # long enough for one lost SYN
_FORWARD_S = 30
_VERIFY_TIMEOUT_S = 30
_VERIFY_AGAIN_S = 30
_READ_BYTES = 64 << 10
_MAX_TABLE_BYTES = 32 << 20
_LOOPBACK_6 = b"0" * 24 + b"01000000"
_END = b"skyhop-end"
# Once for each line on stdin, since a shell may take longer to open than a replica keeps a silent connection.
_PRINT_CONNECTIONS = (
    f"while read -r _; do cat /proc/net/tcp /proc/net/tcp6 2>/dev/null; echo {_END.decode()}; done"
)


class ReplicaConnection(asyncio.Protocol):
    # Set before the end of a forward, which a socket pair can only pass on as a clean one.
    is_broken = False
    never_connected = False
    transport: asyncio.Transport

    def is_usable(self) -> bool:
        """Whether it is open and has no stray bytes. The kernel knows of a close before the loop does."""
        try:
            if not self.transport.is_closing():
                os.read(self.transport.get_extra_info("socket").fileno(), 1)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False


W = TypeVar("W", bound=ReplicaConnection)


class Dialer:
    def __init__(
        self, providers: Providers, target: ReplicaOrder, tasks: TaskSet, on_lost: Callable[[], None]
    ) -> None:
        self.is_direct = False
        self._providers, self.target, self._on_lost = providers, target, on_lost
        self._verifier: asyncio.Task[None] | None = None
        self._tasks = tasks
        self._verify_at = 0.0
        self._relays: set[asyncio.Task[None]] = set()

    async def connect(self, make: Callable[[], W]) -> W:
        """Opens a connection. If that raises `OSError` or `SkyhopError`, nothing has been sent."""
        loop, target = asyncio.get_running_loop(), self.target
        if self.is_direct:
            try:
                async with asyncio.timeout(_CONNECT_S):
                    return (await loop.create_connection(make, target.address, target.port))[1]
            except OSError as error:
                if not as_exhausted(error):
                    self.is_direct, self._verify_at = False, 0
                    if self._verifier:
                        self._verifier.cancel()
                raise
        provider = self._providers[target.plan.choice.offer.provider]
        async with asyncio.timeout(_FORWARD_S):
            stream = await provider.forward(target.plan, 0, target.port)
        async with AsyncExitStack() as undo:
            undo.push_async_callback(stream.close)
            # A socket pair, so that the proxy has one kind of connection, with the same back-pressure.
            near, far = map(undo.enter_context, socket.socketpair())
            far.setblocking(False)
            _, connection = await loop.create_connection(make, sock=near)
            undo.pop_all()
        relay = self._tasks.spawn(_relay(far, stream, connection))
        self._relays.add(relay)
        relay.add_done_callback(self._relays.discard)
        return connection

    def verify_address(self) -> None:
        """Starts to check that the replica's address leads to it. Call it only while the replica listens."""
        now = asyncio.get_running_loop().time()
        is_idle = self._verifier is None or self._verifier.done()
        if is_idle and now >= self._verify_at and is_private(self.target.address):
            self._verify_at = now + _VERIFY_AGAIN_S
            self._verifier = self._tasks.spawn(self._verify())

    def close(self) -> None:
        for task in filter(None, (self._verifier, *self._relays)):
            task.cancel()

    async def _verify(self) -> None:
        target = self.target
        provider = self._providers[target.plan.choice.offer.provider]
        # A verified address stays in use if the back end cannot be reached: the replica may well be serving.
        with suppress(OSError, SkyhopError):
            shell = await provider.exec(target.plan, 0, ["sh", "-c", _PRINT_CONNECTIONS])
            try:
                self.is_direct = await self._is_seen_by(shell)
                if not self.is_direct:
                    self._verify_at += 10 * _VERIFY_AGAIN_S
                    return
                _log.info("Replica %d is reached directly, at %s", target.number, target.address)
                while await shell.read():
                    pass
                await shell.wait()
                self.is_direct, self._verify_at = False, 0
                self._on_lost()
            finally:
                await shell.close()

    async def _is_seen_by(self, shell: Channel) -> bool:
        loop, target = asyncio.get_running_loop(), self.target
        before = await _read_connections(shell)
        if not (ipaddress.ip_address(target.address).is_loopback or listens_widely(before, target.port)):
            return False
        with ExitStack() as stack:
            ports = []
            for _ in range(2):  # one port could match by chance
                family = socket.AF_INET6 if ":" in target.address else socket.AF_INET
                own = stack.enter_context(socket.socket(family))
                own.setblocking(False)
                try:
                    await asyncio.wait_for(loop.sock_connect(own, (target.address, target.port)), _CONNECT_S)
                except OSError as error:
                    raise_if_exhausted(error)
                    return False
                ports.append(own.getsockname()[1])
            return has_arrived(before, await _read_connections(shell), target.port, ports)


async def _read_connections(shell: Channel) -> bytes:
    table = bytearray()
    async with asyncio.timeout(_VERIFY_TIMEOUT_S):
        await shell.write(b"\n")
        while _END not in table[-32:] and (data := await shell.read()):
            table += data
            if len(table) > _MAX_TABLE_BYTES:
                raise Unreachable("The node has too many connections to list.")
    return bytes(table)


def has_arrived(before: bytes, after: bytes, port: int, sources: Collection[int]) -> bool:
    """Whether connections from all these ports are new between two readings of /proc/net/tcp."""

    def peers(table: bytes) -> set[bytes]:
        rows = (fields for line in table.splitlines() if len(fields := line.split()) > 3)
        return {fields[2][-4:] for fields in rows if fields[1].endswith(b":%04X" % port)}

    return {b"%04X" % source for source in sources} <= peers(after) - peers(before)


def listens_widely(table: bytes, port: int) -> bool:
    """Whether the port is bound to more than loopback. If not, the node's address is not even tried."""
    found = re.findall(rb" ([0-9A-F]+):%04X [0-9A-F]+:0000 0A " % port, table)
    return any(not (address.endswith(b"7F") or address == _LOOPBACK_6) for address in found)


def is_private(address: str) -> bool:
    """Whether the address may be dialed. Requests are plain text, so only a tunnel crosses the internet."""
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return False
    return not (parsed.is_global or parsed.is_link_local or parsed.is_unspecified or parsed.is_multicast)


async def _relay(far: socket.socket, stream: Stream, connection: ReplicaConnection) -> None:
    loop = asyncio.get_running_loop()

    async def receive() -> None:
        try:
            while data := await stream.read():
                await loop.sock_sendall(far, data)
        except (OSError, SkyhopError) as error:
            connection.is_broken, connection.never_connected = True, isinstance(error, NeverConnected)
        with suppress(OSError):
            far.shutdown(socket.SHUT_WR)

    receiving = asyncio.create_task(receive())
    try:
        with suppress(OSError):
            while data := await loop.sock_recv(far, _READ_BYTES):
                with suppress(SkyhopError):  # what can still be read says how it ended
                    await stream.write(data)
    finally:
        await cancel_and_wait([receiving])
        far.close()
        await stream.close()
