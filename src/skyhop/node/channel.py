"""The byte stream to a process or port on a node, which a provider opens."""

from __future__ import annotations

from typing import Protocol


class Stream(Protocol):
    """A two-way stream of bytes, with back-pressure. A broken connection raises `Unreachable`."""

    async def write(self, data: bytes) -> None: ...

    async def write_eof(self) -> None:
        """Close the sending side, where the transport can."""

    async def read(self) -> bytes:
        """The next bytes; empty at the end."""

    async def close(self) -> None:
        """Free the connection. Never raises, and is safe to repeat."""


class Channel(Stream, Protocol):
    """A process: `write` is its stdin and `read` its stdout. Read both outputs, or it may stall."""

    async def read_stderr(self) -> bytes: ...

    async def resize(self, columns: int, rows: int) -> None: ...

    async def wait(self) -> int:
        """The exit code."""
