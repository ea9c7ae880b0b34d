"""Tests wait for conditions, never for time to pass."""

import asyncio
import time


def until(condition, timeout=60, interval=0.05):
    """The first truthy result of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout} s"
        time.sleep(interval)
    return result


async def eventually(condition, timeout=60, interval=0.05):
    """The first truthy result of `await condition()`."""
    deadline = time.monotonic() + timeout
    while not (result := await condition()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout} s"
        await asyncio.sleep(interval)
    return result
