"""Writing a file atomically, listing a folder, and decoding a user's text."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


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


def decode_text(data: bytes, errors: str = "strict") -> str:
    """A file's text, from UTF-8, UTF-16 or UTF-32, without its byte-order mark."""
    import json  # not at the top, since most commands decode nothing

    return data.decode(json.detect_encoding(data), errors)


def list_folder(folder: Path) -> list[Path]:
    """A folder's entries, or none if it is missing. `glob` would also hide a lack of open files."""
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
