"""Connecting to a replica: at its own address once that is proved to be it, else by the provider's forward.

A private address means one host on the cluster's network and another on a laptop's, and a pod's is soon
given to the next pod. So no request goes to an address until the node itself has shown a connection from
this process in its table. The shell that showed it stays open, and the proof ends with the node.
"""

from __future__ import annotations

import asyncio
import ipaddress
import logging
import re
import socket
from collections.abc import Callable, Collection
from contextlib import AsyncExitStack, ExitStack, suppress
from typing import TypeVar

from skyhop.balancer.messages import ReplicaOrder
from skyhop.node.channel import Channel, Stream
from skyhop.providers.base import NeverConnected
from skyhop.providers.registry import Providers
from skyhop.spec.errors import SkyhopError, Unreachable
from skyhop.spec.exhaustion import as_exhausted, raise_if_exhausted

_log = logging.getLogger(__name__)

_CONNECT_S = 2  # long enough for one lost SYN
_FORWARD_S = 30
_PROOF_S = 30
_RETRY_PROOF_S = 30
_READ_BYTES = 64 << 10
_MAX_TABLE_BYTES = 32 << 20
_LOOPBACK_6 = b"0" * 24 + b"01000000"
_END = b"skyhop-end"
# Once for each line on stdin, since a shell may take longer to open than a replica keeps a silent connection.
_WITNESS = f"while read -r _; do cat /proc/net/tcp /proc/net/tcp6 2>/dev/null; echo {_END.decode()}; done"


class ReplicaConnection(asyncio.Protocol):
    # Set before the end of a forward, which a socket pair can only pass on as a clean one.
    is_broken = False
    never_connected = False


W = TypeVar("W", bound=ReplicaConnection)


class Dialer:
    def __init__(self, providers: Providers, target: ReplicaOrder, on_lost: Callable[[], None]) -> None:
        self.is_direct = False
        self._providers, self._target, self._on_lost = providers, target, on_lost
        self._prover: asyncio.Task[None] | None = None
        self._prove_at = 0.0
        self._relays: set[asyncio.Task[None]] = set()

    async def connect(self, make: Callable[[], W]) -> W:
        """Raises `OSError` or `SkyhopError`, and then nothing has been sent."""
        loop, target = asyncio.get_running_loop(), self._target
        if self.is_direct:
            try:
                async with asyncio.timeout(_CONNECT_S):
                    return (await loop.create_connection(make, target.address, target.port))[1]
            except OSError as error:
                if not as_exhausted(error):
                    self._doubt()
                raise
        async with asyncio.timeout(_FORWARD_S):
            stream = await self._providers[target.plan.choice.offer.provider].forward(
                target.plan, 0, target.port
            )
        async with AsyncExitStack() as undo:
            undo.push_async_callback(stream.close)
            # A socket pair, so that the proxy has one kind of connection, with the same back-pressure.
            near, far = map(undo.enter_context, socket.socketpair())
            far.setblocking(False)
            _, wire = await loop.create_connection(make, sock=near)
            undo.pop_all()
        relay = asyncio.create_task(_relay(far, stream, wire))
        self._relays.add(relay)
        relay.add_done_callback(self._relays.discard)
        return wire

    def seek_direct(self) -> None:
        """For when the replica is known to listen."""
        now = asyncio.get_running_loop().time()
        if (self._prover is None or self._prover.done()) and now >= self._prove_at:
            self._prove_at = now + _RETRY_PROOF_S
            self._prover = asyncio.create_task(self._prove())

    def close(self) -> None:
        for task in filter(None, (self._prover, *self._relays)):
            task.cancel()

    def _doubt(self) -> None:
        self.is_direct, self._prove_at = False, 0
        if self._prover:
            self._prover.cancel()

    async def _prove(self) -> None:
        target = self._target
        if not is_private(target.address):
            return
        provider = self._providers[target.plan.choice.offer.provider]
        # A back end that cannot be reached takes nothing back: the replica may well be serving.
        with suppress(OSError, SkyhopError):
            witness = await provider.exec(target.plan, 0, ["sh", "-c", _WITNESS])
            try:
                self.is_direct = await self._is_seen_by(witness)
                if not self.is_direct:
                    self._prove_at += 10 * _RETRY_PROOF_S
                    return
                _log.info("Replica %d is reached directly, at %s", target.number, target.address)
                while await witness.read():
                    pass
                await witness.wait()
                self.is_direct, self._prove_at = False, 0
                self._on_lost()
            finally:
                await witness.close()

    async def _is_seen_by(self, witness: Channel) -> bool:
        loop, target = asyncio.get_running_loop(), self._target
        before = await _table(witness)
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
            return has_arrived(before, await _table(witness), target.port, ports)


async def _table(witness: Channel) -> bytes:
    table = bytearray()
    async with asyncio.timeout(_PROOF_S):
        await witness.write(b"\n")
        while _END not in table[-32:] and (data := await witness.read()):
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
    """On more than its loopback. If not, its address is not even tried."""
    found = re.findall(rb" ([0-9A-F]+):%04X [0-9A-F]+:0000 0A " % port, table)
    return any(not (address.endswith(b"7F") or address == _LOOPBACK_6) for address in found)


def is_private(address: str) -> bool:
    """Requests are plain text, so they do not cross the internet except in the provider's tunnel."""
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return False
    return not (parsed.is_global or parsed.is_link_local or parsed.is_unspecified or parsed.is_multicast)


async def _relay(far: socket.socket, stream: Stream, wire: ReplicaConnection) -> None:
    loop = asyncio.get_running_loop()

    async def send() -> None:
        with suppress(OSError):
            while data := await loop.sock_recv(far, _READ_BYTES):
                with suppress(SkyhopError):  # what can still be read says how it ended
                    await stream.write(data)

    async def receive() -> None:
        try:
            while data := await stream.read():
                await loop.sock_sendall(far, data)
        except (OSError, SkyhopError) as error:
            wire.is_broken, wire.never_connected = True, isinstance(error, NeverConnected)
        with suppress(OSError):
            far.shutdown(socket.SHUT_WR)

    receiving = asyncio.create_task(receive())
    try:
        await send()
    finally:
        receiving.cancel()
        await asyncio.wait([receiving])
        far.close()
        await stream.close()
