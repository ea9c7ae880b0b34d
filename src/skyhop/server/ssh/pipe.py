"""The server's end of a tunnel. `wire/tunnels.py` describes the messages."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec
from fastapi import WebSocket, WebSocketDisconnect

from skyhop.server.protocols import SIGNS_OF_LIFE
from skyhop.spec.errors import InvalidTaskError
from skyhop.wire.liveness import SILENCE_S
from skyhop.wire.tunnels import CHUNK_BYTES, WINDOW_BYTES, Control, Kind, Purpose, message

_MAX_CONTROLS = 256
_NOTHING = (0xFF, b"")  # of no kind
_OPEN_S = 60
_ABANDONED_S = 24 * 3600


class Gone(Exception):
    """The client has hung up."""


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
