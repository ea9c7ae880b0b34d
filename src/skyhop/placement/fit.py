"""Whether a task fits a cluster that is already placed."""

from __future__ import annotations

from collections.abc import Sequence

from skyhop.placement.offers import Choice
from skyhop.placement.plan import ClusterPlan
from skyhop.placement.rank import describe, is_at, place, shape, size
from skyhop.spec.accelerators import satisfies
from skyhop.spec.errors import ResourcesMismatchError
from skyhop.spec.infra import format_infra
from skyhop.spec.types import ResourceSpec


def fit(asks: Sequence[ResourceSpec], num_nodes: int, plan: ClusterPlan, *, is_launch: bool) -> ResourceSpec:
    """The first alternative that fits. `exec` is judged only on place, nodes and accelerators."""
    if num_nodes > plan.num_nodes:
        misses = [f"{num_nodes} nodes"]
    else:
        misses = []
        for asked in (plan.choice.resources, *asks) if plan.choice.resources in asks else asks:
            if not (miss := _miss(asked, plan.choice) or (is_launch and _machine_miss(asked, plan.choice))):
                return asked
            misses.append(miss)
    raise ResourcesMismatchError(
        f"The task asks for {' or '.join(dict.fromkeys(misses))}, but cluster {plan.name} is "
        f"{plan.num_nodes}x({shape(plan.choice)}) on {place(plan.choice.offer)}. "
        f"Use another cluster name, or take this one down first: skyhop down {plan.name}"
    )


def _miss(asked: ResourceSpec, choice: Choice) -> str | None:
    if not is_at(asked, choice.offer):
        return format_infra(asked.cloud, asked.region, asked.zone)
    wanted = asked.accelerator
    if wanted and not (
        choice.accelerator
        and satisfies(wanted, choice.accelerator)
        and wanted.count <= choice.accelerator_count
    ):
        return describe(wanted)
    return None


def _machine_miss(asked: ResourceSpec, choice: Choice) -> str | None:
    cpus, memory_gb = size(asked)
    if asked.cpus and cpus > choice.cpus:
        return f"{cpus:g} CPUs"
    if asked.memory and not asked.memory.per_cpu and memory_gb > choice.memory_gb:
        return f"{memory_gb:g} GB of memory"
    if asked.instance_type and choice.offer.instance_type not in (None, asked.instance_type):
        return asked.instance_type
    if has_other_image(asked, choice):
        return f"another image ({_image(asked)})"
    return None


def has_other_image(asked: ResourceSpec, choice: Choice) -> bool:
    return bool(asked.image_id) and _image(asked) != _image(choice.resources)


def _image(asked: ResourceSpec) -> str:
    return str(asked.image_id).removeprefix("docker:")
