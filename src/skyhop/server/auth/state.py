"""What a server holds for its callers, beside the rows."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sqlalchemy import Connection
from starlette.requests import HTTPConnection

from skyhop.control import team_config
from skyhop.control.admission import workspaces
from skyhop.control.principal import Principal
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.server.auth.logins import Login, Logins, Once
from skyhop.server.auth.rates import Rates
from skyhop.server.shared_reads import SharedReads
from skyhop.spec.config import get_nested
from skyhop.spec.errors import NotLoggedInError
from skyhop.store import accounts, grants
from skyhop.store.accounts import Token
from skyhop.wire.listening import Listening

T = TypeVar("T")

_log = logging.getLogger(__name__)

_DEFAULTS = {
    "requests_per_second": 200,
    "max_upload_gb": 10,
    "upload_quota_gb": 100,
    "audit_retention_days": 365,
}
_CODE_LIFE_S, _OIDC_LIFE_S = 120, 600
_RECHECK_S, _TIDY_S = 5, 3600
_EXPIRED_SHOWN_S = 30 * 86400


@dataclass(frozen=True)
class Ticket:
    """What a one-time code stands for."""

    source: Token
    challenge: str = ""  # set: it buys a token for the command that knows the verifier, and not a session


@dataclass(frozen=True)
class Errand:
    """A browser that was sent to the OIDC provider."""

    verifier: str
    nonce: str
    redirect_uri: str
    challenge: str
    port: int | None


@dataclass
class Team:
    deps: Dependencies
    listening: Listening | None  # None: it serves its owner alone
    open_loopback: Callable[[], Awaitable[str]]
    preferred: dict[str, str]  # each user's workspace
    streams: dict[asyncio.Task[Any], tuple[str, Principal]] = field(
        default_factory=dict
    )  # with the token's hash

    def __post_init__(self) -> None:
        clock = self.deps.clock
        self.logins = Logins(self.deps.db, clock)
        self.rates = Rates()
        self.reads = SharedReads(self.deps.db)
        self.tickets: Once[Ticket] = Once(clock, _CODE_LIFE_S)
        self.errands: Once[Errand] = Once(clock, _OIDC_LIFE_S)
        # A browser sends a host's cookies to all its ports, so each server has its own name.
        self.cookie = f"skyhop_{self.deps.providers.installation[:8]}"

    def setting(self, key: str) -> Any:
        return setting(team_config.current(), key)

    def who(self, login: Login) -> Principal:
        return who_is(team_config.current(), login)

    async def change(self, write: Callable[[Connection], T]) -> T:
        """Of users or tokens. It holds at once, for logs that are being followed and for tunnels too."""
        result = await self.logins.change(write)
        await self._end_stale_streams()
        return result

    async def upkeep(self) -> None:
        tidied_at = 0.0
        while True:
            await asyncio.sleep(_RECHECK_S)
            try:
                await self._end_stale_streams()
                if (now := self.deps.clock()) > tidied_at + _TIDY_S:
                    tidied_at = now
                    await self.logins.change(self._tidy)
            except Exception:
                _log.exception("Could not look over the logins")

    async def _end_stale_streams(self) -> None:
        for task, (hash, began_as) in list(self.streams.items()):
            try:
                is_stale = self.who(await self.logins.find(hash)) != began_as
            except NotLoggedInError:
                is_stale = True
            if is_stale and task in self.streams:
                task.cancel()

    def _tidy(self, db: Connection) -> None:
        now = self.deps.clock()
        accounts.forget_tokens(db, now - _EXPIRED_SHOWN_S)
        accounts.forget_audit(db, now - self.setting("audit_retention_days") * 86400)
        grants.forget(db, now - 2 * _TIDY_S)


def setting(config: Mapping[str, Any], key: str) -> Any:
    return get_nested(config, ("api_server", key), _DEFAULTS.get(key))


def who_is(config: Mapping[str, Any], login: Login) -> Principal:
    token, role = login.token, login.role
    return Principal(
        token.user, role, True, workspaces.barred(config, token.user, role), token.id, token.expires_at
    )


def team(request: HTTPConnection) -> Team:
    found: Team = request.app.state.team
    return found
