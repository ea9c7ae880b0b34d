"""A histogram of durations, for the server's metrics."""

from __future__ import annotations

from bisect import bisect_left
from itertools import accumulate

_BOUNDS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.5, 1, 2.5, 10)


class Histogram:
    """Counts durations by bucket, so that a server which nobody scrapes never imports Prometheus's client."""

    def __init__(self) -> None:
        self.sum_s = 0.0
        self._counts = [0] * (len(_BOUNDS_S) + 1)

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(_BOUNDS_S, seconds)] += 1
        self.sum_s += seconds

    def buckets(self) -> list[tuple[str, float]]:
        """Each upper bound, with how many durations were within it."""
        return list(zip((*map(str, _BOUNDS_S), "+Inf"), accumulate(self._counts), strict=True))
