"""Asks every place which accelerators it has, and sums up the answers."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Literal

from skyhop.placement.plan import Access
from skyhop.providers.inventory import ListsAccelerators
from skyhop.providers.registry import Providers
from skyhop.spec.accelerators import satisfies
from skyhop.spec.errors import NoCloudAccessError, NotSupportedError, SkyhopError
from skyhop.spec.infra import display_name, format_infra, parse_infra
from skyhop.spec.types import Accelerator
from skyhop.wire.gpus import AcceleratorRecord, Inventory, NodeInventory, PlaceRecord, RegionInventory

# Once some place has answered, the others get this long.
STRAGGLER_S = 3
UNNAMED = "unlabelled"

Place = tuple[str, str | None]


async def survey(
    providers: Providers, access: Access, infra: str | None, wanted: Accelerator | None
) -> Inventory:
    cloud, region, zone = parse_infra(infra or "")
    listers = _listers(providers, access, cloud, region)
    answers = await _ask(listers, access)
    # A back end with no region to its name is not set up, which is news only if nothing else is.
    unset = {place: said for place, said in answers.items() if not place[1] and isinstance(said, SkyhopError)}
    if len(unset) == len(answers):
        reasons = "".join(f"\n  {display_name(place[0])}: {error}" for place, error in unset.items())
        raise NoCloudAccessError(
            f"No back end that lists accelerators is set up.{reasons}\n`skyhop check` says what is missing."
        )
    inventory = Inventory([], [])
    for place, said in answers.items():
        if isinstance(said, RegionInventory):
            where = format_infra(said.provider, said.region)
            notes = [*said.notes, *([f"All of it is listed, not only {zone}."] if zone else [])]
            inventory.accelerators += summarise(where, said.nodes, wanted)
            inventory.places.append(PlaceRecord(where, "UP", notes, [n for n in said.nodes if not _kind(n)]))
        elif place not in unset:
            inventory.places.append(PlaceRecord(format_infra(*place), "UNKNOWN", [str(said)], []))
    return inventory


def summarise(
    infra: str, nodes: Sequence[NodeInventory], wanted: Accelerator | None
) -> list[AcceleratorRecord]:
    """With `wanted`, only the nodes that could hold it."""
    kinds: dict[str, list[NodeInventory]] = {}
    for node in nodes:
        kind = _kind(node)
        if kind and (wanted is None or (satisfies(wanted, kind) and node.total >= wanted.count)):
            kinds.setdefault(kind, []).append(node)
    return [_record(kind, infra, kinds[kind], wanted.count if wanted else 1) for kind in sorted(kinds)]


def _kind(node: NodeInventory) -> str | None:
    return node.accelerator or (UNNAMED if node.total else None)


def _record(name: str, infra: str, nodes: list[NodeInventory], count: float) -> AcceleratorRecord:
    free = [0 if node.multi_host_tpu else node.free for node in nodes]
    known = [amount for amount in free if amount is not None]
    status: Literal["AVAILABLE", "BUSY", "UNKNOWN"] = "UNKNOWN" if None in free else "BUSY"
    return AcceleratorRecord(
        name=name,
        status="AVAILABLE" if any(amount >= count for amount in known) else status,
        infra=infra,
        total=sum(node.total for node in nodes),
        free=None if None in free else sum(known),
        max_per_node=max(node.total for node in nodes),
        nodes=nodes,
    )


def _listers(
    providers: Providers, access: Access, cloud: str | None, region: str | None
) -> dict[Place, ListsAccelerators | SkyhopError]:
    allowed = [name.lower() for name in access.config.get("allowed_clouds", providers.names)]
    found: dict[Place, ListsAccelerators | SkyhopError] = {}
    for name in [cloud] if cloud else [name for name in providers.names if name in allowed]:
        if not cloud and providers.is_rented(name):
            continue
        try:
            provider = providers[name]
            if isinstance(provider, ListsAccelerators) and (cloud or not provider.explicit_only):
                found |= {(name, each): provider for each in provider.regions(access, region)}
            elif cloud:
                raise NotSupportedError(f"{display_name(name)} does not list accelerators. Drop --infra.")
        except SkyhopError as error:
            if cloud:
                raise
            found[name, None] = error
    return found


async def _ask(
    listers: dict[Place, ListsAccelerators | SkyhopError], access: Access
) -> dict[Place, RegionInventory | SkyhopError]:
    answers: dict[Place, RegionInventory | SkyhopError] = {
        place: SkyhopError(f"It is slow to answer. To wait for it, add --infra {format_infra(*place)}")
        if isinstance(lister, ListsAccelerators)
        else lister
        for place, lister in listers.items()
    }

    async def ask(place: Place, lister: ListsAccelerators) -> None:
        try:
            answers[place] = await lister.accelerators(access, place[1])
        except SkyhopError as error:
            answers[place] = error
        else:
            if limit.when() is None:
                limit.reschedule(asyncio.get_running_loop().time() + STRAGGLER_S)

    try:
        async with asyncio.timeout(None) as limit, asyncio.TaskGroup() as group:
            for place, lister in listers.items():
                if isinstance(lister, ListsAccelerators):
                    group.create_task(ask(place, lister))
    except TimeoutError:
        pass
    return answers
