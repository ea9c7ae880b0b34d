"""Carries calls, and services' ports, from a replica that follows to the one that leads.

What travels is the call's ASGI messages, so uploads, streams and websockets all go the same way, and the
leader sees the caller just as the follower did. Each end first proves that it has read the lease.

Both ends ping, and take a silent connection for broken. A replica before 0.3 does not, so the follower
offers that in the call's scope, and the leader accepts with its first ping.
"""

from __future__ import annotations

import asyncio
import hmac
import logging
import os
import re
import socket
from contextlib import closing, suppress
from functools import partial

import msgspec
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from skyhop.common.tasks import TaskSet, cancel_and_wait
from skyhop.control.services import balancer_link
from skyhop.server.accepting import Acceptor, Slot
from skyhop.spec.errors import InvalidSkyPilotConfigError
from skyhop.store.lease import Term
from skyhop.wire.home import Home
from skyhop.wire.liveness import HEARTBEAT_S, SILENCE_S

BROKEN = (OSError, EOFError)
PORTS_VARIABLE = "SKYHOP_REPLICA_PORTS"

_log = logging.getLogger(__name__)
_HANDSHAKE_TIMEOUT_S = 2
_NONCE_BYTES = 32  # as long as a proof
_MAX_PORTS = 1000
_CONNECT_LIMIT_S = 2
_PORTS_SHARE = 1 / 8  # of the open-file limit, for all the ports together; each connection takes two files
_END = "skyhop.end"
_PING = "skyhop.ping"
_SCOPE_KEYS = (
    *("type", "asgi", "http_version", "method", "scheme", "path", "raw_path", "query_string", "root_path"),
    *("headers", "client", "server", "subprotocols", "extensions"),
)


class RelayConnection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._pinging: asyncio.TimerHandle | None = None
        self.is_trusted = False
        # asyncio leaves this out for what `socket.create_server` accepts, and each reply would wait 40 ms.
        with suppress(OSError):
            writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def handshake(self, secret: str, own: bytes, other: bytes) -> None:
        async with asyncio.timeout(_HANDSHAKE_TIMEOUT_S if own == b"follower" else 5 * _HANDSHAKE_TIMEOUT_S):
            self._writer.write(asked := os.urandom(_NONCE_BYTES))
            given = await self._reader.readexactly(_NONCE_BYTES)
            self._writer.write(hmac.digest(secret.encode(), own + given, "sha256"))
            proof = await self._reader.readexactly(_NONCE_BYTES)
        if not hmac.compare_digest(proof, hmac.digest(secret.encode(), other + asked, "sha256")):
            raise ConnectionRefusedError("what answers there is not the leader")
        self.is_trusted = True

    def start_pinging(self) -> None:
        """Pings from now on, and expects the other end to."""
        if not self._writer.is_closing():
            if not self._writer.transport.get_write_buffer_size():
                self._write({"type": _PING})
            self._pinging = asyncio.get_running_loop().call_later(HEARTBEAT_S, self.start_pinging)

    async def send(self, message: Message) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        self._write(message)
        await self._writer.drain()

    def _write(self, message: Message) -> None:
        encoded = msgspec.msgpack.encode(message)
        self._writer.write(len(encoded).to_bytes(4) + encoded)

    async def receive(self) -> Message:
        while True:
            size = int.from_bytes(await self._read(4))
            message: Message = msgspec.msgpack.decode(await self._read(size))
            if message["type"] != _PING:
                return message
            if self._pinging is None:
                self.start_pinging()

    async def _read(self, size: int) -> bytes:
        pieces = []
        while size:
            try:
                async with asyncio.timeout(SILENCE_S if self._pinging else None):
                    piece = await self._reader.read(size)
            except TimeoutError:
                self.close()  # which also ends a send that is stuck
                raise
            if not piece:
                raise EOFError
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)

    def close(self) -> None:
        if self._pinging:
            self._pinging.cancel()
        self._writer.transport.abort()


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


async def connect(term: Term) -> RelayConnection:
    """Connects to the leader. If that fails, the call is still unread and can go to another leader."""
    async with asyncio.timeout(_HANDSHAKE_TIMEOUT_S):
        link = RelayConnection(*await asyncio.open_connection(*split_address(term.address)))
    try:
        await link.handshake(term.secret, b"follower", b"leader")
    except BaseException:
        link.close()
        raise
    return link


async def forward(link: RelayConnection, scope: Scope, receive: Receive, send: Send) -> None:
    """Passes a call to the leader, and its reply back. Raises one of `BROKEN` if the leader goes first."""

    async def to_leader() -> None:
        with suppress(*BROKEN):
            while True:
                await link.send(message := await receive())
                if message["type"].endswith(".disconnect"):
                    # The leader ends the call now, unless the connection went silent before its first ping.
                    await asyncio.sleep(SILENCE_S)
                    return link.close()

    await link.send({_PING: True, **{key: scope[key] for key in _SCOPE_KEYS if key in scope}})
    async with TaskSet() as tasks:
        tasks.spawn(to_leader())
        while (message := await link.receive())["type"] != _END:
            await send(message)


async def serve(app: ASGIApp, term: Term, link: RelayConnection) -> None:
    """Runs, on the leader, the call that a follower relays."""
    try:
        await link.handshake(term.secret, b"leader", b"follower")
        scope = await asyncio.wait_for(link.receive(), SILENCE_S)
        if scope.pop(_PING, False):
            link.start_pinging()
        scope["headers"] = [tuple(header) for header in scope["headers"]]
        for end in ("client", "server"):
            scope[end] = tuple(scope[end]) if scope.get(end) else None
        await _call(app, scope, link)
    except BROKEN:
        pass
    finally:
        link.close()


async def _call(app: ASGIApp, scope: Scope, link: RelayConnection) -> None:
    # Through a queue, because applications cancel a `receive`, which must not tear a message.
    inbox: asyncio.Queue[Message] = asyncio.Queue(1)
    gone: Message = {"type": f"{scope['type']}.disconnect", "code": 1006}

    async def from_follower() -> None:
        with suppress(*BROKEN):
            while (message := await link.receive())["type"] != gone["type"]:
                await inbox.put(message)
            gone.update(message)
        while True:
            await inbox.put(gone)

    async def send(message: Message) -> None:
        try:
            await link.send(message)
        except BROKEN:
            if scope["type"] == "websocket":
                raise
            await asyncio.sleep(0)  # as with any client that has left, the application learns by `receive`

    async with TaskSet() as tasks:
        tasks.spawn(from_follower())
        try:
            await app(scope, inbox.get, send)
        except Exception:
            _log.exception("A relayed call to %s failed", scope["path"])
        await link.send({"type": _END})
        # Closing with an upload still unread could take the reply with it.
        while await inbox.get() is not gone:
            pass


class PortForwarder:
    """Passes on the ports of services' load balancers, which run beside the leader."""

    def __init__(self, home: Home, connections: TaskSet) -> None:
        self._connections = connections
        self._balancers = home.run / "services"
        self._port_range = _port_range(os.environ.get(PORTS_VARIABLE, "").strip())
        self._listeners: dict[int, asyncio.Task[None]] = {}
        self._slots: set[Slot] = set()
        self._leader = ""

    async def forward_to(self, host: str) -> None:
        """Forwards the ports to `host`. One that is taken is tried again at the next call."""
        if not self._leader:  # those of an earlier term here would go on with old routes
            await balancer_link.stop_all(self._balancers)
        self._leader = host
        listen = os.environ.get("SKYHOP_SERVE_LISTEN") or "127.0.0.1"
        family = socket.AF_INET6 if ":" in listen else socket.AF_INET
        for port in self._port_range:
            if port not in self._listeners:
                with suppress(OSError):
                    listener = socket.create_server((listen, port), family=family, backlog=1024)
                    serve = partial(self._forward, port)
                    acceptor = Acceptor(listener, serve, self._connections, _PORTS_SHARE, slots=self._slots)
                    self._listeners[port] = asyncio.create_task(acceptor.run())

    async def aclose(self) -> None:
        await cancel_and_wait(self._listeners.values())

    async def _forward(self, port: int, connection: socket.socket, slot: Slot) -> None:
        reader, writer = await asyncio.open_connection(sock=connection)
        slot.drop = writer.transport.abort
        with closing(writer), suppress(OSError, asyncio.CancelledError):
            if writer.get_extra_info("sockname")[0] == self._leader:  # one host: it would come back here
                return
            if not (first := await reader.read(1 << 16)):
                return
            slot.stall = lambda: None  # from here on, the balancer times it out
            async with asyncio.timeout(_CONNECT_LIMIT_S):
                replies, onward = await asyncio.open_connection(self._leader, port)
            with closing(onward):
                onward.write(first)
                async with TaskSet() as tasks:
                    tasks.spawn(_copy(reader, onward))
                    await _copy(replies, writer)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
        writer.write_eof()
    except OSError:
        writer.close()


def _port_range(text: str) -> range:
    if not text:
        return range(0)
    found = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text)
    numbers = range(int(found[1]), int(found[2]) + 1) if found else range(0)
    if not 0 < len(numbers) <= _MAX_PORTS or numbers[0] < 1 or numbers[-1] > 65535:
        raise InvalidSkyPilotConfigError(
            f"{PORTS_VARIABLE} is {text!r}. Give up to {_MAX_PORTS} ports, as 30001-30020."
        )
    return numbers
