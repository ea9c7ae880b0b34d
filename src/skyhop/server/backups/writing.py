"""Makes a backup of a running server.

The rows are of one moment, and the files of a later one. That is also what a crash leaves.
"""

from __future__ import annotations

import os
import stat
import tarfile
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import msgspec
from sqlalchemy import Connection

from skyhop._version import __version__
from skyhop.server.backups import FORMAT, HEADER_NAME, Header
from skyhop.spec import config_files
from skyhop.store import dump, encryption, logs, rows
from skyhop.wire.home import NO_BACKUP, Home

# A deflate block that holds nothing. Any number of them may follow the first piece of `archive`.
EMPTY_BLOCK = b"\x00\x00\x00\xff\xff"

_BLOCK_BYTES = 1 << 20
# A process's, a client's, or unfinished.
_LEFT_OUT = ("run", "cache", "ssh", "files/scratch")


def write_rows(spool: IO[bytes], db: Connection, *, key: str = "") -> Header:
    header = Header(
        format=FORMAT,
        version=__version__,
        revision=dump.revision(db),
        created_at=time.time(),
        installation=rows.installation(db),
        counters=dump.counters(db),
        key_check=encryption.encrypt("skyhop"),
        key=key,
    )
    spool.seek(0)  # a transaction may be run again
    spool.truncate()
    spool.writelines(_whole(HEADER_NAME, msgspec.json.encode(header)))
    for number, batch in enumerate(dump.batches(db)):
        spool.writelines(_whole(f"rows/{number}", msgspec.msgpack.encode(batch)))
    spool.seek(0)
    return header


def archive(spool: IO[bytes], home: Home) -> Iterator[bytes]:
    """Blocks, except for the first piece, which is the gzip header. `spool` is what `write_rows` wrote."""

    def pieces() -> Iterator[bytes]:
        yield from iter(lambda: spool.read(_BLOCK_BYTES), b"")
        yield from _file("home/server.yaml", _config_file(home))
        for path in _paths(home):
            yield from _file(f"home/{path.relative_to(home.path)}", path)
        yield bytes(2 * tarfile.BLOCKSIZE)

    gzip = zlib.compressobj(1, wbits=31)
    yield gzip.flush(zlib.Z_SYNC_FLUSH)
    yield from filter(None, map(gzip.compress, pieces()))
    yield gzip.flush()


def _config_file(home: Home) -> Path:
    """Often a link, as in a pod. No other file at the top of the state folder is saved."""
    return Path(config_files.candidates("server", os.environ | {"SKYHOP_HOME": str(home.path)})[0]).resolve()


def _paths(home: Home) -> Iterator[Path]:
    left_out = {home.run, *(home.path / name for name in _LEFT_OUT)}
    for folder, folders, names in os.walk(home.path, onerror=_unless_gone, followlinks=True):
        here = Path(folder)
        if here in left_out or NO_BACKUP in names:
            folders.clear()
            continue
        if here != home.path:  # only a folder at the top may have been moved to another disk
            folders[:] = [name for name in folders if not (here / name).is_symlink()]
        # In reverse, a log's mark comes before the log, and so never counts more than was copied.
        listed = set(names)
        for name in sorted(listed, reverse=True):
            if here != home.path:
                yield here / name
            if name.endswith(".mark") and here.parent == home.path / "logs":
                # It may name parts that began after the listing, and without those the log is void.
                yield from (path for path in logs.files_of(here / name) if path.name not in listed)


def _unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _file(name: str, path: Path) -> Iterator[bytes]:
    try:
        if not stat.S_ISREG(path.lstat().st_mode):
            return
        file = open(path, "rb")  # noqa: SIM115
    except FileNotFoundError:
        return
    with file:
        found = os.fstat(file.fileno())
        sizes = (min(_BLOCK_BYTES, found.st_size - at) for at in range(0, found.st_size, _BLOCK_BYTES))
        blocks = (file.read(size).ljust(size) for size in sizes)
        yield from _member(name, found.st_size, blocks, found.st_mode & 0o700)


def _whole(name: str, content: bytes) -> Iterator[bytes]:
    return _member(name, len(content), [content], 0o600)


def _member(name: str, size: int, blocks: Iterable[bytes], mode: int) -> Iterator[bytes]:
    """By hand, because `tarfile` cannot be paused within a file."""
    info = tarfile.TarInfo(name)
    info.size, info.mode, info.mtime = size, mode, int(time.time())
    yield info.tobuf()
    yield from blocks
    yield bytes(-size % tarfile.BLOCKSIZE)
