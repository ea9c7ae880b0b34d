"""Tells an error that means "this machine ran out of something" from one about a file or a peer.

Such an error does not say that the file is missing or the peer unwell, and the same call may work later.
"""

from __future__ import annotations

import errno
from typing import Literal

Shortage = Literal["open files", "memory", "disk space", "network ports", "processes"]

_SHORTAGES: dict[int | None, Shortage] = {
    errno.EMFILE: "open files",
    errno.ENFILE: "open files",
    errno.ENOMEM: "memory",
    errno.ENOBUFS: "memory",
    errno.ENOSPC: "disk space",
    errno.EDQUOT: "disk space",
    errno.EADDRNOTAVAIL: "network ports",  # from connect(); from bind() it means a wrong address
    errno.EAGAIN: "processes",  # from fork(); asyncio never lets a socket's own EAGAIN out
}
_OF_DATABASES: dict[str, Shortage] = {
    "SQLITE_FULL": "disk space",
    "SQLITE_IOERR_SHMSIZE": "disk space",
    "53100": "disk space",  # PostgreSQL's disk_full
}


def shortage(error: BaseException | None) -> Shortage | None:
    """What this process ran out of, if that is why `error`, or an error that it was raised from, happened.

    The answer completes a sentence such as "The server is out of ...".
    """
    while error is not None:
        if isinstance(error, MemoryError):
            return "memory"
        if isinstance(error, OSError) and error.errno in _SHORTAGES:
            return _SHORTAGES[error.errno]
        if code := getattr(error, "sqlite_errorname", None) or getattr(error, "sqlstate", None):
            return _OF_DATABASES.get(code)
        if isinstance(error, BaseExceptionGroup):
            return next(filter(None, map(shortage, error.exceptions)), None)
        error = error.__cause__
    return None
