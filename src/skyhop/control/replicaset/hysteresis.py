"""Hysteresis: a replica set's size follows the load only once that has pointed one way for a while."""

from __future__ import annotations

from skyhop.control.runtime.result import Result
from skyhop.store.managed import ReplicaSet


def resize(step: Result, row: ReplicaSet, wanted: int, *, up_delay_s: float, down_delay_s: float) -> None:
    """Sets the target to `wanted` if the delay is over, or else asks for a pass when it will be."""
    if wanted == row.target:
        row.drift = None
        return
    direction = 1 if wanted > row.target else -1
    since = row.drift[1] if row.drift and row.drift[0] == direction else step.now
    due_at = since + (up_delay_s if direction > 0 else down_delay_s)
    if (
        step.now >= due_at or row.target == 0
    ):  # with no member at all, work is waiting and a delay cannot help
        row.target, row.drift = wanted, None
    else:
        row.drift = direction, since
        step.requeue_at(due_at)
