"""The result of one pass, which every controller's `decide` returns."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(kw_only=True)
class PassResult:
    """Says when the next pass is due. Each controller's subclass adds the rows and effects of its kind.

    With no requeue, the next pass comes only when something changes.
    """

    now: float  # the moment of the pass
    wake_at: float | None = None

    def requeue_at(self, deadline: float) -> None:
        """Asks for a pass at the deadline, unless that is infinite or this pass has already seen it."""
        if self.now < deadline < (math.inf if self.wake_at is None else self.wake_at):
            self.wake_at = deadline

    def requeue_now(self) -> None:
        """Asks for another pass as soon as this one is stored."""
        self.wake_at = self.now
