"""A survey as offers, and as the inventory that `gpus list` shows."""

from __future__ import annotations

import re
from collections.abc import Iterator

from skyhop.placement.offers import Offer
from skyhop.providers.slurm.settings import Settings
from skyhop.providers.slurm.survey import SlurmNode, Survey
from skyhop.spec.accelerators import canonical_name, maker, product_name
from skyhop.wire.gpus import NodeInventory, RegionInventory

_UNNAMED = "GPU"
_MIG_SLICE = re.compile(r"\dg\.\d+gb", re.IGNORECASE)


def accelerator_name(gres_type: str) -> str:
    """`nvidia_a100_80gb_pcie` is an A100-80GB. A MIG slice must not pass for a whole card."""
    if found := _MIG_SLICE.search(gres_type):
        return f"MIG-{found[0].lower()}"
    plain = canonical_name(gres_type.replace("_", "-"))
    return plain if maker(plain) and gres_type.count("_") == 0 else product_name(gres_type.replace("_", " "))


def _named_gpus(node: SlurmNode, settings: Settings) -> Iterator[tuple[str | None, str, int]]:
    """The name, gres type and count of each kind. The config's map names those that Slurm does not."""
    if not any(node.gpus.values()):
        yield None, "", 0
    mapped = [name for name, there in settings.gpu_partitions().items() if node.partition in there]
    for kind, count in node.gpus.items():
        if not count:
            continue
        own = accelerator_name(kind) if kind else _from_features(node)
        names = [canonical_name(name) if maker(name) else name.upper() for name in mapped]
        # A mapped partition may also hold cards that the site has named otherwise.
        if kind and (own in names or maker(own) or _MIG_SLICE.search(kind)):
            names = []
        for name in names or [own]:
            yield name, kind, count


def _from_features(node: SlurmNode) -> str:
    named = (accelerator_name(each) for each in node.features if re.search(r"\d", each))
    return next((name for name in named if maker(name) and not name.startswith("AMD")), _UNNAMED)


def offers(survey: Survey, region: str, settings: Settings) -> list[Offer]:
    """The `cpu_partition` comes first, then the default one, then those without GPUs."""
    with_gpus = {node.partition for node in survey.nodes if any(node.gpus.values())}
    open_ones = [each for each in survey.partitions.values() if each.is_open]
    for_cpus = settings.value("cpu_partition")
    open_ones.sort(key=lambda each: (each.name != for_cpus, not each.is_default, each.name in with_gpus))
    shapes: dict[str, dict[tuple[int, int, str | None, str, int], None]] = {p.name: {} for p in open_ones}
    for node in survey.nodes:
        if node.partition in shapes:
            for gpus in _named_gpus(node, settings):
                shapes[node.partition][node.cpus, node.memory_mb, *gpus] = None
    return [
        Offer(
            "slurm",
            region,
            partition,
            cpus=cpus,
            # A site that does not count memory often leaves it at Slurm's default of 1 MB.
            memory_gb=memory_mb / 1024 if memory_mb > 1 else None,
            accelerator=name,
            accelerator_count=count,
            details={"gres_type": kind} if name else {},
        )
        for partition, found in shapes.items()
        for cpus, memory_mb, name, kind, count in found
    ]


def inventory(survey: Survey, region: str, settings: Settings) -> RegionInventory:
    rows: dict[tuple[str, str], NodeInventory] = {}
    partitions: dict[str, dict[str, None]] = {}
    for node in survey.nodes:
        names = partitions.setdefault(node.partition, {})
        takes_work = node.is_ready and not node.is_drained
        for name, kind, count in _named_gpus(node, settings):
            if name:
                names[name] = None
            known = rows.get((node.name, kind))
            if known is None or known.accelerator == _UNNAMED:
                free = max(0, count - node.gpus_used.get(kind, 0)) if takes_work else 0
                rows[node.name, kind] = NodeInventory(
                    node.name, name, count, free, cordoned=node.is_drained, ready=node.is_ready
                )
    notes = tuple(
        f"Partition {name}{' (default)' * survey.partitions[name].is_default}: "
        + (", ".join(names) or "no GPUs")
        for name, names in partitions.items()
        if name in survey.partitions
    )
    return RegionInventory("slurm", region, tuple(rows.values()), notes)
