"""Uploads as one user sees them: what another has sent counts as missing."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, Collection, Mapping
from dataclasses import dataclass
from functools import partial

from skyhop.control import team_config
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.server.auth.team import setting
from skyhop.spec.errors import InvalidTaskError
from skyhop.store import accounts
from skyhop.store.files import FileStore
from skyhop.wire import files
from skyhop.wire.files import FILE, Manifest, TreeStatus, Uploaded

_KEYS_PER_QUERY = 2000


@dataclass(frozen=True)
class Uploads:
    """Has the methods of `FileStore` that an upload calls."""

    deps: Dependencies
    user: str

    async def claim(self, tree: str) -> TreeStatus:
        if await self._granted("tree", [tree]):
            return await self.deps.files.claim(tree)
        if not await self._granted("manifest", [tree]):
            return TreeStatus(known=False)
        return await self._status_for_user(tree, await self.deps.files.claim(tree))

    async def add_manifest(self, encoded: bytes) -> TreeStatus:
        manifest = await asyncio.to_thread(files.decode, encoded)
        limit_gb = setting(team_config.current(), "max_upload_gb")
        if sum(entry.size for entry in manifest.entries) > limit_gb * 2**30:
            raise InvalidTaskError(
                f"The files add up to more than {limit_gb:g} GiB, this server's limit for one upload. "
                "Leave some out with a .skyignore file, or keep them in a bucket or on a volume."
            )
        await self._check_room(len(encoded))
        status, tree = await self.deps.files.add_manifest(encoded), files.tree_id(encoded)
        await self._grant("manifest", {tree: len(encoded)})
        return await self._status_for_user(tree, status)

    async def add_blobs(self, tree: str, chunks: AsyncIterable[bytes]) -> None:
        if not await self._granted("manifest", [tree]):
            raise InvalidTaskError("The server has no list of these files. Run the command again.")
        await self._check_room(0)
        await self._grant("blob", await self.deps.files.add_blobs(tree, chunks))

    async def check(self, uploads: Mapping[str, Uploaded]) -> None:
        """Refuses a call that names an upload which this user has not made."""
        granted = await self._granted("tree", [upload.tree for upload in uploads.values() if upload.tree])
        for source, upload in uploads.items():
            if upload.tree and upload.tree not in granted:
                raise InvalidTaskError(f"The upload of {source} is not on the server. Run the command again.")

    async def _status_for_user(self, tree: str, status: TreeStatus) -> TreeStatus:
        manifest = await self.deps.files.manifest(tree)
        if manifest is None or not status.known:
            return TreeStatus(known=False)
        wanted = await asyncio.to_thread(_contents, manifest)
        unsent = [wanted[hash] for hash in wanted.keys() - await self._granted("blob", wanted)]
        if missing := sorted({*status.missing, *unsent}):
            await self._check_room(sum(manifest.entries[index].size for index in unsent))
        else:
            await self._grant("tree", {tree: 0})
        return TreeStatus(known=True, missing=missing)

    async def _check_room(self, size: int) -> None:
        quota_gb = setting(team_config.current(), "upload_quota_gb")
        used = await self.deps.db.run(lambda db: accounts.granted_bytes(db, self.user))
        if used + size > quota_gb * 2**30:
            raise InvalidTaskError(
                f"With these files the server would hold more than {quota_gb:g} GiB of yours, its limit for "
                "one user. Uploads that no job needs go in time; an admin can raise upload_quota_gb."
            )

    async def _granted(self, kind: accounts.GrantKind, hashes: Collection[str]) -> set[str]:
        granted: set[str] = set()
        for keys in _batches([hash for hash in hashes if hash.isascii() and hash.isalnum()]):
            granted |= await self.deps.db.run(
                partial(accounts.granted, user=self.user, kind=kind, hashes=keys)
            )
        return granted

    async def _grant(self, kind: accounts.GrantKind, sizes: Mapping[str, int]) -> None:
        for keys in _batches(sizes):
            part = {key: sizes[key] for key in keys}
            await self.deps.db.run(
                partial(accounts.grant, user=self.user, kind=kind, sizes=part, now=self.deps.clock())
            )


UploadTarget = FileStore | Uploads


def _batches(hashes: Collection[str]) -> list[list[str]]:
    """Splits them into transactions, so that a large tree does not hold up the rest of the server."""
    keys = sorted(hashes)
    return [keys[at : at + _KEYS_PER_QUERY] for at in range(0, len(keys), _KEYS_PER_QUERY)]


def _contents(manifest: Manifest) -> dict[str, int]:
    """Each content's hash, and the first entry that has it."""
    entries = reversed(list(enumerate(manifest.entries)))
    return {entry.content.hex(): index for index, entry in entries if entry.kind == FILE and entry.size}
