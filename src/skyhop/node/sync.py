"""Puts an uploaded tree on a node: one look at what is there, then scripts that write the difference."""

from __future__ import annotations

import asyncio
import posixpath
import re
import secrets
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Literal, Protocol

from msgspec.structs import replace

from skyhop.node import archive
from skyhop.node import sync_scripts as scripts
from skyhop.node.archive import Part
from skyhop.node.changes import Changes, batches, folder_mode, parse_mounts, parse_stats
from skyhop.node.session import Payload, Reply
from skyhop.spec.errors import CommandError
from skyhop.wire.files import LINK, Entry, Manifest, Span, show

# Logs share the session, and wait while a script runs.
PAYLOAD_BYTES = 32 << 20
LOOK_ENTRIES = 25_000
_CHUNK_BYTES = 1 << 20
# Without tar: the largest file that goes inside a script, and how much one script holds.
_PRINTED_FILE_BYTES = 128 << 10
_PRINTED_BYTES = 2 << 20
_DENIED = rb"(?m): (Permission denied|Read-only file system|Operation not permitted)$"


class Unwritable(CommandError):
    """The node's user may not write the destination, or its file system is read-only."""


class Source(Protocol):
    async def manifest(self, tree: str) -> Manifest | None:
        """None for a tree that is not, or no longer, stored."""

    async def read(self, spans: Sequence[Span]) -> list[bytes]:
        """The bytes of each span. A call asks for a few megabytes at most."""


class Shell(Protocol):
    has_tar: bool

    async def run(self, script: bytes, payload: Payload | None = None) -> Reply: ...


async def sync(shell: Shell, source: Source, tree: str, destination: str, *, confine: bool) -> None:
    """Merge a folder's contents into `destination`, or put a file at it. It is absolute, or starts with `~/`.

    With `confine`, a destination that resolves to outside the node's home is refused.
    """
    manifest = await source.manifest(tree)
    if manifest is None:
        raise CommandError(f"The server no longer has the files for {destination}. Run the command again.")
    await _Sync(shell, source, tree, manifest, _normal(destination), confine).run()


def _normal(destination: str) -> str:
    if "\0" in destination or not f"{destination}/".startswith(("/", "~/")) or not destination:
        raise CommandError(f"Cannot copy files to {destination!r}: the path must start with / or ~/.")
    if destination.startswith("/"):
        return posixpath.normpath("/" + destination.lstrip("/"))
    rest = posixpath.normpath(destination[1:].lstrip("/"))
    return "~" if rest == "." else f"~/{rest}"


@dataclass(frozen=True)
class _Step:
    """A script with its stdin, or else the files that a script is yet to be made for."""

    script: bytes = b""
    stdin: Iterable[Part] = ()
    size: int = 0
    printed: Sequence[Entry] = ()


class _Sync:
    def __init__(
        self, shell: Shell, source: Source, tree: str, manifest: Manifest, destination: str, confine: bool
    ) -> None:
        self._shell, self._source, self._tree, self._manifest = shell, source, tree, manifest
        # A single file is synced as a folder of one, into its parent.
        top, self._name = (destination, "") if manifest.is_folder else posixpath.split(destination)
        self._entries = self._named(manifest)
        self._prelude = scripts.prelude(destination, top, confine)
        self._where = show(destination.encode(errors="surrogateescape"))
        if not manifest.is_folder and (not top or self._name in ("", "..")):
            raise self._not_a_file()

    async def run(self) -> None:
        state, changes = await self._look()
        closed: list[Entry] = []
        while changes.closed_folders not in ([], closed):
            closed = changes.closed_folders
            await self._run(scripts.ENTER + scripts.open_folders(closed))
            state, changes = await self._look()
        if (mount := changes.doomed_mount()) is not None:
            raise CommandError(
                f"Cannot copy files to {self._where}: {show(mount)} is a mount point on the node, and would "
                "have to be replaced. Leave that path out with a .skyignore file."
            )
        if changes or state != "current":
            await self._write(changes, create=state == "absent")

    async def _look(self) -> tuple[Literal["absent", "stale", "current"], Changes]:
        entries = self._entries
        has_links = any(entry.kind == LINK for entry in entries)
        batch = entries[:LOOK_ENTRIES]
        output = await self._run(
            scripts.first_look(batch, whole_folder=self._manifest.is_folder, when=has_links)
        )
        if 0 not in output:
            changes = Changes()
            await asyncio.to_thread(changes.compare, entries, {})
            return "absent" if output.endswith(b"absent") else "stale", changes
        last, folder, mountinfo, record, output = output.split(b"\0", 4)
        last_tree = last.decode(errors="replace")
        before = self._manifest if last_tree == self._tree else await self._source.manifest(last_tree)
        comparable = before is not None and before.is_folder == self._manifest.is_folder
        changes = Changes(
            before={entry.path: entry for entry in self._named(before)} if before and comparable else {},
            synced_ns=max((stat.mtime_ns for stat in parse_stats(record).values()), default=0),
            mounts=parse_mounts(mountinfo, folder),
        )
        for at in range(0, len(entries), LOOK_ENTRIES):
            if at:
                batch = entries[at : at + LOOK_ENTRIES]
                output = await self._run(scripts.next_look(batch))
            changes.compare(batch, await asyncio.to_thread(parse_stats, output))
        return "current" if last_tree == self._tree else "stale", changes

    async def _write(self, changes: Changes, *, create: bool) -> None:
        whole_folder = self._manifest.is_folder
        mode = folder_mode(self._manifest.mode) if whole_folder else 0o755
        before = scripts.begin(changes, create_with=mode if create else None, whole_folder=whole_folder)
        steps = await asyncio.to_thread(list, _steps(changes, self._shell.has_tar))
        # tar may take a broken connection for the end of the archive, and go on to write the record.
        if not steps or changes.has_lookalike:
            steps.append(_Step())
        for step in steps:
            script = before + (await self._print(step.printed) if step.printed else step.script)
            if step is steps[-1]:
                script += scripts.commit(self._tree)
            async with aclosing(_stream(self._source, step.stdin)) as chunks:
                await self._run(script, Payload(step.size, chunks) if step.size else None)
            before = scripts.ENTER

    async def _print(self, entries: Sequence[Entry]) -> bytes:
        read = iter(await self._source.read([Span(e.content, 0, e.size) for e in entries if e.size]))
        contents = [next(read) if entry.size else b"" for entry in entries]
        return await asyncio.to_thread(scripts.print_files, entries, contents)

    async def _run(self, script: bytes, payload: Payload | None = None) -> bytes:
        reply = await self._shell.run(self._prelude + script, payload)
        if reply.code == 0:
            return reply.output
        if reply.code == scripts.NOT_EMPTY:
            raise self._not_a_file()
        if reply.code == scripts.OUTSIDE:
            raise CommandError(
                f"Cannot copy files to {self._where}: it lies outside the node's home, and the node shares "
                "this machine's files. Use a destination under ~/."
            )
        lines = reply.output.strip().split(b"\n")
        said = "\n".join(show(line[:500]) for line in lines[:5]) or f"exit code {reply.code}"
        if reply.code != scripts.NO_RECORD and re.search(_DENIED, reply.output):
            raise Unwritable(f"Cannot write {self._where} on the node: {said}\nChoose another destination.")
        raise CommandError(f"Cannot copy files to {self._where} on the node: {said}")

    def _named(self, manifest: Manifest) -> list[Entry]:
        if manifest.is_folder:
            return manifest.entries
        return [replace(manifest.entries[0], path=self._name.encode(errors="surrogateescape"))]

    def _not_a_file(self) -> CommandError:
        return CommandError(
            f"Cannot copy a file to {self._where}: that is a folder on the node. "
            f"Give the file's own path, such as {self._where.rstrip('/')}/NAME."
        )


def _steps(changes: Changes, has_tar: bool) -> Iterator[_Step]:
    limit = PAYLOAD_BYTES if has_tar else _PRINTED_FILE_BYTES
    small = [entry for entry in changes.files if entry.size <= limit]
    part_name = b".skyhop-%s.part" % secrets.token_hex(6).encode()
    for entry in changes.files:
        if entry.size > limit:
            yield from _pieces(entry, part_name)
    for entry in changes.mounted_files:
        yield from _pieces(entry, None)
    # Links come last: where case is ignored, a file could otherwise be written through one.
    if has_tar:
        entries = small + changes.links
        for batch, size in batches(entries, map(archive.entry_size, entries), PAYLOAD_BYTES):
            yield _Step(scripts.UNTAR, archive.parts(batch, size), archive.total_size(size))
    else:
        # Each entry also counts for the process that it may cost.
        for batch, _ in batches(small, (entry.size + 1024 for entry in small), _PRINTED_BYTES):
            yield _Step(printed=batch)
        for batch, _ in batches(changes.links, (1024 for _ in changes.links), _PRINTED_BYTES):
            yield _Step(scripts.make_links(batch))


def _pieces(entry: Entry, part_name: bytes | None) -> Iterator[_Step]:
    for start in range(0, entry.size or 1, PAYLOAD_BYTES):
        end = min(start + PAYLOAD_BYTES, entry.size)
        first, last = start == 0, end == entry.size
        if part_name:
            script = scripts.piece(entry, part_name, first=first, last=last)
        else:
            script = scripts.piece_in_place(entry, first=first, last=last)
        yield _Step(script, archive.spans(entry, start, end), end - start)


async def _stream(source: Source, parts: Iterable[Part]) -> AsyncGenerator[bytes, None]:
    """The parts as chunks. Each is read while the one before it is being sent."""
    remaining = iter(parts)
    ahead = asyncio.create_task(_next_chunk(source, remaining))
    try:
        while chunk := await ahead:
            ahead = asyncio.create_task(_next_chunk(source, remaining))
            yield chunk
    finally:
        ahead.cancel()
        await asyncio.gather(ahead, return_exceptions=True)


async def _next_chunk(source: Source, remaining: Iterator[Part]) -> bytes:
    taken: list[Part] = []
    spans: list[Span] = []
    size = 0
    for part in remaining:
        taken.append(part)
        if isinstance(part, bytes):
            size += len(part)
        else:
            spans.append(part)
            size += part.size
        if size >= _CHUNK_BYTES:
            break
    contents = iter(await source.read(spans) if spans else ())
    return b"".join([part if isinstance(part, bytes) else next(contents) for part in taken])
