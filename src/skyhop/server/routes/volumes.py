"""Applying, listing and deleting volumes."""

from __future__ import annotations

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from sqlalchemy import Connection

from skyhop.control import team_config
from skyhop.control.admission import allowlist, workspaces
from skyhop.control.volumes.commands import VolumeCommands
from skyhop.control.volumes.controller import provider_of
from skyhop.control.volumes.describe import listing
from skyhop.server.calls import CATCH_UP_S, access_of, body, context, record_once, replayed, reply, user
from skyhop.server.guard import allow, who
from skyhop.spec.volume import parse_volume
from skyhop.store import volumes
from skyhop.wire.requests import Caller, RequestRecord
from skyhop.wire.volumes import ApplyCall, DeleteCall, VolumeRecord

router = APIRouter(prefix="/api/v1")


@router.get("/volumes")
@allow("viewer", reply=list[VolumeRecord])
async def list_volumes(
    request: Request, name: Annotated[list[str] | None, Query()] = None, refresh: bool = False
) -> Response:
    """`name` may hold globs."""
    ctx = context(request)

    def is_wanted(found: str) -> bool:
        return not name or found in name or any(fnmatchcase(found, glob) for glob in name)

    await ctx.catch_up_volume_users(CATCH_UP_S)
    asked = await ctx.deps.db.run(volumes.find) if refresh else []
    fresh = await ctx.volumes.refresh({row.name for row in asked if is_wanted(row.name)}) if asked else {}
    records = await ctx.deps.db.run(lambda db: listing(db, fresh))
    return reply([record for record in records if is_wanted(record.name) and _is_visible(request, record)])


@router.post("/volumes/apply")
@allow("user", call=ApplyCall, reply=RequestRecord)
async def apply(request: Request) -> Response:
    call, deps = await body(request, ApplyCall), context(request).deps
    if earlier := await replayed(request, call.caller):
        return reply(earlier)
    spec, access = parse_volume(call.volume), access_of(request, call.caller)
    allowlist.check_volume(spec, access)
    if row := await deps.db.run(lambda db: volumes.get(db, spec.name)):
        volume = row.volume
    else:
        volume = await provider_of(deps.providers, spec).prepare_volume(spec, access)
    return await _write(
        request,
        call.caller,
        spec.name,
        lambda it: it.apply(spec, volume, call.caller.command_to_show(), call.creation_yaml),
    )


@router.post("/volumes/delete")
@allow("user", call=DeleteCall, reply=RequestRecord)
async def delete(request: Request) -> Response:
    call = await body(request, DeleteCall)
    if earlier := await replayed(request, call.caller):
        return reply(earlier)
    await context(request).catch_up_volume_users(CATCH_UP_S)
    return await _write(request, call.caller, call.name, lambda it: it.delete(call.name, purge=call.purge))


def _is_visible(request: Request, record: VolumeRecord) -> bool:
    me, name = who(request), record.workspace
    if me.sees(record.user_name, name):
        return True
    config = team_config.current()
    is_member = name in workspaces.usable(config, me.name, me.role)
    return is_member and not record.is_ephemeral and "volumes.shared" in workspaces.allowances(config, name)


async def _write(
    request: Request, caller: Caller, name: str, write: Callable[[VolumeCommands], None]
) -> Response:
    ctx = context(request)

    def checked(db: Connection) -> None:
        if row := volumes.get(db, name):
            who(request).must_own(f"Volume {name}", row.user)
        write(VolumeCommands(db, caller.request_id, user(request), ctx.deps.clock()))

    record = await record_once(request, caller, checked)
    return reply(record)
