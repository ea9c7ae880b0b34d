"""The commands and queries on users, tokens, sessions, workspaces and the audit log."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta
from msgspec.structs import replace
from sqlalchemy import Connection

from skyhop.control import team_config
from skyhop.control.admission import workspaces
from skyhop.control.clusters.placement import quotas
from skyhop.control.principal import Principal
from skyhop.server.auth import logins
from skyhop.server.auth.access import owners_config
from skyhop.server.auth.gate import audit
from skyhop.server.auth.logins import SESSION_S, TokenLogin, digest
from skyhop.server.auth.team import Team, Ticket
from skyhop.server.calls import ServerCall
from skyhop.spec.errors import InvalidRequest, NotLoggedInError, NotSupportedError, PermissionDeniedError
from skyhop.store import accounts, rows
from skyhop.store.accounts import Token, User
from skyhop.wire import team as wire
from skyhop.wire.requests import Caller

if TYPE_CHECKING:
    from skyhop.server.auth.oidc import Person

_OIDC_TOKEN_DAYS = 30


async def list_users(ctx: ServerCall) -> list[wire.UserRecord]:
    """All of them for an admin, and else the caller alone."""
    clusters, users = await ctx.db.run(lambda db: (rows.find_clusters(db), accounts.all_users(db)))
    config, gpus = team_config.current(), Counter[str]()
    for cluster in clusters:
        gpus[cluster.user] += quotas.used([cluster])
    return [
        wire.UserRecord(u.name, u.role, u.kind, u.created_at, gpus[u.name], quotas.of_user(config, u.name))
        for u in users
        if ctx.me.role == "admin" or u.name == ctx.me.name
    ]


async def add_user(ctx: ServerCall, call: wire.UserCall) -> wire.UserRecord:
    _require_team(ctx.team)
    name, role = logins.user_name(call.name), call.role or logins.default_role(team_config.current())
    row = User(name, role, ctx.now(), "service" if call.service_account else "person")
    audit(ctx.request, f"{name} as {role}")

    def write(db: Connection) -> None:
        if (found := accounts.user(db, name)) and not found.removed:
            raise InvalidRequest(
                f"There is a user named {name} already.", hint="`skyhop users role` changes a role."
            )
        accounts.save_user(db, row)

    await ctx.team.change(write)
    return wire.UserRecord(row.name, row.role, row.kind, row.created_at)


async def set_role(ctx: ServerCall, name: str, call: wire.RoleCall) -> None:
    audit(ctx.request, call.role)
    await ctx.team.change(lambda db: _save_user(db, replace(_require_user(db, name), role=call.role)))


async def remove_user(ctx: ServerCall, name: str) -> None:
    """Their tokens end at once. Their clusters and jobs stay, for an admin to deal with."""

    def write(db: Connection) -> None:
        row = _require_user(db, name)
        _save_user(db, replace(row, removed=True))
        accounts.remove_tokens(db, row.name, lambda token: not token.is_owners)

    await ctx.team.change(write)


async def admit_oidc_user(team: Team, person: Person) -> User:
    """Finds or adds the user whom the OIDC provider has identified.

    An account that an admin has added goes to the first who proves its address, and stays theirs. So does a
    name that a workspace lists.
    """
    config = team_config.current()

    def write(db: Connection) -> User:
        row = accounts.user(db, person.email)
        if row is None:
            if workspaces.is_named(config, person.email) and not person.is_verified:
                raise NotLoggedInError(
                    f"A workspace names {person.email}, and the OIDC provider did not verify that this "
                    "address is yours. An admin can take it out until you have logged in once."
                )
            row = User(person.email, logins.default_role(config), team.deps.clock())
        elif row.removed:
            raise NotLoggedInError(f"The user {row.name} was removed. An admin can add it again.")
        elif row.subject != person.subject and (
            row.subject or row.kind == "service" or not person.is_verified
        ):
            raise NotLoggedInError(f"The name {row.name} is another account's. Ask an admin.")
        accounts.save_user(db, row := replace(row, kind="oidc", subject=person.subject))
        return row

    return await team.change(write)


def _require_user(db: Connection, name: str) -> User:
    if (found := accounts.user(db, name.lower()) if name.isprintable() else None) and not found.removed:
        return found
    raise InvalidRequest(f"There is no user named {name}. `skyhop users ls` lists them.")


def _save_user(db: Connection, row: User) -> None:
    accounts.save_user(db, row)
    if not any(each.role == "admin" for each in accounts.all_users(db)):
        raise InvalidRequest(f"{row.name} is the last admin. Make another one first.")


def _require_team(team: Team) -> None:
    if team.listening is None:
        raise NotSupportedError(
            "This server has one user: you. `skyhop api start --deploy` opens it to a team."
        )


async def list_tokens(ctx: ServerCall, all_users: bool = False) -> list[wire.TokenRecord]:
    """Tokens, and browsers' sessions. `all_users` counts for an admin only."""
    whose = None if all_users and ctx.me.role == "admin" else ctx.me.name
    return [logins.record(row) for row in await ctx.db.run(lambda db: accounts.find_tokens(db, whose))]


async def create_token(ctx: ServerCall, call: wire.TokenCall) -> wire.NewToken:
    _require_team(ctx.team)
    audit(ctx.request, name := (ctx.me.name if call.user is None else call.user).lower())
    if not name:  # as from a variable that is not set, which must not yield the caller's own token
        raise InvalidRequest("The user's name is empty. Give one, or leave it out for a token of your own.")
    if name != ctx.me.name:
        ctx.me.must_be_admin("make a token for another user")
    if not call.name.isprintable():
        raise InvalidRequest("A token's name must be one line of printable characters.")

    def write(db: Connection) -> wire.NewToken:
        user = _require_user(db, name)
        return replace(logins.issue(db, user.name, call.name, ctx.now(), call.days), role=user.role)

    made = await ctx.team.change(write)
    audit(ctx.request, f"{made.record.id} for {name}")
    return made


async def create_first_token(ctx: ServerCall) -> str | None:
    """Makes the user `admin` and a token, if there is no user yet."""
    _require_team(ctx.team)
    return await ctx.team.change(lambda db: logins.first_token(db, ctx.now()))


async def create_oidc_token(team: Team, user: str) -> wire.NewToken:
    """Makes the token of a command's OIDC login. The oldest such tokens go, so that the limit is not met."""

    def write(db: Connection) -> wire.NewToken:
        earlier = [row for row in accounts.find_tokens(db, user) if row.name == logins.OIDC_TOKEN]
        accounts.remove_tokens(db, user, earlier[: -logins.MAX_TOKENS // 2].__contains__)
        return logins.issue(db, user, logins.OIDC_TOKEN, team.deps.clock(), _OIDC_TOKEN_DAYS)

    return await team.change(write)


async def revoke_token(ctx: ServerCall, token_id: str) -> None:
    def write(db: Connection) -> None:
        found = next((row for row in accounts.find_tokens(db) if row.id == token_id), None)
        if found is None:
            raise InvalidRequest("No token has that id. `skyhop tokens ls` lists them.")
        if found.user != ctx.me.name:
            ctx.me.must_be_admin("revoke another user's token")
        accounts.remove_tokens(db, found.user, lambda row: row.id == token_id)

    await ctx.team.change(write)


def issue_login_code(team: Team, user: str, *, challenge: str = "", is_owners: bool = False) -> str:
    """A one-time code for a user who has no token, but has proved who they are in another way."""
    now = team.deps.clock()
    return team.tickets.put(Ticket(Token("", user, "", now, now + SESSION_S, is_owners=is_owners), challenge))


async def open_session(team: Team, call: wire.SessionCall) -> tuple[Principal, str, str]:
    """Trades a one-time code or a token for a session. Returns its user, its cookie and its CSRF value."""
    if call.code:
        ticket = team.tickets.take(call.code)
        source, is_valid = ticket.source, not ticket.challenge
    else:
        source = (await team.logins.find(digest(call.token.strip()))).token
        is_valid = not source.csrf_hash
    if not is_valid:
        raise NotLoggedInError("That cannot start a session. Use a token, or run `skyhop dashboard`.")
    if source.hash:
        await team.logins.find(source.hash)  # it may have been revoked since the code was made
    cookie, csrf = await team.change(lambda db: logins.open_session(db, source, team.deps.clock()))
    return team.principal(await team.logins.find(digest(cookie))), cookie, csrf


async def log_out(team: Team, login: TokenLogin) -> None:
    token = login.token
    if token.csrf_hash or token.name == logins.OIDC_TOKEN:
        await team.change(
            lambda db: accounts.remove_tokens(db, token.user, lambda row: row.hash == token.hash)
        )


async def read_audit(
    ctx: ServerCall,
    user: str | None = None,
    before: Annotated[int | None, Meta(ge=0, lt=2**63)] = None,
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 100,
) -> list[wire.AuditRecord]:
    """The audit log, newest first. `before` is an entry's id."""
    return await ctx.db.run(lambda db: accounts.find_audit(db, user and user.lower(), before, limit))


async def _workspace_records(ctx: ServerCall, config: Mapping[str, Any]) -> list[wire.WorkspaceRecord]:
    clusters, defined = await ctx.db.run(rows.find_clusters), workspaces.defined(config)
    return [
        wire.WorkspaceRecord(
            name,
            private=workspaces.is_private(defined[name]),
            members=list(defined[name].get("allowed_users", ())),
            backends=workspaces.backends(config, name, ctx.deps.providers.names),
            gpus_used=quotas.used(each for each in clusters if each.spec.access.workspace == name),
            gpu_quota=quotas.of_workspace(config, name),
        )
        for name in workspaces.usable(config, ctx.me.name, ctx.me.role)
    ]


async def list_workspaces(ctx: ServerCall) -> list[wire.WorkspaceRecord]:
    """The workspaces that the caller may use."""
    return await _workspace_records(ctx, team_config.current())


async def workspace_info(ctx: ServerCall, call: wire.WorkspaceCall) -> wire.WorkspaceInfo:
    active = None
    with suppress(PermissionDeniedError):
        active = ctx.access(call.caller).workspace
    usable = await _workspace_records(ctx, _config(ctx, call.caller))
    return wire.WorkspaceInfo(active, ctx.team.preferred.get(ctx.me.name), usable)


async def use_workspace(ctx: ServerCall, call: wire.WorkspaceCall) -> None:
    """Sets the caller's workspace for calls that name none."""
    if call.name is not None:
        config = _config(ctx, call.caller)
        workspaces.choose(config, workspaces.usable(config, ctx.me.name, ctx.me.role), call.name, None)
    await ctx.db.run(lambda db: accounts.prefer_workspace(db, ctx.me.name, call.name))
    ctx.team.preferred = await ctx.db.run(accounts.preferred_workspaces)


def _config(ctx: ServerCall, caller: Caller) -> Mapping[str, Any]:
    return team_config.current() if ctx.me.remote else owners_config(caller)
