"""Exponential back-off with jitter."""

from __future__ import annotations

import os
import zlib
from typing import NamedTuple


class Backoff(NamedTuple):
    """Pauses that grow from `first_s` to `max_s`. Jitter only shortens them, so `max_s` is a limit."""

    first_s: float
    max_s: float
    factor: float = 2.0
    jitter: float = 0.2  # the largest share that is taken off

    def delay_s(self, failures: int, key: object = None) -> float:
        """The pause after this many failures in a row, counted from 1.

        With a `key`, such as an id, the jitter is always the same for that key and count. A pure function
        passes one, so that each of its passes computes the same deadline.
        """
        full_s = min(self.max_s, self.first_s * self.factor ** min(max(failures - 1, 0), 64))
        seed = os.urandom(4) if key is None else f"{failures}/{key!r}".encode()
        return full_s * (1 - self.jitter * (zlib.crc32(seed) * 0x9E3779B1 % 2**32) / 2**32)
