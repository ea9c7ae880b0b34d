"""Request rate and latency over a sliding window, in memory that does not grow with the rate."""

from __future__ import annotations

import math
from collections import Counter, deque
from dataclasses import dataclass, field

from skyhop.wire.services import Traffic

_STEPS_PER_DOUBLING = 8  # so a percentile is within 5%
_SHORTEST_WINDOW_S = 5


@dataclass
class _Second:
    requests: int = 0
    errors: int = 0
    latencies: Counter[int] = field(default_factory=Counter)


class Meter:
    def __init__(self) -> None:
        self.now = _Second()
        self._past: deque[_Second] = deque()
        self._total = _Second()

    def answered(self, latency_s: float) -> None:
        self.now.latencies[round(math.log2(latency_s + 1e-6) * _STEPS_PER_DOUBLING)] += 1

    def tick(self, window_s: int) -> None:
        """Moves the window on. Call it once a second."""
        last, total, self.now = self.now, self._total, _Second()
        self._past.append(last)
        total.requests += last.requests
        total.errors += last.errors
        total.latencies += last.latencies
        while len(self._past) > window_s:
            old = self._past.popleft()
            total.requests -= old.requests
            total.errors -= old.errors
            total.latencies -= old.latencies

    def traffic(self, window_s: int, *, in_flight: int, held: int) -> Traffic:
        # A balancer that has just started must not take the time before that for silence.
        seconds = min(window_s, max(_SHORTEST_WINDOW_S, len(self._past)))
        requests, errors = round(self._total.requests / seconds, 4), round(self._total.errors / seconds, 4)
        return Traffic(requests, errors, self._ms(0.5), self._ms(0.99), in_flight, held)

    def _ms(self, share: float) -> float | None:
        left = self._total.latencies.total() * share
        for step, count in sorted(self._total.latencies.items()):
            if (left := left - count) <= 0:
                return round(1000 * math.pow(2, step / _STEPS_PER_DOUBLING), 2)
        return None
