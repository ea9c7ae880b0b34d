"""Removes a cluster's instances and then what they leave, and lists both for `skyhop gc`."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Mapping
from functools import partial

from skyhop.providers.belongings import Belonging, Belongings
from skyhop.providers.vm.api import Instance, Item, Mark
from skyhop.providers.vm.instance_cache import InstanceCache, patiently
from skyhop.providers.vm.machine import MachineContext
from skyhop.spec.errors import ProviderError

_INSTANCE = "instance"


def covers(cluster: Mark, ranks: Collection[int] | None, mark: Mark) -> bool:
    return mark._replace(rank=None) == cluster and (ranks is None or mark.rank in ranks)


def _needs_terminating(instance: Instance) -> bool:
    return instance.state != "terminating" or instance.preempted


async def delete(yard: MachineContext, site: InstanceCache, is_meant: Callable[[Mark], bool]) -> bool:
    """True once nothing is left, and nothing that was asked for can still turn up."""
    notes = yard.notes
    # Asked before the listing, which must be late enough to show them.
    awaited = [mark for mark in filter(is_meant, notes.marks()) if yard.is_settling(notes[mark])]
    listing = await site.look(fresh=True)
    instances = [instance for mark in filter(is_meant, listing) for instance in listing[mark]]
    for instance in instances:
        notes.update(instance.mark, listed=True, ended=notes[instance.mark].ended or "it was terminated")
        if _needs_terminating(instance):
            await patiently(partial(site.region.terminate, instance.id))
    if instances or any(not notes[mark].listed for mark in awaited):
        return False
    for mark in filter(is_meant, notes.marks()):
        if notes[mark].instance_id and not notes[mark].listed:
            await patiently(partial(site.region.terminate, notes[mark].instance_id))
        notes.drop(mark)
        (yard.connections.pins / str(mark)).unlink(missing_ok=True)
    items = [item for item in await site.items() if is_meant(item.mark)]
    for item in items:
        await patiently(partial(site.region.remove, item))
    return not items


async def belongings(sites: Mapping[str | None, InstanceCache]) -> Belongings:
    found: dict[tuple[str, str], Belonging] = {}  # what is global shows in every region
    problems = []

    async def search(name: str | None, site: InstanceCache) -> None:
        try:
            listed: list[Instance | Item] = [
                it for each in (await site.look(fresh=True)).values() for it in each
            ]
            listed += await site.items()
        except ProviderError as error:
            problems.append(f"{name}: {error}" if name else str(error))
            return
        for each in listed:
            belonging = _belonging(each, name)
            found.setdefault((belonging.kind, belonging.name), belonging)

    await asyncio.gather(*(search(*each) for each in sites.items()))
    return Belongings([*found.values()], sorted(problems))


def _belonging(it: Instance | Item, site: str | None) -> Belonging:
    kind, volume = (it.kind, it.volume) if isinstance(it, Item) else (_INSTANCE, None)
    cluster_id, generation = (it.mark.cluster_id, it.mark.generation) if it.mark.cluster_id else (None, None)
    return Belonging(kind, it.id, it.region or site, cluster_id, generation, volume, {"site": site})


async def remove(site: InstanceCache, belonging: Belonging) -> bool:
    """Only what is listed now, and so carries this installation's mark."""
    if belonging.kind == _INSTANCE:
        listing = await site.look(fresh=True)
        instances = [it for each in listing.values() for it in each if it.id == belonging.name]
        if any(map(_needs_terminating, instances)):
            await patiently(partial(site.region.terminate, belonging.name))
        return not instances
    items = [item for item in await site.items() if (item.kind, item.id) == (belonging.kind, belonging.name)]
    for item in items:
        await patiently(partial(site.region.remove, item))
    return not items
