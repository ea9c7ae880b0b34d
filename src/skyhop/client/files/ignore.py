"""Which ignore files apply in a folder, and what they say."""

from __future__ import annotations

import os
from collections.abc import Container
from typing import NamedTuple

from skyhop.client.files.git_index import Repository
from skyhop.client.files.patterns import Patterns
from skyhop.common.files import is_file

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
    """The rules that reach a source folder, whose path has no symlinks, before its own files are read."""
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
