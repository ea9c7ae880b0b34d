"""Workspaces, and each user's choice among them."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response

from skyhop.control import team_config
from skyhop.control.admission import workspaces
from skyhop.control.clusters.placement import quotas
from skyhop.server.auth import access
from skyhop.server.auth.state import team
from skyhop.server.calls import access_of, body, context, reply
from skyhop.server.guard import allow, who
from skyhop.spec.errors import PermissionDeniedError
from skyhop.store import accounts, rows
from skyhop.wire.requests import Caller
from skyhop.wire.team import WorkspaceCall, WorkspaceInfo, WorkspaceRecord

router = APIRouter(prefix="/api/v1/workspaces")


@router.get("")
@allow("viewer", reply=list[WorkspaceRecord])
async def list_workspaces(request: Request) -> Response:
    """Those that the caller may use."""
    return reply(await _records(request, team_config.current()))


@router.post("/info")
@allow("viewer", call=WorkspaceCall, reply=WorkspaceInfo)
async def info(request: Request) -> Response:
    call, name = await body(request, WorkspaceCall), None
    with suppress(PermissionDeniedError):
        name = access_of(request, call.caller).workspace
    preferred = team(request).preferred.get(who(request).name)
    return reply(WorkspaceInfo(name, preferred, await _records(request, _config(request, call.caller))))


@router.post("/use")
@allow("viewer", call=WorkspaceCall)
async def use(request: Request) -> Response:
    """It holds wherever a call names no workspace."""
    call, me, state = await body(request, WorkspaceCall), who(request), team(request)
    if call.name is not None:
        config = _config(request, call.caller)
        workspaces.choose(config, workspaces.usable(config, me.name, me.role), call.name, None)
    await state.deps.db.run(lambda db: accounts.prefer_workspace(db, me.name, call.name))
    state.preferred = await state.deps.db.run(accounts.preferred_workspaces)
    return reply(None)


def _config(request: Request, caller: Caller) -> Mapping[str, Any]:
    return team_config.current() if who(request).remote else access.owners_config(caller)


async def _records(request: Request, config: Mapping[str, Any]) -> list[WorkspaceRecord]:
    me, deps = who(request), context(request).deps
    clusters, defined = await deps.db.run(rows.find_clusters), workspaces.defined(config)
    return [
        WorkspaceRecord(
            name,
            private=workspaces.is_private(defined[name]),
            members=list(defined[name].get("allowed_users", ())),
            backends=workspaces.backends(config, name, deps.providers.names),
            gpus_used=quotas.used(each for each in clusters if each.spec.access.workspace == name),
            gpu_quota=quotas.of_workspace(config, name),
        )
        for name in workspaces.usable(config, me.name, me.role)
    ]
