"""Which source supplies a path where destinations overlap. Pure.

The deeper destination wins, and of two that are the same the later. Each sync leaves out what another
supplies, so the result does not depend on which of them a command copies.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from skyhop.node.sync.diff import is_within
from skyhop.wire.files import FILE, FOLDER, Entry, Manifest


@dataclass(frozen=True)
class Destination:
    """One destination on a node. An upload's manifest is None once the server no longer has it."""

    path: bytes  # absolute
    real_path: bytes  # with links followed
    kind: Literal["upload", "bucket copy", "bucket mount"]
    manifest: Manifest | None = None

    def beneath(self, other: Destination) -> bytes | None:
        """Its path from the other's, if it is the same or lies inside."""
        for own, outer in ((self.path, other.path), (self.real_path, other.real_path)):
            if (own + b"/").startswith(outer.rstrip(b"/") + b"/"):
                return own[len(outer) :].lstrip(b"/")
        return None


@dataclass(frozen=True)
class Mask:
    """The paths in one tree that other destinations supply."""

    taken: frozenset[bytes] = frozenset()  # with all beneath them
    folders: frozenset[bytes] = frozenset()  # these are merged with a folder, and replace anything else
    parents: frozenset[bytes] = frozenset()  # of other destinations, which may be reached through a link
    shared: frozenset[bytes] = frozenset()  # a bucket is copied here, and its files are not known

    def split(self, entries: list[Entry]) -> tuple[list[Entry], list[bytes]]:
        """The entries to sync, and the paths of the rest."""
        if not (self.taken or self.folders or self.parents):
            return entries, []
        hidden = dict.fromkeys(entry.path for entry in entries if self._hides(entry))
        return [entry for entry in entries if entry.path not in hidden], list(hidden)

    def _hides(self, entry: Entry) -> bool:
        yields_to_folder = entry.kind != FOLDER and entry.path in self.folders
        yields_to_parent = entry.kind == FILE and entry.path in self.parents
        return yields_to_folder or yields_to_parent or is_within(entry.path, self.taken)


NO_MASK = Mask()


def mask_of(layers: Sequence[Destination], index: int) -> Mask:
    own = layers[index]
    taken: set[bytes] = set()
    folders: set[bytes] = set()
    parents: set[bytes] = set()
    shared: set[bytes] = set()
    for number, other in enumerate(layers):
        path = other.beneath(own)
        if other.kind == "bucket copy" and (path is not None or own.beneath(other) is not None):
            shared.add(path or b"")
        if path is None or (not path and number <= index):
            continue
        parents |= {path[:at] for at, byte in enumerate(path) if byte == ord("/")}
        if other.kind == "bucket mount" or (other.manifest and not other.manifest.is_folder):
            # Files for the very place of a mounted bucket are an error, which the sync reports.
            if path or other.kind == "upload":
                taken.add(path)
            continue
        (parents if other.kind == "bucket copy" else folders).add(path)
        for entry in other.manifest.entries if other.manifest else ():
            (folders if entry.kind == FOLDER else taken).add(path + b"/" + entry.path if path else entry.path)
    return Mask(frozenset(taken), frozenset(folders), frozenset(parents), frozenset(shared))
