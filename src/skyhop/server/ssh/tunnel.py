"""The server's end of a tunnel to a node: a shell, a port, or a whole SSH connection.

`wire/tunnels.py` describes the messages.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib import import_module

from fastapi import WebSocket, WebSocketDisconnect

from skyhop.control.api import clusters
from skyhop.server.calls import call_context, decode_json
from skyhop.server.listeners import SIGNS_OF_LIFE
from skyhop.server.ssh.node_login import NodeLogin, SshTarget, race, splice
from skyhop.spec.errors import InvalidTaskError, SkyhopError
from skyhop.spec.exhaustion import exhausted_resource, server_exhausted_message
from skyhop.wire.liveness import SILENCE_S
from skyhop.wire.requests import Failure
from skyhop.wire.tunnels import CHUNK_BYTES, WINDOW_BYTES, Control, Hold, Kind, Port, Purpose, Shell, message

_MAX_CONTROLS = 256
_NOTHING = (0xFF, b"")  # of no kind
_OPEN_S = 60
_ABANDONED_S = 24 * 3600


class ClientGone(Exception):
    """The client has hung up."""


async def serve(socket: WebSocket, name: str, node: int = 0) -> None:
    ctx = call_context(socket)
    await clusters.authorize_tunnel(ctx, name)  # before accepting too, so that a refusal is audited as one
    await socket.accept()
    tunnel = ServerTunnel(socket)
    with suppress(ClientGone):
        try:
            purpose = await tunnel.purpose()
            provider, plan, state = await clusters.find_running_node(ctx, name, node)
            found = SshTarget(provider, plan, node, state)
            await tunnel.send(Kind.DONE, await race(_serve_purpose(tunnel, found, purpose), tunnel.listen()))
        except SkyhopError as error:
            await tunnel.send(Kind.FAILED, Failure.of(error))
        except OSError as error:
            if not (resource := exhausted_resource(error)):
                raise
            failure = Failure("ApiServerConnectionError", server_exhausted_message(resource))
            await tunnel.send(Kind.FAILED, failure)
        # The client hangs up first. Closing on what it is still sending would reset what it has yet to read.
        with suppress(TimeoutError, SkyhopError):
            await asyncio.wait_for(tunnel.listen(), 30)


async def _serve_purpose(tunnel: ServerTunnel, node: SshTarget, purpose: Purpose) -> int:
    if isinstance(purpose, Port):
        stream = await node.forward(purpose.port)
        try:
            await tunnel.send(Kind.READY)
            await race(splice(tunnel, stream), tunnel.watch(_ignore))
        finally:
            await stream.close()
        return 0
    async with NodeLogin.open(node) as login:
        await tunnel.send(Kind.READY)
        return await race(_serve_on_node(tunnel, login, purpose), tunnel.watch(login.set_hold))


async def _ignore(_: bool) -> None:
    """Does nothing: a forwarded connection does not hold off autostop by itself."""


async def _serve_on_node(tunnel: ServerTunnel, login: NodeLogin, purpose: Purpose) -> int:
    if isinstance(purpose, Shell):
        return await login.run_program(purpose, tunnel)
    if isinstance(purpose, Hold):
        await login.wait_until_lost()
    else:
        # Large and slow to import, so only on first use, and off the loop.
        bridge = await asyncio.to_thread(import_module, "skyhop.server.ssh.bridge")
        await race(bridge.serve(tunnel, login), login.wait_until_lost())
    return 0


class ServerTunnel:
    def __init__(self, socket: WebSocket) -> None:
        self.controls: asyncio.Queue[Control] = asyncio.Queue(_MAX_CONTROLS)
        self._socket = socket
        self._input: asyncio.Queue[bytes] = asyncio.Queue()
        self._input_ended = False
        self._uncredited = 0  # bytes received, for which no credit has gone back
        self._consumed = 0  # those of them that have been read
        self._credit = WINDOW_BYTES
        self._credited = asyncio.Event()
        self._received = asyncio.Event()

    async def purpose(self) -> Purpose:
        try:
            async with asyncio.timeout(_OPEN_S):
                while (received := await self._receive()) == _NOTHING:
                    pass
        except TimeoutError:
            raise ClientGone from None
        kind, body = received
        purpose: Purpose = decode_json(
            body if kind == Kind.OPEN else b"", Purpose, "The tunnel's first message"
        )
        return purpose

    async def listen(self) -> int:
        """Takes in messages until it raises `ClientGone`."""
        while True:
            self._handle_message(*await self._receive())

    async def watch(self, on_presence: Callable[[bool], Awaitable[None]]) -> int:
        """Reports when the client falls silent or is back. Raises `ClientGone` once it is long silent.

        A silent client may only be suspended, so its tunnel stays. On the socket, it can be nothing else.
        """
        scope = self._socket.scope
        if SIGNS_OF_LIFE not in scope.get("extensions", ()) or not scope.get("client"):
            return await asyncio.Future[int]()
        while True:
            while await self._receives_within(SILENCE_S):
                pass
            await on_presence(False)
            if not await self._receives_within(_ABANDONED_S):
                raise ClientGone
            await on_presence(True)

    async def _receives_within(self, limit_s: float) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._received.wait(), limit_s)
        was_received = self._received.is_set()
        self._received.clear()
        if was_received:
            await asyncio.sleep(1)  # not a new timer for each message
        return was_received

    def _handle_message(self, kind: int, body: bytes) -> None:
        if kind == Kind.DATA and body:
            self._uncredited += len(body)
            if self._uncredited > WINDOW_BYTES:
                raise InvalidTaskError("The client sent more than the tunnel's window allows.")
            self._input.put_nowait(body)
        elif kind == Kind.EOF and not self._input_ended:
            self._input_ended = True
            self._input.put_nowait(b"")
        elif kind == Kind.CREDIT:
            self._credit += decode_json(body, int, "A message of the tunnel")
            self._credited.set()
        elif kind == Kind.CONTROL:
            with suppress(asyncio.QueueFull):
                self.controls.put_nowait(decode_json(body, Control, "A message of the tunnel"))

    async def read(self) -> bytes:
        if self._input_ended and self._input.empty():
            return b""
        data = await self._input.get()
        self._consumed += len(data)
        if self._consumed >= WINDOW_BYTES // 4:
            consumed, self._consumed = self._consumed, 0
            self._uncredited -= consumed
            await self.send(Kind.CREDIT, consumed)
        return data

    async def write(self, data: bytes, kind: Kind = Kind.DATA) -> None:
        for start in range(0, len(data), CHUNK_BYTES):
            chunk = data[start : start + CHUNK_BYTES]
            while self._credit < len(chunk):
                self._credited.clear()
                await self._credited.wait()
            self._credit -= len(chunk)
            await self.send(kind, chunk)

    async def write_stderr(self, data: bytes) -> None:
        await self.write(data, Kind.STDERR)

    async def write_eof(self) -> None:
        await self.send(Kind.EOF)

    async def send(self, kind: Kind, value: object = b"") -> None:
        try:
            await self._socket.send_bytes(message(kind, value))
        except (WebSocketDisconnect, RuntimeError, OSError):
            raise ClientGone from None

    async def _receive(self) -> tuple[int, bytes]:
        event = await self._socket.receive()
        if event["type"] != "websocket.receive":
            raise ClientGone
        self._received.set()
        data = event.get("bytes")
        return (data[0], data[1:]) if data else _NOTHING
