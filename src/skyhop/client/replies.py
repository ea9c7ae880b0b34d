"""A reply of the server: its body, or the error that it stands for."""

from __future__ import annotations

import io
from contextlib import suppress

import msgspec

from skyhop._version import __version__
from skyhop.client.remote import Remote
from skyhop.client.retries import Broken, Unavailable, as_broken
from skyhop.spec.errors import ApiServerConnectionError, APIVersionMismatchError
from skyhop.wire import versions
from skyhop.wire.requests import Failure

_PROXY_ADVICE = {
    413: "A proxy before it limits the size of a request: an admin must lift that, for uploads.",
    **dict.fromkeys(
        (301, 302, 303, 307, 308), "It redirects: give the final address, perhaps with https://."
    ),
}


class Body:
    """A streamed reply. Only its own failures become `Broken`, not those of whoever consumes it."""

    def __init__(self, response: io.BufferedIOBase) -> None:
        self._response = response

    def exactly(self, size: int) -> bytes:
        with as_broken():
            data = self._response.read(size) if size else b""
        if len(data) < size:
            raise Broken("the stream ended early")
        return data

    def line(self) -> bytes:
        with as_broken():
            line = self._response.readline()
        if not line.endswith(b"\n"):
            raise Broken("the stream ended early")
        return line

    def some(self) -> bytes:
        """Empty at the end."""
        with as_broken():
            return self._response.read1(1 << 20)

    def whole(self) -> bytes:
        with as_broken():
            return self._response.read()


def refusal(server: Remote | None, status: int, content: bytes, version: str | None) -> Exception:
    """What to raise: `Broken` if another try may work. `version` is the server's, from its header."""
    with suppress(msgspec.MsgspecError, UnicodeError):
        failure = msgspec.json.decode(content, type=Failure)
        if status == 429:
            return Unavailable(failure.message.rstrip("."))
        is_unknown = status in (404, 405) and failure.kind == "NotSupportedError"
        if is_unknown and (ahead := versions.lead(client=__version__, server=version)):
            return APIVersionMismatchError(
                f"The server, skyhop {version!s:.40}, does not know this call. "
                f"Upgrade the {'server' if ahead > 0 else 'client'}."
            )
        if status == 401 and server and (variable := server.token_variable):
            said = f"{failure.message} First unset {variable}, which holds this token and beats a login."
            return msgspec.structs.replace(failure, message=said).error()
        return failure.error()
    if server is None or status >= 500 or status == 429:
        # What a server that is shutting down or has no leader, or a proxy before it, answers.
        said = content.decode(errors="replace").strip().partition("\n")[0][:200].rstrip(".")
        if not said or "<" in said:
            return Broken(f"HTTP {status}")
        return (Unavailable if status == 503 else Broken)(f"HTTP {status}: {said}")
    advice = _PROXY_ADVICE.get(status, f"Check the address, which is from {server.source}.")
    return ApiServerConnectionError(f"{server.url} answered HTTP {status}, and not as skyhop. {advice}")
