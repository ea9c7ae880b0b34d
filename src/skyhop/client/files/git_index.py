"""Reads a git repository's tracked paths and excludes from its files, since git may not be installed."""

from __future__ import annotations

import os
import re
import struct
from functools import cached_property

from skyhop.common.files import is_file, read_optional


class Repository:
    def __init__(self, git_dir: bytes) -> None:
        self._own = git_dir
        self._shared = os.path.join(git_dir, read_optional(git_dir + b"/commondir").rstrip(b"\r\n"))

    @classmethod
    def at(cls, folder: bytes) -> Repository | None:
        """The repository whose top is `folder`. In a submodule or a worktree, .git names the real one."""
        git_dir = os.path.join(folder, b".git")
        if (pointer := read_optional(git_dir)).startswith(b"gitdir: "):
            git_dir = os.path.join(folder, pointer[8:].rstrip(b"\r\n"))
        return cls(git_dir) if is_file(git_dir + b"/HEAD") else None

    def excludes(self) -> bytes:
        return read_optional(os.path.join(self._shared, b"info/exclude"))

    @cached_property
    def tracked(self) -> set[bytes]:
        """Every path in the index, and the folders above them."""
        config = read_optional(os.path.join(self._shared, b"config"))
        hash_size = 32 if re.search(rb"(?i)objectformat\s*=\s*sha256", config) else 20
        paths, extensions = _parse_index(read_optional(self._own + b"/index"), hash_size)
        if extensions.startswith(b"link"):  # A split index keeps most paths in a second file.
            name = extensions[8 : 8 + hash_size].hex().encode()
            paths += _parse_index(read_optional(self._own + b"/sharedindex." + name), hash_size)[0]
        found = set(paths)
        for folder in {path.rpartition(b"/")[0] for path in paths}:
            while folder and folder not in found:
                found.add(folder)
                folder = folder.rpartition(b"/")[0]
        return found


def _parse_index(data: bytes, hash_size: int) -> tuple[list[bytes], bytes]:
    """The paths of an index file, and the extensions that follow them. See gitformat-index(5)."""
    paths: list[bytes] = []
    at, path = 12, b""
    try:
        magic, version, count = struct.unpack_from("!4sII", data)
        for _ in range(count if magic == b"DIRC" else 0):
            start = at + 42 + hash_size
            if data[start - 2] & 0x40:  # Extended flags.
                start += 2
            if version < 4:
                end = data.index(0, start)
                path = data[start:end]
                at += (end - at + 8) & ~7
            else:  # How much of the last path to drop, and what to add.
                drop = data[start] & 0x7F
                while data[start] & 0x80 and drop <= len(path):
                    start += 1
                    drop = (drop + 1) << 7 | data[start] & 0x7F
                end = data.index(0, start + 1)
                path = path[: len(path) - drop] + data[start + 1 : end]
                at = end + 1
            paths.append(path)
    except (struct.error, IndexError, ValueError):
        return paths, b""  # No index yet, or a damaged one.
    return paths, data[at:]
