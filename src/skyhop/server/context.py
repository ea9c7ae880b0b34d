"""The running server's parts, as routes reach them."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from skyhop.control import plane
from skyhop.control.world import World
from skyhop.providers import registry
from skyhop.spec.config import client_layers, get_nested, merge, server_layer
from skyhop.spec.errors import InvalidSkyPilotConfigError
from skyhop.store import rows
from skyhop.store.database import Database
from skyhop.store.files import FileStore
from skyhop.store.logs import LogStore
from skyhop.store.signals import Signals
from skyhop.wire.home import Home


@dataclass(frozen=True)
class Context(plane.Plane):
    home: Home
    started_at: float
    stop: Callable[[], None]

    @property
    def files(self) -> FileStore:
        return self.world.files


@asynccontextmanager
async def running(home: Home, db: Database, stop: Callable[[], None]) -> AsyncIterator[Context]:
    signals, installation = Signals(), await db.run(rows.installation)
    providers = registry.Providers(registry.installed(), installation, home.path / "providers")
    world = World(
        db, FileStore(home.path / "files", db), LogStore(home.path / "logs", signals), signals, providers
    )
    try:
        async with plane.running(world, _retention_s(home)) as parts:
            yield Context(**vars(parts), home=home, started_at=world.clock(), stop=stop)
    finally:
        await providers.close()


def _retention_s(home: Home) -> float:
    """A config that cannot be read must not keep the server down, nor cost anyone their logs."""
    hours = -1.0
    with suppress(InvalidSkyPilotConfigError):
        own = [layer.data for layer in client_layers(os.environ, home.path) if layer.kind == "user"]
        config = merge(*own, server_layer(os.environ).data)
        hours = get_nested(config, ("api_server", "logs_retention_hours"), plane.DEFAULT_RETENTION_S / 3600)
    return hours * 3600 if hours >= 0 else float("inf")
