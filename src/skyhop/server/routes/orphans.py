"""What this installation left in the back ends."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response

from skyhop.control.gc.orphans import collect
from skyhop.server.calls import access_of, body, context, reply
from skyhop.server.guard import allow
from skyhop.wire.placement import GcCall, GcReport

router = APIRouter(prefix="/api/v1")


@router.post("/gc")
@allow("admin", call=GcCall, reply=GcReport)
async def gc(request: Request) -> Response:
    """It may be repeated, or cut off, without harm."""
    call = await body(request, GcCall)
    only = None if call.only is None else set(call.only)
    deps, access = context(request).deps, access_of(request, call.caller)
    return reply(await collect(deps, access, call.infra, dry_run=call.dry_run, only=only))
