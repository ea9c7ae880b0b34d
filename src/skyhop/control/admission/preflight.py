"""Preflight: looking for a place ahead of time, for work whose command returns before it has one."""

from __future__ import annotations

import asyncio
from typing import NamedTuple

from msgspec.structs import replace

from skyhop.control.clusters.placement.choose import Placement, Unschedulable, choose, is_transient
from skyhop.control.clusters.submission import Submission
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.spec.errors import SkyhopError, with_hint
from skyhop.store.managed import AdmittedTask
from skyhop.store.owner import OwnerRef
from skyhop.store.records import Cluster

_TIMEOUT_S = 3


class Forecast(NamedTuple):
    chosen: Placement | None = None  # where it would go now, if that is known in time
    warnings: tuple[str, ...] = ()  # why it can go nowhere, if waiting would not help


async def forecast(
    deps: Dependencies, admitted: AdmittedTask, name: str, user: str, *, owner: OwnerRef | None = None
) -> Forecast:
    """Runs placement for the task, and creates nothing."""
    spec = replace(Submission.of(admitted).cluster_spec(), input_bytes=admitted.input_bytes)
    trial = Cluster("forecast", name, user, deps.clock(), spec, owner=str(owner) if owner else None)
    try:
        return Forecast(await asyncio.wait_for(choose(deps.providers, trial), _TIMEOUT_S))
    except TimeoutError:
        return Forecast()
    except SkyhopError as error:
        if is_transient(error) or (isinstance(error, Unschedulable) and error.kind == "later"):
            return Forecast()
        why = error.places if isinstance(error, Unschedulable) else f" {error.message}"
        return Forecast(warnings=(with_hint(f"As things stand, it can start nowhere.{why}", error.hint),))
