"""How much disk logs may take: the limits for a job and for a user, and the room that the database keeps."""

from __future__ import annotations

import errno
import math
import os
import shutil
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from skyhop.spec.config import get_nested
from skyhop.store.log_format import Limit

# A log of this size is never cut, and may use the reserve: every job can tell how it began and ended.
SMALL_BYTES = 256 << 10
_RESERVE_BYTES, _RESERVE_SHARE = 256 << 20, 0.05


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


@dataclass
class LogSpace:
    root: Path
    limits: LogLimits
    used: Counter[str] = field(default_factory=Counter)  # by user

    def allowance(self, user: str, stored: int) -> tuple[int, Limit]:
        """The most that a log of this user and size may hold, and which limit says so."""
        left = self.limits.user - (self.used[user] - stored)
        most = min(self.limits.job, left, 2**62)
        return max(SMALL_BYTES, int(most)), "user" if left < self.limits.job else "job"

    def check_room(self, stored: int, more: int) -> None:
        """Raises as a full disk does, a little sooner, so that the database can still be written."""
        if stored + more > SMALL_BYTES:
            disk = shutil.disk_usage(self.root)
            if disk.total and disk.free - more < min(_RESERVE_BYTES, disk.total * _RESERVE_SHARE):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
