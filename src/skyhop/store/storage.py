"""The rows of named storage. Like those in `records`, they are a stored format."""

from __future__ import annotations

from msgspec import Struct
from sqlalchemy import Connection, delete, select

from skyhop.placement.plan import Access
from skyhop.spec.buckets import Bucket
from skyhop.store import writes
from skyhop.store.rows import decode_all, decode_first, save_named
from skyhop.store.tables import storage
from skyhop.wire.storage import StorageStatus


class NamedStorage(Struct, omit_defaults=True):
    name: str
    user: str
    store: str
    bucket: Bucket  # with the credentials that it was last used with
    created_at: float
    workspace: str = "default"
    is_ours: bool = False  # skyhop made the bucket
    mark: str = ""  # the tag that it was made with, if its store has tags
    persistent: bool = True
    status: StorageStatus = StorageStatus.READY
    reason: str = ""
    last_use: str = ""
    claimed_at: float = 0
    is_admitted: bool = False  # the last claim was a launch's, and not its upload's
    access: Access | None = None  # of the last claim, by which newer keys are found


def get(db: Connection, name: str) -> NamedStorage | None:
    return decode_first(db, NamedStorage, select(storage.c.doc).where(storage.c.name == name))


def find(db: Connection) -> list[NamedStorage]:
    return decode_all(db, NamedStorage, select(storage.c.doc).order_by(storage.c.name))


def save(db: Connection, row: NamedStorage) -> None:
    save_named(db, storage, row.name, row)
    writes.record(db, "storage", row.name)


def remove(db: Connection, name: str) -> None:
    db.execute(delete(storage).where(storage.c.name == name))
