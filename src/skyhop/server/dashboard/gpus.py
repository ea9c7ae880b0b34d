"""The accelerators of every node, and who holds them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from skyhop.control.principal import Principal
from skyhop.control.reports.accelerators import owned_accelerators
from skyhop.server.calls import access_of, context, reply
from skyhop.server.guard import allow, who
from skyhop.spec.config import client_layers, merge
from skyhop.spec.errors import NoCloudAccessError
from skyhop.spec.infra import format_infra
from skyhop.store import rows
from skyhop.store.records import Cluster
from skyhop.wire.gpus import Inventory, NodeInventory, PlaceRecord
from skyhop.wire.requests import Caller
from skyhop.wire.statuses import ClusterStatus

router = APIRouter()


class Holder(Struct):
    """The names are None where the caller may not see the cluster."""

    count: int
    user_name: str | None = None
    cluster_name: str | None = None
    owner: str | None = None  # what drives the cluster, such as `job/12`


class GpuNode(Struct):
    infra: str
    name: str
    accelerator: str
    total: int
    free: int | None
    takes_work: bool
    holders: list[Holder]


class GpusPage(Struct):
    nodes: list[GpuNode]
    places: list[PlaceRecord]


@router.get("/gpus")
@allow("viewer", reply=GpusPage)
async def page(request: Request) -> Response:
    ctx, me = context(request), who(request)
    try:
        inventory = await owned_accelerators(
            ctx.deps.providers, access_of(request, _caller(request)), None, None
        )
    except NoCloudAccessError:
        inventory = Inventory([], [])
    clusters = await ctx.deps.db.run(rows.find_clusters)
    places = [PlaceRecord(each.name, each.status, each.notes, []) for each in inventory.places]
    return reply(GpusPage(nodes(inventory, clusters, me), places))


def nodes(inventory: Inventory, clusters: Sequence[Cluster], me: Principal) -> list[GpuNode]:
    """The machines that back ends list, and then the rented ones that the caller may see."""
    found: list[GpuNode] = []
    by_name: dict[tuple[str, str | None], list[GpuNode]] = {}
    for kind in inventory.accelerators:
        for machine in kind.nodes:
            found.append(node := _listed(kind.infra, kind.name, machine))
            for name in {machine.name, machine.address}:
                by_name.setdefault((kind.infra, name), []).append(node)
    listed = {node.infra for node in found}
    for cluster in clusters:
        for own, machine_name in _own_nodes(cluster, me):
            if alike := by_name.get((own.infra, machine_name)):
                # A machine may have several kinds.
                shared = next((each for each in alike if each.accelerator == own.accelerator), alike[0])
                shared.holders += own.holders
            elif own.infra not in listed and own.holders[0].cluster_name:
                found.append(own)
    return found


def _listed(infra: str, accelerator: str, machine: NodeInventory) -> GpuNode:
    takes_work = machine.ready and not machine.cordoned
    return GpuNode(infra, machine.name, accelerator, machine.total, machine.free, takes_work, [])


def _own_nodes(cluster: Cluster, me: Principal) -> Iterator[tuple[GpuNode, str]]:
    """Each as if it were a whole machine, as a rented one is, with the name or address of its host."""
    plan = cluster.plan
    if plan is None or not plan.choice.accelerator or cluster.status == ClusterStatus.STOPPED:
        return
    count, offer = plan.choice.accelerator_count, plan.choice.offer
    infra = format_infra(offer.provider, offer.region)
    is_seen = me.sees(cluster.user, cluster.spec.access.workspace)
    holder = Holder(count, cluster.user, cluster.name, cluster.owner) if is_seen else Holder(count)
    for rank in range(plan.num_nodes):
        if host := cluster.node_machines.get(rank) or cluster.node_ips.get(rank):
            yield (
                GpuNode(infra, plan.node_name(rank), plan.choice.accelerator, count, 0, True, [holder]),
                host,
            )


def _caller(request: Request) -> Caller:
    """A browser brings no config. A server of one's own stands in for the command that started it."""
    if who(request).remote:
        return Caller()
    layers = client_layers(os.environ, context(request).home.path)
    return Caller(env=dict(os.environ), config=merge(*(each.data for each in layers if each.kind == "user")))
