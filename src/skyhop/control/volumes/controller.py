"""The volume reconciler's loop: try the back end once, then decide and store in one transaction."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Collection, Sequence
from functools import partial

from sqlalchemy import Connection

from skyhop.control.clusters.controller import ClusterController
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.control.runtime.workqueue import WorkQueue
from skyhop.control.volumes import usage
from skyhop.control.volumes.backend import provider_of
from skyhop.control.volumes.decide import Attempt, decide, record_state
from skyhop.providers.base import VolumeState
from skyhop.spec.errors import SkyhopError
from skyhop.spec.exhaustion import raise_if_exhausted
from skyhop.store import rows, volumes
from skyhop.store.records import Request
from skyhop.store.volumes import NamedVolume

_log = logging.getLogger(__name__)
_REFRESH_LIMIT_S = 10


class VolumeController:
    def __init__(self, deps: Dependencies, clusters: ClusterController) -> None:
        self.users: list[usage.Users] = []  # for reconcilers whose rows name volumes
        self._deps = deps
        self._clusters = clusters
        self._queue = WorkQueue(self._pass)
        self._since: dict[str, float] = {}

    async def start(self) -> None:
        for row in await self._deps.db.run(volumes.find):
            self.wake(row.name)

    async def close(self) -> None:
        await self._queue.close()

    def wake(self, name: str) -> None:
        self._since[name] = self._deps.clock()
        self._queue.wake(name)

    async def catch_up(self, limit_s: float) -> None:
        """So that a cluster which ended while the server was off is not taken for a user."""
        if self._clusters.behind:
            found = await self._deps.db.run(rows.find_clusters)
            await self._clusters.catch_up([each.id for each in found if each.spec.volumes], limit_s)

    async def refresh(self, names: Collection[str]) -> dict[str, VolumeState | SkyhopError]:
        """Asks the back ends, side by side, and stores what they say."""
        found = [row for row in await self._deps.db.run(volumes.find) if row.name in names and row.made]
        answers = await asyncio.gather(*map(self._observe, found))

        def store(db: Connection) -> None:
            for asked, state in zip(found, answers, strict=True):
                row = volumes.get(db, asked.name)
                if row and row.created_at == asked.created_at and isinstance(state, VolumeState):
                    record_state(row, state)
                    volumes.save(db, row)

        await self._deps.db.run(store)
        for row, state in zip(found, answers, strict=True):
            if isinstance(state, VolumeState) and not state.ready:
                self.wake(row.name)
        return {row.name: state for row, state in zip(found, answers, strict=True)}

    async def _observe(self, row: NamedVolume) -> VolumeState | SkyhopError:
        try:
            async with asyncio.timeout(_REFRESH_LIMIT_S):
                return await provider_of(self._deps.providers, row.volume.spec).observe_volume(row.volume)
        except TimeoutError:
            return SkyhopError(f"Its back end did not answer within {_REFRESH_LIMIT_S} s.")
        except SkyhopError as error:
            return error

    async def _pass(self, name: str) -> float | None:
        deps, subject, again_s = self._deps, volumes.subject(name), None
        row, requests = await deps.db.run(lambda db: (volumes.get(db, name), rows.open_requests(db, subject)))
        if row and (requests or row.goal == "gone" or row.reason or not row.made):
            attempt = await self._attempt(row, asked=bool(requests))
            since = self._since.setdefault(name, deps.clock())
            again_s = await deps.db.run(partial(_store, row, requests, attempt, deps.clock(), since))
            deps.signals.notify(subject)
        if again_s is None:
            self._since.pop(name, None)
        return again_s

    async def _attempt(self, row: NamedVolume, *, asked: bool) -> Attempt:
        try:
            provider = provider_of(self._deps.providers, row.volume.spec)
            if row.goal == "gone":
                return Attempt(gone=await provider.delete_volume(row.volume))
            # One that someone else deleted is not brought back, empty, unless a user applies it again.
            if asked or not row.made:
                await provider.ensure_volume(row.volume)
            return Attempt(await provider.observe_volume(row.volume))
        except SkyhopError as error:
            raise_if_exhausted(error)
            return Attempt(error=error)
        except Exception as error:
            raise_if_exhausted(error)
            _log.exception("An attempt at volume %s failed", row.name)
            return Attempt(error=SkyhopError(f"{error!r}. `skyhop api logs` has the details."))


def _store(
    tried: NamedVolume, asked: Sequence[Request], attempt: Attempt, now: float, since: float, db: Connection
) -> float | None:
    subject = volumes.subject(tried.name)
    row, requests = volumes.get(db, tried.name), rows.open_requests(db, subject)
    assert row is not None  # only this loop removes rows
    if row.goal != tried.goal:
        return 0
    # An apply that came during the attempt gets one of its own. A delete is answered by any.
    verdict = decide(row, requests if row.goal == "gone" else asked, attempt, now, since)
    if verdict.row is None:
        volumes.remove(db, row.name)
    elif verdict.row != row:
        volumes.save(db, verdict.row)
    for request in verdict.requests:
        if request.status.is_terminal():
            request.finished_at = max(now, request.created_at)
            rows.save_request(db, request)
    rows.add_events(db, subject, verdict.events)
    return verdict.again_s
