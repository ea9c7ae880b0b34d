"""A connection to a replica. What it reads goes to the client at once."""

from __future__ import annotations

import asyncio
import os
import socket
import time
from contextlib import suppress
from typing import TYPE_CHECKING

import httptools

from skyhop.balancer import http1
from skyhop.balancer.dialer import ReplicaConnection
from skyhop.balancer.http1 import Head
from skyhop.net.keepalive import enable_keepalive, is_unanswered

if TYPE_CHECKING:
    from skyhop.balancer.proxy import ProxiedRequest
    from skyhop.balancer.router import Endpoint

_KEEPALIVE_S = 5
_SILENCE_S = 20


class Upstream(ReplicaConnection):
    transport: asyncio.Transport

    def __init__(self, replica: Endpoint) -> None:
        self.exchange: ProxiedRequest | None = None
        self.is_congested = self.is_tunnel = False
        self._replica = replica
        self._parser = httptools.HttpResponseParser(self)
        self._head: Head | None = None
        self._head_bytes = 0
        self._output: list[bytes] = []  # of one read, so that a small response is one write
        self._is_paused = self._is_done = self._is_reusable = False
        self._rechunks = self._ends_at_close = self._keeps_client = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.transport = transport
        if (
            raw := transport.get_extra_info("socket")
        ).family != socket.AF_UNIX:  # a forward has its own pings
            with suppress(OSError):  # it has closed already
                enable_keepalive(raw, idle_s=_KEEPALIVE_S, interval_s=_KEEPALIVE_S, count=5)

    def eof_received(self) -> None:
        self._end(is_clean=True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end(is_clean=False)
        del self._parser  # a cycle

    def pause_writing(self) -> None:
        self.is_congested = True

    def resume_writing(self) -> None:
        self.is_congested = False
        if self.exchange:
            self.exchange.active_at = time.monotonic()
            self.exchange.client.regulate()

    def is_usable(self) -> bool:
        """Asks the kernel, which knows of a close before the loop does. Stray bytes spoil it too."""
        try:
            if not self.transport.is_closing():
                os.read(self.transport.get_extra_info("socket").fileno(), 1)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def is_silent(self) -> bool:
        return is_unanswered(self.transport.get_extra_info("socket"), _SILENCE_S)

    def pause(self, is_paused: bool) -> None:
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            (self.transport.pause_reading if is_paused else self.transport.resume_reading)()

    def data_received(self, data: bytes) -> None:
        if (exchange := self.exchange) is None:
            self.transport.abort()
            return
        exchange.active_at = time.monotonic()
        if self.is_tunnel:
            exchange.client.transport.write(data)
            return
        is_valid = self._parse(data)
        if self._output:
            exchange.client.transport.write(b"".join(self._output))
            self._output.clear()
        if self._is_done:
            self._finish(exchange, may_reuse=is_valid)
        elif not is_valid:
            exchange.fail(502, "The replica's response is not valid HTTP/1.1.")
        elif self.is_tunnel:
            exchange.advance()

    def on_message_begin(self) -> None:
        if self._is_done:
            raise ValueError("a second response to one request")
        self._head = Head()

    def on_status(self, piece: bytes) -> None:
        assert self._head is not None
        self._head.start += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._head is not None:  # or it is a trailer
            self._head.add(name, value)

    def on_headers_complete(self) -> None:
        head, exchange, self._head, self._head_bytes = self._head, self.exchange, None, 0
        assert head is not None and exchange is not None
        status = self._parser.get_status_code()
        if status == 101 and exchange.is_tunnel:
            self.is_tunnel, framing = True, http1.UPGRADE
        elif status == 101 or head.word(b"transfer-encoding") not in (b"", b"chunked"):
            raise ValueError("a framing that was not asked for")
        elif status < 200:
            return
        else:
            framing = self._frame(head, exchange, status)
        exchange.answer(status)
        self._output.append(b"HTTP/1.1 %d %b\r\n%b%b\r\n" % (status, head.start, head.passed(), framing))

    def on_body(self, data: bytes) -> None:
        if self._is_done:
            raise ValueError("a body where none may be")
        self._head_bytes = 0
        self._output.append(http1.chunk(data) if self._rechunks else data)

    def on_message_complete(self) -> None:
        if self._parser.get_status_code() >= 200:
            self._is_done = True
            if self._rechunks:
                self._output.append(http1.LAST_CHUNK)

    def _frame(self, head: Head, exchange: ProxiedRequest, status: int) -> bytes:
        """Settles how each side will know the body's end, and gives the headers that tell the client."""
        self._is_done = exchange.is_head or status in (204, 304)
        is_sized = self._is_done or b"content-length" in head.noted
        self._ends_at_close = not is_sized and b"transfer-encoding" not in head.noted
        self._rechunks = not is_sized and exchange.is_modern
        self._is_reusable = self._parser.should_keep_alive()
        self._keeps_client = exchange.may_keep and (is_sized or self._rechunks)
        keep = b"" if exchange.is_modern else b"Connection: keep-alive\r\n"
        return http1.CHUNKED * self._rechunks + (keep if self._keeps_client else http1.CLOSE)

    def _parse(self, data: bytes) -> bool:
        if self._head_bytes > http1.MAX_HEAD_BYTES:
            return False
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as stop:
            self._output.append(data[stop.args[0] :])
            return self.is_tunnel
        except httptools.HttpParserError:
            return False
        return True

    def _finish(self, exchange: ProxiedRequest, *, may_reuse: bool) -> None:
        if may_reuse and self._is_reusable and exchange.is_whole and not self.is_congested:
            self.exchange = exchange.upstream = None
            self._is_done = self._ends_at_close = False
            if exchange.is_head:  # the parser still waits for the body
                self._parser = httptools.HttpResponseParser(self)
            self.pause(False)
            self._replica.idle[self] = exchange.active_at
        exchange.finish(keep=self._keeps_client and exchange.is_whole)

    def _end(self, *, is_clean: bool) -> None:
        self._replica.idle.pop(self, None)
        if (exchange := self.exchange) is None:
            return
        if self.is_tunnel:
            exchange.finish(keep=False)
        elif self._ends_at_close and is_clean and not self.is_broken:
            exchange.client.transport.write(http1.LAST_CHUNK * self._rechunks)
            self._finish(exchange, may_reuse=False)
        else:
            exchange.broke(never_connected=self.never_connected)
