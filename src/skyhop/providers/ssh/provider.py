"""The `ssh` provider. A region is a pool of hosts, and a node a process or a container on one of them."""

from __future__ import annotations

from collections.abc import AsyncIterator, Collection, Sequence
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from skyhop.common.tasks import gather_all
from skyhop.node.channel import Channel, Stream
from skyhop.placement.offers import Offer
from skyhop.placement.plan import Access, ClusterPlan, role
from skyhop.providers.base import Host, NodeState, Owned, Prepared
from skyhop.providers.remote import containers
from skyhop.providers.remote.node_host import NodeHost
from skyhop.providers.remote.worker_keepalive import WorkerKeepalives
from skyhop.providers.ssh.layout import PlacedNode, image_of, nodes_of, request_of
from skyhop.providers.ssh.pool_admin import PoolAdmin
from skyhop.providers.ssh.records import SshResolvedConfig
from skyhop.spec.errors import ProviderError, Unreachable
from skyhop.spec.exhaustion import raise_if_exhausted
from skyhop.spec.ports import expand_ports, host_and_port
from skyhop.spec.types import ResourceSpec


class SSHProvider(PoolAdmin):
    explicit_only = False
    honours = frozenset({"image_id", "ports", "registry_login"})

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._installation = host.installation
        self._keepalives = WorkerKeepalives()

    async def offers(self, access: Access, region: str | None) -> Sequence[Offer]:
        shapes = dict.fromkeys(
            (hardware.cpus, hardware.memory_mb / 1024, name, len(ids))
            for hardware in (host.hardware for host in self._hosts(region))
            for name, ids in hardware.gpus.items() or [(None, ())]
        )
        return [Offer(self.name, region, None, *shape) for shape in shapes]

    async def prepare(self, plan: ClusterPlan) -> Prepared:
        warnings = []
        if image := image_of(plan):
            # Whatever is wrong with these is said before anything is made.
            containers.full_name(image, plan.registry_login, "docker")
            containers.run_options(plan.access)
        elif plan.choice.resources.image_id:
            warnings = ["resources.image_id names no container image, so the task runs on the host itself."]
        if not plan.pinned:
            hosts = self._hosts(plan.choice.offer.region)
            found = await self._allocator.find_room(plan, hosts, request_of(plan))
            devices = tuple(claim.devices for _, claim in found)
            resolved = SshResolvedConfig(tuple(host for host, _ in found), devices)
            plan = replace(plan, pinned=msgspec.json.decode(msgspec.json.encode(resolved)))
        return Prepared(plan, warnings)

    def render(self, plan: ClusterPlan) -> Sequence[dict[str, Any]]:
        return [node.render() for node in nodes_of(plan)]

    def home(self, plan: ClusterPlan, rank: int) -> str:
        return nodes_of(plan)[rank].home

    def is_contained(self, resources: ResourceSpec) -> bool:
        return containers.named_image(resources, resources.region) is not None

    async def ensure(self, plan: ClusterPlan, ranks: Collection[int]) -> None:
        await self._start(plan, ranks, again=False)

    async def start(self, plan: ClusterPlan, ranks: Collection[int]) -> None:
        await self._start(plan, ranks, again=True)

    async def stop(self, plan: ClusterPlan) -> None:
        await gather_all(self._node_host(plan, node).stop(node.name) for node in nodes_of(plan))

    async def observe(self, plan: ClusterPlan, *, fresh: bool = False) -> dict[int, NodeState]:
        async def state(node: PlacedNode) -> NodeState | None:
            node_host = self._node_host(plan, node)
            try:
                hosted = (await node_host.list_nodes(fresh=fresh)).get(node.name)
            except ProviderError as error:
                raise_if_exhausted(error)
                if node.name in node_host.unconfirmed:
                    raise  # shown now as silent, it would count as gone if it turns out not to be made yet
                uid = node_host.known.uids.get(node.name)
                return node.unreachable_state(uid, error) if uid else None
            if not (hosted and hosted.is_live):
                hosted = node_host.waiting.get(node.name, hosted)
            return node.state(hosted) if hosted else None

        nodes = nodes_of(plan)
        states = await gather_all(map(state, nodes))
        self._keepalives.sync([(node.name, node.root) for node in nodes], states, partial(self.exec, plan))
        return {rank: found for rank, found in enumerate(states) if found}

    async def list(self, plan: ClusterPlan) -> Collection[Owned]:
        async def owned(node_host: NodeHost) -> set[Owned]:
            try:
                names = [*await node_host.list_nodes(fresh=True)]
            except ProviderError as error:
                raise_if_exhausted(error)
                names = [*node_host.known.uids]
            return {Owned(n.cluster_id, n.generation) for n in names if n.installation == self._installation}

        return set().union(*await gather_all(map(owned, self._all_node_hosts(plan))))

    async def delete(self, plan: ClusterPlan, owned: Owned, ranks: Collection[int] | None = None) -> bool:
        if owned == Owned(plan.cluster_id, plan.generation):
            self._allocator.release_reservation(plan)
            nodes = [node for node in nodes_of(plan) if ranks is None or node.name.rank in ranks]
            node_hosts = [self._node_host(plan, node) for node in nodes]
        else:
            node_hosts = [*self._all_node_hosts(plan)]
        prefix = (self._installation, owned.cluster_id, owned.generation)
        await gather_all(node_host.remove(prefix, ranks) for node_host in node_hosts)
        return True

    async def exec(self, plan: ClusterPlan, rank: int, argv: Sequence[str], *, tty: bool = False) -> Channel:
        node, node_host = await self._running_node(plan, rank)
        return await node_host.remote.exec([*node.command(tty=tty), *argv], tty=tty)

    async def forward(self, plan: ClusterPlan, rank: int, port: int) -> Stream:
        _, node_host = await self._running_node(plan, rank)
        return await node_host.remote.forward(port, "localhost")

    async def open_ports(self, plan: ClusterPlan) -> None:
        """A node's ports are its host's own."""

    async def endpoints(self, plan: ClusterPlan) -> dict[int, str]:
        head = nodes_of(plan)[0]
        # The address that the user reaches it by, which behind NAT is not its own.
        address = self._node_host(plan, head).remote.direct_address or head.host.hardware.address
        return {port: host_and_port(address, port) for port in expand_ports(plan.choice.resources.ports)}

    def last_report(self, plan: ClusterPlan, rank: int) -> AsyncIterator[bytes]:
        node = nodes_of(plan)[rank]
        return self._node_host(plan, node).report(node.name)

    async def close(self) -> None:
        await self._keepalives.close()
        await self._allocator.close()

    def _node_host(self, plan: ClusterPlan, node: PlacedNode) -> NodeHost:
        return self._allocator.node_host(node.host, plan.access)

    def _all_node_hosts(self, plan: ClusterPlan) -> Collection[NodeHost]:
        """The pool's hosts, and the plan's own. Those of a pool that is down were cleared with it."""
        pool = self._store.all().get(plan.choice.offer.region or "", ())
        hosts = (*pool, *SshResolvedConfig.of(plan).hosts) if pool else ()
        return {self._allocator.node_host(host, plan.access) for host in hosts}

    async def _start(self, plan: ClusterPlan, ranks: Collection[int], *, again: bool) -> None:
        nodes = [node for node in nodes_of(plan) if node.name.rank in ranks]
        try:
            await gather_all(self._node_host(plan, node).start(node.spec(), again=again) for node in nodes)
        finally:
            self._allocator.release_reservation(plan)

    async def _running_node(self, plan: ClusterPlan, rank: int) -> tuple[PlacedNode, NodeHost]:
        node = PlacedNode(plan, SshResolvedConfig.of(plan), rank)
        node_host = self._node_host(plan, node)
        hosted = (await node_host.list_nodes()).get(node.name)
        if hosted is None or hosted.state != "running":
            raise Unreachable(f"Node {role(rank)} is not running on {node.host.login.name}.")
        return node, node_host
