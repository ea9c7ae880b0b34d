"""Calls and replies about named storage.

Filling one takes three kinds of request, each safe to repeat:

    POST /storage/open           makes the bucket if it is missing, and lists it
    POST /storage/NAME/objects   files, each as OBJECT_HEAD, its key and its content
    POST /storage/NAME/close     says whether all of them were sent
"""

from __future__ import annotations

import struct
from enum import StrEnum

from msgspec import Struct

from skyhop.spec.types import BucketLogin
from skyhop.wire.record import Record
from skyhop.wire.requests import Caller

OBJECT_HEAD = struct.Struct("!HQ")  # the lengths of the key and of the content
MAX_BATCH_OBJECTS = 1000


class StorageStatus(StrEnum):
    INIT = "INIT"  # being filled
    UPLOAD_FAILED = "UPLOAD_FAILED"
    READY = "READY"


class StorageRecord(Record, kw_only=True):
    name: str
    launched_at: int
    store: list[str]  # one, such as "S3"
    last_use: str
    status: StorageStatus
    url: str
    user_name: str
    workspace: str
    is_sky_managed: bool  # skyhop made its bucket, and so may delete it
    persistent: bool
    used_by: list[str]
    error_message: str | None = None


class OpenCall(Struct, omit_defaults=True):
    caller: Caller
    name: str
    login: BucketLogin
    persistent: bool = True


class Opened(Struct):
    url: str
    objects: dict[str, tuple[int, str]]  # each key's size and etag


class CloseCall(Struct):
    is_whole: bool


class DeleteCall(Struct, omit_defaults=True):
    caller: Caller
    name: str
    login: BucketLogin | None = None  # in place of the one that it was last used with
    purge: bool = False


class Deleted(Struct):
    url: str
    with_bucket: bool
