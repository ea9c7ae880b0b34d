"""Requests to a store: signed, retried, and with refusals as errors. No redirect is followed."""

from __future__ import annotations

import asyncio
import hashlib
import json
import re
import time
import urllib.request
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from email.utils import formatdate
from urllib.parse import quote, urlsplit

import aiohttp
from msgspec.structs import replace
from yarl import URL

from skyhop.control.buckets import signing
from skyhop.net.http import SILENCE_S, ConnectionPool, TooLarge, read_body
from skyhop.spec.buckets import Bucket
from skyhop.spec.errors import AccessDenied, InvalidRequest, ProviderError, Unreachable
from skyhop.spec.exhaustion import raise_if_exhausted
from skyhop.spec.stores import has_own_host

NETWORK_ERRORS = (aiohttp.ClientError, TimeoutError, OSError)
_PAUSES_S = (0.1, 0.5, 2, 5)
_MAX_QUIET_S = 120
_PIECE_BYTES = 64 << 10
_MAX_REPLY_BYTES = 32 << 20
_TOKEN_LIFE_S = 1800
_BAD_NAME = ("InvalidBucketName", "InvalidResourceName")
_REFUSED = re.compile(r"Token|Signature|AccessKey|Authentication|Authorization|InvalidSecurity")


class Missing(InvalidRequest):
    """The bucket or the object is not there."""


@dataclass(frozen=True)
class Answer:
    status: int
    headers: Mapping[str, str]
    body: bytes


def new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=ConnectionPool(),
        timeout=aiohttp.ClientTimeout(sock_connect=5),
        cookie_jar=aiohttp.DummyCookieJar(),
        # An object is copied as it is stored.
        auto_decompress=False,
        # A signed link is followed as it is spelled.
        requote_redirect_url=False,
        skip_auto_headers=("Accept-Encoding", "Content-Type"),
    )


def proxy_for(url: str) -> str | None:
    """Not aiohttp's `trust_env`, which would also send the passwords in the server's .netrc."""
    parts, proxies = urlsplit(url), urllib.request.getproxies()
    return (
        proxies[parts.scheme]
        if parts.scheme in proxies and not urllib.request.proxy_bypass(parts.netloc)
        else None
    )


def describe(error: BaseException) -> str:
    return re.sub(r"\?\S+", "", str(error)) or "it did not answer in time"


class Transport:
    def __init__(self, session: aiohttp.ClientSession, bucket: Bucket, *, patient: bool = True) -> None:
        self.bucket = bucket
        self._session = session
        self._pauses_s = _PAUSES_S if patient else _PAUSES_S[:1]
        self._token, self._token_until = "", 0.0

    async def request(
        self,
        method: str,
        key: str = "",
        query: Mapping[str, str] | None = None,
        *,
        body: bytes = b"",
        headers: Mapping[str, str] | None = None,
        limit: int = _MAX_REPLY_BYTES,
    ) -> Answer:
        """About one object, or without a key the bucket."""
        pauses, quiet_s = iter(self._pauses_s), SILENCE_S
        while True:
            try:
                url, signed = await self._sign(method, key, query or {}, body, headers or {})
                answer = await self._send(method, url, signed, body, limit, quiet_s)
            except NETWORK_ERRORS as failure:
                raise_if_exhausted(failure)
                if isinstance(failure, TimeoutError):
                    quiet_s = min(2 * quiet_s, _MAX_QUIET_S)  # the store may be slow, and not silent
                    if isinstance(pool := self._session.connector, ConnectionPool):
                        pool.note_silence()
                error: ProviderError = Unreachable(f"Cannot reach {self.bucket.url}: {describe(failure)}.")
            else:
                if answer.status < 300:
                    return answer
                error = (
                    Unreachable("Its region keeps changing.") if self._moved(answer) else self._error(answer)
                )
            if not isinstance(error, Unreachable) or (pause := next(pauses, None)) is None:
                raise error
            await asyncio.sleep(pause)

    async def _send(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes, limit: int, quiet_s: float
    ) -> Answer:
        """The reply must begin within `quiet_s` of the last piece of the body that the store took."""
        loop, is_waiting = asyncio.get_running_loop(), True

        async def pieces() -> AsyncIterator[memoryview]:
            for start in range(0, len(body), _PIECE_BYTES):
                yield memoryview(body)[start : start + _PIECE_BYTES]
                if is_waiting and not patience.expired():
                    patience.reschedule(loop.time() + quiet_s)

        data: bytes | AsyncIterator[memoryview] | None = body if method in ("PUT", "POST") else None
        if len(body) > _PIECE_BYTES:
            data, headers = pieces(), {**headers, "content-length": str(len(body))}
        try:
            async with asyncio.timeout(quiet_s) as patience:
                response = await self._session.request(
                    method,
                    URL(url, encoded=True),
                    headers=headers,
                    data=data,
                    allow_redirects=False,
                    proxy=proxy_for(url),
                )
        finally:
            is_waiting = False
        try:
            async with response:
                return Answer(
                    response.status, response.headers, await read_body(response, max(limit, 1 << 16))
                )
        except TooLarge:
            raise InvalidRequest(f"{self.bucket.url} sent more than was asked for.") from None

    def _base(self) -> str:
        bucket, region = self.bucket, self.bucket.region or "us-east-1"
        default = {
            "gcs": "https://storage.googleapis.com",
            "azure": f"https://{bucket.account}.blob.core.windows.net",
        }.get(bucket.dialect, f"https://s3.{region}.amazonaws.com{'.cn' * region.startswith('cn-')}")
        endpoint = bucket.endpoint or default
        if has_own_host(bucket):
            return endpoint.replace("://", f"://{bucket.name}.")
        return f"{endpoint}/{quote(bucket.name)}"

    async def _sign(
        self, method: str, key: str, query: Mapping[str, str], body: bytes, given: Mapping[str, str]
    ) -> tuple[str, dict[str, str]]:
        bucket, keys, headers = self.bucket, self.bucket.keys, dict(given)
        url = self._base() + (f"/{quote(key)}" if key else "")
        parts, search = urlsplit(url), signing.query_text(query)
        path = parts.path or "/"
        if bucket.dialect == "azure":
            headers |= {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
        if bucket.dialect == "s3" and keys:
            digest = (
                await asyncio.to_thread(hashlib.sha256, body) if len(body) > 1 << 18 else hashlib.sha256(body)
            )
            headers["host"] = parts.netloc
            region = bucket.region or "us-east-1"
            headers = signing.s3_headers(
                method, path, query, headers, digest.hexdigest(), keys=keys, region=region, now=time.time()
            )
        elif "key" in keys:
            sized = {**headers, "content-length": str(len(body))}
            headers["authorization"] = signing.azure_authorization(
                method, path, query, sized, account=bucket.account, key=keys["key"]
            )
        elif "sas" in keys:
            search = "&".join(filter(None, (search, keys["sas"])))
        elif keys:
            headers["authorization"] = f"Bearer {await self._bearer()}"
        return f"{url}?{search}" if search else url, headers

    async def _bearer(self) -> str:
        if time.time() > self._token_until:
            url, form = signing.token_request(self.bucket.keys, time.time())
            kind = {"content-type": "application/x-www-form-urlencoded"}
            answer = await self._send(
                "POST", url, kind, signing.query_text(form).encode(), 1 << 20, SILENCE_S
            )
            try:
                self._token = json.loads(answer.body)["access_token"]
            except (ValueError, KeyError, TypeError):
                if answer.status >= 500 or answer.status == 429:
                    raise aiohttp.ClientError(f"{url} answered HTTP {answer.status}") from None
                raise AccessDenied(f"Your login for {self.bucket.url} was refused by {url}.") from None
            self._token_until = time.time() + _TOKEN_LIFE_S
        return self._token

    def _moved(self, answer: Answer) -> bool:
        """S3 says which region a bucket is in when it is asked in another."""
        region = answer.headers.get("x-amz-bucket-region") or _field(answer.body, "Region")
        if self.bucket.dialect != "s3" or not re.fullmatch(r"[a-z0-9-]{2,40}", region):
            return False
        before, self.bucket = self.bucket.region or "us-east-1", replace(self.bucket, region=region)
        return region != before

    def _error(self, answer: Answer) -> ProviderError:
        status, url = answer.status, self.bucket.url
        code = _field(answer.body, "Code") or answer.headers.get("x-ms-error-code", "")
        said = ": ".join(filter(None, (code or f"HTTP {status}", _field(answer.body, "Message")))).rstrip(".")
        if status == 404:
            return Missing(f"{url} does not exist ({said}).")
        if (
            status in (401, 403)
            or code == "PublicAccessNotPermitted"
            or (status == 400 and _REFUSED.search(code))
        ):
            who = "your credentials" if self.bucket.keys else "a request without credentials"
            return AccessDenied(f"{url} refused {who} ({said}).")
        if status >= 500 or status in (408, 429) or code == "RequestTimeout":
            return Unreachable(f"{url} is failing ({said}). Try again later.")
        advice = " Use 3 to 63 lower-case letters, digits and dashes." * (code in _BAD_NAME)
        return InvalidRequest(f"{url} answered {said}.{advice}")


def _field(body: bytes, name: str) -> str:
    found = re.search(rb"<%s>([^<\n]{1,300})" % name.encode(), body[:4096])
    return found[1].decode(errors="replace") if found else ""
