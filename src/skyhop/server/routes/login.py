"""Logging in: a browser's session, and a token for the command by way of an OIDC provider."""

from __future__ import annotations

import secrets
from typing import Annotated
from urllib.parse import quote, urlencode

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse, RedirectResponse
from msgspec import Meta

from skyhop.control import team_config
from skyhop.control.admission import workspaces
from skyhop.control.principal import Principal
from skyhop.server.auth import accounts
from skyhop.server.auth.gate import audit, principal
from skyhop.server.auth.logins import SESSION_S, digest
from skyhop.server.auth.team import OidcLogin, Ticket, team
from skyhop.server.calls import reply
from skyhop.spec.errors import NotLoggedInError, SkyhopError
from skyhop.wire import team as wire

_CALLBACK = "/api/v1/login/oidc/callback"
# From the callback, so that it holds under any path prefix.
_DASHBOARD = "../../../../dashboard/"


async def me(request: Request) -> wire.Identity:
    return _identity(request, principal(request))


async def options(request: Request) -> wire.LoginOptions:
    return wire.LoginOptions(oidc=bool(team(request).listening and team(request).setting("oidc")))


async def link(request: Request) -> wire.LoginLink:
    """A code that logs a browser in as the caller, once and within two minutes."""
    caller, state = principal(request), team(request)
    if caller.remote:
        return wire.LoginLink(state.tickets.put(Ticket(request.scope["skyhop.login"].token)))
    endpoint = state.listening.url() if state.listening else await state.open_loopback()
    return wire.LoginLink(accounts.issue_login_code(state, caller.name, is_owners=True), endpoint)


async def open_session(request: Request, call: wire.SessionCall) -> Response:
    """Logs a browser in, and sets its cookie.

    Calls that use it must send `csrf` too, as X-Skyhop-CSRF or in the query.
    """
    state = team(request)
    caller, cookie, csrf = await accounts.open_session(state, call)
    request.scope["skyhop.principal"] = caller
    response = reply(wire.Session(_identity(request, caller), csrf))
    response.set_cookie(
        state.cookie, cookie, SESSION_S, secure=_is_https(request), httponly=True, samesite="strict"
    )
    return response


async def logout(request: Request) -> Response:
    """Ends the caller's session, or the token of their OIDC login. Other tokens are revoked by their id."""
    state = team(request)
    if login := request.scope.get("skyhop.login"):
        await accounts.log_out(state, login)
    response = reply(None)
    response.delete_cookie(state.cookie)
    return response


async def begin_oidc(
    request: Request,
    challenge: Annotated[str, Meta(pattern=r"^([A-Za-z0-9_-]{43})?$")] = "",
    port: Annotated[int | None, Meta(ge=1024, le=65535)] = None,
) -> Response:
    """Sends the browser to the provider. The command gives a `challenge`, and the `port` where it waits."""
    from skyhop.server.auth import oidc

    state = team(request)
    provider = await oidc.discover(state.setting("oidc") if state.listening else None)
    root = (state.setting("public_url") or str(request.base_url)).rstrip("/")
    pending = OidcLogin(
        secrets.token_urlsafe(48), secrets.token_urlsafe(24), root + _CALLBACK, challenge, port
    )
    key = state.oidc_logins.put(pending)
    response = RedirectResponse(provider.login_url(pending, key), 303)
    # Ties the login to this browser, so that nobody can have another finish theirs.
    response.set_cookie(f"{state.cookie}_oidc", key, 600, secure=_is_https(request), httponly=True)
    return response


async def finish_oidc(request: Request, state: str = "", code: str = "", error: str = "") -> Response:
    from skyhop.server.auth import oidc

    ours, pending = team(request), None
    try:
        if not state or digest(request.cookies.get(f"{ours.cookie}_oidc", "")) != digest(state):
            raise NotLoggedInError("This login was begun in another browser, or at another address.")
        pending = ours.oidc_logins.take(state)
        if error or not code:
            raise NotLoggedInError(
                f"The OIDC provider refused the login: {error[:100] or 'it gave no code'}."
            )
        person = await (await oidc.discover(ours.setting("oidc"))).identify(pending, code)
        audit(request, person.email)
        user = await accounts.admit_oidc_user(ours, person)
    except SkyhopError as failure:
        request.scope["skyhop.status"] = 401
        return _deliver(pending, "error", str(failure))
    request.scope["skyhop.principal"] = Principal(user.name, user.role)
    return _deliver(pending, "code", accounts.issue_login_code(ours, user.name, challenge=pending.challenge))


async def redeem(request: Request, call: wire.RedeemCall) -> wire.NewToken:
    """Trades the code of a command's OIDC login for a token."""
    state = team(request)
    ticket = state.tickets.take(call.code)
    if ticket.challenge != wire.challenge_of(call.verifier):
        raise NotLoggedInError("That code is from another login. Start this one again.")
    audit(request, ticket.source.user)
    return await accounts.create_oidc_token(state, ticket.source.user)


def _deliver(pending: OidcLogin | None, kind: str, value: str) -> Response:
    """Passes a code or an error to the dashboard, to the command on the browser's machine, or to the user."""
    if pending is None or not pending.challenge:
        return RedirectResponse(f"{_DASHBOARD}#{kind}={quote(value, safe='')}", 303)
    if pending.port:
        return RedirectResponse(f"http://127.0.0.1:{pending.port}/?{urlencode({kind: value})}", 303)
    if kind == "error":
        return PlainTextResponse(value, 401)
    return PlainTextResponse(f"Paste this code into `skyhop api login`, and give it to nobody:\n\n{value}\n")


def _identity(request: Request, caller: Principal) -> wire.Identity:
    mine = workspaces.usable(team_config.current(), caller.name, caller.role)
    return wire.Identity(
        caller.name, caller.role, mine, team(request).listening is not None, caller.expires_at
    )


def _is_https(request: Request) -> bool:
    schemes = (request.url.scheme, request.headers.get("x-forwarded-proto"), request.headers.get("origin"))
    return any(each and each.startswith("https") for each in schemes)
