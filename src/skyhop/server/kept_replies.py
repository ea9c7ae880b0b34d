"""The replies to recent calls, so that a call which is repeated gets its reply and is not run again."""

from __future__ import annotations

import time
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from starlette.types import Receive, Scope, Send

KEPT_S = 300
_KEPT_BYTES = 4 << 20  # of all replies together
_REPLY_BYTES = 256 << 10
_OVERHEAD_BYTES = 2 << 10  # what keeping a reply costs beside its body and its headers' values


class Key(NamedTuple):
    login: bytes  # a hash of the credentials that came with the call
    call_id: str


@dataclass(frozen=True, slots=True)
class Reply:
    target: bytes  # a hash of the call's method, path and query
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


class KeptReplies:
    """When it is full, the login that holds the most loses its oldest, so a busy one costs others nothing."""

    def __init__(self) -> None:
        self._replies: OrderedDict[Key, Reply] = OrderedDict()  # oldest first
        self._bytes_by_login: Counter[bytes] = Counter()

    def get(self, key: Key) -> Reply | None:
        self._drop_expired()
        return self._replies.get(key)

    def add(self, key: Key, reply: Reply) -> None:
        if reply.size > _REPLY_BYTES:
            return
        self._replies[key] = reply
        self._bytes_by_login[key.login] += reply.size
        while self._bytes_by_login.total() > _KEPT_BYTES:
            [(busiest, _)] = self._bytes_by_login.most_common(1)
            self._drop(next(each for each in self._replies if each.login == busiest))

    def _drop_expired(self) -> None:
        too_old = time.monotonic() - KEPT_S
        while self._replies and self._replies[oldest := next(iter(self._replies))].at < too_old:
            self._drop(oldest)

    def _drop(self, key: Key) -> None:
        self._bytes_by_login[key.login] -= self._replies.pop(key).size
        if not self._bytes_by_login[key.login]:
            del self._bytes_by_login[key.login]
