"""The format of a log on disk: its parts, and the mark beside them.

Readers count offsets in the text as it is shown, with a prefix before every line, but a part holds a prefix
once for many lines. It is a row of blocks of one size. Each begins with the offset of its text, so a binary
search finds any offset without an index. Records follow: a header, the prefix if it is not that of the record
before, and the job's own bytes.

The mark says how much of the parts counts, and how much of each source that holds. It is written after the
parts, so after a crash the copy resumes from it, and readers have never seen what lies past it.

When a log loses its middle, the mark keeps each source's last lines from it. Where nodes share a log, one
that prints a lot would otherwise push out another's traceback.
"""

from __future__ import annotations

import os
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

Limit = Literal["job", "user"]

BLOCK_BYTES = 16 << 10
_MAX_PREFIX_BYTES = 1024
_OFFSET = struct.Struct("<Q")
_RECORD = struct.Struct("<BHH")  # flags, and the lengths of the prefix and of the output
_STARTS_LINE, _NEW_PREFIX = 1, 2

_LEFT_OUT = b"\n[skyhop: %d bytes of output are left out here: %s. The start and the end are kept]\n"
_LIMITS: dict[Limit, bytes] = {
    "job": b"the log is over the server's limit for one job (api_server.max_log_gb)",
    "user": b"this user's logs are over the server's limit (api_server.log_quota_gb)",
}
_RESCUED = b"[skyhop: these lines of it are kept, since they are the last of a node's setup or run]\n%s"
_RESCUED += b"[skyhop: the end of the log follows]\n"

Span = tuple[int, int]  # of offsets in the log

_SOURCE_BYTES = 8 << 10
# The mark holds these, and is written with each piece of output.
_ALL_BYTES = 128 << 10
_ALL_SPANS, _LEAST_SPANS = 512, 4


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


def read_part(descriptor: int, extent: Extent, offset: int, size: int) -> bytes:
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


class LogMark(Struct, omit_defaults=True):
    size: int = 0
    offsets: dict[str, int] = {}
    mid_line: str | None = None  # the source whose line is unfinished
    parts: tuple[int, ...] = (0,)  # the offset at which each file begins
    extents: dict[int, Extent] = {}  # of the parts that are not plain text
    checks: dict[str, tuple[int, int]] = {}  # the length and CRC of each source's last bytes
    user: str = ""
    left_out: int = 0  # bytes of output, after the first of `extents`
    limit: Limit = "job"  # that it was last cut for
    # Where each source's last lines are, and those that were in the removed middle.
    latest: dict[str, tuple[Span, ...]] = {}
    rescued: dict[str, bytes] = {}
    restarted: tuple[str, ...] = ()  # the sources whose file was truncated or replaced

    @property
    def stored(self) -> int:
        return sum(extent.stored for extent in self.extents.values())

    @property
    def notice(self) -> bytes:
        """What is read where the middle was."""
        notice = _LEFT_OUT % (self.left_out, _LIMITS[self.limit])
        return notice + _RESCUED % b"".join(self.rescued.values()) if self.rescued else notice

    def end_of(self, index: int) -> int:
        at = self.parts[index]
        return at + self.extents[at].shown if at in self.extents else (*self.parts, self.size)[index + 1]

    def without(self, removed: Iterable[int]) -> LogMark:
        """The mark after those parts were removed, from the beginning or from the middle."""
        gone = set(removed)
        extents = {at: extent for at, extent in self.extents.items() if at not in gone}
        left_out = self.left_out + sum(self.extents[at].output for at in gone & self.extents.keys())
        rescued = self.rescued
        if min(self.extents, default=None) not in extents:
            left_out, rescued = 0, {}
        parts = tuple(at for at in self.parts if at not in gone)
        return replace(self, parts=parts, extents=extents, left_out=left_out, rescued=rescued)


def part_path(path: Path, at: int) -> Path:
    """The file of one part. Here and below, `path` is that of the log's first part or of its mark."""
    return path.with_suffix(f".log.{at}" if at else ".log")


def log_files(path: Path, mark: LogMark) -> list[Path]:
    """The parts and then the mark: the safe order to write or remove them, as only the mark names parts."""
    return [*(part_path(path, at) for at in mark.parts), path.with_suffix(".mark")]


def load_mark(path: Path) -> LogMark:
    """The mark, less the parts that were removed after it was written."""
    with suppress(FileNotFoundError, msgspec.MsgspecError):
        mark = msgspec.json.decode(path.with_suffix(".mark").read_bytes(), type=LogMark)
        kept = set(dropwhile(lambda at: not part_path(path, at).exists(), mark.parts))
        mark = mark.without(set(mark.parts) - kept)
        middle = sorted(mark.extents)[1:-1]
        last_gone = max((at for at in middle if not part_path(path, at).exists()), default=-1)
        mark = mark.without(at for at in middle if at <= last_gone)
        needed = (
            (at, mark.extents[at].stored if at in mark.extents else mark.end_of(index) - at)
            for index, at in enumerate(mark.parts)
        )
        # If one is short, the machine lost power: copy it all again.
        if mark.parts and all(size <= part_path(path, at).stat().st_size for at, size in needed):
            return mark
    return LogMark()


def track_last_lines(
    latest: Mapping[str, tuple[Span, ...]], source: str, start: int, end: int
) -> dict[str, tuple[Span, ...]]:
    """Where each source's last lines are, once this one has written from `start` to `end`."""
    spans, most = latest.get(source, ()), max(_LEAST_SPANS, _ALL_SPANS // (len(latest) + 1))
    if spans and spans[-1][1] == start:
        spans, start = spans[:-1], spans[-1][0]
    # A byte more than is kept, to tell where the first whole line begins.
    kept, room = [], _SOURCE_BYTES + 1
    for first, last in reversed([*spans, (start, end)][-most:]):
        if room > 0:
            kept.append((max(first, last - room), last))
        room -= last - first
    return {**latest, source: tuple(reversed(kept))}


def rescue_last_lines(
    rescued: Mapping[str, bytes],
    latest: Mapping[str, Sequence[Span]],
    hole: range,
    part: int,
    read: Callable[[int], bytes],
) -> dict[str, bytes]:
    """The last lines in `hole`, by source. `rescued` has those before `part`, which is about to go."""
    found = {}
    for source, spans in latest.items():
        text = rescued.get(source, b"") if spans[0][0] < part else b""
        for first, last in spans:
            if (size := min(last, hole.stop) - (start := max(first, part))) > 0:
                text += read(start)[:size].removesuffix(b"\n") + b"\n"
        if text:
            found[source] = text
    # They are read at the hole's last offsets, so they must fit in it.
    share = min(_SOURCE_BYTES, min(_ALL_BYTES, len(hole) // 2) // max(1, len(found)))
    return {source: _last_lines(text, share) for source, text in found.items()}


def _last_lines(text: bytes, size: int) -> bytes:
    """At most `size` bytes, from the start of a line unless the last one is longer."""
    if len(text) <= size:
        return text
    return text[text.find(b"\n", -size - 1, -1) + 1 or len(text) - size :]
