"""Where each task would go, without launching it."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING

from msgspec.structs import replace

from skyhop.client.launching import as_spec, generate_cluster_name, preview
from skyhop.client.notices import warn
from skyhop.client.requests import RequestId, answered, get
from skyhop.spec.errors import NoCloudAccessError, NotSupportedError, ResourcesUnavailableError
from skyhop.spec.types import DagSpec, TaskSpec

if TYPE_CHECKING:
    from skyhop.spec.objects import Dag, Resources, Task


class OptimizeTarget(enum.Enum):
    COST = 0
    TIME = 1


def optimize(dag: Dag | Task, minimize: OptimizeTarget = OptimizeTarget.COST) -> RequestId[Dag]:
    """A copy of the Dag, in which each task's `best_resources` says where a launch would go now."""
    from skyhop.spec.objects import dag_from_spec

    if minimize != OptimizeTarget.COST:
        warn("`minimize` is ignored: skyhop does not rank resources by run time.")
    spec = as_spec(dag)

    def ask() -> Dag:
        placed = dag_from_spec(spec)
        for task, parsed in zip(placed.tasks, spec.tasks, strict=True):
            task.best_resources = _best(parsed)
        return placed

    return answered(ask)


def _best(task: TaskSpec) -> Resources:
    from skyhop.spec.objects import from_spec

    chosen, alone = _place(task), [replace(task, resources=(each,)) for each in task.resources]
    best = next((each for each in alone[:-1] if _fits(each, chosen)), alone[-1])
    [resources] = from_spec(best).resources
    return resources.copy(infra=chosen[0])


def _place(task: TaskSpec) -> tuple[str, str]:
    first = get(preview(DagSpec((task,)), generate_cluster_name(), objects=False)).candidates[0]
    return first.infra, first.resources_str


def _fits(task: TaskSpec, chosen: tuple[str, str]) -> bool:
    try:
        return _place(task) == chosen
    except (ResourcesUnavailableError, NoCloudAccessError, NotSupportedError):
        return False
