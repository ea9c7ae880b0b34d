"""One HTTP request and its reply, on a connected socket. Whatever goes wrong is an OSError.

llhttp does the parsing. `http.client` imports `ssl` and `email`, which would be a fifth of a command's time.
"""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Protocol

import httptools

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_MAX_HEAD_BYTES = 1 << 20
_READ_BYTES = 1 << 18


class SocketLike(Protocol):
    def sendall(self, data: bytes, /) -> None: ...

    def recv(self, size: int, /) -> bytes: ...


def send(
    connection: SocketLike,
    method: str,
    target: str,
    headers: Mapping[str, str],
    content: bytes | Iterable[bytes] | None,
) -> None:
    """Sends a request, chunked unless its content is bytes. The target and headers must be quoted already."""
    is_whole = content is None or isinstance(content, bytes)
    whole = content if isinstance(content, bytes) else b""
    lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    assert all(line.isascii() and line.isprintable() for line in lines)
    lines.append("Accept-Encoding: identity")
    if content is not None or method != "GET":
        lines.append(f"Content-Length: {len(whole)}" if is_whole else "Transfer-Encoding: chunked")
    connection.sendall("\r\n".join([*lines, "", ""]).encode() + whole)
    if content is not None and not isinstance(content, bytes):
        for chunk in filter(None, content):
            connection.sendall(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        connection.sendall(b"0\r\n\r\n")


class HttpResponse(io.RawIOBase):
    """A response whose headers have arrived. Reading gives the body, and fails if that is cut short."""

    def __init__(self, connection: SocketLike) -> None:
        self._connection = connection
        self._parser = httptools.HttpResponseParser(self)  # it calls the `on_` methods
        self.status, self._is_complete, self._body_bytes = 0, False, 0
        self._headers: dict[str, list[str]] = {}
        self._pieces: deque[memoryview] = deque()
        received = 0
        while not self.status:
            if (received := received + self._receive()) > _MAX_HEAD_BYTES:
                raise ConnectionError("the reply's headers do not end")

    def headers(self, name: str) -> list[str]:
        return self._headers.get(name.lower(), [])

    def body_bytes(self) -> int:
        """How many bytes of the body have arrived, read or not."""
        return self._body_bytes

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        pieces, room = self._pieces, memoryview(buffer)
        while not pieces:
            if self._is_complete:
                return 0
            self._receive()
        piece = pieces.popleft()
        size = min(len(piece), len(room))
        room[:size] = piece[:size]
        if size < len(piece):
            pieces.appendleft(piece[size:])
        return size

    def _receive(self) -> int:
        data = self._connection.recv(_READ_BYTES)
        if not data:
            if not self.status:
                raise ConnectionError("the connection closed without a reply")
            if self.headers("Content-Length") or self.headers("Transfer-Encoding"):
                raise ConnectionError("the reply ended early")
            self._is_complete = True
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            if not self._is_complete:
                raise ConnectionError("the reply is not HTTP") from None
        return len(data)

    def close(self) -> None:
        # The parser and its callbacks refer to each other, and a command hardly collects cycles.
        self._pieces.clear()
        vars(self).pop("_parser", None)
        super().close()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self._headers.setdefault(name.decode("latin-1").lower(), []).append(value.decode("latin-1"))

    def on_headers_complete(self) -> None:
        if not self.status:
            if (status := self._parser.get_status_code()) >= 200:
                self.status = status
            else:  # an interim reply, such as `100 Continue`
                self._headers.clear()

    def on_body(self, body: bytes) -> None:
        if body and not self._is_complete:
            self._pieces.append(memoryview(body))
            self._body_bytes += len(body)

    def on_message_complete(self) -> None:
        self._is_complete = bool(self.status)
