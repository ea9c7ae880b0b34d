"""Buckets once they have been found: where they are, and how to log in. These structs are stored."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

Dialect = Literal["s3", "gcs", "azure", "http"]
Mode = Literal["MOUNT", "COPY", "MOUNT_CACHED"]

DEFAULT_FLUSH_TIMEOUT_S = 360
MAX_MOUNTS = 32


class BucketLogin(Struct, frozen=True, omit_defaults=True):
    """What a user's machine knows of one store. Without `keys`, only public buckets can be read."""

    store: str
    endpoint: str = ""  # empty: the store's own
    region: str = ""
    account: str = ""  # Azure's storage account, or Google's project
    keys: dict[str, str] = {}
    is_temporary: bool = False

    def __repr__(self) -> str:
        return f"BucketLogin(store={self.store!r})"


class Bucket(Struct, frozen=True, omit_defaults=True):
    dialect: Dialect
    url: str  # to show; holds no secret
    name: str = ""
    path: str = ""  # inside the bucket; for "http", the whole URL
    endpoint: str = ""
    region: str = ""
    account: str = ""
    keys: dict[str, str] = {}

    def __repr__(self) -> str:
        return f"Bucket({self.url!r})"


class BucketUse(Struct, frozen=True, omit_defaults=True):
    """An entry of `file_mounts` that names a bucket or a URL."""

    destination: str  # absolute, or under `~/`
    bucket: Bucket
    mode: Mode
    storage: str | None = None  # its name in `skyhop storage`
    is_file: bool = False
    seen: bool = False  # the server could read it, and may do so for a node
    credentials: Literal["auto", "mine", "node"] = "auto"
    tuning: dict[str, str] = {}  # rclone's flags
    flush_timeout_s: int = DEFAULT_FLUSH_TIMEOUT_S

    @property
    def is_mount(self) -> bool:
        return self.mode != "COPY"
