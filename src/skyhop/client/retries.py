"""The ways in which a connection to the server fails, and how long a client keeps trying."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from skyhop.client import remote
from skyhop.client.notices import say
from skyhop.client.remote import Remote
from skyhop.client.watchdog import Silent
from skyhop.spec.errors import ApiServerConnectionError
from skyhop.spec.exhaustion import exhausted_resource
from skyhop.wire.liveness import SILENCE_S

_RETRY_FOR_S = 60
_LONGEST_TRY_S = 30
_NOTICE_AFTER_S = 3


class Broken(Exception):
    """The connection failed or ended early."""


class Silenced(Broken):
    """The connection stayed open, and carried nothing."""


class Unavailable(Broken):
    """It is known why the call cannot be made now, and the address is not at fault."""


class Retries:
    """Allows another try until failures have gone on for too long without progress."""

    def __init__(self) -> None:
        self._failed_at: float | None = None
        self._failing_s = self._pause_s = 0.0
        self._has_told = self._was_at_work = False

    def progressed(self) -> None:
        self._failed_at, self._failing_s, self._pause_s = None, 0, 0

    def server_is_at_work(self) -> None:
        """It counts as progress, unless the server then refuses the call and so discards that work."""
        self._was_at_work = True

    def pause(self, error: Broken) -> None:
        if self._was_at_work and not isinstance(error, Unavailable):
            self.progressed()
        self._was_at_work = False
        now = time.monotonic()
        began = self._failed_at or (now - SILENCE_S if isinstance(error, Silenced) else now)
        self._failing_s += min(now - began, _LONGEST_TRY_S)  # any more was spent suspended
        self._failed_at = now
        if self._failing_s > _RETRY_FOR_S:
            raise _given_up(error) from None
        if self._failing_s > _NOTICE_AFTER_S and not self._has_told:
            self._has_told = True
            say(f"Waiting for the server ({error}).")
        time.sleep(self._pause_s)
        self._pause_s = min(2, self._pause_s * 2 or 0.05)


def _given_up(error: Broken) -> ApiServerConnectionError:
    if isinstance(error, Unavailable):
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
def as_broken(server: Remote | None = None) -> Iterator[None]:
    """Turns an OSError of the connection into `Broken`."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or str(error) or type(error).__name__
        if exhausted_resource(error):
            raise Unavailable(f"on this machine: {cause}") from None
        kind = Silenced if isinstance(error, Silent) else Broken
        raise kind(f"{server.url}: {cause}" if server else cause) from None
