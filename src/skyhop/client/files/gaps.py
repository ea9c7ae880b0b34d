"""Finds what git has left out of a source: submodules that are not checked out, and LFS content."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence

from skyhop.client.files.repository import read
from skyhop.wire.files import FILE, FOLDER, Entry, show

_POINTER = b"version https://git-lfs.github.com/spec/v1\n"
# A pointer holds at least its version and a hash, and its specification keeps it under 1,024 bytes.
_POINTER_BYTES = range(120, 1024)
_SUBMODULE_PATH = rb'(?m)^\s*path\s*=\s*"?(.+?)"?\s*$'


def missing_content(entries: Sequence[Entry], locate: Callable[[bytes], bytes]) -> Iterator[str]:
    """Warnings. `locate` gives an entry's path on this machine."""
    own = [e.path for e in entries if e.kind == FILE and e.path.endswith((b".gitmodules", b".gitattributes"))]
    submodules = {
        path.removesuffix(b".gitmodules") + name
        for path in own
        if path.endswith(b".gitmodules")
        for name in re.findall(_SUBMODULE_PATH, read(locate(path)))
    }
    if submodules:
        empty = submodules & {entry.path for entry in entries if entry.kind == FOLDER}
        for path in sorted(empty - {entry.path.rpartition(b"/")[0] for entry in entries}):
            yield (
                f"Warning: the submodule {show(locate(path))} is empty. "
                "If the job needs it, run: git submodule update --init --recursive"
            )
    attributes = [locate(path) for path in own if path.endswith(b".gitattributes")]
    if any(b"filter=lfs" in read(path) for path in (*attributes, *_attributes_above(locate(b"")))):
        small = (locate(e.path) for e in entries if e.kind == FILE and e.size in _POINTER_BYTES)
        if pointers := [path for path in small if read(path).startswith(_POINTER)]:
            yield (
                f"Warning: {len(pointers):,} file(s), such as {show(pointers[0])}, are Git LFS pointers, and "
                "arrive without their content. Run `git lfs install`, and in a local folder `git lfs pull`."
            )


def _attributes_above(path: bytes) -> Iterator[bytes]:
    """A source may be one folder or file of a repository."""
    while path := path.rpartition(b"/")[0]:
        yield path + b"/.gitattributes"
