"""What travels over a tunnel: a websocket of binary messages, each of which starts with its `Kind`.

The client sends OPEN, and the server answers READY or FAILED. Each side then sends at most `WINDOW_BYTES`
of DATA and STDERR beyond what the other has given back as CREDIT. So both can always read, and a signal, a
ping or a hang-up is never stuck behind input that nobody takes. Unknown kinds are ignored.
"""

from __future__ import annotations

from enum import IntEnum

import msgspec

WINDOW_BYTES = 1 << 20
CHUNK_BYTES = 128 << 10
MAX_COMMAND_BYTES = 100_000  # it becomes one argument, and Linux allows 128 KiB


class Kind(IntEnum):
    OPEN = 0  # a `Purpose`
    READY = 1
    DATA = 2
    STDERR = 3
    EOF = 4  # no more DATA in this direction
    CREDIT = 5  # a number of bytes
    CONTROL = 6  # a `Control`
    DONE = 7  # the exit code; the last message
    FAILED = 8  # a `Failure`; the last message


class Resize(msgspec.Struct, frozen=True, tag="resize"):
    columns: int
    rows: int


class Signal(msgspec.Struct, frozen=True, tag="signal"):
    name: str  # without "SIG"


class Shell(msgspec.Struct, frozen=True, tag="shell"):
    """A command, or else a shell. It gets a terminal if it has a `size`."""

    command: bytes | None = None
    size: Resize | None = None
    env: dict[str, str] = {}


class Port(msgspec.Struct, frozen=True, tag="port"):
    """One TCP connection."""

    port: int


class Hold(msgspec.Struct, frozen=True, tag="hold"):
    """Carries nothing, and counts as a session for autostop."""


class Ssh(msgspec.Struct, frozen=True, tag="ssh"):
    """An SSH connection, which the server ends."""


Purpose = Shell | Port | Hold | Ssh
Control = Resize | Signal


def message(kind: Kind, value: object = b"") -> bytes:
    """Encodes a message. Bytes go as they are, and anything else as JSON."""
    return bytes([kind]) + (value if isinstance(value, bytes) else msgspec.json.encode(value))
