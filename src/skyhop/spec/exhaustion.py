"""Recognises errors that mean that this process ran out of files, memory, disk, ports or processes.

Such an error does not say that a file is missing or a back end is down, and the same call may work later.
"""

from __future__ import annotations

import errno
import math
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal

from skyhop.spec.errors import Unreachable

HostResource = Literal["open files", "memory", "disk space", "network ports", "processes"]

_BY_ERRNO: dict[int | None, HostResource] = {
    errno.EMFILE: "open files",
    errno.ENFILE: "open files",
    errno.ENOMEM: "memory",
    errno.ENOBUFS: "memory",
    errno.ENOSPC: "disk space",
    errno.EDQUOT: "disk space",
    errno.EAGAIN: "processes",  # from fork(); asyncio never lets a socket's own EAGAIN out
}
_BY_DATABASE_CODE: dict[str, HostResource] = {
    "SQLITE_FULL": "disk space",
    "SQLITE_IOERR_SHMSIZE": "disk space",
    "53100": "disk space",  # PostgreSQL's disk_full
}
_REMEDIES: dict[HostResource, str] = {
    "open files": "Raise its limit with `ulimit -n` if this lasts",
    "memory": "Give it more if this lasts",
    "disk space": "Free some on the disk of its state folder or its database",
    "network ports": "See what holds this machine's ports if this lasts",
    "processes": "Raise its limit with `ulimit -u` if this lasts",
}
_SPARE_PORTS = 32
_PORTS_EPISODE_S = 60
_ports_lacked_at = -math.inf


class Exhausted(Unreachable):
    """The call failed on our side. It says nothing about the back end, and may work later."""


def exhausted_resource(error: BaseException | None) -> HostResource | None:
    """What this process ran out of, if that is why `error`, or an error that it was raised from, happened.

    The answer completes a sentence such as "The server is out of ...".
    """
    while error is not None:
        if isinstance(error, MemoryError):
            return "memory"
        if isinstance(error, OSError) and error.errno in _BY_ERRNO:
            return _BY_ERRNO[error.errno]
        if isinstance(error, OSError) and error.errno == errno.EADDRNOTAVAIL and _lacks_ports():
            return "network ports"
        if code := getattr(error, "sqlite_errorname", None) or getattr(error, "sqlstate", None):
            return _BY_DATABASE_CODE.get(code)
        if isinstance(error, BaseExceptionGroup):
            return next(filter(None, map(exhausted_resource, error.exceptions)), None)
        error = error.__cause__
    return None


def as_exhausted(error: BaseException | None) -> Exhausted | None:
    """The `Exhausted` to report in place of `error`, if an exhausted resource caused it.

    It also looks behind `raise ... from None`, which is how providers and plugins reword an `OSError`.
    """
    while error is not None:
        if isinstance(error, Exhausted):
            return error
        if what := exhausted_resource(error):
            return Exhausted(f"skyhop is out of {what} on its own machine. It goes on once there is room.")
        error = error.__context__
    return None


def raise_if_exhausted(error: BaseException) -> None:
    """Raises `Exhausted` if that caused `error`, so that a handler does not blame a back end for it."""
    if found := as_exhausted(error):
        raise found from None


@contextmanager
def reporting_exhaustion() -> Iterator[None]:
    """Raises `Exhausted` in place of any error that an exhausted resource caused."""
    try:
        yield
    except Exception as error:
        raise_if_exhausted(error)
        raise


def server_exhausted_message(resource: HostResource) -> str:
    return f"The server is out of {resource}. {_REMEDIES[resource]}; it recovers by itself."


def _lacks_ports() -> bool:
    """Whether hardly any local port is free, or was a moment ago: they come back in bursts.

    The errno does not tell. It is also that of an address that this machine cannot use, such as ::1 with
    IPv6 turned off, and no wait cures that.
    """
    global _ports_lacked_at
    try:
        with ExitStack() as held:
            for _ in range(_SPARE_PORTS):
                held.enter_context(socket.socket()).bind(("", 0))  # it never listens
    except OSError:
        _ports_lacked_at = time.monotonic()
    return time.monotonic() - _ports_lacked_at < _PORTS_EPISODE_S
