"""Users, their tokens, and the audit log."""

from __future__ import annotations

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from msgspec.structs import replace
from sqlalchemy import Connection

from skyhop.control import team_config
from skyhop.control.clusters.placement import quotas
from skyhop.server.auth import logins
from skyhop.server.auth.state import team
from skyhop.server.calls import body, context, reply
from skyhop.server.guard import allow, audit, who
from skyhop.spec.errors import InvalidRequest, NotSupportedError
from skyhop.store import accounts, rows
from skyhop.store.accounts import User
from skyhop.wire.team import (
    AuditRecord,
    NewToken,
    RoleCall,
    TokenCall,
    TokenRecord,
    UserCall,
    UserRecord,
)

router = APIRouter(prefix="/api/v1")


@router.get("/users")
@allow("viewer", reply=list[UserRecord])
async def list_users(request: Request) -> Response:
    """All of them for an admin, and else the caller alone."""
    me, config = who(request), team_config.current()

    def read(db: Connection) -> list[UserRecord]:
        held: dict[str, int] = {}
        for cluster in rows.find_clusters(db):
            held[cluster.user] = held.get(cluster.user, 0) + quotas.used([cluster])
        return [
            UserRecord(
                u.name, u.role, u.kind, u.created_at, held.get(u.name, 0), quotas.of_user(config, u.name)
            )
            for u in accounts.all_users(db)
            if me.role == "admin" or u.name == me.name
        ]

    return reply(await context(request).deps.db.run(read))


@router.post("/users")
@allow("admin", call=UserCall, reply=UserRecord)
async def add_user(request: Request) -> Response:
    call, state = await body(request, UserCall), team(request)
    _require_team(request)
    name, role = logins.user_name(call.name), call.role or logins.default_role(team_config.current())
    row = User(name, role, state.deps.clock(), "service" if call.service_account else "person")
    audit(request, f"{name} as {role}")

    def write(db: Connection) -> None:
        if (found := accounts.user(db, name)) and not found.removed:
            raise InvalidRequest(f"There is a user named {name} already. `skyhop users role` changes a role.")
        accounts.save_user(db, row)

    await state.change(write)
    return reply(UserRecord(row.name, row.role, row.kind, row.created_at))


@router.put("/users/{name}/role")
@allow("admin", call=RoleCall)
async def set_role(request: Request, name: str) -> Response:
    call = await body(request, RoleCall)
    audit(request, call.role)
    await team(request).change(lambda db: _save(db, replace(_require(db, name), role=call.role)))
    return reply(None)


@router.delete("/users/{name}")
@allow("admin")
async def remove_user(request: Request, name: str) -> Response:
    """Their tokens end at once. Their clusters and jobs stay, for an admin to deal with."""

    def write(db: Connection) -> None:
        row = _require(db, name)
        _save(db, replace(row, removed=True))
        accounts.remove_tokens(db, row.name, lambda token: not token.is_owners)

    await team(request).change(write)
    return reply(None)


@router.get("/tokens")
@allow("viewer", reply=list[TokenRecord])
async def list_tokens(request: Request, all_users: bool = False) -> Response:
    """With browsers' sessions. `all_users` counts for an admin only."""
    me = who(request)
    whose = None if all_users and me.role == "admin" else me.name
    found = await context(request).deps.db.run(lambda db: accounts.find_tokens(db, whose))
    return reply([logins.record(row) for row in found])


@router.post("/tokens")
@allow("viewer", call=TokenCall, reply=NewToken, audited=True)
async def create_token(request: Request) -> Response:
    call, me, state = await body(request, TokenCall), who(request), team(request)
    _require_team(request)
    audit(request, name := (me.name if call.user is None else call.user).lower())
    if not name:  # as from a variable that is not set, which must not yield the caller's own token
        raise InvalidRequest("The user's name is empty. Give one, or leave it out for a token of your own.")
    if name != me.name:
        me.must_be_admin("make a token for another user")
    if not call.name.isprintable():
        raise InvalidRequest("A token's name must be one line of printable characters.")
    now = state.deps.clock()

    def write(db: Connection) -> NewToken:
        user = _require(db, name)
        return replace(logins.issue(db, user.name, call.name, now, call.days), role=user.role)

    made = await state.change(write)
    audit(request, f"{made.record.id} for {name}")
    return reply(made)


@router.post("/tokens/first")
@allow("admin", reply=str | None, audited=False)
async def first_token(request: Request) -> Response:
    """Makes the user `admin` and a token, if there is no user yet."""
    _require_team(request)
    now = context(request).deps.clock()
    return reply(await team(request).change(lambda db: logins.first_token(db, now)))


@router.delete("/tokens/{token_id}")
@allow("viewer", audited=True)
async def revoke_token(request: Request, token_id: str) -> Response:
    me = who(request)

    def write(db: Connection) -> None:
        found = next((row for row in accounts.find_tokens(db) if row.id == token_id), None)
        if found is None:
            raise InvalidRequest("No token has that id. `skyhop tokens ls` lists them.")
        if found.user != me.name:
            me.must_be_admin("revoke another user's token")
        accounts.remove_tokens(db, found.user, lambda row: row.id == token_id)

    await team(request).change(write)
    return reply(None)


@router.get("/audit")
@allow("admin", reply=list[AuditRecord], audited=False)
async def read_audit(
    request: Request,
    user: str | None = None,
    before: Annotated[int | None, Query(ge=0, lt=2**63)] = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 100,
) -> Response:
    """Newest first. `before` is an entry's id."""
    user = user and user.lower()
    return reply(await context(request).deps.db.run(lambda db: accounts.find_audit(db, user, before, limit)))


def _require(db: Connection, name: str) -> User:
    if (found := accounts.user(db, name.lower()) if name.isprintable() else None) and not found.removed:
        return found
    raise InvalidRequest(f"There is no user named {name}. `skyhop users ls` lists them.")


def _save(db: Connection, row: User) -> None:
    accounts.save_user(db, row)
    if not any(each.role == "admin" for each in accounts.all_users(db)):
        raise InvalidRequest(f"{row.name} is the last admin. Make another one first.")


def _require_team(request: Request) -> None:
    if team(request).listening is None:
        raise NotSupportedError(
            "This server has one user: you. `skyhop api start --deploy` opens it to a team."
        )
