"""The cache of files' hashes, which the client keeps between commands. It may be deleted at any time."""

from __future__ import annotations

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from skyhop.common.files import write_atomic

UNUSED_FOR_S = 30 * 86400

Stamp = tuple[int, int, int, int]  # Inode, size, and mtime and ctime in nanoseconds.
_CachedHash = tuple[Stamp, bytes]


class HashCache:
    """The hashes of one source's files, each good for as long as the file's stat stays the same."""

    def __init__(self, cache_dir: Path, source: bytes) -> None:
        self._file = cache_dir / "hashes" / hashlib.sha256(source).hexdigest()[:32]
        self._started_ns = time.time_ns()
        self._new: dict[bytes, _CachedHash] = {}
        self._has_changed = False
        try:
            self._old = msgspec.msgpack.decode(self._file.read_bytes(), type=dict[bytes, _CachedHash])
        except (OSError, msgspec.DecodeError):
            self._old = {}

    def get(self, path: bytes, stamp: Stamp) -> bytes | None:
        record = self._old.get(path)
        if record is None or record[0] != stamp:
            return None
        self._new[path] = record
        return record[1]

    def put(self, path: bytes, stamp: Stamp, digest: bytes) -> None:
        # A file written in this tick of the file system's clock can change again and keep its stat.
        _, _, mtime_ns, ctime_ns = stamp
        tick_ns = 50_000_000 if ctime_ns % 1_000_000_000 else 2_050_000_000
        if self._started_ns - ctime_ns > tick_ns and abs(self._started_ns - mtime_ns) > tick_ns:
            self._new[path] = (stamp, digest)
            self._has_changed = True

    def forget(self, path: bytes) -> None:
        self._new.pop(path, None)
        self._has_changed = True

    def save(self) -> None:
        """Writes the cache if it has changed, and prunes old ones. A failure only costs time."""
        with suppress(OSError):
            if not self._has_changed:
                os.utime(self._file)
                return
            folder = self._file.parent
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomic(self._file, msgspec.msgpack.encode(self._new), fsync=False)
            self._has_changed = False
            if not self._old:
                for path in stale_files(folder, "*"):
                    path.unlink()


def stale_files(folder: Path, pattern: str) -> list[Path]:
    return [path for path in folder.glob(pattern) if path.stat().st_mtime < time.time() - UNUSED_FOR_S]
