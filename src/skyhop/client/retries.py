"""Lost and silent connections to the server: noticing them, and how long to retry.

`wire/liveness.py` describes how the server helps to tell a slow call from a silent connection.
"""

from __future__ import annotations

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from skyhop.client import remote
from skyhop.client.console import inform
from skyhop.client.remote import RemoteServer
from skyhop.spec.errors import ApiServerConnectionError
from skyhop.spec.exhaustion import exhausted_resource
from skyhop.wire.liveness import HEARTBEAT_S, SILENCE_S, CallState

_RETRY_FOR_S = 60
_LONGEST_TRY_S = 30
_NOTICE_AFTER_S = 3
_CHECK_S = HEARTBEAT_S + 1
_SEND_BYTES = 256 << 10


class ConnectionLost(Exception):
    """The connection failed or ended early."""


class ConnectionSilent(ConnectionLost):
    """The connection stayed open, and carried nothing."""


class ServerUnavailable(ConnectionLost):
    """The call cannot be made now, for a known reason that is not the address."""


class Retries:
    """Allows another try until failures have gone on for too long without progress."""

    def __init__(self) -> None:
        self._failed_at: float | None = None
        self._failing_s, self._failures = 0.0, 0
        self._has_notified = self._was_working = False

    def progressed(self) -> None:
        self._failed_at, self._failing_s, self._failures = None, 0, 0

    def server_is_working(self) -> None:
        """Notes that the server is working on the call. That is progress, unless it then refuses it."""
        self._was_working = True

    def pause(self, error: ConnectionLost) -> None:
        """Waits before the next try, or raises once failures have lasted too long."""
        if self._was_working and not isinstance(error, ServerUnavailable):
            self.progressed()
        self._was_working = False
        now = time.monotonic()
        began = self._failed_at or (now - SILENCE_S if isinstance(error, ConnectionSilent) else now)
        self._failing_s += min(now - began, _LONGEST_TRY_S)  # any more was spent suspended
        self._failed_at = now
        if self._failing_s > _RETRY_FOR_S:
            raise _final_error(error) from None
        if self._failing_s > _NOTICE_AFTER_S and not self._has_notified:
            self._has_notified = True
            inform(f"Waiting for the server ({error}).")
        if self._failures:  # the first retry is immediate
            back_off(self._failures)
        self._failures += 1


def back_off(failures: int) -> None:
    from skyhop.common.backoff import Backoff  # not at the top, since most commands never retry

    time.sleep(Backoff(first_s=0.05, max_s=2).delay_s(failures))


def _final_error(error: ConnectionLost) -> ApiServerConnectionError:
    if isinstance(error, ServerUnavailable):
        return ApiServerConnectionError(
            f"The server has been unavailable for {_RETRY_FOR_S} s ({error}). Try again later; clusters and "
            "jobs are not affected."
        )
    advice = "See `skyhop api logs`, or restart it with `skyhop api stop`"
    if server := remote.find():
        advice = f"Check its address, which is from {server.source}, or ask its admin"
    return ApiServerConnectionError(
        f"The server has not answered for {_RETRY_FOR_S} s ({error}). {advice}; clusters and jobs are not "
        "affected."
    )


@contextmanager
def wrap_os_errors(server: RemoteServer | None = None) -> Iterator[None]:
    """Turns an OSError of the connection into `ConnectionLost`."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or str(error) or type(error).__name__
        if exhausted_resource(error):
            raise ServerUnavailable(f"on this machine: {cause}") from None
        kind = ConnectionSilent if isinstance(error, SilenceTimeout) else ConnectionLost
        raise kind(f"{server.url}: {cause}" if server else cause) from None


class SilenceTimeout(TimeoutError):
    """The watchdog found that the connection is open, and carries nothing."""


class Watchdog:
    """Sends and receives on a socket while the call makes progress, and then raises `SilenceTimeout`.

    Only time spent waiting here counts, so being suspended or blocked on output is not silence.
    """

    def __init__(
        self,
        connection: socket.socket,
        query_state: Callable[[], CallState | None],
        progressed: Callable[[], None],
        old_server_s: float,
    ) -> None:
        """`query_state` gives None for a server that cannot tell, which may be silent for `old_server_s`."""
        self.body_bytes: Callable[[], int] | None = None  # how much of the reply has come, once its head has
        self._connection, self._query_state, self._progressed = connection, query_state, progressed
        self._old_server_s, self._is_old_server = old_server_s, False
        self._silent_s, self._checked_at = 0.0, time.monotonic()
        self._has_sent_more = False
        connection.settimeout(_CHECK_S)

    def sendall(self, data: bytes) -> None:
        unsent = memoryview(data)
        while unsent:
            try:
                unsent = unsent[self._connection.send(unsent[:_SEND_BYTES]) :]
                self._has_sent_more = True
            except TimeoutError as error:
                if error.errno:  # the kernel's verdict, not our timer
                    raise
            # Also while sending works, since a stuck proxy may take all that it is given.
            if time.monotonic() - self._checked_at >= _CHECK_S and self._check().has_replied:
                raise BrokenPipeError("the server has answered already")

    def recv(self, size: int) -> bytes:
        self._checked_at, self._has_sent_more = time.monotonic(), False
        while True:
            try:
                data = self._connection.recv(size)
            except TimeoutError as error:
                if error.errno:
                    raise
            else:
                self._silent_s = 0
                return data
            self._check()

    def _check(self) -> CallState:
        """Asks the server how the call stands, and raises if the connection has been silent too long."""
        state = self._state()
        now = time.monotonic()
        self._silent_s += min(now - self._checked_at, 2 * _CHECK_S)  # any more was spent suspended
        if state.is_known and not self._has_missed(state):
            self._silent_s = state.waiting_s
            if state.waiting_s < _CHECK_S:
                self._progressed()
        elif not state.is_known and self._has_sent_more:  # a proxy may hold a request until it is whole
            self._silent_s = 0
            if self._is_old_server:
                self._progressed()
        self._checked_at, self._has_sent_more = now, False
        # The limit is met at a check, which may come that much later.
        if self._silent_s > (self._old_server_s if self._is_old_server else SILENCE_S - _CHECK_S / 2):
            raise SilenceTimeout(f"the connection was silent for {self._silent_s:.0f} s")
        return state

    def _state(self) -> CallState:
        try:
            state = None if self._is_old_server else self._query_state()
        except OSError:
            return CallState(is_known=False)
        self._is_old_server = state is None
        return state or CallState(is_known=False)

    def _has_missed(self, state: CallState) -> bool:
        """Whether the server has sent something that has not come."""
        return state.has_replied and (self.body_bytes is None or self.body_bytes() < state.sent_bytes)
