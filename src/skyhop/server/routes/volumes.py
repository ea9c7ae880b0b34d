"""Applying, listing and deleting volumes."""

from __future__ import annotations

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from skyhop.control.volumes.backend import provider_of
from skyhop.control.volumes.describe import listing
from skyhop.control.volumes.intake import VolumeIntake
from skyhop.server.calls import CATCH_UP_S, access, body, context, record_once, replayed, reply, user
from skyhop.spec.volume import parse_volume
from skyhop.store import volumes
from skyhop.wire.requests import Caller
from skyhop.wire.volumes import ApplyCall, DeleteCall

router = APIRouter(prefix="/api/v1")


@router.get("/volumes")
async def list_volumes(
    request: Request, name: Annotated[list[str] | None, Query()] = None, refresh: bool = False
) -> Response:
    """`name` may hold globs."""
    ctx = context(request)

    def is_wanted(found: str) -> bool:
        return not name or found in name or any(fnmatchcase(found, glob) for glob in name)

    await ctx.volumes.catch_up(CATCH_UP_S)
    asked = await ctx.world.db.run(volumes.find) if refresh else []
    fresh = await ctx.volumes.refresh({row.name for row in asked if is_wanted(row.name)}) if asked else {}
    records = await ctx.world.db.run(lambda db: listing(db, ctx.volumes.users, fresh))
    return reply([record for record in records if is_wanted(record.name)])


@router.post("/volumes/apply")
async def apply(request: Request) -> Response:
    call, world = await body(request, ApplyCall), context(request).world
    if earlier := await replayed(request, call.caller):
        return reply(earlier)
    spec = parse_volume(call.volume)
    if row := await world.db.run(lambda db: volumes.get(db, spec.name)):
        volume = row.volume
    else:
        volume = await provider_of(world.providers, spec).prepare_volume(spec, access(call.caller))
    return await _write(
        request,
        call.caller,
        spec.name,
        lambda it: it.apply(spec, volume, call.caller.command, call.creation_yaml),
    )


@router.post("/volumes/delete")
async def delete(request: Request) -> Response:
    call, runner = await body(request, DeleteCall), context(request).volumes
    if earlier := await replayed(request, call.caller):
        return reply(earlier)
    await runner.catch_up(CATCH_UP_S)
    return await _write(
        request, call.caller, call.name, lambda it: it.delete(call.name, runner.users, purge=call.purge)
    )


async def _write(
    request: Request, caller: Caller, name: str, write: Callable[[VolumeIntake], None]
) -> Response:
    ctx = context(request)
    record = await record_once(
        request,
        caller,
        lambda db: write(VolumeIntake(db, caller.request_id, user(request), ctx.world.clock())),
    )
    ctx.volumes.wake(name)
    return reply(record)
