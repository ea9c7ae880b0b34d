"""Tokens and sessions: making them, and telling whose one is."""

from __future__ import annotations

import hashlib
import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from msgspec.structs import replace
from sqlalchemy import Connection

from skyhop.spec.config import get_nested
from skyhop.spec.errors import InvalidRequest, NotLoggedInError, SkyhopError
from skyhop.store import accounts
from skyhop.store.accounts import Token
from skyhop.store.database import Database
from skyhop.wire.listening import TOKEN_VARIABLE
from skyhop.wire.team import DEFAULT_TOKEN_DAYS, FIRST_ADMIN, MAX_TOKEN_DAYS, NewToken, Role, TokenRecord

T = TypeVar("T")

PREFIX = "sky_"  # as SkyPilot's config asks of a token
USER_NAME = r"[A-Za-z0-9][A-Za-z0-9._+@'-]{0,127}"
MAX_TOKENS = 100  # live ones of one user, and as many sessions
SESSION_S = 7 * 86400
OIDC_TOKEN = "login"  # the name of those that `api login` gets
_NOTE_USE_EVERY_S = 600
_MAX_PENDING = 10_000


@dataclass(frozen=True)
class TokenLogin:
    token: Token
    role: Role


def digest(secret: str) -> str:
    """The hash under which a secret is stored. Tokens are random, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def user_name(text: str) -> str:
    """Checks a user's name, and lowers it, so that two users cannot differ by case alone."""
    if not re.fullmatch(USER_NAME, text):
        raise InvalidRequest(
            f"{text[:130]!r} cannot be a user's name. Use an email address, or letters, digits and . _ -"
        )
    return text.lower()


def default_role(config: Mapping[str, Any]) -> Role:
    role: Role = get_nested(config, ("rbac", "default_role"), "user")
    return role


def record(row: Token) -> TokenRecord:
    return TokenRecord(row.id, row.name, row.user, row.created_at, row.expires_at, row.last_used_at)


def issue(db: Connection, user: str, name: str, now: float, days: float, secret: str = "") -> NewToken:
    live = [row for row in accounts.find_tokens(db, user) if row.expires_at > now and not row.csrf_hash]
    if len(live) >= MAX_TOKENS:
        raise InvalidRequest(f"{user} has {MAX_TOKENS} tokens, the limit. `skyhop tokens revoke` ends one.")
    secret = secret or PREFIX + secrets.token_hex(24)
    row = Token(digest(secret), user, name, now, now + days * 86400)
    accounts.add_token(db, row)
    return NewToken(secret, record(row))


def open_session(db: Connection, source: Token, now: float) -> tuple[str, str]:
    """Returns the cookie and the CSRF value. A `source` with no hash is no stored token."""
    cookie, csrf = secrets.token_urlsafe(32), secrets.token_urlsafe(32)
    sessions = [row for row in accounts.find_tokens(db, source.user) if row.csrf_hash]
    if oldest := sessions[: 1 - MAX_TOKENS]:
        accounts.remove_tokens(db, source.user, oldest.__contains__)
    row = Token(digest(cookie), source.user, "browser", now, min(source.expires_at, now + SESSION_S))
    parent = source.parent or source.hash
    accounts.add_token(db, replace(row, csrf_hash=digest(csrf), parent=parent, is_owners=source.is_owners))
    return cookie, csrf


class LoginCache:
    """Remembers what it has looked up, so a call costs no transaction. Change accounts through `change`."""

    def __init__(self, db: Database, clock: Callable[[], float]) -> None:
        self._db = db
        self._clock = clock
        self._known: dict[str, TokenLogin] = {}

    async def find(self, hash: str) -> TokenLogin:
        login, now = self._known.get(hash), self._clock()
        if login is None or (login.token.last_used_at or 0) < now - _NOTE_USE_EVERY_S:
            known = self._known  # a change meanwhile replaces it, so what is stale is not kept
            if (login := await self._db.run(lambda db: _use(db, hash, now))) is None:
                raise NotLoggedInError("The token is not valid, or was revoked. Run `skyhop api login`.")
            known[hash] = login
        if login.token.expires_at <= now:
            raise NotLoggedInError("The token has expired. Get a new one, and run `skyhop api login`.")
        return login

    async def change(self, write: Callable[[Connection], T]) -> T:
        try:
            return await self._db.run(write)
        finally:
            self._known = {}


def _use(db: Connection, hash: str, now: float) -> TokenLogin | None:
    if (token := accounts.token(db, hash)) is None:
        return None
    user = accounts.user(db, token.user)
    if (token.last_used_at or 0) < now - _NOTE_USE_EVERY_S and now < token.expires_at:
        accounts.save_token(db, token := replace(token, last_used_at=now))
    if token.is_owners:
        return TokenLogin(token, "admin")
    return TokenLogin(token, user.role) if user and not user.removed else None


class OneTimeCodes(Generic[T]):
    """Values that can be fetched once, by a random code, for a short while."""

    def __init__(self, clock: Callable[[], float], life_s: float) -> None:
        self._clock = clock
        self._life_s = life_s
        self._pending: dict[str, tuple[float, T]] = {}

    def put(self, value: T) -> str:
        if len(self._pending) >= _MAX_PENDING:
            del self._pending[next(iter(self._pending))]
        code = secrets.token_urlsafe(24)
        self._pending[code] = self._clock() + self._life_s, value
        return code

    def take(self, code: str) -> T:
        found = self._pending.pop(code, None)
        if found is None or found[0] < self._clock():
            raise NotLoggedInError("This login has expired, or was used already. Start it again.")
        return found[1]


def first_token(db: Connection, now: float, given: str = "") -> str | None:
    """Makes the first admin and their token, unless there is a user. A `given` token lasts longest."""
    if accounts.all_users(db):
        return None
    if given and not re.fullmatch(rf"{PREFIX}[!-~]{{32,}}", given):
        raise SkyhopError(f"{TOKEN_VARIABLE} must be {PREFIX} and then 32 random characters or more.")
    accounts.save_user(db, accounts.User(FIRST_ADMIN, "admin", now))
    return issue(db, FIRST_ADMIN, "first", now, MAX_TOKEN_DAYS if given else DEFAULT_TOKEN_DAYS, given).token
