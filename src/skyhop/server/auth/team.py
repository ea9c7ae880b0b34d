"""What a server keeps in memory about its callers: logins, rate limits, one-time codes and open streams."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Connection
from starlette.requests import HTTPConnection

from skyhop.control import team_config
from skyhop.control.admission import workspaces
from skyhop.control.principal import Principal
from skyhop.control.runtime.controller import Periodic
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.server.auth.logins import LoginCache, OneTimeCodes, TokenLogin
from skyhop.spec.config import get_nested
from skyhop.spec.errors import NotLoggedInError
from skyhop.store import accounts
from skyhop.store.accounts import Token
from skyhop.wire.listening import Listening

T = TypeVar("T")

_DEFAULTS = {
    "requests_per_second": 200,
    "max_upload_gb": 10,
    "upload_quota_gb": 100,
    "audit_retention_days": 365,
}
_CODE_LIFE_S, _OIDC_LIFE_S = 120, 600
_RECHECK_S, _EXPIRE_EVERY_S = 5, 3600
_BURST_S = 10
_MAX_CALLERS = 10_000
_EXPIRED_SHOWN_S = 30 * 86400


@dataclass(frozen=True)
class Ticket:
    """What a one-time code stands for."""

    source: Token
    challenge: str = ""  # set: it buys a token for the command that knows the verifier, and not a session


@dataclass(frozen=True)
class OidcLogin:
    """A login for which a browser was sent to the OIDC provider."""

    verifier: str
    nonce: str
    redirect_uri: str
    challenge: str
    port: int | None


class RateLimiter:
    """Limits each caller's calls a second, but lets it use ten seconds' worth at once."""

    def __init__(self) -> None:
        self._paid_until: dict[str, float] = {}

    def admit(self, caller: str, per_second: float, now: float) -> bool:
        paid_until = max(now, self._paid_until.pop(caller, now))
        is_admitted = paid_until - now < _BURST_S
        self._paid_until[caller] = paid_until + 1 / per_second if is_admitted else paid_until
        if len(self._paid_until) > _MAX_CALLERS:
            del self._paid_until[next(iter(self._paid_until))]
        return is_admitted


@dataclass
class Team:
    deps: Dependencies
    listening: Listening | None  # None: it serves its owner alone
    open_loopback: Callable[[], Awaitable[str]]
    preferred: dict[str, str]  # each user's workspace

    def __post_init__(self) -> None:
        clock = self.deps.clock
        # Each open reply, with its token's hash and the caller as they were when it began.
        self.streams: dict[asyncio.Task[Any], tuple[str, Principal]] = {}
        self.logins = LoginCache(self.deps.db, clock)
        self.rates = RateLimiter()
        self.tickets: OneTimeCodes[Ticket] = OneTimeCodes(clock, _CODE_LIFE_S)
        self.oidc_logins: OneTimeCodes[OidcLogin] = OneTimeCodes(clock, _OIDC_LIFE_S)
        # A browser sends a host's cookies to all its ports, so each server has its own name.
        self.cookie = f"skyhop_{self.deps.providers.installation[:8]}"

    def setting(self, key: str) -> Any:
        return setting(team_config.current(), key)

    def principal(self, login: TokenLogin) -> Principal:
        return principal_of(team_config.current(), login)

    async def change(self, write: Callable[[Connection], T]) -> T:
        """Changes users or tokens. The change holds at once, for followed logs and open tunnels too."""
        result = await self.logins.change(write)
        await self._end_stale_streams()
        return result

    def periodic_tasks(self) -> list[Periodic]:
        """Tasks that end streams whose login has expired or lost rights, and delete expired rows."""
        expire = partial(self.logins.change, self._delete_expired)
        return [
            Periodic(self.deps, "stale_streams", self._end_stale_streams, interval_s=_RECHECK_S),
            Periodic(
                self.deps, "expired_logins", expire, interval_s=_EXPIRE_EVERY_S, first_after_s=_RECHECK_S
            ),
        ]

    async def _end_stale_streams(self) -> None:
        for task, (hash, began_as) in list(self.streams.items()):
            try:
                is_stale = self.principal(await self.logins.find(hash)) != began_as
            except NotLoggedInError:
                is_stale = True
            if is_stale and task in self.streams:
                task.cancel()

    def _delete_expired(self, db: Connection) -> None:
        now = self.deps.clock()
        accounts.forget_tokens(db, now - _EXPIRED_SHOWN_S)
        accounts.forget_audit(db, now - self.setting("audit_retention_days") * 86400)
        accounts.forget_grants(db, now - 2 * _EXPIRE_EVERY_S)


def setting(config: Mapping[str, Any], key: str) -> Any:
    return get_nested(config, ("api_server", key), _DEFAULTS.get(key))


def principal_of(config: Mapping[str, Any], login: TokenLogin) -> Principal:
    token, role = login.token, login.role
    return Principal(
        token.user, role, True, workspaces.barred(config, token.user, role), token.id, token.expires_at
    )


def team(request: HTTPConnection) -> Team:
    found: Team = request.app.state.team
    return found
