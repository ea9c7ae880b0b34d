"""The volume controller. A pass calls the back end, so that a volume's calls never overlap, then decides."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Iterable
from functools import partial

from sqlalchemy import Connection

from skyhop.control.runtime.controller import Controller
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.control.runtime.effects import Outcome, as_skyhop_error
from skyhop.control.volumes.decide import VolumeStep, decide, is_settled, record_state
from skyhop.providers.base import HasVolumes, VolumeState
from skyhop.providers.registry import Providers
from skyhop.spec.errors import NotSupportedError, SkyhopError
from skyhop.spec.exhaustion import raise_if_exhausted
from skyhop.spec.infra import display_name
from skyhop.spec.types import VolumeSpec
from skyhop.store import rows, volumes
from skyhop.store.records import Request
from skyhop.store.volumes import NamedVolume
from skyhop.store.writes import Writes

_REFRESH_LIMIT_S = 10


class VolumeController(Controller[str]):
    kind = "volume"

    def __init__(self, deps: Dependencies) -> None:
        super().__init__(deps)
        self._since: dict[str, float] = {}  # when the work on each volume's present goal began

    async def refresh(self, names: Collection[str]) -> dict[str, VolumeState | SkyhopError]:
        """Asks the back ends, side by side, and stores what they say."""
        found = [row for row in await self._deps.db.run(volumes.find) if row.name in names and row.made]
        states = await asyncio.gather(*map(self._observe, found))

        def store(db: Connection) -> None:
            for asked, state in zip(found, states, strict=True):
                row = volumes.get(db, asked.name)
                if row and row.created_at == asked.created_at and isinstance(state, VolumeState):
                    record_state(row, state)
                    volumes.save(db, row)

        await self._deps.db.run(store)
        return {row.name: state for row, state in zip(found, states, strict=True)}

    async def _observe(self, row: NamedVolume) -> VolumeState | SkyhopError:
        try:
            async with asyncio.timeout(_REFRESH_LIMIT_S):
                return await provider_of(self._deps.providers, row.volume.spec).observe_volume(row.volume)
        except TimeoutError:
            return SkyhopError(f"Its back end did not answer within {_REFRESH_LIMIT_S} s.")
        except SkyhopError as error:
            return error

    async def _initial_keys(self) -> Iterable[str]:
        return [row.name for row in await self._deps.db.run(volumes.find)]

    def _rows_written(self, writes: Writes) -> None:
        self._since |= dict.fromkeys(writes, self._deps.clock())
        super()._rows_written(writes)

    async def _reconcile(self, name: str) -> VolumeStep | None:
        row, requests = await self._transact(name, partial(_read, name))
        step = None
        if row and (requests or not is_settled(row)):
            outcome = await self._call_backend(row, is_requested=bool(requests))
            now = self._deps.clock()
            since = self._since.setdefault(name, now)
            step = await self._transact(name, partial(_decide_and_store, row, requests, outcome, now, since))
            self._deps.signals.notify(volumes.subject(name))
        if not (step and step.wake_at):
            self._since.pop(name, None)
        return step

    async def _call_backend(self, row: NamedVolume, *, is_requested: bool) -> Outcome:
        try:
            provider = provider_of(self._deps.providers, row.volume.spec)
            if row.goal == "gone":
                return Outcome(await provider.delete_volume(row.volume))
            # One that someone else deleted is not brought back, empty, unless a user applies it again.
            if is_requested or not row.made:
                await provider.ensure_volume(row.volume)
            return Outcome(await provider.observe_volume(row.volume))
        except Exception as error:
            raise_if_exhausted(error)  # that is no answer, so the pass runs again however long it lasts
            return Outcome(error=as_skyhop_error(error, f"A call for volume {row.name}"))


def provider_of(providers: Providers, spec: VolumeSpec) -> HasVolumes:
    provider = providers[spec.cloud] if spec.cloud in providers.names else None
    if not isinstance(provider, HasVolumes) or spec.type not in provider.volume_types:
        raise NotSupportedError(
            f"skyhop cannot keep {spec.type} volumes on {display_name(spec.cloud or 'any back end')}. "
            "Choose another type."
        )
    return provider


def _read(name: str, db: Connection) -> tuple[NamedVolume | None, list[Request]]:
    return volumes.get(db, name), rows.open_requests(db, volumes.subject(name))


def _decide_and_store(
    before: NamedVolume, asked: list[Request], outcome: Outcome, now: float, since: float, db: Connection
) -> VolumeStep | None:
    """Stores a call's outcome. `before` and `asked` date from its start; later commands get another pass."""
    name = before.name
    row, requests = _read(name, db)
    if row is None or row.goal != before.goal:
        return None
    # An apply that came during the call gets one of its own. A delete is answered by any.
    answered = [request for request in requests if row.goal == "gone" or request in asked]
    step = decide(row, answered, outcome, now, since)
    if step.row is None:
        volumes.remove(db, name)
    elif step.row != row:
        volumes.save(db, step.row)
    for request in step.finished:
        rows.save_request(db, request)
    rows.add_events(db, volumes.subject(name), step.events)
    return step
