"""The running server's parts, as routes reach them."""

from __future__ import annotations

import asyncio
import math
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from skyhop.control import manager
from skyhop.control.gc.retention import Periods
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.providers import registry
from skyhop.server.auth import keys
from skyhop.spec.config import client_layers, merge, server_layer
from skyhop.spec.errors import InvalidSkyPilotConfigError, SkyhopError
from skyhop.store import rows
from skyhop.store.database import Database
from skyhop.store.files import FileStore
from skyhop.store.log_space import LogLimits
from skyhop.store.logs import LogStore
from skyhop.store.signals import Signals
from skyhop.wire.home import Home

_SCRUB_EVERY_S = 60


@dataclass(frozen=True)
class Context(manager.Manager):
    home: Home
    started_at: float
    stop: Callable[[], None]

    @property
    def files(self) -> FileStore:
        return self.deps.files


@asynccontextmanager
async def running(home: Home, db: Database, stop: Callable[[], None]) -> AsyncIterator[Context]:
    await keys.unlock(home, db)
    signals, installation = Signals(), await db.run(rows.installation)
    providers = registry.Providers(registry.installed(), installation, home.path / "providers")
    periods, limits = _log_settings(home)
    logs = LogStore(home.path / "logs", signals, limits)
    deps = Dependencies(db, FileStore(home.path / "files", db), logs, signals, providers)
    counting = asyncio.create_task(logs.count_usage())
    scrubbing = asyncio.create_task(_scrub_regularly(db))
    try:
        async with manager.running(deps, periods) as parts:
            yield Context(**vars(parts), home=home, started_at=deps.clock(), stop=stop)
    finally:
        counting.cancel()
        scrubbing.cancel()
        await providers.close()


async def _scrub_regularly(db: Database) -> None:
    """An erased secret stays in the write-ahead log, which a quiet server would not overwrite for days."""
    while True:
        await asyncio.sleep(_SCRUB_EVERY_S)
        with suppress(SkyhopError):  # a full disk, which the next write reports
            await db.scrub()


def _log_settings(home: Home) -> tuple[Periods, LogLimits]:
    """A config that cannot be read must not keep the server down, nor cost anyone their logs."""
    try:
        own = [layer.data for layer in client_layers(os.environ, home.path) if layer.kind == "user"]
        config = merge(*own, server_layer(os.environ).data)
        return Periods.of(config), LogLimits.of(config)
    except InvalidSkyPilotConfigError:
        return Periods(logs=math.inf, events=math.inf), LogLimits(math.inf, math.inf)
