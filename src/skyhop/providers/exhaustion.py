"""Keeps this process's own lack of files, memory, ports or disk from being blamed on a back end."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from skyhop.spec.errors import Unreachable
from skyhop.spec.exhaustion import shortage

_log = logging.getLogger(__name__)

_EPISODE_GAP_S = 60
_last_seen: dict[str, float] = {}


class Exhausted(Unreachable):
    """The call failed on our side. It says nothing about the back end, and may work later."""


def exhaustion(error: BaseException | None) -> Exhausted | None:
    """The `Exhausted` to report in place of `error`, if a shortage is behind it.

    It also looks behind `raise ... from None`, which is how providers and plugins reword an `OSError`.
    """
    while error is not None:
        if isinstance(error, Exhausted):
            return error
        if what := shortage(error):
            return Exhausted(f"skyhop is out of {what} on its own machine. It goes on once there is room.")
        error = error.__context__
    return None


def raise_if_exhausted(error: BaseException) -> None:
    """For a handler that would otherwise draw a conclusion from `error`."""
    if found := exhaustion(error):
        raise found from None


@contextmanager
def reporting_exhaustion() -> Iterator[None]:
    """Raises `Exhausted` in place of any error that a shortage caused."""
    try:
        yield
    except Exception as error:
        raise_if_exhausted(error)
        raise


def once(trouble: str) -> bool:
    """False if it also came up in the last minute, so that lasting trouble takes one line of the log."""
    before, now = _last_seen.get(trouble, -math.inf), time.monotonic()
    _last_seen[trouble] = now
    return now - before > _EPISODE_GAP_S


def warn_once(message: object) -> None:
    if once(text := str(message)):
        _log.warning("%s", text)
