"""Notices when a call's connection has gone silent. `wire/liveness.py` describes how the server helps."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable

from skyhop.wire.liveness import HEARTBEAT_S, SILENCE_S, CallState

_CHECK_S = HEARTBEAT_S + 1
_SEND_BYTES = 256 << 10


class Silent(TimeoutError):
    """The connection is open, and carries nothing."""


class Watchdog:
    """Sends and receives on a socket for as long as the call makes progress, and then raises `Silent`.

    Only time spent waiting here counts, so being suspended or blocked on output is not silence.
    """

    def __init__(
        self,
        connection: socket.socket,
        ask: Callable[[], CallState | None],
        progressed: Callable[[], None],
        old_server_s: float,
    ) -> None:
        """`ask` gives None for a server that cannot tell. That one may then be silent for `old_server_s`."""
        self.body_bytes: Callable[[], int] | None = None  # how much of the reply has come, once its head has
        self._connection, self._ask, self._progressed = connection, ask, progressed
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
            raise Silent(f"the connection was silent for {self._silent_s:.0f} s")
        return state

    def _state(self) -> CallState:
        try:
            state = None if self._is_old_server else self._ask()
        except OSError:
            return CallState(is_known=False)
        self._is_old_server = state is None
        return state or CallState(is_known=False)

    def _has_missed(self, state: CallState) -> bool:
        """Whether the server has sent something that has not come."""
        return state.has_replied and (self.body_bytes is None or self.body_bytes() < state.sent_bytes)
