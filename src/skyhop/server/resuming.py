"""Lets a call outlive its connection. `wire/liveness.py` describes the headers.

The application sees one call, whose body may come over several connections, and runs it once.
"""

from __future__ import annotations

import asyncio
import hashlib
import re
import time
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from skyhop.control.api.requests import REQUEST_ID
from skyhop.server.auth.gate import is_on_socket, rule_of
from skyhop.server.calls import reply
from skyhop.wire.liveness import ASK_HEADER, CALL_HEADER, END_HEADER, OFFSET_HEADER, CallState

KEPT_S = 300
_KEPT_BYTES = 4 << 20  # of all replies together
_REPLY_BYTES = 256 << 10
_OVERHEAD_BYTES = 2 << 10  # what keeping a reply costs beside its body and its headers' values
_MAX_ABANDONED = 32  # uploads that wait, each for `KEPT_S`, for their clients to come back
_LOGIN_HEADERS = ("authorization", "cookie", "x-skyhop-csrf", "x-skyhop-user")
_TRY_AGAIN = (401, 429, 503)  # the call was not run


class _CallKey(NamedTuple):
    login: bytes  # a hash of the credentials that came with the call
    call_id: str


@dataclass(frozen=True, slots=True)
class _KeptReply:
    url_hash: bytes  # a hash of the call's method, path and query
    received_bytes: int  # of the call's body
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes
    at: float = field(default_factory=time.monotonic)

    @property
    def size(self) -> int:
        return len(self.body) + sum(len(value) for _, value in self.headers) + _OVERHEAD_BYTES

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status, "headers": self.headers})
        await send({"type": "http.response.body", "body": self.body})


class _KeptReplies:
    """The replies to recent calls, so that a call which is repeated gets its reply and is not run again.

    When it is full, the login that holds the most loses its oldest, so a busy one costs others nothing.
    """

    def __init__(self) -> None:
        self._replies: OrderedDict[_CallKey, _KeptReply] = OrderedDict()  # oldest first
        self._bytes_by_login: Counter[bytes] = Counter()

    def get(self, key: _CallKey) -> _KeptReply | None:
        too_old = time.monotonic() - KEPT_S
        while self._replies and self._replies[oldest := next(iter(self._replies))].at < too_old:
            self._drop(oldest)
        return self._replies.get(key)

    def add(self, key: _CallKey, reply: _KeptReply) -> None:
        if reply.size > _REPLY_BYTES:
            return
        self._replies[key] = reply
        self._bytes_by_login[key.login] += reply.size
        while self._bytes_by_login.total() > _KEPT_BYTES:
            [(busiest, _)] = self._bytes_by_login.most_common(1)
            self._drop(next(each for each in self._replies if each.login == busiest))

    def _drop(self, key: _CallKey) -> None:
        self._bytes_by_login -= Counter({key.login: self._replies.pop(key).size})


@dataclass(eq=False)
class _Connection:
    receive: Receive
    position: int  # in the call's body


class _RunningCall:
    def __init__(self, scope: Scope, connection: _Connection, *, is_upload: bool) -> None:
        self.url_hash = _url_hash(scope)
        self.received_bytes = 0
        self.ended = asyncio.Event()
        self._scope, self._is_upload = scope, is_upload
        self._connection: _Connection | None = connection
        self._is_given_up = self._has_body = self._was_cut_short = False
        self._waiting_since: float | None = None
        self._interrupt: asyncio.Timeout | None = None
        self._head: Message | None = None
        self._sent_bytes = 0
        self.reply: _KeptReply | None = None  # if it was whole, and stands for any repeat

    @property
    def is_abandoned(self) -> bool:
        return self._connection is None and not self._is_given_up

    def state(self) -> CallState:
        waiting_s = time.monotonic() - self._waiting_since if self._waiting_since else 0
        return CallState(True, self.received_bytes, waiting_s, self._head is not None, self._sent_bytes)

    def move_to(self, connection: _Connection) -> None:
        self._connection = connection
        self._wake()

    def give_up(self) -> None:
        self._is_given_up = True
        self._wake()

    def _wake(self) -> None:
        if self._interrupt and not self._interrupt.expired():
            self._interrupt.reschedule(0)

    async def receive(self) -> Message:
        self._restart_wait()
        try:
            return await self._next_message()
        finally:
            self._waiting_since = None

    def _restart_wait(self) -> None:
        self._waiting_since = None if self._has_body else time.monotonic()

    async def _next_message(self) -> Message:
        while not self._is_given_up:
            connection = self._connection
            try:
                async with asyncio.timeout(None if connection else KEPT_S) as self._interrupt:
                    message = await (connection.receive() if connection else asyncio.Future[Message]())
            except TimeoutError:
                self._is_given_up |= self._connection is None
                self._restart_wait()
                continue
            finally:
                self._interrupt = None
            assert connection is not None
            if message["type"] == "http.request":
                if piece := self._new_part(connection, message):
                    return piece
                self._restart_wait()
            elif connection is self._connection:
                # Only a known user's upload is worth the wait, and the memory.
                if self._has_body or not (self._is_upload and "skyhop.principal" in self._scope):
                    self._was_cut_short |= not self._has_body
                    return message
                self._connection = None
        self._was_cut_short |= not self._has_body
        return {"type": f"{self._scope['type']}.disconnect", "code": 1006}

    def _new_part(self, connection: _Connection, message: Message) -> Message | None:
        """The message without what an earlier connection has already brought, or None if nothing is left."""
        body = message.get("body", b"")
        new = body[self.received_bytes - connection.position :]
        connection.position += len(body)
        if self._has_body or (not new and message.get("more_body")):
            return None
        self.received_bytes += len(new)
        self._has_body = not message.get("more_body")
        return {**message, "body": new}

    def record_sent(self, message: Message) -> None:
        """Is given each message of the reply before it is sent, and keeps a reply that can be repeated."""
        if message["type"] == "http.response.start":
            self._head = message
        elif message["type"] == "http.response.body" and self._head:
            is_whole = not self._sent_bytes and not message.get("more_body")
            body, status = message.get("body", b""), self._head["status"]
            self._sent_bytes += len(body)
            if is_whole and not self._was_cut_short and status not in _TRY_AGAIN:
                self.reply = _KeptReply(
                    self.url_hash, self.received_bytes, status, self._head["headers"], body
                )


class Resumable:
    """ASGI middleware that joins the connections of one call, and answers questions about its state."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._running: dict[_CallKey, _RunningCall] = {}
        self._kept = _KeptReplies()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        id = headers.get(CALL_HEADER) or headers.get(ASK_HEADER) or headers.get(END_HEADER) or ""
        key, offset = _CallKey(_login_hash(scope, headers), id), headers.get(OFFSET_HEADER)
        if not re.fullmatch(REQUEST_ID, id) or not re.fullmatch("[0-9]{1,18}", offset or "0"):
            await self._app(scope, receive, send)
        elif CALL_HEADER in headers:
            await self._serve(key, int(offset) if offset else None, scope, receive, send)
        else:
            if END_HEADER in headers and key in self._running:
                self._running[key].give_up()
            await reply(self._state(key), 200, {"Cache-Control": "no-store"})(scope, receive, send)

    def _state(self, key: _CallKey) -> CallState:
        if call := self._running.get(key):
            return call.state()
        if kept := self._kept.get(key):
            return CallState(True, kept.received_bytes, 0, True, len(kept.body))
        return CallState(is_known=False)

    async def _serve(
        self, key: _CallKey, offset: int | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        connection, answer = _Connection(receive, offset or 0), self._kept.get(key)
        while answer is None and (call := self._running.get(key)):
            if call.url_hash != _url_hash(scope) or connection.position > call.received_bytes:
                return await _cannot_resume(scope, receive, send)
            call.move_to(connection)
            await call.ended.wait()
            answer = call.reply
        if answer and answer.url_hash == _url_hash(scope):
            return await answer(scope, receive, send)
        if answer or connection.position:
            return await _cannot_resume(scope, receive, send)
        if offset is not None:
            # The oldest abandoned uploads go. They hold files and memory that no connection counts.
            for oldest in [each for each in self._running.values() if each.is_abandoned][:-_MAX_ABANDONED]:
                oldest.give_up()
        call = _RunningCall(scope, connection, is_upload=offset is not None)
        return await self._run(key, call, scope, send)

    async def _run(self, key: _CallKey, call: _RunningCall, scope: Scope, send: Send) -> None:
        async def record_and_send(message: Message) -> None:
            call.record_sent(message)
            await send(message)

        self._running[key] = call
        try:
            await self._app(scope, call.receive, record_and_send)
        finally:
            del self._running[key]
            call.ended.set()
            if call.reply and _is_worth_keeping(scope, call.reply.status):
                self._kept.add(key, call.reply)


def _is_worth_keeping(scope: Scope, status: int) -> bool:
    """Whether to keep the reply. A call that only reads may run again, as may a failure with no login."""
    rule = rule_of(scope.get("endpoint"))
    if scope["method"] == "GET" or (rule is not None and rule.least == "viewer" and not rule.audited):
        return False
    return "skyhop.principal" in scope or status < 400


def _login_hash(scope: Scope, headers: Headers) -> bytes:
    """A hash of all that tells callers apart: a repeated call is answered before its login is checked."""
    return _hash(is_on_socket(scope), *map(headers.getlist, _LOGIN_HEADERS))


def _url_hash(scope: Scope) -> bytes:
    return _hash(scope.get("method"), scope["path"], scope["query_string"])


def _hash(*parts: object) -> bytes:
    """Hashes the parts, which gives what is kept a fixed size and keeps tokens out of it."""
    return hashlib.sha256(ascii(parts).encode()).digest()


_cannot_resume = PlainTextResponse("The server cannot resume this call\n", 503, {"Retry-After": "0"})
