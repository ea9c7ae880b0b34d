"""The format of a log's files, which hold a prefix once for many lines.

Readers count offsets in the text as it is shown, with a prefix before every line. A file is a row of blocks
of one size. Each begins with the offset of its text, so a binary search finds any offset without an index.
Records follow: a header, the prefix if it is not that of the record before, and the job's own bytes.
"""

from __future__ import annotations

import os
import struct
from bisect import bisect_right
from collections.abc import Iterator

from msgspec import Struct

BLOCK_BYTES = 16 << 10
_MAX_PREFIX_BYTES = 1024
_OFFSET = struct.Struct("<Q")
_RECORD = struct.Struct("<BHH")  # flags, and the lengths of the prefix and of the output
_STARTS_LINE, _NEW_PREFIX = 1, 2


class Extent(Struct, frozen=True):
    """How much one file holds, in bytes."""

    stored: int = 0
    shown: int = 0
    output: int = 0  # without prefixes


class Encoder:
    """Collects in `data` what to append to a file that holds `extent`."""

    def __init__(self, extent: Extent, last_prefix: bytes | None) -> None:
        self.data = bytearray()
        self.extent = extent
        self.last_prefix = last_prefix  # of the file's last record, if that is known

    def add(self, prefix: bytes, output: bytes, *, starts_line: bool) -> None:
        prefix, at = prefix[:_MAX_PREFIX_BYTES], 0
        while at < len(output):
            before, extent = len(self.data), self.extent
            room = -extent.stored % BLOCK_BYTES
            if room <= _RECORD.size + len(prefix):
                self.data += bytes(room) + _OFFSET.pack(extent.shown)
                room, self.last_prefix = BLOCK_BYTES - _OFFSET.size, None
            flags, written = (_NEW_PREFIX, prefix) if prefix != self.last_prefix else (0, b"")
            if starts_line:
                flags |= _STARTS_LINE
            body = output[at : at + room - _RECORD.size - len(written)]
            self.data += _RECORD.pack(flags, len(written), len(body)) + written + body
            lines = starts_line + body.count(b"\n", 0, -1)
            self.extent = Extent(
                extent.stored + len(self.data) - before,
                extent.shown + len(body) + lines * len(prefix),
                extent.output + len(body),
            )
            at, starts_line, self.last_prefix = at + len(body), body.endswith(b"\n"), prefix


def read(descriptor: int, extent: Extent, offset: int, size: int) -> bytes:
    """`size` bytes of the shown text from `offset`, or as many as the file has."""

    def start_of(position: int) -> int:
        return int(_OFFSET.unpack(os.pread(descriptor, _OFFSET.size, position))[0])

    positions = range(0, extent.stored, BLOCK_BYTES)
    positions = positions[max(0, bisect_right(positions, offset, key=start_of) - 1) :]
    skipped, text = offset - start_of(positions[0]), bytearray()
    for position in positions:
        for piece in _shown(os.pread(descriptor, min(BLOCK_BYTES, extent.stored - position), position)):
            text += piece
        if len(text) >= skipped + size:
            break
    return bytes(memoryview(text)[skipped : skipped + size])


def _shown(block: bytes) -> Iterator[bytes]:
    at, prefix = _OFFSET.size, b""
    while at + _RECORD.size < len(block):
        flags, prefix_size, size = _RECORD.unpack_from(block, at)
        if not size:  # padding
            return
        at += _RECORD.size + prefix_size
        if flags & _NEW_PREFIX:
            prefix = block[at - prefix_size : at]
        if flags & _STARTS_LINE:
            yield prefix
        # The prefix of the line after a final newline belongs to the next record.
        yield block[at : at + size - 1].replace(b"\n", b"\n" + prefix)
        yield block[at + size - 1 : at + size]
        at += size
