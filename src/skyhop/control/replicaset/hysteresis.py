"""A pool's or a service's size follows the load only once that has pointed the same way for a while."""

from __future__ import annotations

Drift = tuple[int, float]  # 1 for up or -1 for down, and since when


def follow(
    before: Drift | None, change: int, now: float, *, up_delay_s: float, down_delay_s: float
) -> tuple[Drift, float]:
    """The drift now that the load asks for `change`, and when that change is due."""
    way = 1 if change > 0 else -1
    since = before[1] if before and before[0] == way else now
    return (way, since), since + (up_delay_s if way > 0 else down_delay_s)
