"""Makes the application, and for a team its first admin."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from starlette.types import ASGIApp

from skyhop.server.app import create_app
from skyhop.server.auth import logins
from skyhop.server.auth.state import Team
from skyhop.server.context import Context
from skyhop.store import accounts
from skyhop.wire.listening import TOKEN_VARIABLE, Listening, first_token_notice


@asynccontextmanager
async def application(
    context: Context,
    *,
    listening: Listening | None,
    open_loopback: Callable[[], Awaitable[str]],
    prints: bool,
) -> AsyncIterator[ASGIApp]:
    """Unless it `prints`, the command that started the server asks for the first token."""
    deps = context.deps
    team = Team(deps, listening, open_loopback, await deps.db.run(accounts.preferred_workspaces))
    given = os.environ.get(TOKEN_VARIABLE, "").strip()
    if listening and (prints or given):
        token = await deps.db.run(lambda db: logins.first_token(db, deps.clock(), given))
        if token and not given:
            print(first_token_notice(token, listening), flush=True)
    upkeep = asyncio.create_task(team.upkeep()) if listening else None
    try:
        yield create_app(context, team)
    finally:
        if upkeep:
            upkeep.cancel()
