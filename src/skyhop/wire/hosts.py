"""Calls about pools of machines that the user already has, and their replies."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct, field

from skyhop.wire.record import Record
from skyhop.wire.requests import Caller


class PoolsUpCall(Struct, omit_defaults=True):
    caller: Caller
    file: str  # absolute. The server reads it again whenever it needs a password, and so stores none
    folder: str  # what relative key paths start from
    pool: str | None = None


class PoolsDownCall(Struct, omit_defaults=True):
    caller: Caller
    pool: str | None = None
    force: bool = False


class HostResult(Record):
    pool: str
    host: str
    status: Literal["READY", "REMOVED", "FAILED"]
    reason: str = ""  # why it failed
    cpus: int | None = None
    memory_gb: float | None = None
    accelerators: dict[str, int] = field(default_factory=dict)
    container_engine: str | None = None
    notes: tuple[str, ...] = ()
