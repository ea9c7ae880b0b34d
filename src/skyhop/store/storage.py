"""The rows of named storage. Like those in `records`, they are a stored format."""

from __future__ import annotations

from msgspec import Struct

from skyhop.placement.plan import Access
from skyhop.spec.types import Bucket
from skyhop.store.rows import NamedRows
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


_rows = NamedRows(storage, NamedStorage, "storage")
get, find, save, remove = _rows.get, _rows.find, _rows.save, _rows.remove
