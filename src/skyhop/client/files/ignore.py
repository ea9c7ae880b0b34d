"""Which ignore files apply in a folder, and what they say. Files that git tracks are never ignored."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Container
from functools import cached_property
from typing import NamedTuple

from skyhop.client.files.patterns import Patterns
from skyhop.common.files import is_file, read_optional

SKYIGNORE, GITIGNORE = b".skyignore", b".gitignore"


class Rules(NamedTuple):
    """The rules inside one folder. By default nothing is ignored."""

    file_name: bytes | None = None
    # The nearest file first, each with the way from its folder to this one.
    layers: tuple[tuple[Patterns, bytes], ...] = ()
    repository: Repository | None = None
    from_top: bytes = b""
    # An ignored folder is entered only for the tracked files in it.
    tracked_only: bool = False

    def with_folder_files(self, folder: bytes, names: Container[bytes]) -> Rules:
        """These rules plus the folder's own files. A repository inside another starts afresh, as in git."""
        rules = self
        if self.file_name == GITIGNORE and b".git" in names and (repository := Repository.at(folder)):
            rules = Rules(GITIGNORE, repository=repository)._with_patterns(repository.excludes())
        if self.file_name and self.file_name in names:
            path = os.path.join(folder, self.file_name)
            if is_file(path):
                with open(path, "rb") as file:
                    rules = rules._with_patterns(file.read())
        return rules

    def keeps(self, name: bytes, is_folder: bool) -> bool:
        if not self._is_ignored(name, is_folder):
            return True
        return self.repository is not None and self.from_top + name in self.repository.tracked

    def inside(self, name: bytes) -> Rules:
        """The rules that reach the subfolder `name`."""
        if name == b".git" and self.file_name == GITIGNORE:
            return Rules()  # A rule such as `logs/` or `*.idx` would break the repository.
        layers = tuple((patterns, relative + name + b"/") for patterns, relative in self.layers)
        from_top = self.from_top + name + b"/"
        return Rules(self.file_name, layers, self.repository, from_top, self._is_ignored(name, True))

    def _is_ignored(self, name: bytes, is_folder: bool) -> bool:
        if self.tracked_only:
            return True
        for patterns, relative in self.layers:
            if (verdict := patterns.ignores(relative + name, name, is_folder)) is not None:
                return verdict
        return False

    def _with_patterns(self, text: bytes) -> Rules:
        patterns = Patterns(text, loose=self.file_name == SKYIGNORE)
        return self._replace(layers=((patterns, b""), *self.layers)) if patterns else self


def rules_for(root: bytes) -> Rules:
    """The rules that reach a source, whose path has no symlinks, before its own files are read."""
    if is_file(root):
        return Rules()
    if is_file(os.path.join(root, SKYIGNORE)):
        return Rules(SKYIGNORE)
    top = root
    relative: list[bytes] = []
    while not Repository.at(top):
        top, name = os.path.split(top)
        if not name:
            return Rules(GITIGNORE)
        relative.insert(0, name)
    rules = Rules(GITIGNORE)
    for name in relative:
        rules = rules.with_folder_files(top, (b".git", GITIGNORE)).inside(name)
        top = os.path.join(top, name)
    # Whoever names a folder that the repository ignores, such as its data, wants what is in it.
    with os.scandir(root) as children:
        wanted = any(rules.keeps(child.name, child.is_dir(follow_symlinks=False)) for child in children)
    return rules if wanted and not rules.tracked_only else Rules(GITIGNORE)


class Repository:
    """A git repository's tracked paths and excludes, read from its files, since git may not be installed."""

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
