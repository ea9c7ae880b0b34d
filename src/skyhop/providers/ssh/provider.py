"""The `ssh` provider."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Collection, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from skyhop.node.channel import Channel, Stream
from skyhop.placement.offers import Offer
from skyhop.placement.plan import Access, ClusterPlan, role
from skyhop.providers.base import Host, NodeState, Owned, Phase, Prepared
from skyhop.providers.remote import containers
from skyhop.providers.remote.node_host import NodeHost
from skyhop.providers.remote.worker_keepalive import WorkerKeepalives
from skyhop.providers.ssh import pool_admin
from skyhop.providers.ssh.allocator import HostAllocator
from skyhop.providers.ssh.layout import PlacedNode, image_of, need_of, nodes_of
from skyhop.providers.ssh.records import PoolHost, PoolStore, SshResolvedConfig
from skyhop.spec.config import get_nested
from skyhop.spec.diagnostics import did_you_mean
from skyhop.spec.errors import InvalidRequest, ProviderError, SkyhopError, Unreachable
from skyhop.spec.exhaustion import raise_if_exhausted
from skyhop.spec.ports import expand_ports
from skyhop.spec.types import ResourceSpec
from skyhop.wire.backends import CheckResult, Finding
from skyhop.wire.gpus import RegionInventory
from skyhop.wire.hosts import HostResult

T = TypeVar("T")

_HOW = "List its hosts in ~/.sky/ssh_node_pools.yaml, and run `skyhop ssh up`."


class SSHProvider:
    name = "ssh"
    explicit_only = False
    honours = frozenset({"image_id", "ports", "registry_login", "apart_from"})

    def __init__(self, host: Host) -> None:
        self._installation = host.installation
        self._store = PoolStore(host.state_dir)
        self._fleet = HostAllocator(host)
        self._tethers = WorkerKeepalives()

    async def add_pools(
        self, access: Access, file: str, folder: str, pool: str | None
    ) -> Sequence[HostResult]:
        return await pool_admin.bring_up(self._fleet, self._store, access, file, folder, pool)

    def pools_in_use(self, pool: str | None) -> Sequence[str]:
        if pool:
            self._hosts(pool)
        return [pool] if pool else [*self._store.all()]

    async def remove_pool(self, access: Access, pool: str) -> Sequence[HostResult]:
        return await pool_admin.take_down(self._fleet, self._store, access, pool)

    async def check(self, access: Access) -> CheckResult:
        try:
            pools = {pool: self._hosts(pool) for pool in self.regions(access, None)}
        except SkyhopError as error:
            return CheckResult(self.name, "disabled", findings=(Finding(str(error), ""),))
        if not pools:
            finding = Finding("No pool is up.", _HOW)
            if self._store.all():
                finding = Finding("No pool that is up is in ssh.allowed_node_pools.", "Add one there.")
            return CheckResult(self.name, "disabled", findings=(finding,))
        self._fleet.connections.forget_refusals()
        found = await _all(pool_admin.check_pool(self._fleet, access, *each) for each in pools.items())
        findings = tuple(finding for each in found for finding in each)
        usable = tuple(pool for pool in pools if not any(f.blocking and f.region == pool for f in findings))
        return CheckResult(self.name, "enabled" if usable else "disabled", usable, findings)

    def regions(self, access: Access, named: str | None) -> Sequence[str]:
        key = ("ssh", "allowed_node_pools")
        allowed = get_nested(access.overrides, key, get_nested(access.config, key, None))
        if named is None:
            pools = self._store.all()
            return [*pools] if allowed is None else [pool for pool in allowed if pool in pools]
        self._hosts(named)
        if allowed is not None and named not in allowed:
            raise InvalidRequest(f"The pool {named} is not in the config's ssh.allowed_node_pools.")
        return [named]

    async def offers(self, access: Access, region: str | None) -> Sequence[Offer]:
        shapes = dict.fromkeys(
            (hardware.cpus, hardware.memory_mb / 1024, name, len(ids))
            for hardware in (host.hardware for host in self._hosts(region))
            for name, ids in hardware.gpus.items() or [(None, ())]
        )
        return [Offer(self.name, region, None, *shape) for shape in shapes]

    async def accelerators(self, access: Access, region: str | None) -> RegionInventory:
        hosts = self._hosts(region)
        counted = await _all(pool_admin.count_gpus(self._fleet, access, host) for host in hosts)
        nodes = tuple(node for each, _ in counted for node in each)
        return RegionInventory(self.name, region, nodes, tuple(note for _, note in counted if note))

    async def prepare(self, plan: ClusterPlan) -> Prepared:
        warnings = []
        if plan.choice.resources.image_id and not image_of(plan):
            warnings.append(
                "resources.image_id names no container image, so the task runs on the host itself."
            )
        if image := image_of(plan):
            # Whatever is wrong with these is said before anything is made.
            containers.full_name(image, plan.registry_login, "docker")
            containers.run_options(plan.access)
        if not plan.pinned:
            found = await self._fleet.find_room(plan, self._hosts(plan.choice.offer.region), need_of(plan))
            pins = SshResolvedConfig(
                tuple(host for host, _ in found), tuple(claim.devices for _, claim in found)
            )
            plan = replace(plan, pinned=msgspec.json.decode(msgspec.json.encode(pins)))
        return Prepared(plan, warnings)

    def render(self, plan: ClusterPlan) -> Sequence[dict[str, Any]]:
        return [node.rendered() for node in nodes_of(plan)]

    def home(self, plan: ClusterPlan, rank: int) -> str:
        return nodes_of(plan)[rank].home

    def is_contained(self, resources: ResourceSpec) -> bool:
        return containers.named_image(resources, resources.region) is not None

    async def ensure(self, plan: ClusterPlan, ranks: Collection[int]) -> None:
        await self._start(plan, ranks, again=False)

    async def start(self, plan: ClusterPlan, ranks: Collection[int]) -> None:
        await self._start(plan, ranks, again=True)

    async def stop(self, plan: ClusterPlan) -> None:
        await _all(self._machine(plan, node).stop(node.name) for node in nodes_of(plan))

    async def observe(self, plan: ClusterPlan, *, fresh: bool = False) -> dict[int, NodeState]:
        async def state(node: PlacedNode) -> NodeState | None:
            machine = self._machine(plan, node)
            try:
                seen = (await machine.look(fresh=fresh)).get(node.name)
            except ProviderError as error:
                raise_if_exhausted(error)
                if node.name in machine.unconfirmed:
                    raise  # shown now as silent, it would count as gone if it turns out not to be made yet
                uid = machine.ledger.uids.get(node.name)
                return node.silent(uid, str(error)) if uid else None
            if not (seen and seen.is_live):
                seen = machine.waiting.get(node.name, seen)
            return node.state(seen) if seen else None

        nodes = nodes_of(plan)
        states = await _all(map(state, nodes))
        has_head = states[0] is not None and states[0].phase is not Phase.EXITED
        for node, found in zip(nodes[1:], states[1:], strict=True):
            if has_head and found and found.phase is Phase.RUNNING:
                self._tethers.hold(node.name, node.root, partial(self.exec, plan, node.name.rank))
            else:
                self._tethers.release(node.name)
        return {rank: found for rank, found in enumerate(states) if found}

    async def list(self, plan: ClusterPlan) -> Collection[Owned]:
        async def owned(machine: NodeHost) -> set[Owned]:
            try:
                names = [*await machine.look(fresh=True)]
            except ProviderError as error:
                raise_if_exhausted(error)
                names = [*machine.ledger.uids]
            return {Owned(n.cluster_id, n.generation) for n in names if n.installation == self._installation}

        return set().union(*await _all(map(owned, self._everywhere(plan))))

    async def delete(self, plan: ClusterPlan, owned: Owned, ranks: Collection[int] | None = None) -> bool:
        if owned == Owned(plan.cluster_id, plan.generation):
            self._fleet.end_promise(plan)
            nodes = [node for node in nodes_of(plan) if ranks is None or node.name.rank in ranks]
            machines = [self._machine(plan, node) for node in nodes]
        else:
            machines = [*self._everywhere(plan)]
        prefix = (self._installation, owned.cluster_id, owned.generation)
        await _all(machine.remove(prefix, ranks) for machine in machines)
        return True

    async def exec(self, plan: ClusterPlan, rank: int, argv: Sequence[str], *, tty: bool = False) -> Channel:
        node, machine = await self._running(plan, rank)
        return await machine.remote.exec([*node.command(tty=tty), *argv], tty=tty)

    async def forward(self, plan: ClusterPlan, rank: int, port: int) -> Stream:
        _, machine = await self._running(plan, rank)
        return await machine.remote.forward(port, "localhost")

    async def open_ports(self, plan: ClusterPlan) -> None:
        """A node's ports are its host's own."""

    async def endpoints(self, plan: ClusterPlan) -> dict[int, str]:
        head = nodes_of(plan)[0]
        # The address that the user reaches it by, which behind NAT is not its own.
        address = self._machine(plan, head).remote.direct_address or head.host.hardware.address
        address = f"[{address}]" if ":" in address else address
        return {port: f"{address}:{port}" for port in expand_ports(plan.choice.resources.ports)}

    def last_report(self, plan: ClusterPlan, rank: int) -> AsyncIterator[bytes]:
        node = nodes_of(plan)[rank]
        return self._machine(plan, node).report(node.name)

    async def close(self) -> None:
        await self._tethers.close()
        await self._fleet.close()

    def _hosts(self, pool: str | None) -> Sequence[PoolHost]:
        pools = self._store.all()
        if pool is None or pool not in pools:
            raise InvalidRequest(
                f"No SSH pool named {pool} is up.{did_you_mean(pool or '', pools) or f' {_HOW}'}"
            )
        return pools[pool]

    def _machine(self, plan: ClusterPlan, node: PlacedNode) -> NodeHost:
        return self._fleet.machine(node.host, plan.access)

    def _everywhere(self, plan: ClusterPlan) -> Collection[NodeHost]:
        """The pool's hosts, and the plan's own. Those of a pool that is down were cleared with it."""
        pool = self._store.all().get(plan.choice.offer.region or "", ())
        hosts = (*pool, *SshResolvedConfig.of(plan).hosts) if pool else ()
        return {self._fleet.machine(host, plan.access) for host in hosts}

    async def _start(self, plan: ClusterPlan, ranks: Collection[int], *, again: bool) -> None:
        nodes = [node for node in nodes_of(plan) if node.name.rank in ranks]
        try:
            await _all(self._machine(plan, node).start(node.spec(), again=again) for node in nodes)
        finally:
            self._fleet.end_promise(plan)

    async def _running(self, plan: ClusterPlan, rank: int) -> tuple[PlacedNode, NodeHost]:
        node = PlacedNode(plan, SshResolvedConfig.of(plan), rank)
        machine = self._machine(plan, node)
        seen = (await machine.look()).get(node.name)
        if seen is None or seen.state != "running":
            raise Unreachable(f"Node {role(rank)} is not running on {node.host.login.name}.")
        return node, machine


async def _all(work: Iterable[Awaitable[T]]) -> list[T]:
    """All run to their end, so that one bad host holds up no other."""
    results = []
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results
