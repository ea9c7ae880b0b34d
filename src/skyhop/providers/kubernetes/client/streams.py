"""Exec and port-forward over Kubernetes' websocket protocol, whose frames start with a channel number."""

from __future__ import annotations

import asyncio
import re
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from socket import SHUT_RDWR
from typing import Any

import aiohttp
import msgspec

from skyhop.common.tasks import cancel_and_wait
from skyhop.net.http import ConnectionPool
from skyhop.providers.base import NeverConnected
from skyhop.providers.error_text import extract_cause
from skyhop.providers.kubernetes.client import kinds
from skyhop.providers.kubernetes.client.api import KubeApi
from skyhop.providers.kubernetes.client.objects import dig
from skyhop.spec.errors import Unreachable

_V5, _V4 = "v5.channel.k8s.io", "v4.channel.k8s.io"
_STDIN, _STDOUT, _STDERR, _STATUS, _RESIZE, _CLOSE = 0, 1, 2, 3, 4, 255
_FRAME_BYTES = 2**16
_BUFFER_BYTES = 2**18
_PING_S = 6  # which also keeps proxies from cutting it as idle
_PINGS_MISSED = 3
_PIPE_CAPACITY_BYTES = 32 << 10  # less input than this fits in any pipe, so it cannot hold up a ping
_BROKEN = (aiohttp.ClientError, OSError)
# What container runtimes say when they could not even dial the port.
_NOT_DIALLED = (b"connection refused", b"failed to connect to", b"is not running", b"failed to find sandbox")
_NODE_IS_DOWN = re.compile(r"error dialing backend|dial tcp \S+:10250|No agent available")
_ENDS = (aiohttp.WSMsgType.CLOSE, aiohttp.WSMsgType.CLOSING, aiohttp.WSMsgType.CLOSED)


class _ByteBuffer:
    """Bytes on their way to a reader. `put` waits while it is full."""

    def __init__(self) -> None:
        self._chunks: deque[bytes] = deque()
        self._size = 0
        self._has_ended = False
        self._readable, self._writable = asyncio.Event(), asyncio.Event()

    async def put(self, data: bytes) -> None:
        self._chunks.append(data)
        self._size += len(data)
        self._readable.set()
        if self._size >= _BUFFER_BYTES:
            self._writable.clear()
            await self._writable.wait()

    def end(self) -> None:
        self._has_ended = True
        self._readable.set()

    async def take(self) -> bytes:
        while not self._size and not self._has_ended:
            self._readable.clear()
            await self._readable.wait()
        data = b"".join(self._chunks)
        self._chunks.clear()
        self._size = 0
        self._writable.set()
        return data


class _WebsocketStream(ABC):
    """What exec and port-forward share: a reader, pings, and writing to channel 0."""

    def __init__(self, socket: Any, pod: str, pool: ConnectionPool) -> None:
        self._socket, self._pod, self._pool = socket, pod, pool
        self._received_at = time.monotonic()
        self._quiet_ticks = 0
        self._is_listening = True  # not while its own reader holds it up
        self._is_silent = False
        self._written = [0, 0]  # bytes between the last two pongs, and since
        self._output, self._errors = _ByteBuffer(), _ByteBuffer()
        self._failure: str | None = None
        self._got_close_frame = False
        self._sending = asyncio.Lock()
        self._pinger = asyncio.create_task(self._ping_until_silent())
        self._reader = asyncio.create_task(self._receive_all())
        self._reader.add_done_callback(self._on_reader_done)

    @abstractmethod
    async def _receive(self, channel: int, data: bytes) -> None: ...

    @abstractmethod
    def _failure_message(self) -> str | None:
        """Why the connection's end was a failure, if it was."""

    async def _receive_all(self) -> None:
        with suppress(*_BROKEN):
            while (message := await self._socket.receive()).type not in _ENDS:
                self._is_listening = False
                if message.type is aiohttp.WSMsgType.BINARY and len(message.data) > 1:
                    await self._receive(message.data[0], message.data[1:])
                elif message.type is aiohttp.WSMsgType.PING:
                    await self._socket.pong(message.data)
                elif message.type is aiohttp.WSMsgType.PONG:
                    self._written = [self._written[1], 0]
                self._is_listening, self._quiet_ticks, self._received_at = True, 0, time.monotonic()
            # Not the close code, which also says "abnormal" when our reply to a close frame was too late.
            self._got_close_frame = message.type is aiohttp.WSMsgType.CLOSE

    def _on_reader_done(self, _: object) -> None:
        self._failure = self._failure_message()
        self._pinger.cancel()
        self._output.end()
        self._errors.end()

    async def _ping_until_silent(self) -> None:
        """Pings, and ends the stream once the peer is silent.

        aiohttp's heartbeat would take back-pressure, from either end, for a dead peer.
        """
        async with asyncio.TaskGroup() as group:
            ping = None
            while self._quiet_ticks <= _PINGS_MISSED or self._may_be_backpressure():
                await asyncio.sleep(_PING_S)
                self._quiet_ticks = self._quiet_ticks + 1 if self._is_listening else 0
                if ping is None or ping.done():  # it waits if the connection takes no more
                    ping = group.create_task(self._ping())
            self._is_silent = True
            self._pool.note_silence()
            self._reader.cancel()
            with suppress(OSError, AttributeError):  # it has closed already
                self._socket.get_extra_info("socket").shutdown(SHUT_RDWR)  # which frees a blocked writer

    def _may_be_backpressure(self) -> bool:
        """Whether pings may be stuck behind input that the pod has yet to read.

        That looks just like silence, which is believed only once another connection has gone silent too.
        """
        return sum(self._written) > _PIPE_CAPACITY_BYTES and self._pool.silent_at < self._received_at

    async def _ping(self) -> None:
        with suppress(*_BROKEN):
            await self._socket.ping()

    async def _send(self, channel: int, data: bytes) -> bool:
        self._written[1] += len(data)
        try:
            await self._socket.send_bytes(bytes([channel]) + data)
        except _BROKEN:
            return False
        return not self._reader.done()

    def _lost_message(self) -> str:
        return f"The connection to pod {self._pod} {'went silent' if self._is_silent else 'broke'}."

    async def _write(self, data: bytes) -> bool:
        async with self._sending:
            for start in range(0, len(data), _FRAME_BYTES):
                if not await self._send(0, data[start : start + _FRAME_BYTES]):
                    return False
        return True

    async def read(self) -> bytes:
        return await self._take(self._output)

    async def _take(self, buffer: _ByteBuffer) -> bytes:
        data = await buffer.take()
        if not data and self._failure:
            raise Unreachable(self._failure)
        return data

    async def close(self) -> None:
        await cancel_and_wait([self._reader, self._pinger])
        with suppress(*_BROKEN):  # which covers the time-out, after which aiohttp drops the connection
            await asyncio.wait_for(self._socket.close(), 0.2)


class ExecStream(_WebsocketStream):
    _code: int | None = None
    _problem: str | None = None

    async def _receive(self, channel: int, data: bytes) -> None:
        if channel in (_STDOUT, _STDERR):
            await (self._output if channel == _STDOUT else self._errors).put(data)
        elif channel == _STATUS:
            await self._read_status(data)

    async def _read_status(self, data: bytes) -> None:
        try:
            status = msgspec.json.decode(data, type=dict)
        except (msgspec.DecodeError, UnicodeError):
            status = {"message": data.decode(errors="replace")}
        message = str(status.get("message", ""))
        if status.get("status") == "Success":
            self._code = 0
        elif (code := _exit_code(status)) is not None:
            self._code = code
        elif "exec: " in message and ("not found" in message or "no such file" in message):
            self._code = 127
            await self._errors.put(f"{message[message.rindex('exec: ') :]}\n".encode())
        else:
            self._problem = f"Cannot run a command in pod {self._pod}: {_explain(message)}."

    def _failure_message(self) -> str | None:
        return None if self._code is not None else self._problem or self._lost_message()

    async def write(self, data: bytes) -> None:
        if not await self._write(data):
            # Input for a process that has ended is dropped. Its exit code may be a moment behind.
            await asyncio.wait([self._reader], timeout=1)
            if failure := self._failure_message():
                raise Unreachable(failure)

    async def write_eof(self) -> None:
        if self._socket.protocol == _V5:
            async with self._sending:
                await self._send(_CLOSE, bytes([_STDIN]))

    async def read_stderr(self) -> bytes:
        return await self._take(self._errors)

    async def resize(self, columns: int, rows: int) -> None:
        await self._send(_RESIZE, msgspec.json.encode({"Width": columns, "Height": rows}))

    async def wait(self) -> int:
        await asyncio.wait([self._reader])
        if self._code is None:
            raise Unreachable(self._failure_message() or self._lost_message())
        return self._code


def _explain(error: str | bytes) -> str:
    cause = extract_cause(error) or "Kubernetes gave no reason"
    return f"its node does not answer ({cause.rpartition(': ')[2]})" if _NODE_IS_DOWN.search(cause) else cause


def _exit_code(status: object) -> int | None:
    causes = dig(status, "details", "causes")
    for cause in causes if isinstance(causes, list) else ():
        text = str(dig(cause, "message"))
        if dig(cause, "reason") == "ExitCode" and re.fullmatch("-?[0-9]{1,10}", text):
            return int(text)
    return None


class PortForward(_WebsocketStream):
    def __init__(self, socket: Any, pod: str, pool: ConnectionPool, port: int) -> None:
        super().__init__(socket, pod, pool)
        self._port = port
        self._prefixed_channels: set[int] = set()
        self._problem = b""

    async def _receive(self, channel: int, data: bytes) -> None:
        if channel not in self._prefixed_channels:  # each channel starts with the port's number
            self._prefixed_channels.add(channel)
            data = data[2:]
        if channel:
            self._problem = (self._problem + data)[:2000]
        elif data:
            await self._output.put(data)

    def _failure_message(self) -> str | None:
        if b"connection refused" in self._problem.lower():
            return f"Nothing listens on port {self._port} in pod {self._pod}."
        if self._problem:
            return f"Cannot reach port {self._port} in pod {self._pod}: {_explain(self._problem)}."
        is_abnormal = self._socket.close_code == aiohttp.WSCloseCode.ABNORMAL_CLOSURE
        is_lost = self._is_silent or (is_abnormal and not self._got_close_frame)
        return self._lost_message() if is_lost else None

    async def read(self) -> bytes:
        try:
            return await super().read()
        except Unreachable as error:
            if any(words in self._problem.lower() for words in _NOT_DIALLED):
                raise NeverConnected(str(error)) from None
            raise

    async def write(self, data: bytes) -> None:
        if not await self._write(data):
            raise Unreachable(self._failure_message() or self._lost_message())

    async def write_eof(self) -> None:
        """Does nothing: this protocol cannot close one direction alone."""


async def execute(
    api: KubeApi, namespace: str, pod: str, container: str, argv: Sequence[str], *, tty: bool
) -> ExecStream:
    query: dict[str, str | Sequence[str]] = {"container": container, "command": list(argv)}
    query |= dict.fromkeys(("stdin", "stdout", "tty" if tty else "stderr"), "true")
    socket = await api.websocket(f"{kinds.POD.path(namespace, pod)}/exec", query, (_V5, _V4))
    return ExecStream(socket, pod, api.pool)


async def forward(api: KubeApi, namespace: str, pod: str, port: int) -> PortForward:
    socket = await api.websocket(f"{kinds.POD.path(namespace, pod)}/portforward", {"ports": port}, (_V4,))
    return PortForward(socket, pod, api.pool, port)
