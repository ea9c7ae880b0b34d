"""How much disk logs may take: the limits for a job and for a user, and the room that the database keeps."""

from __future__ import annotations

import errno
import logging
import math
import os
import shutil
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from skyhop.spec.config import get_nested

_log = logging.getLogger(__name__)

Limit = Literal["job", "user"]

# A log of this size is never cut, and may use the reserve: every job can tell how it began and ended.
SMALL_BYTES = 256 << 10
_RESERVE_BYTES, _RESERVE_SHARE = 256 << 20, 0.05
_WARN_AGAIN_AFTER_S = 300


@dataclass(frozen=True)
class LogLimits:
    """In stored bytes."""

    job: float = 10 << 30
    user: float = 100 << 30

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> LogLimits:
        def read(key: str, default: float) -> float:
            gib: float = get_nested(config, ("api_server", key), default / 2**30)
            return gib * 2**30 if gib >= 0 else math.inf

        return cls(read("max_log_gb", cls.job), read("log_quota_gb", cls.user))


def stall_notice(error: OSError) -> str:
    return f"The server cannot store output ({error.strerror}), so it waits on the node until that passes."


class LogSpace:
    def __init__(self, root: Path, limits: LogLimits) -> None:
        self.used: Counter[str] = Counter()  # by user
        self._root = root
        self._limits = limits
        self._failed_at = -math.inf

    def allowance(self, user: str, stored: int) -> tuple[int, Limit]:
        """The most that a log of this user and size may hold, and which limit says so."""
        left = self._limits.user - (self.used[user] - stored)
        most = min(self._limits.job, left, 2**62)
        return max(SMALL_BYTES, int(most)), "user" if left < self._limits.job else "job"

    def check_room(self, stored: int, more: int) -> None:
        """Raises as a full disk does, a little sooner, so that the database can still be written."""
        if stored + more > SMALL_BYTES:
            disk = shutil.disk_usage(self._root)
            if disk.total and disk.free - more < min(_RESERVE_BYTES, disk.total * _RESERVE_SHARE):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def log_failure(self, error: OSError) -> None:
        """Warns once for a spell of failures, however long it lasts."""
        if time.monotonic() - self._failed_at > _WARN_AGAIN_AFTER_S:
            _log.warning(
                "Jobs' output cannot be stored in %s: %s. It waits on the nodes until that passes.",
                self._root,
                error.strerror,
            )
        self._failed_at = time.monotonic()
