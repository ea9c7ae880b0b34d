"""The running server's parts, as routes reach them."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from skyhop.control.clusters.runner import ClusterRunner
from skyhop.control.sweep import Sweeper
from skyhop.control.volumes.runner import VolumeRunner
from skyhop.control.world import World
from skyhop.providers import registry
from skyhop.spec.config import get_nested, server_layer
from skyhop.store import rows
from skyhop.store.database import Database
from skyhop.store.files import FileStore
from skyhop.store.logs import LogStore
from skyhop.store.signals import Signals
from skyhop.wire.home import Home


@dataclass(frozen=True)
class Context:
    home: Home
    world: World
    clusters: ClusterRunner
    volumes: VolumeRunner
    started_at: float
    stop: Callable[[], None]

    @property
    def files(self) -> FileStore:
        return self.world.files


@asynccontextmanager
async def running(home: Home, db: Database, stop: Callable[[], None]) -> AsyncIterator[Context]:
    signals = Signals()
    providers = registry.Providers(
        registry.installed(), await db.run(rows.installation), home.path / "providers"
    )
    world = World(
        db, FileStore(home.path / "files", db), LogStore(home.path / "logs", signals), signals, providers
    )
    clusters = ClusterRunner(world)
    retention_h = get_nested(server_layer(os.environ).data, ("api_server", "logs_retention_hours"), 30 * 24)
    sweeper = Sweeper(world, retention_h * 3600 if retention_h >= 0 else float("inf"))
    volumes = VolumeRunner(world, clusters)
    await clusters.start()
    await volumes.start()
    sweeping = asyncio.create_task(sweeper.run())
    try:
        yield Context(home, world, clusters, volumes, world.clock(), stop)
    finally:
        sweeping.cancel()
        await volumes.close()
        await clusters.close()
        await providers.close()
