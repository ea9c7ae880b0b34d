"""Keep-alive HTTP connections that a stuck proxy cannot hang, and replies of a bounded size.

Such a proxy still acknowledges TCP, so only the lack of an answer shows it. It usually takes all the
connections that were open at the time, while new ones work at once.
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

_T = TypeVar("_T")

SILENCE_S = 20.0  # the longest pause within a body

_on_reuse: ContextVar[Callable[[], None] | None] = ContextVar("on_reuse", default=None)


class TooLarge(Exception):
    """A reply is over its budget."""


class ConnectionPool(aiohttp.TCPConnector):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.silent_at = -math.inf  # when one of its connections last proved silent
        self._trusted_from = -math.inf
        self._opened_at: WeakKeyDictionary[object, float] = WeakKeyDictionary()

    def start_afresh(self) -> None:
        """No connection that is open now takes another request. Those in use are left to finish."""
        self._trusted_from = time.monotonic()

    def note_silence(self) -> None:
        """One connection gave no answer, so its siblings are not each waited for in turn."""
        self.start_afresh()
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
        self.start_afresh()
        return await send()

    async def send_again_if_silent(self, send: Callable[[], Awaitable[_T]], patience_s: float) -> _T:
        """Sends a request that is safe to repeat.

        If it went over a kept connection and has no answer in `patience_s`, it goes again over a new one.
        """
        loop, limit = asyncio.get_running_loop(), asyncio.timeout(None)
        token = _on_reuse.set(lambda: limit.reschedule(loop.time() + patience_s))
        try:
            async with limit:
                return await send()
        except TimeoutError:
            if not limit.expired():
                raise
        finally:
            _on_reuse.reset(token)
        self.start_afresh()
        began = time.monotonic()
        answer = await send()
        if time.monotonic() - began < patience_s:  # otherwise it is the server that is slow
            self.silent_at = time.monotonic()
        return answer


async def read_body(response: aiohttp.ClientResponse, max_bytes: int) -> bytes:
    """Raises `TooLarge`, or `TimeoutError` if it stalls. One that keeps coming may take any time."""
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
