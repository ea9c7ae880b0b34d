"""What a plugin needs to read the files that a cloud's own tools leave after a login, and to cache tokens.

A problem with a file is a `NoLogin` that never quotes it.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable

from skyhop.credentials.sources import NoLogin, home_path, read_ini, read_json, read_login
from skyhop.wire.backends import Finding

__all__ = ["NoLogin", "Token", "home_path", "problem_of", "read_ini", "read_json", "read_login"]

_MARGIN_S = 120


def problem_of(find_login: Callable[[], object]) -> Finding | None:
    """The finding of the `NoLogin` that the function raises, if any, as `missing_credentials` returns it."""
    try:
        find_login()
    except NoLogin as error:
        return error.finding
    return None


class Token:
    """A bearer token that is fetched again shortly before it expires. One fetch runs at a time."""

    def __init__(self, fetch: Callable[[], Awaitable[tuple[str, float]]]) -> None:
        """`fetch` gives a token and the Unix time at which it expires."""
        self._fetch = fetch
        self._lock = asyncio.Lock()
        self._text, self._expires_at = "", 0.0

    async def sign(self, *_: object) -> dict[str, str]:
        async with self._lock:
            if self._expires_at < time.time() + _MARGIN_S:
                self._text, self._expires_at = await self._fetch()
        return {"authorization": f"Bearer {self._text}"}

    def forget(self) -> None:
        self._expires_at = 0
