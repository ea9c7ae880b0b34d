"""Volumes and named storage."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response

from skyhop.control.api import storage
from skyhop.server.calls import Globs, add_post, body, call_context, reply
from skyhop.server.guard import allow
from skyhop.wire.storage import CloseCall, StorageRecord
from skyhop.wire.volumes import VolumeRecord

router = APIRouter(prefix="/api/v1")

add_post(router, "/volumes/apply", "user", storage.apply_volume)
add_post(router, "/volumes/delete", "user", storage.delete_volume)
add_post(router, "/storage/open", "user", storage.open_storage)
add_post(router, "/storage/delete", "user", storage.delete_storage)


@router.get("/volumes")
@allow("viewer", reply=list[VolumeRecord])
async def list_volumes(request: Request, name: Globs = None, refresh: bool = False) -> Response:
    return reply(await storage.list_volumes(call_context(request), name or (), refresh=refresh))


@router.get("/storage")
@allow("viewer", reply=list[StorageRecord])
async def list_storage(request: Request) -> Response:
    return reply(await storage.list_storage(call_context(request)))


@router.post("/storage/{name}/objects")
@allow("user", call="application/octet-stream", reply=dict[str, str], audited=False)
async def put_objects(request: Request, name: str) -> Response:
    return reply(await storage.put_objects(call_context(request), name, request.stream()))


@router.post("/storage/{name}/close")
@allow("user", call=CloseCall, audited=False)
async def close_storage(request: Request, name: str) -> Response:
    await storage.close_storage(call_context(request), name, await body(request, CloseCall))
    return reply({})
