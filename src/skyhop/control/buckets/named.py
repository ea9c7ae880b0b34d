"""Named storage: making its bucket, knowing who uses it, and deleting it."""

from __future__ import annotations

import asyncio
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from weakref import WeakValueDictionary

from sqlalchemy import Connection

from skyhop.control.buckets.policy import may_contact
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.placement.plan import Access
from skyhop.spec.buckets import Bucket, BucketUse
from skyhop.spec.errors import AccessDenied, InvalidTaskError, NotSupportedError, SkyhopError
from skyhop.spec.stores import LOGIN_ADVICE
from skyhop.store import managed_rows, rows, service_rows, storage
from skyhop.store.storage import NamedStorage
from skyhop.wire.storage import StorageStatus

_turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()


@asynccontextmanager
async def turn(name: str) -> AsyncIterator[None]:
    """A bucket is not made and deleted at once."""
    async with _turns.setdefault(name, asyncio.Lock()):
        yield


@dataclass(frozen=True)
class StorageClaim:
    """A task that is about to use the storage of its bucket's name."""

    deps: Dependencies
    access: Access
    user: str
    store: str
    bucket: Bucket
    persistent: bool
    filling: bool = False
    command: str = ""

    async def settle(self) -> tuple[NamedStorage, Bucket]:
        """Makes the bucket if it is missing. Returns the row, and the bucket as this user reaches it."""
        name = self.bucket.name
        if not may_contact(self.access, self.bucket):
            raise NotSupportedError(
                f"This server may not contact {self.bucket.endpoint}, so it cannot keep storage there. Give "
                "an existing bucket's URL as `source`, or have an admin list it in data.allowed_endpoints."
            )
        async with turn(name):
            row = await self.deps.db.run(lambda db: storage.get(db, name))
            if row and _place(row.bucket) != _place(self.bucket):
                where = row.bucket.endpoint or row.bucket.url
                raise InvalidTaskError(f"The storage {name} is in {where}. Use that store, or another name.")
            row = row or NamedStorage(name, self.user, self.store, self.bucket, self.deps.clock())
            bucket = await self._ensure(row)
            if row.user == self.user or not self.access.confined:
                self._note(row, bucket)
                await self.deps.db.run(lambda db: storage.save(db, row))
        return row, bucket

    async def _ensure(self, row: NamedStorage) -> Bucket:
        from skyhop.control.buckets.objects import open_bucket
        from skyhop.control.buckets.transport import NotInStore

        try:
            async with open_bucket(self.bucket) as objects:
                try:
                    await objects.page("", most=1)
                except NotInStore:
                    if row.user != self.user and self.access.confined:
                        raise
                    mark = secrets.token_hex(12)
                    # Recorded afterwards: a crash in between leaves a bucket that is never deleted.
                    row.mark = mark if await objects.create(mark) else ""
                    row.is_ours, row.persistent = True, self.persistent
                return objects.bucket
        except AccessDenied as error:
            advice = f"{LOGIN_ADVICE[self.store]}. To leave it to a node, give its URL as `source`."
            if self.bucket.keys:
                advice = "If they are right, someone else has a bucket of that name: choose another."
            raise AccessDenied(f"{error} {advice}") from None

    def _note(self, row: NamedStorage, bucket: Bucket) -> None:
        row.bucket, row.workspace = bucket, self.access.workspace
        row.claimed_at, row.is_admitted, row.reason = self.deps.clock(), not self.filling, ""
        row.last_use = self.command or row.last_use
        # What one task wants kept is not deleted for another.
        row.persistent |= self.persistent
        row.status = StorageStatus.INIT if self.filling else row.status


def users(db: Connection, *, by_url: bool = True) -> dict[str, list[str]]:
    """For each storage, what has it or will need it. A URL counts where the bucket would be deleted too."""
    having: list[tuple[str, Iterable[BucketUse]]] = [
        (cluster.owner_ref.label if cluster.owner_ref else f"cluster {cluster.name}", cluster.buckets)
        for cluster in rows.find_clusters(db)
    ]
    having += [
        (f"job {id_}", order.task.buckets) for id_, order in managed_rows.open_job_tasks(db, '"buckets":')
    ]
    having += [(f"pool {pool.name}", pool.admitted.task.buckets) for pool in managed_rows.all_pools(db)]
    having += [(f"service {name}", order.task.buckets) for name, order in service_rows.orders(db)]
    # Not by endpoint: one server may have several addresses, and a wrong guess would lose data.
    ours = {row.bucket.url: row.name for row in storage.find(db) if row.is_ours and by_url}
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for who, uses in having:
        for use in uses:
            if name := use.storage or ours.get(use.bucket.url.removesuffix(f"/{use.bucket.path}")):
                found[name][who] = None
    return {name: list(who) for name, who in found.items()}


async def delete(
    deps: Dependencies, name: str, check: Callable[[Connection, NamedStorage], bool]
) -> bool | None:
    """Whether its bucket went too. None if there is no such storage, or `check` said no."""
    from skyhop.control.buckets.objects import open_bucket
    from skyhop.control.buckets.transport import NotInStore

    def look(db: Connection) -> NamedStorage | None:
        row = storage.get(db, name)
        return row if row and check(db, row) else None

    async with turn(name):
        if (row := await deps.db.run(look)) is None:
            return None
        is_ours = row.is_ours
        try:
            async with open_bucket(row.bucket) as objects:
                with suppress(NotInStore):
                    if is_ours and row.mark:
                        await objects.page("", most=1)
                        # Someone may have made another under its name since.
                        is_ours = await objects.marked() == row.mark
                    if is_ours:
                        await objects.destroy()
        except SkyhopError as error:
            row.reason = f"It could not be deleted: {error}"
            await deps.db.run(lambda db: storage.save(db, row))
            raise
        await deps.db.run(lambda db: storage.remove(db, name))
        return is_ours


def _place(bucket: Bucket) -> tuple[str, str]:
    return bucket.url, bucket.endpoint
