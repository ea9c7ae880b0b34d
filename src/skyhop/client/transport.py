"""HTTP to the server. Every call is safe to repeat, so a broken or silent connection is simply replaced."""

from __future__ import annotations

import io
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, count
from typing import Any, Literal, NamedTuple, TypeVar
from urllib.parse import quote, unquote, urlencode, urlsplit

import msgspec

from skyhop._version import __version__
from skyhop.client import http_exchange, local_server, remote, server_clock
from skyhop.client.console import warn
from skyhop.client.remote import RemoteServer
from skyhop.client.retries import (
    ConnectionLost,
    ConnectionSilent,
    Retries,
    ServerUnavailable,
    Watchdog,
    back_off,
    wrap_os_errors,
)
from skyhop.spec.errors import ApiServerConnectionError, APIVersionMismatchError, InvalidTaskError
from skyhop.wire import liveness, versions
from skyhop.wire.home import KEYS_HEADER, Home
from skyhop.wire.liveness import SILENCE_S, CallState
from skyhop.wire.requests import WARNING_HEADER, Failure

T = TypeVar("T")

_QUERY_TIMEOUT_S = 5
_SETTLED_S = 0.02
_SETTLING_TRIES = 6
# A server before 0.3 cannot say that it is still at work on a call, which may wait this long for a back end.
OLD_SERVER_CALL_S = 660
_PROXY_ADVICE = {
    413: "A proxy before it limits the size of a request: an admin must lift that, for uploads.",
    **dict.fromkeys(
        (301, 302, 303, 307, 308), "It redirects: give the final address, perhaps with https://."
    ),
}


class _HttpRequest(NamedTuple):
    method: str
    path: str
    headers: dict[str, str]
    content: bytes | Iterable[bytes] | None = None


class Transport:
    """Calls to the local server or a team's, which are retried across lost connections."""

    def __init__(
        self, *, start_server: bool = True, server: RemoteServer | Literal["local"] | None = None
    ) -> None:
        """Without `start_server`, a remote server that does not answer is not waited for either."""
        self.home = Home()
        self.remote = None if server == "local" else server or remote.find()
        self.host, self.prefix = urlsplit(self.remote.url)[1:3] if self.remote else ("skyhop", "")
        self._start_server = start_server

    def connect(self) -> socket.socket:
        if self.remote:
            with wrap_os_errors(self.remote):
                return self.remote.connect()
        if connection := local_server.connect(self.home, start=self._start_server):
            return connection
        raise ApiServerConnectionError("The server is not running. `skyhop api start` starts it.")

    def headers(self) -> dict[str, str]:
        if self.remote is None:
            return {"X-Skyhop-User": quote(user_name(), errors="replace"), KEYS_HEADER: self._current_keys()}
        login = {"Authorization": f"Bearer {self.remote.token}"} if self.remote.token else {}
        return {versions.HEADER: __version__, **login}

    def _current_keys(self) -> str:
        """The cloud keys in this shell, with which the user's own server replaces ones that were rotated."""
        names = address.secret_variables if (address := self.home.address()) else ()
        return urlencode({name: os.environ[name] for name in names if name in os.environ}, errors="replace")

    def call(self, method: str, path: str, body: object = None, *, reply: type[T]) -> T:
        """Sends a JSON call, and returns its reply as the type `reply`. Raises the server's own error."""
        try:
            encoded = None if body is None else msgspec.json.encode(body)
        except UnicodeError:
            raise InvalidTaskError("A value, path or variable is not valid UTF-8 text.") from None
        request = _HttpRequest(method, path, {liveness.CALL_HEADER: new_call_id()}, encoded)
        return self._call_with_retries(lambda _: request, reply)

    def send(self, path: str, chunks: Callable[[], Iterable[bytes]], *, reply: type[T]) -> T:
        """Uploads what `chunks` gives, which must be the same each time. A new connection sends the rest."""
        id, furthest, tries = new_call_id(), 0, count()

        def rest(retries: Retries) -> _HttpRequest:
            nonlocal furthest
            offset = self._received_bytes(id) if next(tries) else 0
            if offset > furthest:
                furthest = offset
                retries.progressed()
            headers = {liveness.CALL_HEADER: id, liveness.OFFSET_HEADER: str(offset)}
            return _HttpRequest("POST", path, headers, _wrap_source_errors(_skip_bytes(offset, chunks())))

        try:
            return self._call_with_retries(rest, reply)
        except BaseException:
            self.abandon_call(id)
            raise

    @contextmanager
    def open(
        self,
        method: str,
        path: str,
        content: bytes | None = None,
        *,
        retries: Retries | None = None,
        old_server_s: float = SILENCE_S,
    ) -> Iterator[ResponseBody]:
        """One try at a stream. Raises the server's own error, or `ConnectionLost`.

        `retries` counts it as progress when the stream is quiet and the server says that it is well.
        """
        id = new_call_id()
        request = _HttpRequest(method, path, {liveness.CALL_HEADER: id}, content)
        try:
            with self._attempt(request, retries or Retries(), old_server_s) as body:
                yield body
        except ConnectionSilent:
            self.abandon_call(id)  # the server would go on writing to it
            raise

    def get_once(self, path: str, timeout_s: float) -> bytes:
        """One try at a GET that is not worth a wait. Raises the server's own error, or `ConnectionLost`."""
        with self.connect() as connection:
            connection.settimeout(timeout_s)
            with self._exchange(connection, _HttpRequest("GET", path, {})) as body:
                return body.read_all()

    def abandon_call(self, call_id: str) -> None:
        """Lets the server free at once what it holds for the call."""
        with suppress(OSError):
            self._query_call(liveness.END_HEADER, call_id)

    def _call_with_retries(self, prepare: Callable[[Retries], _HttpRequest], reply: type[T]) -> T:
        """Makes a call until it is answered. `prepare` gives each try's request."""
        retries, was_silent = Retries(), False
        while True:
            try:
                request = prepare(retries)
                is_repeatable = request.method == "GET" and not was_silent  # a read may be repeated once
                old_server_s = SILENCE_S if is_repeatable else OLD_SERVER_CALL_S
                with self._attempt(request, retries, old_server_s) as body:
                    return msgspec.json.decode(body.read_all(), type=reply)
            except ConnectionLost as error:
                if self.remote and not self._start_server:
                    raise ApiServerConnectionError(f"The server does not answer ({error}).") from None
                was_silent |= isinstance(error, ConnectionSilent)
                retries.pause(error)
            except msgspec.DecodeError:
                if self.remote is None:
                    raise
                raise response_error(self.remote, 200, b"", None) from None

    @contextmanager
    def _attempt(
        self, request: _HttpRequest, retries: Retries, old_server_s: float
    ) -> Iterator[ResponseBody]:
        query_state = partial(self._query_call, liveness.ASK_HEADER, request.headers[liveness.CALL_HEADER])
        with self.connect() as connection:
            watched = Watchdog(connection, query_state, retries.server_is_working, old_server_s)
            with self._exchange(watched, request) as body:
                yield body

    @contextmanager
    def _exchange(
        self, connection: http_exchange.SocketLike, request: _HttpRequest
    ) -> Iterator[ResponseBody]:
        try:
            with wrap_os_errors(self.remote):
                # A refusal may come before the whole body has gone.
                with suppress(BrokenPipeError, ConnectionResetError):
                    self._send_request(connection, request)
                reply = http_exchange.HttpResponse(connection)
        except _SourceError as error:
            raise error.args[0] from None
        if isinstance(connection, Watchdog):
            connection.body_bytes = reply.body_bytes
        with io.BufferedReader(reply) as stream:
            server_clock.note(next(iter(reply.headers("Date")), None) if self.remote else None)
            version = next(iter(reply.headers(versions.HEADER)), None)
            if self.remote and (problem := versions.mismatch(client=__version__, server=version)):
                raise APIVersionMismatchError(problem)
            for warning in reply.headers(WARNING_HEADER):
                warn(unquote(warning))
            if reply.status >= 300:
                raise response_error(self.remote, reply.status, ResponseBody(stream).read_all(), version)
            yield ResponseBody(stream)

    def _send_request(self, connection: http_exchange.SocketLike, request: _HttpRequest) -> None:
        headers = {"Host": self.host, **self.headers(), **request.headers}
        http_exchange.send(connection, request.method, self.prefix + request.path, headers, request.content)

    def _received_bytes(self, call_id: str) -> int:
        """How much of an upload the server has, once it has read what the last connection still brought."""
        try:
            with wrap_os_errors(self.remote):
                for attempt in range(_SETTLING_TRIES):
                    back_off(attempt + 1)
                    state = self._query_call(liveness.ASK_HEADER, call_id)
                    if not state or not state.is_known or state.waiting_s >= _SETTLED_S:
                        break
        except ConnectionLost:
            if self.remote:
                raise
            return 0  # the next try starts the local server again
        return state.received_bytes if state else 0

    def _query_call(self, header: str, call_id: str) -> CallState | None:
        """Asks about a call on a new connection. None from a server that cannot tell. Raises OSError."""
        try:
            if self.remote:
                connection: socket.socket | None = self.remote.connect(_QUERY_TIMEOUT_S)
            else:
                connection = local_server.connect(self.home, start=False)
        except ApiServerConnectionError as error:
            raise ConnectionError(str(error)) from None
        if connection is None:
            raise ConnectionError("the server is not running")
        with connection:
            connection.settimeout(_QUERY_TIMEOUT_S)
            headers = {header: call_id, "Cache-Control": "no-cache"}
            self._send_request(connection, _HttpRequest("GET", liveness.ASK_PATH, headers))
            with http_exchange.HttpResponse(connection) as reply:
                if reply.status >= 500 or reply.status == 429:
                    raise ConnectionError(f"HTTP {reply.status}")
                try:
                    return msgspec.json.decode(reply.readall(), type=CallState)
                except (msgspec.MsgspecError, UnicodeError):
                    return None


def new_call_id() -> str:
    return os.urandom(16).hex()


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


class _SourceError(Exception):
    """Carries an error of the upload's source past the code that takes OSError for a broken connection."""


def _skip_bytes(offset: int, chunks: Iterable[bytes]) -> Iterable[bytes]:
    """The chunks after `offset`. It skips at once, so that no connection waits while a file is reread."""
    rest = iter(chunks)
    while offset and (chunk := next(rest, None)) is not None:
        if len(chunk) > offset:
            return chain([chunk[offset:]], rest)
        offset -= len(chunk)
    return rest


def _wrap_source_errors(chunks: Iterable[bytes]) -> Iterator[bytes]:
    try:
        yield from chunks
    except OSError as error:
        raise _SourceError(error) from None


class ResponseBody:
    """A streamed reply. Only its own failures become `ConnectionLost`, not those of whoever consumes it."""

    def __init__(self, response: io.BufferedIOBase) -> None:
        self._response = response

    def exactly(self, size: int) -> bytes:
        with wrap_os_errors():
            data = self._response.read(size) if size else b""
        if len(data) < size:
            raise ConnectionLost("the stream ended early")
        return data

    def line(self) -> bytes:
        with wrap_os_errors():
            line = self._response.readline()
        if not line.endswith(b"\n"):
            raise ConnectionLost("the stream ended early")
        return line

    def read_chunk(self) -> bytes:
        """The next bytes that arrive, or none at the end."""
        with wrap_os_errors():
            return self._response.read1(1 << 20)

    def read_all(self) -> bytes:
        with wrap_os_errors():
            return self._response.read()


def response_error(
    server: RemoteServer | None, status: int, content: bytes, version: str | None
) -> Exception:
    """The error that a failed response stands for: `ConnectionLost` if another try may work."""
    with suppress(msgspec.MsgspecError, UnicodeError):
        failure = msgspec.json.decode(content, type=Failure)
        if status == 429:
            return ServerUnavailable(failure.message.rstrip("."))
        is_unknown = status in (404, 405) and failure.kind == "NotSupportedError"
        if is_unknown and (ahead := versions.releases_ahead(client=__version__, server=version)):
            return APIVersionMismatchError(
                f"The server, skyhop {version!s:.40}, does not know this call. "
                f"Upgrade the {'server' if ahead > 0 else 'client'}."
            )
        if status == 401 and server and (variable := server.token_variable):
            hint = f"First unset {variable}, which holds this token and beats a login."
            failure = Failure.of(failure.error(), hint=hint)
        return failure.error()
    if server is None or status >= 500 or status == 429:
        # What a server that is shutting down or has no leader, or a proxy before it, answers.
        text = content.decode(errors="replace").strip().partition("\n")[0][:200].rstrip(".")
        if not text or "<" in text:
            return ConnectionLost(f"HTTP {status}")
        return (ServerUnavailable if status == 503 else ConnectionLost)(f"HTTP {status}: {text}")
    advice = _PROXY_ADVICE.get(status, f"Check the address, which is from {server.source}.")
    return ApiServerConnectionError(f"{server.url} answered HTTP {status}, and not as skyhop. {advice}")
