"""Calls and replies about volumes."""

from __future__ import annotations

from enum import StrEnum
from typing import Any

from msgspec import Struct

from skyhop.wire.record import Record
from skyhop.wire.requests import Caller


class VolumeStatus(StrEnum):
    READY = "READY"
    IN_USE = "IN_USE"
    NOT_READY = "NOT_READY"  # also while it is being made or deleted


class ApplyCall(Struct, omit_defaults=True):
    caller: Caller
    volume: dict[str, Any]  # as in a volume file
    creation_yaml: str | None = None


class DeleteCall(Struct, omit_defaults=True):
    caller: Caller
    name: str
    purge: bool = False


class VolumeRecord(Record, kw_only=True):
    name: str
    status: VolumeStatus
    type: str
    cloud: str
    region: str | None
    zone: str | None
    size: str | None  # in GiB
    config: dict[str, Any]
    name_on_cloud: str
    user_name: str
    launched_at: int
    workspace: str = "default"
    last_attached_at: int | None = None
    last_use: str | None = None
    usedby_pods: list[str]
    usedby_clusters: list[str]
    usedby_jobs: list[str]  # unfinished work that names it, whether or not that has a cluster now
    usedby_fetch_failed: bool = False
    is_ephemeral: bool = False
    error_message: str | None = None  # `reason` and `hint` together, under SkyPilot's name
    creation_yaml: str | None = None
    reason: str = ""
    reason_code: str = ""
    hint: str = ""
