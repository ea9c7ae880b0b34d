"""How a server gets its database: SQLite at once, or PostgreSQL once this replica holds the lease.

Nothing here imports more than a server on SQLite needs, unless a URL is set.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from functools import partial
from typing import TYPE_CHECKING

from skyhop.server.ha import pairing, supervisor
from skyhop.wire.home import Home

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from skyhop.server.context import ServerContext
    from skyhop.store.database import Database

    MakeApp = Callable[[ServerContext], AbstractAsyncContextManager[ASGIApp]]


def supervise(home: Home) -> None:
    """On PostgreSQL, forks workers and returns in each of them. Call it before any thread starts."""
    if url := pairing.database_url(home):
        supervisor.fork_workers(url, home.run / "worker")


@asynccontextmanager
async def serving(home: Home, stop: Callable[[], None], make_app: MakeApp) -> AsyncIterator[ASGIApp]:
    lead = partial(_leading, home, stop, make_app)
    if worker := supervisor.this_worker():
        from skyhop.server.ha.replica import ServerReplica

        async with ServerReplica(home, worker, lead, stop).running() as app:
            yield app
    else:
        with closing(pairing.open_sqlite(home)) as db:
            async with lead(db) as app:
                yield app


@asynccontextmanager
async def _leading(
    home: Home, stop: Callable[[], None], make_app: MakeApp, db: Database
) -> AsyncIterator[ASGIApp]:
    from skyhop.server.context import running
    from skyhop.server.metrics import Measured
    from skyhop.server.resuming import Resumable

    async with running(home, db, stop) as context, make_app(context) as app:
        yield Resumable(Measured(app))
