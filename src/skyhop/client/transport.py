"""HTTP to the server. Every call is safe to repeat, so a broken connection is simply tried again."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import msgspec

from skyhop.client import local_server
from skyhop.spec.errors import ApiServerConnectionError, InvalidTaskError
from skyhop.wire.home import Home
from skyhop.wire.requests import Failure

T = TypeVar("T")

_RETRY_FOR_S = 60
# Streams send a heartbeat every few seconds; other calls wait for a back end at most this long.
_STREAM_SILENCE_S = 60
_CALL_SILENCE_S = 660


class Broken(Exception):
    """The connection failed or ended early."""


class Retries:
    """Allows another try until failures have gone on for too long without progress."""

    def __init__(self) -> None:
        self._deadline: float | None = None
        self._pause_s = 0.0

    def progressed(self) -> None:
        self._deadline, self._pause_s = None, 0

    def pause(self, error: Broken) -> None:
        self._deadline = self._deadline or time.monotonic() + _RETRY_FOR_S
        if time.monotonic() > self._deadline:
            raise ApiServerConnectionError(
                f"The server has not answered for {_RETRY_FOR_S} s ({error}). See `skyhop api logs`, "
                "or restart it with `skyhop api stop`; clusters and jobs are not affected."
            ) from None
        time.sleep(self._pause_s)
        self._pause_s = min(2, self._pause_s * 2 or 0.05)


class Body:
    """A streamed reply. Only its own failures become `Broken`, not those of whoever consumes it."""

    def __init__(self, response: HTTPResponse) -> None:
        self._response = response

    def exactly(self, size: int) -> bytes:
        with _translated():
            data = self._response.read(size) if size else b""
        if len(data) < size:
            raise Broken("the stream ended early")
        return data

    def line(self) -> bytes:
        with _translated():
            line = self._response.readline()
        if not line.endswith(b"\n"):
            raise Broken("the stream ended early")
        return line

    def whole(self) -> bytes:
        with _translated():
            return self._response.read()


class Transport:
    def __init__(self, *, start_server: bool = True) -> None:
        self.home = Home()
        self._start_server = start_server

    def call(self, method: str, path: str, body: object = None, *, reply: type[T]) -> T:
        try:
            encoded = None if body is None else msgspec.json.encode(body)
        except UnicodeError:
            raise InvalidTaskError("A value, path or variable is not valid UTF-8 text.") from None
        return self._retried(method, path, lambda: encoded, reply)

    def send(self, path: str, chunks: Callable[[], Iterable[bytes]], *, reply: type[T]) -> T:
        return self._retried("POST", path, lambda: _own_errors(chunks()), reply)

    @contextmanager
    def open(
        self, method: str, path: str, content: Any = None, silence_s: float = _STREAM_SILENCE_S
    ) -> Iterator[Body]:
        """One try. Raises the server's own error, or `Broken`."""
        connection = HTTPConnection("skyhop")
        connection.sock = local_server.connect(self.home, start=self._start_server)
        if connection.sock is None:
            raise ApiServerConnectionError("The server is not running. `skyhop api start` starts it.")
        connection.sock.settimeout(silence_s)
        try:
            with _translated():
                connection.request(
                    method, path, content, {"X-Skyhop-User": quote(user_name(), errors="replace")}
                )
                response = connection.getresponse()
            if response.status >= 400:
                raise _failure(response.status, Body(response).whole())
            yield Body(response)
        except _Unreadable as error:
            raise error.args[0] from None
        finally:
            connection.close()

    def _retried(self, method: str, path: str, content: Callable[[], Any], reply: type[T]) -> T:
        retries = Retries()
        while True:
            try:
                with self.open(method, path, content(), _CALL_SILENCE_S) as body:
                    return msgspec.json.decode(body.whole(), type=reply)
            except Broken as error:
                retries.pause(error)


def url(*segments: object, **query: Any) -> str:
    """A path under the API's root. Segments and values stay data."""
    given: Mapping[str, Any] = {name: value for name, value in query.items() if value is not None}
    path = "/api/v1/" + "/".join(quote(str(segment), safe="", errors="replace") for segment in segments)
    return f"{path}?{urlencode(given, doseq=True, errors='replace')}" if given else path


def user_name() -> str:
    for variable in ("SKYPILOT_USER", "USER", "LOGNAME"):
        if name := os.environ.get(variable):
            return name
    import pwd

    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


class _Unreadable(Exception):
    """Carries an error of the upload's source past the code that takes OSError for a broken connection."""


def _own_errors(chunks: Iterable[bytes]) -> Iterator[bytes]:
    try:
        yield from chunks
    except OSError as error:
        raise _Unreadable(error) from None


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (OSError, HTTPException) as error:
        raise Broken(str(error) or type(error).__name__) from None


def _failure(status: int, content: bytes) -> Exception:
    try:
        return msgspec.json.decode(content, type=Failure).error()
    except msgspec.MsgspecError:
        # What a server that is shutting down, or a proxy before it, answers.
        return Broken(f"HTTP {status}")
