"""Sends a storage's bucket what it lacks of local files. `wire/storage.py` describes the requests."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from skyhop.client.console import StatusLine, inform
from skyhop.client.files.cache import HashCache
from skyhop.client.files.ignore import Rules, rules_for
from skyhop.client.files.scan import CHUNK, FileChanged, Scan
from skyhop.client.files.upload_tree import resolve, unreadable_error
from skyhop.client.transport import Transport, url
from skyhop.common.files import write_atomic
from skyhop.spec.errors import InvalidTaskError, SkyhopError
from skyhop.wire.files import FILE, LINK, Entry, show
from skyhop.wire.storage import MAX_BATCH_OBJECTS, OBJECT_HEAD, CloseCall, OpenCall, Opened

# What a broken connection can cost, beyond one large file.
_REQUEST_BYTES = 256 << 20
_MAX_KEY_BYTES = 1024
_BAR_CELLS = 20

Ledger = dict[str, tuple[bytes, str]]  # for each key, the hash of what was sent and the etag that it got


class _File(NamedTuple):
    key: str
    entry: Entry
    scan: Scan


def upload_to_bucket(transport: Transport, call: OpenCall, source: str | Sequence[str]) -> None:
    """A folder's contents go to the top of the bucket, and each path of a list under its own name."""
    transport.home.make()
    cache_dir = transport.home.path / "cache"
    try:
        files = list(_files(source, cache_dir))
        opened = transport.call("POST", url("storage", "open"), call, reply=Opened)
        is_whole = False
        try:
            _send(transport, call.name, opened, files, cache_dir)
            is_whole = True
        finally:
            with suppress(SkyhopError):
                transport.call("POST", url("storage", call.name, "close"), CloseCall(is_whole), reply=dict)
    except FileChanged as changed:
        raise InvalidTaskError(
            f"{show(changed.args[0])} changed as it was uploaded to {call.name}. Run the command again."
        ) from None
    except OSError as error:
        if error.filename is None:
            raise
        raise unreadable_error(error) from None


def _files(source: str | Sequence[str], cache_dir: Path) -> Iterator[_File]:
    for path in [source] if isinstance(source, str) else source:
        root = resolve(path)
        top = (
            b""
            if isinstance(source, str)
            else os.fsencode(os.path.basename(os.path.abspath(os.path.expanduser(path))))
        )
        scan = Scan(root, HashCache(cache_dir, root), inform)
        manifest = scan.manifest(rules_for(root) if os.path.isdir(root) else Rules(), [cache_dir.parent])
        if links := [entry for entry in manifest.entries if entry.kind == LINK]:
            inform(f"Skipped {len(links)} link(s), such as {show(scan.locate(links[0].path))}.")
        for entry in manifest.entries:
            if entry.kind == FILE:
                key = b"/".join(filter(None, (top, entry.path))) or os.path.basename(root)
                yield _File(_text(key, scan.locate(entry.path)), entry, scan)


def _text(key: bytes, path: bytes) -> str:
    with suppress(UnicodeError):
        if len(key) <= _MAX_KEY_BYTES:
            return key.decode()
    raise InvalidTaskError(
        f"{show(path)} cannot be an object, whose name is at most {_MAX_KEY_BYTES} bytes of UTF-8. Rename it."
    )


def _send(transport: Transport, name: str, opened: Opened, files: Sequence[_File], cache_dir: Path) -> None:
    path = cache_dir / "hashes" / f"storage-{hashlib.sha256(opened.url.encode()).hexdigest()[:24]}"
    try:
        ledger = msgspec.msgpack.decode(path.read_bytes(), type=Ledger)
    except (OSError, msgspec.DecodeError):
        ledger = {}
    try:
        if missing := [file for file in files if not _is_there(file, opened, ledger)]:
            with StatusLine(sys.stderr) as line:
                bar = _Bar(line, opened.url, missing)
                for batch in _batches(missing):
                    etags = transport.send(
                        url("storage", name, "objects"), bar.body(batch), reply=dict[str, str]
                    )
                    ledger |= {file.key: (file.entry.content, etags[file.key]) for file in batch}
        unchanged = len(files) - len(missing)
        inform(f"{opened.url}: {len(missing):,} file(s) uploaded, {unchanged:,} unchanged.")
    finally:
        with suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomic(path, msgspec.msgpack.encode(ledger), fsync=False)


def _is_there(file: _File, opened: Opened, ledger: Ledger) -> bool:
    """By content, never by time. Most etags are an MD5, which covers what another machine has sent."""
    size, etag = opened.objects.get(file.key, (-1, ""))
    if size != file.entry.size:
        return False
    if ledger.get(file.key) != (file.entry.content, etag) and len(etag) == 32:
        md5 = hashlib.md5(usedforsecurity=False)
        for chunk in file.scan.content(file.entry):
            md5.update(chunk)
        if md5.hexdigest() == etag:
            ledger[file.key] = (file.entry.content, etag)
    return ledger.get(file.key) == (file.entry.content, etag)


def _batches(files: Sequence[_File]) -> Iterator[list[_File]]:
    batch: list[_File] = []
    size = 0
    for file in files:
        if batch and (size + file.entry.size > _REQUEST_BYTES or len(batch) == MAX_BATCH_OBJECTS):
            yield batch
            batch, size = [], 0
        batch.append(file)
        size += file.entry.size
    yield batch


class _Bar:
    """Where it cannot be redrawn, a line for each quarter."""

    def __init__(self, line: StatusLine, where: str, files: Sequence[_File]) -> None:
        self._line, self._where = line, where
        self._total = sum(file.entry.size for file in files)
        self._sent = 0
        self._steps = 100 if sys.stderr.isatty() else 4
        self._shown = -1

    def body(self, batch: Sequence[_File]) -> Callable[[], Iterator[bytes]]:
        before = self._sent

        def chunks() -> Iterator[bytes]:
            self._sent, buffer = before, bytearray()
            for key, entry, scan in batch:
                buffer += OBJECT_HEAD.pack(len(key.encode()), entry.size) + key.encode()
                for chunk in scan.content(entry):
                    buffer += chunk
                    self._sent += len(chunk)
                    if len(buffer) >= CHUNK:
                        yield bytes(buffer)
                        buffer.clear()
                        self._draw()
            if buffer:
                yield bytes(buffer)
            self._draw()

        return chunks

    def _draw(self) -> None:
        share = self._sent / self._total if self._total else 1
        if (step := int(share * self._steps)) != self._shown:
            self._shown, cells = step, "#" * int(share * _BAR_CELLS)
            size = f"{self._total / 2**20:,.1f} MiB"
            self._line.show(f"Uploading to {self._where} [{cells:-<{_BAR_CELLS}}] {share:.0%} of {size}")
