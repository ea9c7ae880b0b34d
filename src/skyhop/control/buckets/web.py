"""Downloads files from plain URLs."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import IO
from urllib.parse import quote, urlsplit

import aiohttp
from yarl import URL

from skyhop.control.buckets.transport import NotInStore, describe_failure, new_session
from skyhop.net.http import NETWORK_ERRORS, SILENCE_S
from skyhop.net.proxy import proxy_for
from skyhop.spec.buckets import Bucket
from skyhop.spec.errors import AccessDenied, CommandError, Unreachable
from skyhop.spec.exhaustion import exhausted_resource, raise_if_exhausted


async def size_of(source: Bucket) -> int | None:
    async with _get(source) as response:
        return response.content_length


async def download(source: Bucket, file: IO[bytes]) -> None:
    """Downloads into `file`. After a cut it resumes, if the site can and the file is unchanged."""
    resume: dict[str, str] = {}
    furthest = 0
    while True:
        try:
            async with _get(source, resume) as response:
                if response.status != 206:
                    file.seek(0)
                    file.truncate()
                elif not response.headers.get("content-range", "").startswith(f"bytes {file.tell()}-"):
                    raise NotInStore(f"{source.url} sent another part than was asked for.")
                etag = response.headers.get("etag", "")
                version = "" if etag.startswith("W/") else etag or response.headers.get("last-modified", "")
                async for chunk in response.content.iter_any():
                    if not await asyncio.to_thread(_append, file, chunk):
                        raise CommandError(f"{source.url} does not fit on the server's disk.")
            return
        except Unreachable:
            if file.tell() <= furthest:
                raise
        furthest = file.tell()
        resume = {"range": f"bytes={furthest}-", "if-range": version} if version else {}


def _append(file: IO[bytes], chunk: bytes) -> bool:
    """Appends the chunk. False if the disk is full: waiting for room would only fill it again."""
    try:
        file.write(chunk)
        file.flush()
    except OSError as error:
        if exhausted_resource(error) != "disk space":
            raise
        return False
    return True


def _as_written(link: str) -> URL:
    """The link with its escapes kept. A signature may cover them, and aiohttp would turn `%2F` into `/`."""
    parts = urlsplit(link)
    rest = f"{parts.path}?{parts.query}" if parts.query else parts.path
    origin = URL(f"{parts.scheme}://{parts.netloc}")
    return URL(str(origin).rstrip("/") + quote(rest, safe="%/?:@!$&'()*+,;=[]"), encoded=True)


@asynccontextmanager
async def _get(
    source: Bucket, extra: Mapping[str, str] | None = None
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Starts a GET, which also serves for the size, since a signed link allows no HEAD."""
    headers = {"accept-encoding": "identity", **(extra or {})}
    timeout = aiohttp.ClientTimeout(sock_connect=5, sock_read=SILENCE_S)
    try:
        async with (
            new_session() as session,
            session.get(
                _as_written(source.path),
                headers=headers,
                proxy=proxy_for(source.path, os.environ),
                timeout=timeout,
            ) as response,
        ):
            problem = f"{source.url} answered HTTP {response.status}."
            if response.status in (401, 403):
                raise AccessDenied(f"{problem} Use a link that needs no login, or download it in `setup`.")
            if response.status >= 500 or response.status in (408, 429):
                raise Unreachable(problem)
            if response.status >= 300:
                raise NotInStore(f"{problem} Check the URL.")
            yield response
    except aiohttp.TooManyRedirects:
        raise NotInStore(f"{source.url} redirects without end. Check the URL.") from None
    except (*NETWORK_ERRORS, ValueError) as error:
        raise_if_exhausted(error)
        raise Unreachable(f"Cannot fetch {source.url}: {describe_failure(error)}.") from None
