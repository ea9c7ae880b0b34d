"""The dashboard's view of a log: any piece of it, a search, and its growth.

Nothing here reads more than a block at a time.
"""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated

from msgspec import Meta, Struct
from sqlalchemy import Connection

from skyhop.control.api.context import CallContext
from skyhop.control.api.logs import ClusterId, FollowedLog, watch_logs
from skyhop.spec.errors import JobNotFoundError
from skyhop.store import rows
from skyhop.store.logs import Log

JobId = Annotated[int, Meta(ge=1, lt=2**31)]
Position = Annotated[int | None, Meta(ge=0, lt=2**62)]

PIECE_BYTES = 48 << 10
PIECE_LINES = 400
_BLOCK_BYTES = 256 << 10
_WAIT_S = 10  # less than a proxy or a page waits for a quiet connection
_SEARCH_S = 0.3
_SEARCH_MATCHES = 500
_SAMPLE_BYTES = 1000
# A match further into its line than this is shown from just before it.
_LEAD_BYTES = 4 << 10
# The same sequences as `dashboard/logs/colours.js` drops.
_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[ -/]*[0-~])?")
# Nearly all of them are these, which are quicker to find.
_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")


class Piece(Struct):
    start: int
    end: int
    text: str  # from `start` to `end`: whole lines, but for one that is longer than a piece
    unfinished: str  # the log's last line, if it follows and has no newline yet
    size: int


class LogSize(Struct):
    size: int
    is_live: bool
    removed: int  # when this changes, so does what an offset means


class Matches(Struct):
    offsets: list[int]
    searched: int
    resume: int  # before `searched` if the last line is unfinished
    size: int


@dataclass(frozen=True)
class KeptLog:
    """A log as pages see it: what is left of it begins at offset 0, and has no hole."""

    log: Log

    @property
    def size(self) -> int:
        return self.log.size - self.log.start - len(self.log.hole)

    def read(self, offset: int) -> bytes:
        offset, hole = self.log.start + offset, self.log.hole
        return self.log.read(offset + len(hole) if offset >= hole.start else offset)


async def read_piece(
    ctx: CallContext,
    cluster_id: ClusterId,
    job_id: JobId,
    start: Position = None,
    end: Position = None,
    near: Position = None,
) -> Piece:
    """Reads a piece of a job's log: the last one, unless an offset is given."""
    log, _ = await _open(ctx, cluster_id, job_id)
    if start is not None:
        return piece_from(log, start)
    if near is not None:
        return piece_near(log, near)
    return piece_before(log, log.size if end is None else end)


async def wait_for_size(
    ctx: CallContext, cluster_id: ClusterId, job_id: JobId, seen: Position = None
) -> LogSize:
    """The log's size, after waiting a while for it to differ from `seen`."""
    log, is_live = await _open(ctx, cluster_id, job_id)
    if is_live:
        async with watch_logs(ctx.server, cluster_id, [FollowedLog(cluster_id, str(job_id))]) as changed:
            if log.size == seen:
                await changed.wait(_WAIT_S)
    return LogSize(log.size, is_live, log.log.size - log.size)


async def search(
    ctx: CallContext,
    cluster_id: ClusterId,
    job_id: JobId,
    text: Annotated[str, Meta(min_length=1, max_length=200)],
    start: Position = None,
) -> Matches:
    """Searches for a short while only, so that nothing goes on for a page that has lost interest."""
    log, _ = await _open(ctx, cluster_id, job_id)
    found, deadline = Matches([], 0, start or 0, log.size), time.monotonic() + _SEARCH_S
    while True:
        offsets, found.searched, found.resume = search_block(log, found.resume, text.encode())
        found.offsets += offsets
        found.size = log.size
        if len(found.offsets) > _SEARCH_MATCHES:
            found.searched = found.resume = found.offsets[_SEARCH_MATCHES]
            del found.offsets[_SEARCH_MATCHES:]
            return found
        if found.searched >= found.size or time.monotonic() > deadline:
            return found
        await asyncio.sleep(0)


async def _open(ctx: CallContext, cluster_id: str, job_id: int) -> tuple[KeptLog, bool]:
    """The log, and whether it may still grow. That is read first, so a log that may not is whole."""

    def is_live(db: Connection) -> bool:
        cluster, job = rows.cluster(db, cluster_id), rows.job(db, cluster_id, job_id)
        if cluster is None or job is None:
            raise JobNotFoundError("This log is no longer kept.")
        # On a pool's worker, the job's user is not the cluster's.
        if job.user != ctx.me.name:
            ctx.me.must_see("This log", cluster.user, cluster.spec.access.workspace)
        return not job.finished

    live = await ctx.db.run(is_live)
    return KeptLog(ctx.deps.logs.get(cluster_id, str(job_id))), live


def piece_from(log: KeptLog, start: int) -> Piece:
    size = log.size
    start = min(start, size)
    data = _read(log, start, min(size, start + PIECE_BYTES + 4))
    *lines, rest = data[:PIECE_BYTES].split(b"\n", PIECE_LINES)
    if len(data) <= PIECE_BYTES and b"\n" not in rest:
        return _piece(start, data[: len(data) - len(rest)], size, rest)
    length = sum(len(line) + 1 for line in lines) or PIECE_BYTES + _continuation(data[PIECE_BYTES:])
    return _piece(start, data[:length], size)


def piece_before(log: KeptLog, end: int) -> Piece:
    size = log.size
    end = min(end, size)
    data = _read(log, max(0, end - PIECE_BYTES), end)
    before, *lines = data[:-1].rsplit(b"\n", PIECE_LINES)
    if len(data) < end or len(lines) == PIECE_LINES:
        data = data[len(before) + 1 :] if lines else data[_continuation(data) :]
    whole = data.rfind(b"\n") + 1 if end == size else len(data)
    return _piece(end - len(data), data[:whole], size, data[whole:])


def piece_near(log: KeptLog, offset: int) -> Piece:
    """The piece that begins with the line that holds `offset`."""
    offset = min(offset, log.size)
    before = _read(log, max(0, offset - PIECE_BYTES), offset)
    return piece_from(log, offset - len(before) + before.rfind(b"\n") + 1)


def search_block(log: KeptLog, start: int, text: bytes) -> tuple[list[int], int, int]:
    """Where lines that show `text` begin, how far it looked, and where to go on. ASCII case is ignored."""
    size, text = log.size, text.lower()
    block = _read(log, start, min(size, start + _BLOCK_BYTES))
    whole = block.rfind(b"\n") + 1
    if start + len(block) >= size:
        return list(_matches(block, start, text)), size, start + whole
    # A line longer than a block goes on with an overlap, so that a match across the cut is found.
    resume = start + (whole or len(block) - len(text) + 1)
    return list(_matches(block[: whole or None], start, text)), resume, resume


def _matches(block: bytes, offset: int, text: bytes) -> Iterator[int]:
    if b"\x1b" in block and not _may_show(block, text):
        return
    plain = block
    for pattern in (_COLOUR, _ESCAPE):
        plain = pattern.sub(b"", plain) if b"\x1b" in plain else plain
    plain = plain.lower()
    if text not in plain:
        return
    for raw, line in zip(block.split(b"\n"), plain.split(b"\n"), strict=True):
        # What a carriage return has written over is not shown, so it is not found.
        if text in line and (at := line.rstrip(b"\r").rpartition(b"\r")[2].find(text)) >= 0:
            at += raw.rstrip(b"\r").rfind(b"\r") + 1
            yield offset + (at - _LEAD_BYTES // 8 if at > _LEAD_BYTES else 0)
        offset += len(raw) + 1


def _may_show(block: bytes, text: bytes) -> bool:
    """Whether the block may hold `text` without its escapes. Removing them would be several times slower."""
    sample = block[:: len(block) // _SAMPLE_BYTES | 1].lower()
    # Each candidate costs about as much as an escape, so it starts from the text's rarest byte.
    first = min(range(max(1, len(text) - 3)), key=lambda at: sample.count(text[at]))
    if sample.count(text[first]) > 4 * sample.count(b"\x1b") + 16:
        return True
    part = text[first : first + 12]
    return _interrupted(part).search(block if part == part.upper() else block.lower()) is not None


@lru_cache(64)
def _interrupted(text: bytes) -> re.Pattern[bytes]:
    """A pattern for `text` with escapes between its bytes. A long run of them matches, to stay linear."""
    pattern = re.escape(text[-1:])
    for at in reversed(range(len(text) - 1)):
        pattern = b"%s(?=[%s\x1b])(?>(?:%s){0,8})(?:\x1b|%s)" % (
            re.escape(text[at : at + 1]),
            re.escape(text[at + 1 : at + 2]),
            _ESCAPE.pattern,
            pattern,
        )
    return re.compile(pattern)


def _piece(start: int, whole: bytes, size: int, unfinished: bytes = b"") -> Piece:
    text, rest = whole.decode(errors="replace"), unfinished.decode(errors="replace")
    return Piece(start, start + len(whole), text, rest, size)


def _read(log: KeptLog, start: int, end: int) -> bytes:
    data = b""
    while start + len(data) < end and (more := log.read(start + len(data))):
        data += more
    return data[: max(0, end - start)]


def _continuation(data: bytes) -> int:
    """How many bytes at its start belong to a character that began before."""
    return next((index for index, byte in enumerate(data[:4]) if byte & 0xC0 != 0x80), len(data[:3]))
