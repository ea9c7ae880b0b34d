"""Jobs' output on the server: one plain file for each job, with every line's node in front of it.

Beside each file is its mark: how much of it counts, and how much of each source that holds. The mark is
written second, so after a crash the copy resumes from it, and readers have never seen what lies past it.

A large log goes on in further files, so that the old parts of one that never ends can be removed.
"""

from __future__ import annotations

import asyncio
import os
import shutil
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import dropwhile, pairwise
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec

from skyhop.store.signals import Signals

_READ_BYTES = 256 << 10
_PREFIXED_BYTES = 64 << 10
_LOOK_BACK_BYTES = 32 << 20
_PART_BYTES = 256 << 20
_REMOVED = b"[skyhop: the output before this was past the server's retention, and is removed]\n"


class _Mark(msgspec.Struct, omit_defaults=True):
    size: int = 0
    offsets: dict[str, int] = {}
    mid_line: str | None = None  # the source whose line is unfinished
    parts: tuple[int, ...] = (0,)  # the offset at which each file begins


class Log:
    def __init__(self, path: Path, signals: Signals, subject: str) -> None:
        self._path = path
        self._mark_path = path.with_suffix(".mark")
        self._signals = signals
        self._subject = subject
        self._is_written = False
        self._last_written = b""  # what followers ask for next, unless it was large
        self._mark = _Mark()
        with suppress(FileNotFoundError, msgspec.MsgspecError):
            mark = msgspec.json.decode(self._mark_path.read_bytes(), type=_Mark)
            mark.parts = tuple(dropwhile(lambda at: not self._part(at).exists(), mark.parts))
            spans = pairwise((*mark.parts, mark.size))
            # If one is short, the machine lost power: copy it all again.
            if mark.parts and all(end - at <= self._part(at).stat().st_size for at, end in spans):
                self._mark = mark

    @property
    def start(self) -> int:
        """The first offset that can be read. Where parts were removed, a line that says so begins there."""
        return max(0, self._mark.parts[0] - len(_REMOVED))

    @property
    def files(self) -> list[Path]:
        """In the order in which they are safely written or removed: only the mark names the parts."""
        return [*map(self._part, self._mark.parts), self._mark_path]

    @property
    def size(self) -> int:
        return self._mark.size

    def offset(self, source: str) -> int:
        return self._mark.offsets.get(source, 0)

    def append(self, source: str, prefix: bytes, offset: int, data: bytes) -> None:
        """Add what the source holds from `offset` on. Bytes seen before are dropped; a gap is owned up to."""
        have = self.offset(source)
        mid_line = self._mark.mid_line
        text = b""
        if offset > have:
            gap = b"[skyhop: %d bytes of output are missing: the node ended before they were copied]\n"
            text, mid_line = b"\n" * (mid_line is not None) + prefix + gap % (offset - have), None
        if (seen := max(0, have - offset)) < len(data):
            if mid_line != source:
                text += b"\n" * (mid_line is not None) + prefix
            mid_line = None if data.endswith(b"\n") else source
        elif not text:
            return
        offsets = {**self._mark.offsets, source: offset + len(data)}
        self._write(_prefixed(text, data, seen, prefix), offsets, mid_line)

    async def flush(self) -> None:
        def sync() -> None:
            for path in self.files:
                with suppress(FileNotFoundError), open(path, "rb") as file:
                    os.fsync(file)

        if self.size:
            await asyncio.to_thread(sync)

    def read(self, offset: int) -> bytes:
        if not self.start <= offset < self.size:
            return b""
        if self.size - offset <= len(self._last_written):
            return self._last_written[offset - self.size :]
        if offset < self._mark.parts[0]:
            return _REMOVED[offset - self._mark.parts[0] :]
        at, end = self._span(offset)
        with open(self._part(at), "rb") as file:
            return os.pread(file.fileno(), min(_READ_BYTES, end - offset), offset - at)

    async def shorten(self, before: float) -> bool:
        """Removes the parts that were full before then, if the log is still written to."""
        parts = self._mark.parts
        old = [at for at in parts[:-1] if self._is_written and self._part(at).stat().st_mtime < before]
        if not old:
            return False
        self._mark.parts = parts[parts.index(old[-1]) + 1 :]
        for at in parts[: -len(self._mark.parts)]:
            await asyncio.to_thread(self._part(at).unlink, missing_ok=True)
        return True

    def tail_offset(self, lines: int, *, within: int) -> int:
        """Where the last `lines` lines begin, but at most `within` bytes from the end."""
        return self._look_back(lines, self.size - 1, within - 1)[0]

    async def tail(self, lines: int) -> tuple[int, int]:
        """Where the last `lines` lines begin, and how many of them it lacks. That may be gigabytes back."""
        if not self.size:
            return 0, lines
        start = self.size - 1  # a newline at the very end begins no line
        while start > self.start and lines:
            start, lines = await asyncio.to_thread(self._look_back, lines, start, _LOOK_BACK_BYTES)
        return start, max(0, lines - 1)

    def _look_back(self, lines: int, end: int, most_bytes: int) -> tuple[int, int]:
        """Just after that many newlines before `end`, or else where it gave up, and how many were left."""
        floor = max(self.start, end - most_bytes)
        while end > floor:
            start, block = max(floor, end - _READ_BYTES, self._span(end - 1)[0]), b""
            with suppress(FileNotFoundError):  # it was shortened meanwhile
                block = self.read(start)[: end - start]
            # `in` is many times as quick as `count`.
            if (found := block.count(b"\n") if b"\n" in block else 0) >= lines:
                return start + len(block.rsplit(b"\n", lines)[0]) + 1, 0
            lines, end = lines - found, start
        return floor, lines

    def _part(self, at: int) -> Path:
        return self._path.with_suffix(f".log.{at}") if at else self._path

    def _span(self, offset: int) -> tuple[int, int]:
        """Of the part that holds `offset`."""
        mark = self._mark
        bounds = (0, *mark.parts, mark.size)
        index = bisect_right(bounds, offset, hi=len(bounds) - 1)
        return bounds[index - 1], bounds[index]

    def _write(self, pieces: Iterable[bytes], offsets: dict[str, int], mid_line: str | None) -> None:
        if not self.size:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        parts = self._mark.parts
        if self.size - parts[-1] >= _PART_BYTES * (1 if self._mark.mid_line is None else 2):
            parts += (self.size,)
        with open(os.open(self._part(parts[-1]), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(self.size - parts[-1])
            for text in pieces:
                file.write(text)
            mark = _Mark(parts[-1] + file.tell(), offsets, mid_line, parts)
        # In place, padded over the old one: a rename would cost a disk flush on ext4.
        with open(os.open(self._mark_path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(msgspec.json.encode(mark).ljust(os.fstat(file.fileno()).st_size))
        self._is_written = True
        self._mark, self._last_written = mark, text if len(text) <= 4096 else b""
        self._signals.notify(self._subject)


def _prefixed(head: bytes, data: bytes, start: int, prefix: bytes) -> Iterator[bytes]:
    """In small pieces, since prefixes can make short lines a hundred times as large."""
    for at in range(start, len(data) - 1, _PREFIXED_BYTES):
        text = data[at : min(at + _PREFIXED_BYTES, len(data) - 1)].replace(b"\n", b"\n" + prefix)
        if head:
            yield head
        head = text
    yield head + data[max(start, len(data) - 1) :]


def files_of(path: Path) -> list[Path]:
    """All of the log whose mark or first part this is, as they are now."""
    return Log(path.with_suffix(".log"), Signals(), "").files


class LogStore:
    def __init__(self, root: Path, signals: Signals) -> None:
        self._root = root
        self._signals = signals
        self._open: WeakValueDictionary[str, Log] = WeakValueDictionary()
        self._followers: Counter[str] = Counter()
        root.mkdir(mode=0o700, parents=True, exist_ok=True)

    def get(self, owner: str, name: str) -> Log:
        """The log's growth is signalled under `subject(owner, name)`."""
        subject = self.subject(owner, name)
        if (log := self._open.get(subject)) is None:
            log = self._open[subject] = Log(self._root / owner / f"{name}.log", self._signals, subject)
        return log

    @staticmethod
    def subject(owner: str, name: str) -> str:
        return f"{owner}/{name}"

    @contextmanager
    def following(self, owner: str) -> Iterator[None]:
        self._followers[owner] += 1
        try:
            yield
        finally:
            self._followers -= Counter([owner])

    @property
    def followers(self) -> int:
        return self._followers.total()

    def is_followed(self, owner: str) -> bool:
        return owner in self._followers

    def is_in_use(self, owner: str, name: str) -> bool:
        """Something is reading or writing it."""
        return self.subject(owner, name) in self._open

    def owners_in_use(self) -> set[str]:
        return {subject.partition("/")[0] for subject in self._open}

    async def remove(self, owners: Iterable[str]) -> None:
        def remove_all() -> None:
            for owner in owners:
                shutil.rmtree(self._root / owner, ignore_errors=True)

        await asyncio.to_thread(remove_all)

    async def remove_some(self, owner: str, names: Iterable[str]) -> None:
        def remove_all() -> None:
            for name in names:
                for path in files_of(self._root / owner / f"{name}.log"):
                    path.unlink(missing_ok=True)

        await asyncio.to_thread(remove_all)

    async def shorten(self, before: float) -> int:
        """Removes the old parts of running jobs' logs, and says of how many."""
        return sum([await log.shorten(before) for log in list(self._open.values())])
