"""What Ctrl-C says, since it never ends the work itself."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from skyhop.client.notices import say


def detaches(what: str, cancel: str) -> AbstractContextManager[None]:
    return _on_interrupt(f"Detached; the {what} goes on. To end it: skyhop {cancel}")


def may_have_arrived(listing: str) -> AbstractContextManager[None]:
    """For the time in which a call is being sent. The server acts on one that it has, answered or not."""
    return _on_interrupt(
        f"Interrupted. If the server had the task already, it goes on: see `skyhop {listing}`."
    )


@contextmanager
def _on_interrupt(message: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        say(f"\n{message}")
        sys.exit(1)
