"""uvicorn's protocols, extended to tell when a client keeps the server waiting, and to refuse when busy.

uvicorn itself times out only a connection that is idle after a reply.
"""

from __future__ import annotations

import asyncio
import time
from functools import partial
from typing import Any

from starlette.responses import PlainTextResponse
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.wsproto_impl import WSProtocol

from skyhop.common.log_limit import warn_once
from skyhop.server.accepting import Slot, Stall
from skyhop.wire.liveness import ASK_PATH

KEEP_ALIVE_S = 60
# In a websocket's `extensions`: an empty message arrives whenever the client shows a sign of life.
SIGNS_OF_LIFE = "skyhop.signs_of_life"

_REQUEST_S = 20  # for a request's head, and for each further piece of its body
_UNREAD_S = 60  # for a client to take more of a reply
_ALWAYS_ANSWERED = (ASK_PATH, "/api/v1/live", "/api/v1/ready")
# Of the cap. Logs and tunnels may last for days, so they leave room for the call that would end them.
# What is left above that is for telling callers that the server is busy.
_SHARE_FOR_LASTING = 7 / 8
_SHARE_FOR_CALLS = 15 / 16


class Http(HttpToolsProtocol):
    def __init__(self, slot: Slot, closed: asyncio.Event, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._slot, self._closed = slot, closed
        self._heard_at = self._drained_at = time.monotonic()
        self._unsent = 0
        self._serve, self.app = self.app, self._serve_unless_busy
        self.ws_protocol_class = partial(_Websocket, slot, closed)  # type: ignore[assignment]

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._slot.stall, self._slot.drop = self._stall, transport.abort

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._closed.set()

    def on_headers_complete(self) -> None:
        self._heard_at = time.monotonic()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._heard_at = time.monotonic()
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._heard_at = time.monotonic()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._unsent = 0
        super().resume_writing()

    def _stall(self) -> Stall | None:
        now, before, self._unsent = time.monotonic(), self._unsent, self.transport.get_write_buffer_size()
        if self._unsent:
            if not before or self._unsent < before:
                self._drained_at = now
            return Stall(self._drained_at, _UNREAD_S)
        if self.cycle is None:
            return Stall(self._heard_at, _REQUEST_S)
        if self.cycle.response_complete:
            return Stall(self._heard_at, KEEP_ALIVE_S)
        if self.cycle.more_body and not self.flow.read_paused and not self.cycle.waiting_for_100_continue:
            return Stall(self._heard_at, _REQUEST_S)
        self._heard_at = now  # the client is waiting for the server
        return None

    async def _serve_unless_busy(self, scope: Any, receive: Any, send: Any) -> None:
        await (_busy(self._slot, scope) or self._serve)(scope, receive, send)


class _Websocket(WSProtocol):
    def __init__(self, slot: Slot, closed: asyncio.Event, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._slot, self._closed = slot, closed
        self._told_at = time.monotonic()
        self._serve, self.app = self.app, self._serve_unless_busy
        slot.stall = self._stall

    def _stall(self) -> Stall | None:
        """Only once it is closing. Until then its client may be suspended, and a tunnel cannot be resumed."""
        return Stall(self._told_at, _UNREAD_S) if self.transport.is_closing() else None

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._closed.set()

    def handle_pong(self, event: object) -> None:
        """Ignored. uvicorn would take the round trip off its interval, and flood a slow link with pings."""

    def data_received(self, data: bytes) -> None:
        """An application never sees the answers to pings, nor a message that is still arriving."""
        if self.handshake_complete and self.queue.empty() and time.monotonic() - self._told_at > 1:
            self._told_at = time.monotonic()
            self.queue.put_nowait({"type": "websocket.receive", "bytes": b""})
        super().data_received(data)

    async def _serve_unless_busy(self, scope: Any, receive: Any, send: Any) -> None:
        scope["extensions"][SIGNS_OF_LIFE] = {}
        await (_busy(self._slot, scope) or self._serve)(scope, receive, send)


def _busy(slot: Slot, scope: Any) -> PlainTextResponse | None:
    is_lasting = scope["type"] == "websocket" or "logs" in scope["path"].split("/")
    share = _SHARE_FOR_LASTING if is_lasting else _SHARE_FOR_CALLS
    if scope["path"].endswith(_ALWAYS_ANSWERED) or not slot.acceptor.is_busy(share):
        return None
    said = f"The server is at its limit of {slot.acceptor.cap} connections. A higher `ulimit -n` raises it."
    warn_once(said)
    return PlainTextResponse(f"{said}\n", 503, {"Retry-After": "1", "Connection": "close"})
