"""The result of one pass, which every controller's `decide` returns."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(kw_only=True)
class Result:
    """Says when the next pass is due. Each controller's subclass adds the rows and effects of its kind.

    With no requeue, the next pass comes only when something changes.
    """

    now: float  # the moment of the pass
    wake_at: float | None = None

    def requeue_at(self, deadline: float) -> None:
        """Asks for a pass at the deadline. One that has passed needs none, since this pass has seen it."""
        if deadline > self.now and (self.wake_at is None or deadline < self.wake_at):
            self.wake_at = deadline

    def requeue_now(self) -> None:
        """Asks for another pass as soon as this one is stored."""
        self.wake_at = self.now
