"""Users, their tokens and workspaces, and the audit log."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from skyhop.control import team_config
from skyhop.server.auth import access, accounts
from skyhop.server.auth.team import team
from skyhop.server.calls import body, call_context, reply
from skyhop.server.guard import allow, audit, principal
from skyhop.spec.errors import PermissionDeniedError
from skyhop.wire.requests import Caller
from skyhop.wire.team import (
    AuditRecord,
    NewToken,
    RoleCall,
    TokenCall,
    TokenRecord,
    UserCall,
    UserRecord,
    WorkspaceCall,
    WorkspaceInfo,
    WorkspaceRecord,
)

router = APIRouter(prefix="/api/v1")


@router.get("/users")
@allow("viewer", reply=list[UserRecord])
async def list_users(request: Request) -> Response:
    """All of them for an admin, and else the caller alone."""
    return reply(await accounts.list_users(team(request), principal(request)))


@router.post("/users")
@allow("admin", call=UserCall, reply=UserRecord)
async def add_user(request: Request) -> Response:
    added = await accounts.add_user(team(request), await body(request, UserCall))
    audit(request, f"{added.name} as {added.role}")
    return reply(added)


@router.put("/users/{name}/role")
@allow("admin", call=RoleCall)
async def set_role(request: Request, name: str) -> Response:
    call = await body(request, RoleCall)
    audit(request, call.role)
    await accounts.set_role(team(request), name, call.role)
    return reply(None)


@router.delete("/users/{name}")
@allow("admin")
async def remove_user(request: Request, name: str) -> Response:
    """Their tokens end at once. Their clusters and jobs stay, for an admin to deal with."""
    await accounts.remove_user(team(request), name)
    return reply(None)


@router.get("/tokens")
@allow("viewer", reply=list[TokenRecord])
async def list_tokens(request: Request, all_users: bool = False) -> Response:
    """Tokens, and browsers' sessions. `all_users` counts for an admin only."""
    return reply(await accounts.list_tokens(team(request), principal(request), all_users=all_users))


@router.post("/tokens")
@allow("viewer", call=TokenCall, reply=NewToken, audited=True)
async def create_token(request: Request) -> Response:
    call, me = await body(request, TokenCall), principal(request)
    audit(request, name := (me.name if call.user is None else call.user).lower())
    made = await accounts.create_token(team(request), me, name, call)
    audit(request, f"{made.record.id} for {name}")
    return reply(made)


@router.post("/tokens/first")
@allow("admin", reply=str | None, audited=False)
async def first_token(request: Request) -> Response:
    """Makes the user `admin` and a token, if there is no user yet."""
    return reply(await accounts.create_first_token(team(request)))


@router.delete("/tokens/{token_id}")
@allow("viewer", audited=True)
async def revoke_token(request: Request, token_id: str) -> Response:
    await accounts.revoke_token(team(request), principal(request), token_id)
    return reply(None)


@router.get("/audit")
@allow("admin", reply=list[AuditRecord], audited=False)
async def read_audit(
    request: Request,
    user: str | None = None,
    before: Annotated[int | None, Query(ge=0, lt=2**63)] = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 100,
) -> Response:
    """The audit log, newest first. `before` is an entry's id."""
    return reply(await accounts.read_audit(team(request), user, before, limit))


@router.get("/workspaces")
@allow("viewer", reply=list[WorkspaceRecord])
async def list_workspaces(request: Request) -> Response:
    """The workspaces that the caller may use."""
    return reply(await accounts.list_workspaces(team(request), principal(request), team_config.current()))


@router.post("/workspaces/info")
@allow("viewer", call=WorkspaceCall, reply=WorkspaceInfo)
async def info(request: Request) -> Response:
    call, me, active = await body(request, WorkspaceCall), principal(request), None
    with suppress(PermissionDeniedError):
        active = call_context(request).access(call.caller).workspace
    usable = await accounts.list_workspaces(team(request), me, _config(request, call.caller))
    return reply(WorkspaceInfo(active, team(request).preferred.get(me.name), usable))


@router.post("/workspaces/use")
@allow("viewer", call=WorkspaceCall)
async def use(request: Request) -> Response:
    """Sets the caller's workspace for calls that name none."""
    call = await body(request, WorkspaceCall)
    await accounts.prefer_workspace(
        team(request), principal(request), _config(request, call.caller), call.name
    )
    return reply(None)


def _config(request: Request, caller: Caller) -> Mapping[str, Any]:
    return team_config.current() if principal(request).remote else access.owners_config(caller)
