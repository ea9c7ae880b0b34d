"""Lines for the user that are not a command's result. They go to stderr, so that stdout can be piped."""

from __future__ import annotations

import os
import sys
import threading
import time
from types import TracebackType
from typing import TextIO

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_COLOURS = {"red": 31, "green": 32, "yellow": 33, "dim": 2}

_warned: set[str] = set()


def paint(text: str, colour: str, stream: TextIO) -> str:
    return (
        f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m"
        if _is_terminal(stream) and not os.environ.get("NO_COLOR")
        else text
    )


def printable(text: str) -> str:
    """Text from a back end or another user, without what a terminal would act on."""
    return text if text.isprintable() else "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text)


def inform(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """Each warning is given once."""
    if message not in _warned:
        _warned.add(message)
        print(paint("Warning:", "yellow", sys.stderr), printable(message), file=sys.stderr, flush=True)


class StatusLine:
    """On a terminal, one line, redrawn with a spinner and the time. Elsewhere, a plain line per change."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._live = _is_terminal(stream)
        self._text = ""
        self._since = 0.0
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def __enter__(self) -> StatusLine:
        if self._live:
            threading.Thread(target=self._spin, daemon=True).start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._closed.set()
        self.show("")

    def show(self, text: str) -> None:
        with self._lock:
            self._erase()
            if text and not self._live and text != self._text:
                print(printable(text), file=self._stream, flush=True)
            self._text, self._since = text, time.monotonic()

    def keep(self, text: str) -> None:
        """A line that stays."""
        with self._lock:
            self._erase()
            print(text, file=self._stream, flush=True)

    def _erase(self) -> None:
        if self._live and self._text:
            print("\r\x1b[K", end="", file=self._stream, flush=True)

    def _spin(self) -> None:
        turns = 0
        while not self._closed.wait(0.1):
            turns += 1
            with self._lock:
                if self._text:
                    waited = f" ({time.monotonic() - self._since:.0f} s)"
                    room = max(
                        20, (os.get_terminal_size(self._stream.fileno()).columns or 80) - len(waited) - 3
                    )
                    text = printable(" ".join(self._text.split()))
                    text = text if len(text) <= room else text[: room - 1] + "…"
                    line = f"{_SPINNER[turns % len(_SPINNER)]} {text}{paint(waited, 'dim', self._stream)}"
                    print(f"\r{line}\x1b[K", end="", file=self._stream, flush=True)


def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"
