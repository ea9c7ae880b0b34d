"""A rate limit for log lines, so that a problem that lasts is logged once."""

from __future__ import annotations

import logging
import math
import time

_log = logging.getLogger(__name__)

_QUIET_S = 60
_last_seen: dict[str, float] = {}


def should_log(key: str) -> bool:
    """Counts an occurrence of `key`, and says whether it is the first after a minute without one."""
    before, now = _last_seen.get(key, -math.inf), time.monotonic()
    _last_seen[key] = now
    return now - before > _QUIET_S


def warn_once(message: object) -> None:
    if should_log(text := str(message)):
        _log.warning("%s", text)
