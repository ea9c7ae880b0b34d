"""What every call passes through: versions, the login, rates, and the audit log."""

from __future__ import annotations

import asyncio
import logging
import re
import secrets
from dataclasses import dataclass
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import msgspec
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from skyhop._version import __version__
from skyhop.control import team_config
from skyhop.control.principal import Principal
from skyhop.server.auth.logins import TokenLogin, digest
from skyhop.server.auth.team import Team, principal_of, setting, team
from skyhop.server.guard import is_on_socket, rule_of
from skyhop.spec.errors import (
    APIVersionMismatchError,
    NotLoggedInError,
    PermissionDeniedError,
    SkyhopError,
    Unreachable,
)
from skyhop.store import accounts
from skyhop.wire import versions
from skyhop.wire.home import KEYS_HEADER
from skyhop.wire.requests import WARNING_HEADER, Failure
from skyhop.wire.team import AuditRecord

_log = logging.getLogger(__name__)

ANONYMOUS_PER_S = 20
_LOOPBACK = ("127.0.0.1", "localhost")
_STATUSES = {PermissionDeniedError: 403, Unreachable: 429}
_STARTS = {"websocket.accept": 101, "websocket.close": 403}
_REMOTE_HEADERS = [
    (b"x-accel-buffering", b"no"),  # or nginx holds back a followed log
    (b"x-content-type-options", b"nosniff"),
]


class Gate:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _Passage(self._app, team(HTTPConnection(scope))).run(scope, receive, send)


@dataclass(frozen=True)
class _Passage:
    _app: ASGIApp
    _team: Team

    async def run(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, task = HTTPConnection(scope), asyncio.current_task()
        assert task is not None
        is_remote, has_begun = not is_on_socket(scope), False

        async def answer(message: Message) -> None:
            nonlocal has_begun
            if not has_begun:
                has_begun = True
                message = {**message, "headers": self._headers(scope, message, is_remote=is_remote)}
                await self._audit(request, message.get("status") or _STARTS[message["type"]])
                if login := scope.get("skyhop.login"):
                    self._team.streams[task] = login.token.hash, scope["skyhop.principal"]
            await send(message)

        try:
            if refusal := await self._admit(request, is_remote=is_remote):
                await refusal(scope, receive, answer)
            else:
                await self._app(scope, receive, answer)
        except Exception:
            if not has_begun:
                await self._audit(request, 500)
            raise
        finally:
            self._team.streams.pop(task, None)

    async def _admit(self, request: HTTPConnection, *, is_remote: bool) -> Response | None:
        """A call with no valid login goes on: `guard.enforce` knows whether its route is public."""
        if not is_remote:
            label = re.sub(r"[\x00-\x1f]", "", unquote(request.headers.get("x-skyhop-user", "")))
            request.scope["skyhop.principal"] = Principal(label[:128] or "unknown", "admin", remote=False)
            if (keys := request.headers.get(KEYS_HEADER)) is not None:
                await request.app.state.context.keys.offer(dict(parse_qsl(keys)))
            return None
        config = team_config.current()
        public_url = setting(config, "public_url") or ""
        self._strip_prefix(request, public_url)
        try:
            if problem := versions.mismatch(client=request.headers.get(versions.HEADER), server=__version__):
                raise APIVersionMismatchError(problem)
            self._check_site(request, public_url)
            try:
                request.scope["skyhop.login"] = login = await self._login(request)
                request.scope["skyhop.principal"] = principal_of(config, login)
            except NotLoggedInError as error:
                request.scope["skyhop.refusal"] = str(error)
            self._check_rate(request, setting(config, "requests_per_second"))
        except SkyhopError as error:
            status = _STATUSES.get(type(error), 400)
            headers = {"Retry-After": "1"} if status == 429 else None
            return Response(msgspec.json.encode(Failure.of(error)), status, headers, "application/json")
        return None

    def _strip_prefix(self, request: HTTPConnection, public_url: str) -> None:
        """For a proxy that passes its path prefix on."""
        public = urlsplit(public_url).path
        prefix, path = (
            (public or request.headers.get("x-forwarded-prefix", "")).rstrip("/"),
            request.scope["path"],
        )
        if prefix and path.startswith(f"{prefix}/") and not path.startswith("/api/v1/"):
            request.scope["path"] = path.removeprefix(prefix)

    def _check_site(self, request: HTTPConnection, public_url: str) -> None:
        """Keeps other web pages out, also one whose name has been pointed at this machine."""
        headers = request.headers
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if self._team.listening is None and host.partition(":")[0] not in _LOOPBACK:
            raise PermissionDeniedError("This server answers only to the names 127.0.0.1 and localhost.")
        if origin is None or headers.get("sec-fetch-site") == "same-origin":
            return
        public = public_url.partition("://")[2].partition("/")[0]
        if origin.lower().partition("://")[2] not in filter(
            None, (host, headers.get("x-forwarded-host"), public)
        ):
            raise PermissionDeniedError(
                "Pages from other sites may not call this server. Behind a proxy, set api_server.public_url."
            )

    async def _login(self, request: HTTPConnection) -> TokenLogin:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        is_bearer = scheme.lower() == "bearer"
        if not (secret := bearer.strip() if is_bearer else request.cookies.get(self._team.cookie)):
            raise NotLoggedInError("This server needs a login. Run `skyhop api login`.")
        login = await self._team.logins.find(digest(secret))
        if login.token.csrf_hash or not is_bearer:
            csrf = request.headers.get("x-skyhop-csrf") or request.query_params.get("csrf", "")
            if not secrets.compare_digest(digest(csrf), login.token.csrf_hash):
                raise NotLoggedInError("The session's CSRF value is missing or wrong. Log in again.")
        return login

    def _check_rate(self, request: HTTPConnection, per_user: float) -> None:
        if me := request.scope.get("skyhop.principal"):
            caller, limit = f"user {me.name}", per_user
        elif request.scope["path"].startswith("/dashboard/"):
            return  # one page is dozens of small files
        else:
            caller, limit = f"{_address(request)} without a login", ANONYMOUS_PER_S
        if not self._team.rates.admit(caller, limit, self._team.deps.clock()):
            raise Unreachable(f"Too many requests from {caller}: the limit is {limit:g} a second.")

    def _headers(self, scope: Scope, message: Message, *, is_remote: bool) -> list[tuple[bytes, bytes]]:
        headers = [*message.get("headers", ()), (versions.HEADER.encode(), __version__.encode())]
        for warning in scope.get("skyhop.warnings", ()):
            headers.append((WARNING_HEADER.encode(), quote(warning[:1000], errors="replace").encode()))
        if is_remote:
            has = {name for name, _ in headers}
            headers += [
                each for each in (*_REMOTE_HEADERS, (b"cache-control", b"no-store")) if each[0] not in has
            ]
        return headers

    async def _audit(self, request: HTTPConnection, status: int) -> None:
        scope, deps = request.scope, self._team.deps
        if self._team.listening is None:
            return
        rule, me = rule_of(scope.get("endpoint")), scope.get("skyhop.principal")
        # Callers with no login could otherwise fill the log.
        is_known = me is not None or (rule is not None and rule.least == "public")
        if not is_known or not ((rule and rule.audited) or (me and status == 403)):
            return
        entry = AuditRecord(
            id=0,
            at=deps.clock(),
            user_name=me.name if me else "",
            action=_storable(f"{scope.get('method', 'WEBSOCKET')} {scope['path']}"),
            subject=_storable(scope.get("skyhop.subject", "")),
            status=scope.get("skyhop.status", status),
            address=_storable(_address(request)),
        )
        try:
            await deps.db.run(lambda db: accounts.add_audit(db, entry))
        except Exception:
            # What was asked has been done by now, so the caller must hear of that.
            _log.exception("Not in the audit log: %r", entry)


def _address(request: HTTPConnection) -> str:
    return "socket" if is_on_socket(request.scope) else request.client.host if request.client else ""


def _storable(text: str) -> str:
    return "".join(each if each.isprintable() else "?" for each in text[:300])
