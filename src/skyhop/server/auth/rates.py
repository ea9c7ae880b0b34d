"""How often each caller may call. Pure."""

from __future__ import annotations

_BURST_S = 10
_MAX_CALLERS = 10_000


class Rates:
    """A caller may use up ten seconds' worth at once."""

    def __init__(self) -> None:
        self._paid_until: dict[str, float] = {}

    def admit(self, caller: str, per_second: float, now: float) -> bool:
        paid_until = max(now, self._paid_until.pop(caller, now))
        is_admitted = paid_until - now < _BURST_S
        self._paid_until[caller] = paid_until + is_admitted / per_second
        if len(self._paid_until) > _MAX_CALLERS:
            del self._paid_until[next(iter(self._paid_until))]
        return is_admitted
