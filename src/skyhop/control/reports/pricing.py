"""What `gpus list` shows: the team's own accelerators, and what the clouds ask for theirs."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from functools import cache

from skyhop.control.reports.inventory import survey
from skyhop.placement.offers import Offer
from skyhop.placement.plan import Access
from skyhop.placement.rented import on_demand_price, spot_price
from skyhop.providers.registry import Providers
from skyhop.spec.accelerators import satisfies
from skyhop.spec.errors import NoCloudAccessError, SkyhopError
from skyhop.spec.infra import format_infra, parse_infra
from skyhop.spec.types import Accelerator
from skyhop.wire.gpus import AcceleratorRecord, Inventory, PlaceRecord


async def listing(
    providers: Providers,
    access: Access,
    infra: str | None,
    wanted: Accelerator | None,
    *,
    any_count: bool,
    all_regions: bool,
) -> Inventory:
    cloud, region, zone = parse_infra(infra or "")
    clouds = _clouds(providers, access, cloud, region)
    inventory = Inventory([], [])

    async def owned() -> Inventory:
        try:
            return Inventory([], []) if cloud and clouds else await survey(providers, access, infra, wanted)
        except NoCloudAccessError:
            if clouds:
                return Inventory([], [])
            raise

    async def rented(name: str) -> Inventory:
        where = format_infra(name, region)
        try:
            offers = [
                it
                for it in await providers[name].offers(access, region)
                if not zone or it.zone in (zone, None)
            ]
        except SkyhopError as error:
            return Inventory([], [PlaceRecord(where, "UNKNOWN", [str(error)], [])])
        found = cheapest(offers, wanted, any_count=any_count, all_regions=all_regions)
        return Inventory(found, [PlaceRecord(where, "UP", [], [])])

    for part in await asyncio.gather(owned(), *map(rented, clouds)):
        inventory.accelerators += part.accelerators
        inventory.places += part.places
    return inventory


def _clouds(providers: Providers, access: Access, cloud: str | None, region: str | None) -> list[str]:
    """Those that are set up."""
    allowed = [name.lower() for name in access.config.get("allowed_clouds", providers.names)]
    found = []
    for name in filter(
        providers.is_rented, [cloud] if cloud else [it for it in providers.names if it in allowed]
    ):
        try:
            found += [name] * bool(providers[name].regions(access, region))
        except SkyhopError:
            if cloud:
                raise
    return found


def cheapest(
    offers: Sequence[Offer], wanted: Accelerator | None, *, any_count: bool, all_regions: bool
) -> list[AcceleratorRecord]:
    """Of one cloud: each machine that has the accelerator, or with none named, one for each accelerator."""
    is_wanted = cache(lambda name: wanted is None or satisfies(wanted, name))
    count = None if wanted is None or any_count else math.ceil(wanted.count)
    groups: dict[tuple[object, ...], list[Offer]] = {}
    for it in offers:
        if it.accelerator and is_wanted(it.accelerator) and count in (None, it.accelerator_count):
            machine = wanted and (it.instance_type, it.accelerator_count)
            groups.setdefault((it.accelerator, machine, all_regions and it.region), []).append(it)
    return sorted(map(_record, groups.values()), key=lambda it: (it.name, it.max_per_node, it.price or 0))


def _record(offers: Sequence[Offer]) -> AcceleratorRecord:
    best = min(offers, key=lambda it: (on_demand_price(it), spot_price(it)))
    key = (best.instance_type, best.accelerator_count, best.region)
    zones = (it for it in offers if (it.instance_type, it.accelerator_count, it.region) == key)
    return AcceleratorRecord(
        name=best.accelerator or "",
        status="UNKNOWN",
        infra=format_infra(best.provider, best.region),
        total=0,
        free=None,
        max_per_node=best.accelerator_count,
        nodes=[],
        instance_type=best.instance_type,
        cpus=best.cpus,
        memory=best.memory_gb,
        price=best.price,
        spot_price=min(zones, key=spot_price).spot_price,
        priced_at=best.priced_at,
    )
