"""Tells whoever waits that something stored has changed. A signal carries no data: read the store again."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class ChangeSignal:
    """One waiter's signal. It remembers a change that came during a read, so none is missed."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def set(self) -> None:
        self._event.set()

    def take(self) -> bool:
        """Whether there has been a change since the last time."""
        changed = self._event.is_set()
        self._event.clear()
        return changed

    async def wait(self, timeout_s: float | None = None) -> bool:
        """Waits for a change. False if the time ran out first."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._event.wait()
        return self.take()


class Signals:
    def __init__(self) -> None:
        self._waiting: dict[str, set[ChangeSignal]] = {}

    @contextmanager
    def watch(self, *subjects: str) -> Iterator[ChangeSignal]:
        signal = ChangeSignal()
        for subject in subjects:
            self._waiting.setdefault(subject, set()).add(signal)
        try:
            yield signal
        finally:
            for subject in set(subjects):
                self._waiting[subject].discard(signal)
                if not self._waiting[subject]:
                    del self._waiting[subject]

    def notify(self, subject: str) -> None:
        for signal in self._waiting.get(subject, ()):
            signal.set()
