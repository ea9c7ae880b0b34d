"""A client for a cloud whose API is JSON over HTTPS."""

from __future__ import annotations

import asyncio
import json
import random
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode, urlsplit

from skyhop.net.proxy import proxy_for
from skyhop.placement.plan import Access
from skyhop.providers.vm.api import Throttled
from skyhop.spec.errors import Unreachable
from skyhop.spec.exhaustion import raise_if_exhausted

if TYPE_CHECKING:
    import aiohttp

    from skyhop.net.http import ConnectionPool

# Gives more headers for one attempt, from its method, its whole address and its body.
Sign = Callable[[str, str, bytes], Awaitable[Mapping[str, str]]]

_TIMEOUT_S = 60  # for the start of a reply
_KEPT_TIMEOUT_S = 10  # likewise on a kept connection, before the request goes again on a new one
_MAX_REPLY_BYTES = 64 << 20
_PAUSES_S = (0.1, 0.5, 2.0)
_PATIENCE_S = 15


@dataclass(frozen=True)
class Reply:
    status: int
    body: Any  # parsed, or the text if it is not JSON
    headers: Mapping[str, str] = field(default_factory=dict)  # by lower-case name

    def get(self, *path: str | int, default: Any = "") -> Any:
        """A part of a body that may have any shape, as an error's may."""
        part = self.body
        try:
            for step in path:
                part = part[step]
        except (LookupError, TypeError):
            return default
        return default if part is None else part


class Rest:
    """Raises `Throttled` for 429, and `Unreachable` for no answer. Other replies are the caller's to judge.

    It first tries a few times more itself, so that a step of many requests need not begin again.
    """

    def __init__(
        self, cloud: str, access: Access, *, is_throttled: Callable[[Reply], bool] = lambda _: False
    ) -> None:
        """`is_throttled` knows the cloud's other ways to say 429."""
        self._cloud = cloud
        self._env = access.env
        self._is_throttled = is_throttled
        self._session: aiohttp.ClientSession | None = None
        self._pool: ConnectionPool | None = None

    async def call(
        self,
        method: str,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        params: Mapping[str, object] | None = None,
        body: Any = None,
        sign: Sign | None = None,
        repeatable: bool = False,
    ) -> Reply:
        """`body` goes as JSON unless it is bytes, and parameters that are None are left out.

        A request that may have taken effect is sent again only if it is a GET or `repeatable`.
        """
        data = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
        query = urlencode({k: v for k, v in (params or {}).items() if v is not None}, quote_via=quote)
        url = quote(url, safe="%/:?&=$,+@[]") + (f"?{query}" if query else "")
        headers = {"content-type": "application/json", **{k.lower(): v for k, v in (headers or {}).items()}}
        repeatable = repeatable or method == "GET"

        async def attempt() -> Reply:
            signed = await sign(method, url, data) if sign else {}
            return await self._exchange(method, url, {**headers, **signed}, data, repeatable=repeatable)

        for pause_s in _PAUSES_S:
            try:
                reply = await attempt()
                if not repeatable or reply.status not in (502, 503, 504):
                    return reply
            except Throttled as error:
                if (pause_s := max(pause_s, error.retry_after_s)) > _PATIENCE_S:
                    raise
            except Unreachable:
                if not repeatable or pause_s > _PAUSES_S[0]:
                    raise
            await asyncio.sleep(pause_s * random.uniform(1, 1.2))
        return await attempt()

    async def _exchange(
        self, method: str, url: str, headers: Mapping[str, str], data: bytes, *, repeatable: bool
    ) -> Reply:
        import aiohttp
        from yarl import URL

        from skyhop.net.http import NETWORK_ERRORS, ConnectionPool, TooLarge, new_session, read_body

        pool = self._pool = self._pool or ConnectionPool()
        self._session = self._session or new_session(pool, timeout=aiohttp.ClientTimeout(sock_connect=10))
        try:
            send = partial(
                self._session.request,
                method,
                URL(url, encoded=True),  # as it was signed
                headers={"accept": "application/json", **headers},
                data=data or None,
                proxy=proxy_for(url, self._env),
                allow_redirects=False,
            )
            async with asyncio.timeout(_TIMEOUT_S):
                response = await (
                    pool.send_again_if_silent(send, _KEPT_TIMEOUT_S) if repeatable else pool.send_on_new(send)
                )
            async with response:
                text = (await read_body(response, _MAX_REPLY_BYTES)).decode(errors="replace")
        except TooLarge:
            raise Unreachable(
                f"A reply from {self._cloud} is over {_MAX_REPLY_BYTES >> 20} MiB, which is the limit."
            ) from None
        except (*NETWORK_ERRORS, ValueError) as error:
            raise_if_exhausted(error)
            if isinstance(error, TimeoutError):
                pool.note_silence()
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise Unreachable(
                f"{self._cloud} does not answer at {urlsplit(url).hostname}: {cause}. Check the network.",
                scope="provider",
            ) from None
        try:
            body = json.loads(text)
        except ValueError:
            body = text
        reply = Reply(response.status, body, {key.lower(): value for key, value in response.headers.items()})
        if reply.status == 429 or self._is_throttled(reply):
            pause = reply.headers.get("retry-after", "")
            raise Throttled(
                f"{self._cloud} limits the rate of calls. Try again later.",
                retry_after_s=int(pause) if pause.isdecimal() else 0,
            )
        return reply

    async def close(self) -> None:
        if self._session:
            await self._session.close()
