"""Whether a task fits a cluster that is already placed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from skyhop.placement.offers import Choice
from skyhop.placement.plan import ClusterPlan
from skyhop.placement.rank import describe, is_at, place, shape, size
from skyhop.spec.accelerators import satisfies
from skyhop.spec.errors import ResourcesMismatchError
from skyhop.spec.infra import format_infra
from skyhop.spec.types import ResourceSpec


class TaskDoesNotFit(ResourcesMismatchError):
    def __init__(self, message: str, *, hint: str, is_too_large: bool) -> None:
        super().__init__(message, hint=hint)
        self.is_too_large = is_too_large  # asking for less would help, as it would not for another place


class _Miss(NamedTuple):
    asked: str
    is_too_large: bool = False


def fit(asks: Sequence[ResourceSpec], num_nodes: int, plan: ClusterPlan, *, is_launch: bool) -> ResourceSpec:
    """The first alternative that fits. `exec` is judged only on place, nodes and accelerators."""
    if num_nodes > plan.num_nodes:
        misses = [_Miss(f"{num_nodes} nodes", is_too_large=True)]
    else:
        misses = []
        for asked in (plan.choice.resources, *asks) if plan.choice.resources in asks else asks:
            miss = _miss(asked, plan.choice) or (_machine_miss(asked, plan.choice) if is_launch else None)
            if miss is None:
                return asked
            misses.append(miss)
    raise TaskDoesNotFit(
        f"The task asks for {' or '.join(dict.fromkeys(miss.asked for miss in misses))}, but cluster "
        f"{plan.name} is {plan.num_nodes}x({shape(plan.choice)}) on {place(plan.choice.offer)}.",
        hint=f"Use another cluster name, or take this one down first: skyhop down {plan.name}",
        is_too_large=any(miss.is_too_large for miss in misses),
    )


def _miss(asked: ResourceSpec, choice: Choice) -> _Miss | None:
    if not is_at(asked, choice.offer):
        return _Miss(format_infra(asked.cloud, asked.region, asked.zone))
    if (wanted := asked.accelerator) is None:
        return None
    if not (choice.accelerator and satisfies(wanted, choice.accelerator)):
        return _Miss(describe(wanted))
    return _Miss(describe(wanted), is_too_large=True) if wanted.count > choice.accelerator_count else None


def _machine_miss(asked: ResourceSpec, choice: Choice) -> _Miss | None:
    cpus, memory_gb = size(asked)
    if asked.cpus and cpus > choice.cpus:
        return _Miss(f"{cpus:g} CPUs", is_too_large=True)
    if asked.memory and not asked.memory.per_cpu and memory_gb > choice.memory_gb:
        return _Miss(f"{memory_gb:g} GB of memory", is_too_large=True)
    if asked.instance_type and choice.offer.instance_type not in (None, asked.instance_type):
        return _Miss(asked.instance_type)
    return _Miss(f"another image ({_image(asked)})") if has_other_image(asked, choice) else None


def has_other_image(asked: ResourceSpec, choice: Choice) -> bool:
    return bool(asked.image_id) and _image(asked) != _image(choice.resources)


def _image(asked: ResourceSpec) -> str:
    return str(asked.image_id).removeprefix("docker:")
