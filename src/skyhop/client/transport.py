"""HTTP to the server. Every call is safe to repeat, so a broken connection is simply tried again."""

from __future__ import annotations

import io
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Literal, TypeVar
from urllib.parse import quote, unquote, urlencode

import msgspec

from skyhop._version import __version__
from skyhop.client import exchange, local_server, remote
from skyhop.client.notices import say, warn
from skyhop.client.remote import Remote
from skyhop.spec.errors import ApiServerConnectionError, APIVersionMismatchError, InvalidTaskError
from skyhop.wire import versions
from skyhop.wire.home import Home
from skyhop.wire.requests import WARNING_HEADER, Failure

T = TypeVar("T")

_RETRY_FOR_S = 60
# Streams send a heartbeat every few seconds; other calls wait for a back end at most this long.
_STREAM_SILENCE_S = 60
_CALL_SILENCE_S = 660
_NOTICE_AFTER_S = 3
_PROXY_ADVICE = {
    413: "A proxy before it limits the size of a request: an admin must lift that, for uploads.",
    **dict.fromkeys(
        (301, 302, 303, 307, 308), "It redirects: give the final address, perhaps with https://."
    ),
}


class Broken(Exception):
    """The connection failed or ended early."""


class Retries:
    """Allows another try until failures have gone on for too long without progress."""

    def __init__(self) -> None:
        self._deadline: float | None = None
        self._pause_s = 0.0
        self._has_told = False

    def progressed(self) -> None:
        self._deadline, self._pause_s = None, 0

    def pause(self, error: Broken) -> None:
        self._deadline = self._deadline or time.monotonic() + _RETRY_FOR_S
        if time.monotonic() > self._deadline:
            advice = "See `skyhop api logs`, or restart it with `skyhop api stop`"
            if server := remote.find():
                advice = f"Check its address, which is from {server.source}, or ask its admin"
            raise ApiServerConnectionError(
                f"The server has not answered for {_RETRY_FOR_S} s ({error}). {advice}; clusters and jobs "
                "are not affected."
            ) from None
        if time.monotonic() > self._deadline - _RETRY_FOR_S + _NOTICE_AFTER_S and not self._has_told:
            self._has_told = True
            say(f"Waiting for the server ({error}).")
        time.sleep(self._pause_s)
        self._pause_s = min(2, self._pause_s * 2 or 0.05)


class Body:
    """A streamed reply. Only its own failures become `Broken`, not those of whoever consumes it."""

    def __init__(self, response: io.BufferedIOBase) -> None:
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

    def some(self) -> bytes:
        """Empty at the end."""
        with _translated():
            return self._response.read1(1 << 20)

    def whole(self) -> bytes:
        with _translated():
            return self._response.read()


class Transport:
    def __init__(self, *, start_server: bool = True, server: Remote | Literal["local"] | None = None) -> None:
        """Without `start_server`, a remote server that does not answer is not waited for either."""
        self.home = Home()
        self.remote = None if server == "local" else server or remote.find()
        self._start_server = start_server

    def connect(self) -> socket.socket:
        if self.remote:
            with _translated(self.remote):
                return self.remote.connect()
        if connection := local_server.connect(self.home, start=self._start_server):
            return connection
        raise ApiServerConnectionError("The server is not running. `skyhop api start` starts it.")

    def headers(self) -> dict[str, str]:
        if self.remote is None:
            return {"X-Skyhop-User": quote(user_name(), errors="replace")}
        login = {"Authorization": f"Bearer {self.remote.token}"} if self.remote.token else {}
        return {versions.HEADER: __version__, **login}

    def refusal(self, status: int, content: bytes, version: str | None) -> Exception:
        """`version` is the header by which a server names its own."""
        with suppress(msgspec.MsgspecError, UnicodeError):
            failure = msgspec.json.decode(content, type=Failure)
            if status == 429:
                return Broken(failure.message.rstrip("."))
            is_unknown = status in (404, 405) and failure.kind == "NotSupportedError"
            if is_unknown and (ahead := versions.lead(client=__version__, server=version)):
                return APIVersionMismatchError(
                    f"The server, skyhop {version!s:.40}, does not know this call. "
                    f"Upgrade the {'server' if ahead > 0 else 'client'}."
                )
            if status == 401 and self.remote and (variable := self.remote.token_variable):
                said = f"{failure.message} First unset {variable}, which holds this token and beats a login."
                return msgspec.structs.replace(failure, message=said).error()
            return failure.error()
        if self.remote is None or status >= 500 or status == 429:
            # What a server that is shutting down or has no leader, or a proxy before it, answers.
            said = content.decode(errors="replace").strip().partition("\n")[0][:200].rstrip(".")
            return Broken(f"HTTP {status}" + f": {said}" * (bool(said) and "<" not in said))
        advice = _PROXY_ADVICE.get(status, f"Check the address, which is from {self.remote.source}.")
        return ApiServerConnectionError(
            f"{self.remote.url} answered HTTP {status}, and not as skyhop. {advice}"
        )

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
        host, prefix = (self.remote.host, self.remote.prefix) if self.remote else ("skyhop", "")
        connection = self.connect()
        connection.settimeout(silence_s)
        try:
            with _translated(self.remote):
                # A refusal may come before the whole body has gone.
                with suppress(BrokenPipeError, ConnectionResetError):
                    exchange.send(
                        connection, method, prefix + path, {"Host": host, **self.headers()}, content
                    )
                reply = exchange.Reply(connection)
            with io.BufferedReader(reply) as stream:
                version = next(iter(reply.headers(versions.HEADER)), None)
                if self.remote and (problem := versions.mismatch(client=__version__, server=version)):
                    raise APIVersionMismatchError(problem)
                for warning in reply.headers(WARNING_HEADER):
                    warn(unquote(warning))
                if reply.status >= 300:
                    raise self.refusal(reply.status, Body(stream).whole(), version)
                yield Body(stream)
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
                if self.remote and not self._start_server:
                    raise ApiServerConnectionError(f"The server does not answer ({error}).") from None
                retries.pause(error)
            except msgspec.DecodeError:
                if self.remote is None:
                    raise
                raise self.refusal(200, b"", None) from None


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
def _translated(server: Remote | None = None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or str(error) or type(error).__name__
        raise Broken(f"{server.url}: {cause}" if server else cause) from None
