"""Listing volumes, and ending the upload to a storage."""

from __future__ import annotations

from skyhop.control.api import storage
from skyhop.control.api.context import CallContext, Globs
from skyhop.wire.storage import CloseCall
from skyhop.wire.volumes import VolumeRecord


async def list_volumes(ctx: CallContext, name: Globs = (), refresh: bool = False) -> list[VolumeRecord]:
    return await storage.list_volumes(ctx, name, refresh=refresh)


async def close_storage(ctx: CallContext, name: str, call: CloseCall) -> dict[str, str]:
    await storage.close_storage(ctx, name, call)
    return {}
