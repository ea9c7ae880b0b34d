"""The server's time, which stamps every record. A client's own clock may be far from it."""

from __future__ import annotations

import time

# A Date header is in whole seconds, and may have been made a moment before its reply.
_NEGLIGIBLE_S = 5

_last_reply: tuple[str, float] | None = None


def note(date: str | None) -> None:
    """Takes the Date header of a remote server's reply, or None for a server on this machine."""
    global _last_reply
    _last_reply = (date, time.time()) if date else None


def now() -> float:
    if _last_reply is None:
        return time.time()
    from email.utils import mktime_tz, parsedate_tz  # slow to import

    date, received_at = _last_reply
    ahead_s = mktime_tz(parsed) - received_at if (parsed := parsedate_tz(date)) else 0
    return time.time() + (ahead_s if abs(ahead_s) > _NEGLIGIBLE_S else 0)
