"""Removes a cluster's instances and then what they leave, and lists both for `skyhop gc`."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import chain
from typing import Any

from skyhop.providers.base import Belonging, Belongings
from skyhop.providers.vm.api import Instance, Item, Mark
from skyhop.providers.vm.instance_cache import InstanceCache, retry_throttled
from skyhop.providers.vm.machine import MachineContext
from skyhop.spec.errors import ProviderError

_INSTANCE = "instance"


def covers(cluster: Mark, ranks: Collection[int] | None, mark: Mark) -> bool:
    """Whether `mark` is of one of these ranks of the cluster or, with no ranks, of any part of it."""
    return mark._replace(rank=None) == cluster and (ranks is None or mark.rank in ranks)


def _needs_terminating(instance: Instance) -> bool:
    return instance.state != "terminating" or instance.preempted


async def delete(
    context: MachineContext, cache: InstanceCache[Any], is_target: Callable[[Mark], bool]
) -> bool:
    """Terminates the instances, then removes the rest. True once nothing is left, or can still appear."""
    intents = context.intents
    # Asked before the listing, which must be late enough to show them.
    awaited = [mark for mark in filter(is_target, intents.marks()) if context.is_settling(intents[mark])]
    listing = await cache.instances(fresh=True)
    instances = [instance for mark in filter(is_target, listing) for instance in listing[mark]]
    for instance in instances:
        reason = intents[instance.mark].end_reason or "Its machine was terminated."
        intents.update(instance.mark, listed=True, end_reason=reason)
        if _needs_terminating(instance):
            await retry_throttled(partial(cache.region.terminate, instance.id))
    if instances or any(not intents[mark].listed for mark in awaited):
        return False
    for mark in filter(is_target, intents.marks()):
        if intents[mark].instance_id and not intents[mark].listed:
            await retry_throttled(partial(cache.region.terminate, intents[mark].instance_id))
        intents.drop(mark)
        (context.connections.host_keys_dir / str(mark)).unlink(missing_ok=True)
    items = [item for item in await cache.items() if is_target(item.mark)]
    for item in items:
        await retry_throttled(partial(cache.region.remove, item))
    return not items


async def belongings(caches: Mapping[str | None, InstanceCache[Any]]) -> Belongings:
    found: dict[tuple[str, str], Belonging] = {}  # what is global shows in every region
    problems = []

    async def search(name: str | None, cache: InstanceCache[Any]) -> None:
        try:
            listing = await cache.instances(fresh=True)
            listed: list[Instance | Item] = [*chain(*listing.values()), *await cache.items()]
        except ProviderError as error:
            problems.append(f"{name}: {error}" if name else str(error))
            return
        for each in listed:
            belonging = _belonging(each, name)
            found.setdefault((belonging.kind, belonging.name), belonging)

    await asyncio.gather(*(search(*each) for each in caches.items()))
    return Belongings([*found.values()], sorted(problems))


def _belonging(it: Instance | Item, region: str | None) -> Belonging:
    kind, volume = (it.kind, it.volume) if isinstance(it, Item) else (_INSTANCE, None)
    cluster_id, generation = (it.mark.cluster_id, it.mark.generation) if it.mark.cluster_id else (None, None)
    return Belonging(kind, it.id, it.region or region, cluster_id, generation, volume, {"region": region})


async def remove(cache: InstanceCache[Any], belonging: Belonging) -> bool:
    """Removes it only if it is listed now, and so carries this installation's mark. True once gone."""
    if belonging.kind == _INSTANCE:
        listing = await cache.instances(fresh=True)
        instances = [it for each in listing.values() for it in each if it.id == belonging.name]
        if any(map(_needs_terminating, instances)):
            await retry_throttled(partial(cache.region.terminate, belonging.name))
        return not instances
    items = [item for item in await cache.items() if (item.kind, item.id) == (belonging.kind, belonging.name)]
    for item in items:
        await retry_throttled(partial(cache.region.remove, item))
    return not items
