"""Removes what a back end made too late for its cluster's own teardown to see."""

from __future__ import annotations

import asyncio
import logging

from sqlalchemy import Connection

from skyhop.control.clusters.perform import delete
from skyhop.control.world import World
from skyhop.placement.plan import ClusterPlan
from skyhop.placement.rank import place
from skyhop.providers.base import Owned
from skyhop.spec.errors import SkyhopError
from skyhop.store import rows
from skyhop.store.history import clusters_since

_log = logging.getLogger(__name__)

INTERVAL_S = 300
_DAY_S = 86400
# A create whose reply was lost can land after its cluster was removed, but not this long after.
_LATE_ARRIVAL_S = 3 * INTERVAL_S
_PAUSE_S = 0.05  # between pages, so that a busy day's clusters hold up no command


class Sweeper:
    def __init__(self, world: World) -> None:
        self._world = world

    async def run(self) -> None:
        # At the start, the server may have been off since anything was given up.
        look_back_s = _DAY_S
        while True:
            try:
                if await self._remove_strays(look_back_s):
                    look_back_s = _LATE_ARRIVAL_S
            except Exception:
                _log.exception("The sweep failed, and will be tried again")
            await asyncio.sleep(INTERVAL_S)

    async def _remove_strays(self, look_back_s: float) -> bool:
        """Only where something was lately given up, so that an idle cluster costs no calls."""
        since = self._world.clock() - look_back_s
        places: dict[str, ClusterPlan] = {}
        async for cluster in clusters_since(self._world.db, since, pause_s=_PAUSE_S):
            plans = cluster.given_up if cluster.given_up_at >= since else ()
            places |= {rows.encode([place(p.choice.offer), p.access, p.unattended]): p for p in plans}
        return all(await asyncio.gather(*map(self._sweep, places.values())))

    async def _sweep(self, plan: ClusterPlan) -> bool:
        world = self._world
        try:
            # The back end first: whatever it shows was recorded before it was made.
            found = await world.providers[plan.choice.offer.provider].list(plan)
            for stray in await world.db.run(lambda db: [owned for owned in found if _is_stray(db, owned)]):
                _log.warning(
                    "Removing a stray: generation %d of cluster %s", stray.generation, stray.cluster_id
                )
                await delete(world, plan, stray)
        except SkyhopError as error:
            _log.info("Cannot sweep for %s: %s", plan.name, error)
            return False
        return True


def _is_stray(db: Connection, owned: Owned) -> bool:
    """A cluster that the database has never heard of is left alone: it may be a restored backup."""
    cluster = rows.cluster(db, owned.cluster_id)
    if cluster is None:
        return False
    return owned.generation < cluster.generation and all(
        p.generation != owned.generation for p in cluster.discards
    )
