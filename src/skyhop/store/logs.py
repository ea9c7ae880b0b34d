"""Jobs' output on the server: one plain file for each job, with every line's node in front of it.

Beside each file is its mark: how much of it counts, and how much of each source that holds. The mark is
written second, so after a crash the copy resumes from it, and readers have never seen what lies past it.
"""

from __future__ import annotations

import asyncio
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec

from skyhop.store.signals import Signals

_READ_BYTES = 256 << 10
_PREFIXED_BYTES = 64 << 10
_LOOK_BACK_BYTES = 32 << 20


class _Mark(msgspec.Struct, omit_defaults=True):
    size: int = 0
    offsets: dict[str, int] = {}
    mid_line: str | None = None  # the source whose line is unfinished


class Log:
    def __init__(self, path: Path, signals: Signals, subject: str) -> None:
        self._path = path
        self._mark_path = path.with_suffix(".mark")
        self._signals = signals
        self._subject = subject
        self._last_written = b""  # what followers ask for next, unless it was large
        try:
            self._mark = msgspec.json.decode(self._mark_path.read_bytes(), type=_Mark)
            if self._mark.size > path.stat().st_size:  # the machine lost power: copy it all again
                self._mark = _Mark()
        except (FileNotFoundError, msgspec.MsgspecError):
            self._mark = _Mark()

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
            for path in (self._path, self._mark_path):
                with open(path, "rb") as file:
                    os.fsync(file)

        if self.size:
            await asyncio.to_thread(sync)

    def read(self, offset: int) -> bytes:
        if offset >= self.size:
            return b""
        if self.size - offset <= len(self._last_written):
            return self._last_written[offset - self.size :]
        with open(self._path, "rb") as file:
            return os.pread(file.fileno(), min(_READ_BYTES, self.size - offset), offset)

    def tail_offset(self, lines: int, *, within: int) -> int:
        """Where the last `lines` lines begin, but at most `within` bytes from the end."""
        return self._look_back(lines, self.size - 1, within - 1)[0]

    async def tail(self, lines: int) -> tuple[int, int]:
        """Where the last `lines` lines begin, and how many of them it lacks. That may be gigabytes back."""
        if not self.size:
            return 0, lines
        start = self.size - 1  # a newline at the very end begins no line
        while start and lines:
            start, lines = await asyncio.to_thread(self._look_back, lines, start, _LOOK_BACK_BYTES)
        return start, max(0, lines - 1)

    def _look_back(self, lines: int, end: int, most_bytes: int) -> tuple[int, int]:
        """Just after that many newlines before `end`, or else where it gave up, and how many were left."""
        floor = max(0, end - most_bytes)
        while end > floor:
            start = max(floor, end - _READ_BYTES)
            with open(self._path, "rb") as file:
                block = os.pread(file.fileno(), end - start, start)
            # `in` is many times as quick as `count`.
            if (found := block.count(b"\n") if b"\n" in block else 0) >= lines:
                return start + len(block.rsplit(b"\n", lines)[0]) + 1, 0
            lines, end = lines - found, start
        return floor, lines

    def _write(self, pieces: Iterable[bytes], offsets: dict[str, int], mid_line: str | None) -> None:
        if not self.size:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(self.size)
            for text in pieces:
                file.write(text)
            mark = _Mark(file.tell(), offsets, mid_line)
        # In place, padded over the old one: a rename would cost a disk flush on ext4.
        with open(os.open(self._mark_path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(msgspec.json.encode(mark).ljust(len(msgspec.json.encode(self._mark)) + 64))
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
            for name, suffix in product(names, ("mark", "log")):
                (self._root / owner / f"{name}.{suffix}").unlink(missing_ok=True)

        await asyncio.to_thread(remove_all)
