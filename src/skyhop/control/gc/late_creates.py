"""Removes what a back end made too late for its cluster's own teardown to see.

An ended cluster keeps its credentials for that alone, so the sweep also erases them.
"""

from __future__ import annotations

import asyncio
import logging
from copy import copy
from functools import partial

from sqlalchemy import Connection

from skyhop.control.clusters import credentials
from skyhop.control.clusters.executor import delete
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.placement.plan import ClusterPlan
from skyhop.placement.rank import place
from skyhop.providers.base import Owned
from skyhop.spec.errors import SkyhopError
from skyhop.store import expiry, rows

_log = logging.getLogger(__name__)

INTERVAL_S = 300
_DAY_S = 86400
# A create whose reply was lost can land after its cluster was removed, but not this long after.
_LATE_ARRIVAL_S = 3 * INTERVAL_S
_PAUSE_S = 0.05  # between pages, so that a busy day's clusters hold up no command


class Sweeper:
    def __init__(self, deps: Dependencies) -> None:
        self._deps = deps
        self._done_until: float | None = None  # what was given up before then needs no more sweeping

    async def apply(self) -> None:
        """A place that cannot be reached is tried for a day, which also covers a server that was off."""
        db, now = self._deps.db, self._deps.clock()
        if self._done_until is None:
            self._done_until = await db.run(expiry.erased_until)
        start = min(self._done_until, now - _LATE_ARRIVAL_S)  # the clock may have been set back
        end = max(start, now - _DAY_S)
        if await self._remove_strays(since=end):
            end = now - _LATE_ARRIVAL_S
        await self._erase_credentials(start, end)
        self._done_until = end

    async def _erase_credentials(self, start: float, end: float) -> None:
        """Of the clusters that ended between the two times."""
        after: tuple[float, str] | None = (start, "")
        while after := after and await self._deps.db.run(partial(_erase_page, after, end)):
            await asyncio.sleep(_PAUSE_S)

    async def _remove_strays(self, since: float) -> bool:
        """Only where something was lately given up, so that an idle cluster costs no calls."""
        places: dict[str, ClusterPlan] = {}
        async for cluster in expiry.clusters_since(self._deps.db, since, pause_s=_PAUSE_S):
            plans = cluster.abandoned_plans if cluster.abandoned_at > since else ()
            places |= {rows.encode([place(p.choice.offer), p.access, p.unattended]): p for p in plans}
        return all(await asyncio.gather(*map(self._sweep, places.values())))

    async def _sweep(self, plan: ClusterPlan) -> bool:
        deps = self._deps
        try:
            # The back end first: whatever it shows was recorded before it was made.
            found = await deps.providers[plan.choice.offer.provider].list(plan)
            for stray in await deps.db.run(lambda db: [owned for owned in found if _is_stray(db, owned)]):
                _log.warning(
                    "Removing a stray: generation %d of cluster %s", stray.generation, stray.cluster_id
                )
                await delete(deps, plan, stray)
        except SkyhopError as error:
            _log.info("Cannot sweep for %s: %s", plan.name, error)
            return False
        except Exception:  # one provider's bug must not keep every cluster's credentials for ever
            _log.exception("The sweep for %s failed", plan.name)
            return False
        return True


def _erase_page(after: tuple[float, str], end: float, db: Connection) -> tuple[float, str] | None:
    """Returns where the next page starts, or None if nothing was left."""
    page = [each for each in expiry.ended_after(*after, db) if (each.ended_at or 0) < end]
    if not page:
        return None
    for cluster in page:
        credentials.erase_after_sweep(erased := copy(cluster))
        if erased != cluster:
            rows.save_cluster(db, erased)
    last = page[-1].ended_at or 0
    expiry.note_erased_until(db, last)
    return last, page[-1].id


def _is_stray(db: Connection, owned: Owned) -> bool:
    """A cluster that the database has never heard of is left alone: it may be a restored backup."""
    cluster = rows.cluster(db, owned.cluster_id)
    if cluster is None:
        return False
    return owned.generation < cluster.generation and all(
        p.generation != owned.generation for p in cluster.plans_to_delete
    )
