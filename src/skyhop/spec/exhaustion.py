"""Tells an error that means "this machine ran out of something" from one about a file or a peer.

Such an error does not say that the file is missing or the peer unwell, and the same call may work later.
"""

from __future__ import annotations

import errno
import math
import socket
import time
from contextlib import ExitStack
from typing import Literal

Shortage = Literal["open files", "memory", "disk space", "network ports", "processes"]

_SHORTAGES: dict[int | None, Shortage] = {
    errno.EMFILE: "open files",
    errno.ENFILE: "open files",
    errno.ENOMEM: "memory",
    errno.ENOBUFS: "memory",
    errno.ENOSPC: "disk space",
    errno.EDQUOT: "disk space",
    errno.EAGAIN: "processes",  # from fork(); asyncio never lets a socket's own EAGAIN out
}
_OF_DATABASES: dict[str, Shortage] = {
    "SQLITE_FULL": "disk space",
    "SQLITE_IOERR_SHMSIZE": "disk space",
    "53100": "disk space",  # PostgreSQL's disk_full
}
_SPARE_PORTS = 32
_PORTS_EPISODE_S = 60
_ports_lacked_at = -math.inf


def shortage(error: BaseException | None) -> Shortage | None:
    """What this process ran out of, if that is why `error`, or an error that it was raised from, happened.

    The answer completes a sentence such as "The server is out of ...".
    """
    while error is not None:
        if isinstance(error, MemoryError):
            return "memory"
        if isinstance(error, OSError) and error.errno in _SHORTAGES:
            return _SHORTAGES[error.errno]
        if isinstance(error, OSError) and error.errno == errno.EADDRNOTAVAIL and _lacks_ports():
            return "network ports"
        if code := getattr(error, "sqlite_errorname", None) or getattr(error, "sqlstate", None):
            return _OF_DATABASES.get(code)
        if isinstance(error, BaseExceptionGroup):
            return next(filter(None, map(shortage, error.exceptions)), None)
        error = error.__cause__
    return None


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
