"""Files behind plain URLs."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import IO
from urllib.parse import quote, urlsplit

import aiohttp
from yarl import URL

from skyhop.control.storage.transport import NETWORK_ERRORS, Missing, describe, new_session, proxy_for
from skyhop.spec.buckets import Bucket
from skyhop.spec.errors import AccessDenied, Unreachable


async def size_of(source: Bucket) -> int | None:
    async with _get(source) as response:
        return response.content_length


async def download(source: Bucket, file: IO[bytes]) -> None:
    async with _get(source) as response:
        async for chunk in response.content.iter_chunked(1 << 20):
            await asyncio.to_thread(file.write, chunk)
    file.flush()


def _as_written(link: str) -> URL:
    """A signature may cover the link's very spelling, and aiohttp would turn its `%2F` into `/`."""
    parts = urlsplit(link)
    rest = parts.path + f"?{parts.query}" * bool(parts.query)
    origin = URL(f"{parts.scheme}://{parts.netloc}")
    return URL(str(origin).rstrip("/") + quote(rest, safe="%/?:@!$&'()*+,;=[]"), encoded=True)


@asynccontextmanager
async def _get(source: Bucket) -> AsyncIterator[aiohttp.ClientResponse]:
    """Not HEAD, which a signed link does not allow."""
    headers = {"accept-encoding": "identity"}
    try:
        async with (
            new_session() as session,
            session.get(_as_written(source.path), headers=headers, proxy=proxy_for(source.path)) as response,
        ):
            said = f"{source.url} answered HTTP {response.status}."
            if response.status in (401, 403):
                raise AccessDenied(f"{said} Use a link that needs no login, or download it in `setup`.")
            if response.status >= 500 or response.status in (408, 429):
                raise Unreachable(said)
            if response.status >= 300:
                raise Missing(f"{said} Check the URL.")
            yield response
    except aiohttp.TooManyRedirects:
        raise Missing(f"{source.url} redirects without end. Check the URL.") from None
    except (*NETWORK_ERRORS, ValueError) as error:
        raise Unreachable(f"Cannot fetch {source.url}: {describe(error)}.") from None
