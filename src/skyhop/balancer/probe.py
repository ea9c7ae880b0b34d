"""One readiness probe."""

from __future__ import annotations

import asyncio
import os
from urllib.parse import quote

import httptools
import msgspec

from skyhop.balancer.dialer import Dialer, ReplicaConnection
from skyhop.balancer.messages import ReplicaOrder
from skyhop.spec.errors import SkyhopError
from skyhop.spec.exhaustion import raise_if_exhausted

_MAX_BODY_BYTES = 1 << 20


async def probe(dialer: Dialer, target: ReplicaOrder) -> str:
    """Returns what is wrong, or "" if it is ready. It uses a new connection, as a request may have to."""
    response = None
    try:
        async with asyncio.timeout(target.probe.timeout_seconds or None):
            response = await dialer.connect(_ProbeResponse)
            response.transport.write(_request(target))
            await response.ended.wait()
    except (OSError, SkyhopError) as error:
        raise_if_exhausted(error)
        if response is None:
            return describe_connect_error(error, target.port)
        if not response.status:
            return f"{_path(target)} gave no answer in {target.probe.timeout_seconds:g} s."
    finally:
        if response:
            response.transport.abort()
    if response.never_connected:
        return describe_connect_error(ConnectionRefusedError(), target.port)
    if not response.status:
        return f"Port {target.port} gave no HTTP response."
    return "" if response.status == 200 else f"{_path(target)} answered with status {response.status}."


def describe_connect_error(error: Exception, port: int) -> str:
    if isinstance(error, ConnectionRefusedError):
        return f"Nothing listens on port {port}."
    if isinstance(error, OSError):
        return f"Cannot connect to port {port}: {os.strerror(error.errno) if error.errno else 'no answer'}."
    return str(error) or repr(error)


def _path(target: ReplicaOrder) -> str:
    return target.probe.path.partition("?")[0]  # a query may hold a key


def _request(target: ReplicaOrder) -> bytes:
    asked = target.probe
    body = b"" if asked.post_data is None else msgspec.json.encode(asked.post_data)
    headers = {"Host": f"localhost:{target.port}", "User-Agent": "skyhop-probe", "Accept": "*/*"}
    if body:
        headers["Content-Type"] = "application/json"
    headers |= {name.title(): value for name, value in asked.headers.items()}
    headers |= {"Connection": "close"} | ({"Content-Length": str(len(body))} if body else {})
    path = quote(asked.path, safe="/?&=%:@!$'()*+,;")
    lines = [f"{'POST' if body else 'GET'} {path} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
    return "\r\n".join(lines).encode() + body


class _ProbeResponse(ReplicaConnection):
    """Reads a probe's response, with its body: a replica may log an error when its client hangs up early."""

    def __init__(self) -> None:
        self.status = 0
        self.ended = asyncio.Event()
        self._parser = httptools.HttpResponseParser(self)
        self._size = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self._size += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.ended.set()
        if self._size > _MAX_BODY_BYTES:
            self.ended.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set()

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_message_complete(self) -> None:
        if self.status >= 200:
            self.ended.set()
