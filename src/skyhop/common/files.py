"""Files: atomic writes, checks for existence that do not hide failures, and decoding a user's text."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_Path = str | bytes | os.PathLike[str]
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EACCES, errno.EPERM)


@contextmanager
def open_atomic(path: Path, *, mode: int = 0o600, fsync: bool = True) -> Iterator[BinaryIO]:
    """A new file that replaces `path` when the block ends without an error, so no reader sees half of it.

    It is written as `.RANDOM.part` in the same folder. A cache, which may be lost in a power cut, need not
    `fsync`.
    """
    draft = path.with_name(f".{os.urandom(8).hex()}.part")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            if fsync:
                os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def write_atomic(path: Path, data: bytes, *, mode: int = 0o600, fsync: bool = True) -> None:
    """Replaces `path` with `data`, as `open_atomic` does."""
    with open_atomic(path, mode=mode, fsync=fsync) as file:
        file.write(data)


def update_file(path: Path, data: bytes, *, mode: int = 0o600) -> None:
    """As `write_atomic`, but a file that exists keeps its mode and owner, and an equal one is left alone."""
    before = None
    with suppress(FileNotFoundError):
        before = path.stat()
        if path.read_bytes() == data:
            return
    with open_atomic(path, mode=0o600 if before else mode) as file:
        file.write(data)
        if before:
            with suppress(PermissionError):
                os.fchown(file.fileno(), before.st_uid, before.st_gid)
            os.fchmod(file.fileno(), stat.S_IMODE(before.st_mode))


def decode_text(data: bytes, errors: str = "strict") -> str:
    """A file's text, from UTF-8, UTF-16 or UTF-32, without its byte-order mark."""
    import json  # not at the top, since most commands decode nothing

    return data.decode(json.detect_encoding(data), errors)


def read_optional(path: _Path) -> bytes:
    """A regular file's content, or nothing if there is none. As in `exists`, a failure is not absence."""
    try:
        if is_file(path):
            with open(path, "rb") as file:
                return file.read()
    except OSError as error:
        if error.errno not in _ABSENT:
            raise
    return b""


def list_folder(folder: Path) -> list[Path]:
    """A folder's entries, or none if it is missing. `glob` would also hide a lack of open files."""
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def exists(path: _Path, *, follow_symlinks: bool = True) -> bool:
    """Whether a file is there. Raises OSError if the disk or the machine fails.

    `os.path.exists`, and `Path.exists` from Python 3.14, say no then, which can do harm. A file in a folder
    that we may not enter counts as absent, as it does for them.
    """
    return _mode(path, follow_symlinks) is not None


def is_file(path: _Path) -> bool:
    """As `exists`, for a regular file."""
    return stat.S_ISREG(_mode(path, True) or 0)


def _mode(path: _Path, follow_symlinks: bool) -> int | None:
    try:
        return os.stat(path, follow_symlinks=follow_symlinks).st_mode
    except ValueError:  # no file has NUL in its name
        return None
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise
