"""Looking for a place ahead of time, for work whose command returns before it has one."""

from __future__ import annotations

import asyncio

from msgspec.structs import replace

from skyhop.control.clusters.placement.choose import Chosen, Unplaced, choose, may_pass
from skyhop.control.clusters.submission import Submission
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.spec.errors import SkyhopError
from skyhop.store.managed import AdmittedTask
from skyhop.store.owner import OwnerRef
from skyhop.store.records import Cluster

_LIMIT_S = 3


async def forecast(
    deps: Dependencies, order: AdmittedTask, name: str, user: str, *, owner: OwnerRef | None = None
) -> tuple[Chosen | None, list[str]]:
    """Where it would go now, if that is known in time. Where waiting would not help, a warning says why."""
    wanted = Submission(order.task, order.access, order.uploads, order.volumes).wanted()
    wanted = replace(wanted, input_bytes=order.input_bytes)
    trial = Cluster("forecast", name, user, deps.clock(), wanted, owner=str(owner) if owner else None)
    try:
        return await asyncio.wait_for(choose(deps.providers, trial), _LIMIT_S), []
    except TimeoutError:
        return None, []
    except SkyhopError as error:
        if may_pass(error) or (isinstance(error, Unplaced) and error.prospect == "later"):
            return None, []
        reasons = f" {error}".removeprefix(f" Cluster {name} cannot be placed.")
        return None, [f"As things stand, it can start nowhere.{reasons}"]
