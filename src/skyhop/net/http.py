"""The server's HTTP client: sessions whose connections a stuck proxy cannot hang, and bounded replies.

Such a proxy still acknowledges TCP, so only the lack of an answer shows it. It usually takes all the
connections that were open at the time, while new ones work at once.

This imports aiohttp, which takes a while. Import it where it is first used.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import aiohttp
from aiohttp.connector import Connection

from skyhop._version import __version__

_T = TypeVar("_T")

SILENCE_S = 20.0  # the longest pause within a body
NETWORK_ERRORS = (aiohttp.ClientError, OSError)  # a time-out is an OSError

_on_reuse: ContextVar[Callable[[], None] | None] = ContextVar("on_reuse", default=None)


class TooLarge(Exception):
    """A reply is over its size limit."""


class ConnectionPool(aiohttp.TCPConnector):
    """Keep-alive connections, all of which are replaced once one of them goes silent."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.silent_at = -math.inf  # when one of its connections last proved silent
        self._trusted_from = -math.inf
        self._opened_at: WeakKeyDictionary[object, float] = WeakKeyDictionary()

    def retire_connections(self) -> None:
        """Sends no more requests over the connections that are open now. Those in use may finish."""
        self._trusted_from = time.monotonic()

    def note_silence(self) -> None:
        """Records that a connection gave no answer, and retires the others rather than wait for each."""
        self.retire_connections()
        self.silent_at = time.monotonic()

    async def connect(self, *args: Any, **options: Any) -> Connection:
        while True:
            connection = await super().connect(*args, **options)
            opened_at = self._opened_at.get(connection.protocol)
            if opened_at is None:
                self._opened_at[connection.protocol] = time.monotonic()
                return connection
            if opened_at > self._trusted_from:
                if on_reuse := _on_reuse.get():
                    on_reuse()
                return connection
            if connection.transport:
                connection.transport.abort()  # a TLS goodbye would go unanswered
            connection.close()

    async def send_on_new(self, send: Callable[[], Awaitable[_T]]) -> _T:
        """Sends a request that cannot be repeated, so over no connection that has been lying idle."""
        self.retire_connections()
        return await send()

    async def send_again_if_silent(self, send: Callable[[], Awaitable[_T]], timeout_s: float) -> _T:
        """Sends a request that is safe to repeat.

        If it went over a kept connection and has no answer in `timeout_s`, it goes again over a new one.
        """
        loop, limit = asyncio.get_running_loop(), asyncio.timeout(None)
        token = _on_reuse.set(lambda: limit.reschedule(loop.time() + timeout_s))
        try:
            async with limit:
                return await send()
        except TimeoutError:
            if not limit.expired():
                raise
        finally:
            _on_reuse.reset(token)
        self.retire_connections()
        began = time.monotonic()
        answer = await send()
        if time.monotonic() - began < timeout_s:  # otherwise it is the server that is slow
            self.silent_at = time.monotonic()
        return answer


def new_session(pool: ConnectionPool | None = None, **options: Any) -> aiohttp.ClientSession:
    """A session that keeps no cookies and reads no variables. Give each request its `proxy_for`."""
    return aiohttp.ClientSession(
        connector=pool or ConnectionPool(),
        headers={"User-Agent": f"skyhop/{__version__}"},
        cookie_jar=aiohttp.DummyCookieJar(),
        **options,
    )


async def fetch(
    method: str,
    url: str,
    *,
    proxy: str | None,
    max_bytes: int,
    timeout_s: float | None = None,
    **options: Any,
) -> tuple[int, bytes]:
    """The status and body of one request, on a connection of its own. `options` are aiohttp's.

    Raises `TooLarge`, one of `NETWORK_ERRORS` or, for a bad address, ValueError. Without `timeout_s`, only
    silence ends it.
    """
    silence_s = None if timeout_s else SILENCE_S
    timeout = aiohttp.ClientTimeout(timeout_s, sock_connect=silence_s, sock_read=silence_s)
    async with (
        new_session(timeout=timeout) as session,
        session.request(method, url, proxy=proxy, **options) as response,
    ):
        return response.status, await read_body(response, max_bytes)


async def read_body(response: aiohttp.ClientResponse, max_bytes: int) -> bytes:
    """Reads the whole body, however long it takes. Raises `TooLarge`, or `TimeoutError` if it stalls."""
    chunks: list[bytes] = []
    size = 0
    while True:
        async with asyncio.timeout(SILENCE_S):
            chunk = await response.content.readany()
        if not chunk:
            return b"".join(chunks)
        chunks.append(chunk)
        if (size := size + len(chunk)) > max_bytes:
            raise TooLarge
