"""Builds a running server's stores, providers and controllers."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from skyhop.common.tasks import TaskSet
from skyhop.control import manager, team_config
from skyhop.control.api.context import SharedReads
from skyhop.control.gc.retention import Periods
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.providers import registry
from skyhop.server.auth import keys
from skyhop.spec.errors import InvalidSkyPilotConfigError
from skyhop.store import rows
from skyhop.store.database import Database
from skyhop.store.files import FileStore
from skyhop.store.logs import LogLimits, LogStore
from skyhop.store.signals import Signals
from skyhop.wire.home import Home


@dataclass(frozen=True)
class ServerContext(manager.Manager):
    home: Home
    started_at: float
    shared_reads: SharedReads
    stop: Callable[[], None]


@asynccontextmanager
async def running(home: Home, db: Database, stop: Callable[[], None]) -> AsyncIterator[ServerContext]:
    await keys.unlock(home, db)
    signals, installation = Signals(), await db.run(rows.installation)
    providers = registry.Providers(registry.installed(), installation, home.path / "providers")
    periods, limits = _log_settings()
    logs = LogStore(home.path / "logs", signals, limits)
    deps = Dependencies(db, FileStore(home.path / "files", db), logs, signals, providers)
    reads = SharedReads(db)
    try:
        async with TaskSet() as tasks, manager.running(deps, periods) as parts:
            tasks.spawn(logs.count_usage())
            yield ServerContext(
                **vars(parts), home=home, started_at=deps.clock(), shared_reads=reads, stop=stop
            )
    finally:
        await reads.close()
        await providers.close()


def _log_settings() -> tuple[Periods, LogLimits]:
    """The limits on logs. A config that cannot be read must not stop the server, nor cost anyone logs."""
    try:
        config = team_config.read()
        return Periods.of(config), LogLimits.of(config)
    except InvalidSkyPilotConfigError:
        return Periods(logs=math.inf, events=math.inf), LogLimits(math.inf, math.inf)
