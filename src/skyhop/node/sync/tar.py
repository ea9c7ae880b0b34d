"""Files and links as a tar stream, in the GNU format, which GNU tar, BusyBox and bsdtar all read.

`tarfile` is not used: a stream's size must be known before it is made, and its headers are slow to make.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from struct import Struct
from zlib import adler32

from skyhop.wire.files import LINK, Entry, Span

SPAN_BYTES = 1 << 20
_BLOCK = 512
_RECORD = 20 * _BLOCK
_FIELD = 100
_MAGIC = b"ustar  "
_HEADER = Struct("100s48s8sc100s255s")
_CHECKSUM_BASE = sum(b" " * 8 + _MAGIC)

TarPart = bytes | Span


def entry_size(entry: Entry) -> int:
    size = _BLOCK + (0 if entry.kind == LINK else _blocks(entry.size))
    if len(entry.path) + 2 >= _FIELD:
        size += _BLOCK + _blocks(len(entry.path) + 3)
    if entry.kind == LINK and len(entry.content) >= _FIELD:
        size += _BLOCK + _blocks(len(entry.content) + 1)
    return size


def total_size(entries_size: int) -> int:
    """With the two empty blocks that end an archive, in whole records."""
    return -(-(entries_size + 2 * _BLOCK) // _RECORD) * _RECORD


def parts(entries: Iterable[Entry], entries_size: int) -> Iterator[TarPart]:
    """The archive, with a span in the place of each run of content."""
    padding = b""
    for entry in entries:
        name = b"./" + entry.path
        if len(name) >= _FIELD:
            padding += _long(b"L", name)
        if entry.kind == LINK:
            long_target = _long(b"K", entry.content) if len(entry.content) >= _FIELD else b""
            yield padding + long_target + _header(name, b"2", 0o777, 0, entry.mtime, entry.content)
            padding = b""
        else:
            yield padding + _header(name, b"0", entry.mode, entry.size, entry.mtime, b"")
            if entry.size > SPAN_BYTES:
                yield from spans(entry, 0, entry.size)
            elif entry.size:
                yield Span(entry.content, 0, entry.size)
            padding = bytes(-entry.size % _BLOCK)
    yield padding + bytes(total_size(entries_size) - entries_size)


def spans(entry: Entry, start: int, end: int) -> list[Span]:
    return [Span(entry.content, at, min(SPAN_BYTES, end - at)) for at in range(start, end, SPAN_BYTES)]


def _long(kind: bytes, text: bytes) -> bytes:
    size = len(text) + 1
    return _header(b"././@LongLink", kind, 0, size, 0, b"") + text.ljust(_blocks(size), b"\0")


def _header(name: bytes, kind: bytes, mode: int, size: int, mtime: int, target: bytes) -> bytes:
    name, target = name[: _FIELD - 1], target[: _FIELD - 1]
    numbers = b"%07o\x000000000\x000000000\x00%011o\x00%011o\x00" % (mode, size, mtime)
    # Adler-32's low half is the sum of the bytes, as long as that stays under 65,521. Here it must.
    checksum = _CHECKSUM_BASE + (adler32(name + numbers + kind + target, 0) & 0xFFFF)
    return _HEADER.pack(name, numbers, b"%06o\x00 " % checksum, kind, target, _MAGIC)


def _blocks(size: int) -> int:
    return size + -size % _BLOCK
