"""The server's end of a tunnel to a node: a shell, a port, or a whole SSH connection.

`wire/tunnels.py` describes the messages.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib import import_module

import msgspec
from fastapi import WebSocket, WebSocketDisconnect

from skyhop.control.api import clusters
from skyhop.server.calls import ServerCall
from skyhop.server.protocols import SIGNS_OF_LIFE
from skyhop.server.ssh.relay import first, splice
from skyhop.server.ssh.visit import SshTarget, Visit
from skyhop.spec.errors import InvalidTaskError, SkyhopError
from skyhop.spec.exhaustion import exhausted_resource, server_exhausted_message
from skyhop.wire.liveness import SILENCE_S
from skyhop.wire.requests import Failure
from skyhop.wire.tunnels import CHUNK_BYTES, WINDOW_BYTES, Control, Hold, Kind, Port, Purpose, Shell, message

_MAX_CONTROLS = 256
_NOTHING = (0xFF, b"")  # of no kind
_OPEN_S = 60
_ABANDONED_S = 24 * 3600


class Gone(Exception):
    """The client has hung up."""


async def serve(socket: WebSocket, name: str, node: int = 0) -> None:
    ctx = ServerCall.of(socket)
    await clusters.authorize_tunnel(ctx, name)  # before accepting too, so that a refusal is audited as one
    await socket.accept()
    pipe = Pipe(socket)
    with suppress(Gone):
        try:
            purpose = await pipe.purpose()
            provider, plan, state = await clusters.find_running_node(ctx, name, node)
            found = SshTarget(provider, plan, node, state)
            await pipe.send(Kind.DONE, await first(_serve_purpose(pipe, found, purpose), pipe.listen()))
        except SkyhopError as error:
            await pipe.send(Kind.FAILED, Failure.of(error))
        except OSError as error:
            if not (resource := exhausted_resource(error)):
                raise
            await pipe.send(
                Kind.FAILED, Failure("ApiServerConnectionError", server_exhausted_message(resource))
            )
        # The client hangs up first. Closing on what it is still sending would reset what it has yet to read.
        with suppress(TimeoutError, SkyhopError):
            await asyncio.wait_for(pipe.listen(), 30)


async def _serve_purpose(pipe: Pipe, node: SshTarget, purpose: Purpose) -> int:
    if isinstance(purpose, Port):
        stream = await node.forward(purpose.port)
        try:
            await pipe.send(Kind.READY)
            await first(splice(pipe, stream), pipe.watch(_ignore))
        finally:
            await stream.close()
        return 0
    async with Visit.open(node) as visit:
        await pipe.send(Kind.READY)
        return await first(_serve_on_node(pipe, visit, purpose), pipe.watch(visit.hold))


async def _ignore(_: bool) -> None:
    """A forwarded connection does not hold off autostop by itself."""


async def _serve_on_node(pipe: Pipe, visit: Visit, purpose: Purpose) -> int:
    if isinstance(purpose, Shell):
        return await visit.run(purpose, pipe)
    if isinstance(purpose, Hold):
        await visit.lost()
    else:
        # Large and slow to import, so only on first use, and off the loop.
        bridge = await asyncio.to_thread(import_module, "skyhop.server.ssh.bridge")
        await first(bridge.serve(pipe, visit), visit.lost())
    return 0


class Pipe:
    def __init__(self, socket: WebSocket) -> None:
        self.controls: asyncio.Queue[Control] = asyncio.Queue(_MAX_CONTROLS)
        self._socket = socket
        self._input: asyncio.Queue[bytes] = asyncio.Queue()
        self._input_ended = False
        self._owed = 0  # bytes received, for which no credit has gone back
        self._taken = 0  # those of them that have been read
        self._credit = WINDOW_BYTES
        self._credited = asyncio.Event()
        self._heard = asyncio.Event()

    async def purpose(self) -> Purpose:
        try:
            async with asyncio.timeout(_OPEN_S):
                while (first := await self._receive()) == _NOTHING:
                    pass
        except TimeoutError:
            raise Gone from None
        kind, body = first
        try:
            purpose: Purpose = msgspec.json.decode(body if kind == Kind.OPEN else b"", type=Purpose)
        except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
            raise InvalidTaskError(f"The tunnel's first message is not valid: {error}.") from None
        return purpose

    async def listen(self) -> int:
        """Takes in messages until it raises `Gone`."""
        while True:
            kind, body = await self._receive()
            try:
                self._take(kind, body)
            except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
                raise InvalidTaskError(f"A message of the tunnel is not valid: {error}.") from None

    async def watch(self, on_presence: Callable[[bool], Awaitable[None]]) -> int:
        """Tells when the client falls silent, and when it is back. Raises `Gone` once it is long silent.

        A silent client may only be suspended, so its tunnel stays. On the socket, it can be nothing else.
        """
        scope = self._socket.scope
        if SIGNS_OF_LIFE not in scope.get("extensions", ()) or not scope.get("client"):
            return await asyncio.Future[int]()
        while True:
            while await self._hears_within(SILENCE_S):
                pass
            await on_presence(False)
            if not await self._hears_within(_ABANDONED_S):
                raise Gone
            await on_presence(True)

    async def _hears_within(self, limit_s: float) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._heard.wait(), limit_s)
        was_heard = self._heard.is_set()
        self._heard.clear()
        if was_heard:
            await asyncio.sleep(1)  # not a new timer for each message
        return was_heard

    def _take(self, kind: int, body: bytes) -> None:
        if kind == Kind.DATA and body:
            self._owed += len(body)
            if self._owed > WINDOW_BYTES:
                raise InvalidTaskError("The client sent more than the tunnel's window allows.")
            self._input.put_nowait(body)
        elif kind == Kind.EOF and not self._input_ended:
            self._input_ended = True
            self._input.put_nowait(b"")
        elif kind == Kind.CREDIT:
            self._credit += msgspec.json.decode(body, type=int)
            self._credited.set()
        elif kind == Kind.CONTROL:
            with suppress(asyncio.QueueFull):
                self.controls.put_nowait(msgspec.json.decode(body, type=Control))

    async def read(self) -> bytes:
        if self._input_ended and self._input.empty():
            return b""
        data = await self._input.get()
        self._taken += len(data)
        if self._taken >= WINDOW_BYTES // 4:
            taken, self._taken = self._taken, 0
            self._owed -= taken
            await self.send(Kind.CREDIT, taken)
        return data

    async def write(self, data: bytes) -> None:
        await self._write(Kind.DATA, data)

    async def write_stderr(self, data: bytes) -> None:
        await self._write(Kind.STDERR, data)

    async def write_eof(self) -> None:
        await self.send(Kind.EOF)

    async def send(self, kind: Kind, value: object = b"") -> None:
        try:
            await self._socket.send_bytes(message(kind, value))
        except (WebSocketDisconnect, RuntimeError, OSError):
            raise Gone from None

    async def _write(self, kind: Kind, data: bytes) -> None:
        for start in range(0, len(data), CHUNK_BYTES):
            chunk = data[start : start + CHUNK_BYTES]
            while self._credit < len(chunk):
                self._credited.clear()
                await self._credited.wait()
            self._credit -= len(chunk)
            await self.send(kind, chunk)

    async def _receive(self) -> tuple[int, bytes]:
        event = await self._socket.receive()
        if event["type"] != "websocket.receive":
            raise Gone
        self._heard.set()
        data = event.get("bytes")
        return (data[0], data[1:]) if data else _NOTHING
