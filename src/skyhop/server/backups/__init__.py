"""A backup is a gzipped tar file:

backup.json    the `Header`
rows/NUMBER    a `store.dump.Batch`, in MessagePack
home/PATH      a file of the state folder
"""

from __future__ import annotations

import msgspec

FORMAT = 1
HEADER_NAME = "backup.json"


class Header(msgspec.Struct, frozen=True):
    format: int
    version: str
    revision: str
    created_at: float
    installation: str
    counters: dict[str, int]
    key_check: str  # some text, encrypted as the rows are
    key: str = ""  # of a personal server that made it itself, and whose user may not know of it
