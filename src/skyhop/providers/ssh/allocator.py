"""The hosts that are in use, and the search for room on them."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from skyhop.placement.offers import Choice
from skyhop.placement.plan import Access, ClusterPlan
from skyhop.providers.base import Host
from skyhop.providers.remote.connections import SshConnections
from skyhop.providers.remote.node_host import NodeHost
from skyhop.providers.remote.nodes import ResourceClaim
from skyhop.providers.ssh.records import PoolHost
from skyhop.spec.errors import InvalidRequest, NoCapacity, ProviderError
from skyhop.spec.exhaustion import raise_if_exhausted


@dataclass(frozen=True)
class NodeRequest:
    """Of one node."""

    millicpus: int
    memory_mb: int
    accelerator: str | None
    count: int
    container: bool

    @classmethod
    def of(cls, choice: Choice, *, container: bool) -> NodeRequest:
        cpus, memory = math.ceil(round(choice.cpus * 1000, 3)), math.floor(choice.memory_gb * 1024)
        return cls(cpus, memory, choice.accelerator, choice.accelerator_count, container)


@dataclass(frozen=True)
class HostLoad:
    """What is, or may soon be, in use on a host."""

    host: PoolHost
    held: Sequence[ResourceClaim] = ()
    # By plans that have not been carried out. A dry run's never is, so these only steer.
    promised: Sequence[ResourceClaim] = ()
    stopped: Sequence[
        ResourceClaim
    ] = ()  # free, but a stopped container can only start with the same devices
    has_rival: bool = False  # a cluster that this one must keep apart from is there, or on its way

    def free_devices(self, accelerator: str | None, claims: Iterable[ResourceClaim]) -> list[str]:
        taken = _devices(claims)
        return [each for each in self.host.hardware.gpus.get(accelerator or "", ()) if each not in taken]

    def shortage(self, need: NodeRequest, claims: Sequence[ResourceClaim]) -> str | None:
        hardware = self.host.hardware
        cpus = hardware.cpus * 1000 - sum(claim.millicpus for claim in claims)
        memory = hardware.memory_mb - sum(claim.memory_mb for claim in claims)
        devices = len(self.free_devices(need.accelerator, claims))
        if need.count and need.accelerator not in hardware.gpus:
            return f"has no {need.accelerator}"
        if need.container and not hardware.engine:
            return "has neither Docker nor Podman"
        if self.has_rival:
            return "runs another replica on the same port"
        if need.count > devices:
            return f"has {devices} of {len(hardware.gpus[need.accelerator or ''])} {need.accelerator} free"
        if need.millicpus > cpus:
            return f"has {max(0, cpus) / 1000:g} of {hardware.cpus} CPUs free"
        if need.memory_mb > memory:
            return f"has {max(0, memory) / 1024:.1f} of {hardware.memory_mb / 1024:.1f} GB free"
        return None


def pack(
    loads: Sequence[HostLoad], need: NodeRequest, num_nodes: int
) -> list[tuple[PoolHost, ResourceClaim]]:
    """A host and a claim for each rank; fewer if there is no room. GPUs are packed, to leave hosts whole."""

    def order(load: HostLoad) -> tuple[int, int]:
        claims = [*load.held, *load.promised]
        contested = len(load.promised) if load.shortage(need, claims) else 0
        if need.count:
            return contested, len(load.free_devices(need.accelerator, claims))
        return contested, sum(map(len, load.host.hardware.gpus.values()))

    fitting = sorted((load for load in loads if not load.shortage(need, load.held)), key=order)
    return [(load.host, _claim(load, need)) for load in fitting[:num_nodes]]


def _claim(load: HostLoad, need: NodeRequest) -> ResourceClaim:
    promised, stopped = _devices(load.promised), _devices(load.stopped)
    free = sorted(load.free_devices(need.accelerator, load.held), key=lambda d: (d in stopped, d in promised))
    return ResourceClaim(need.millicpus, need.memory_mb, tuple(free[: need.count]))


def _devices(claims: Iterable[ResourceClaim]) -> set[str]:
    return {device for claim in claims for device in claim.devices}


_PROMISE_S = 20
# Once there is room, hosts that have not answered get this long.
_STRAGGLER_S = 0.15
_NAMED_HOSTS = 8


class HostAllocator:
    def __init__(self, server: Host) -> None:
        self.connections = SshConnections(server.state_dir)
        self._server = server
        self._machines: dict[str, NodeHost] = {}
        self._promises: dict[
            str, tuple[float, dict[str, ResourceClaim]]
        ] = {}  # by cluster: expiry, claims by host

    def machine(self, host: PoolHost, access: Access, *, current: bool = False) -> NodeHost:
        """`current` says that both are up to date, and not from an old plan."""
        target = partial(host.login.target, access)
        if host.key not in self._machines:
            self._machines[host.key] = NodeHost(
                self._server, self.connections, host.hardware, target, host.key
            )
        machine = self._machines[host.key]
        if current:
            machine.hardware, machine.target = host.hardware, target
        return machine

    async def forget(self, host: PoolHost) -> None:
        if machine := self._machines.pop(host.key, None):
            await machine.close()

    async def close(self) -> None:
        await asyncio.gather(*(machine.close() for machine in self._machines.values()))
        await self.connections.close()

    def end_promise(self, plan: ClusterPlan) -> None:
        self._promises.pop(plan.cluster_id, None)

    async def find_room(
        self, plan: ClusterPlan, hosts: Sequence[PoolHost], need: NodeRequest
    ) -> list[tuple[PoolHost, ResourceClaim]]:
        self.end_promise(plan)
        misfits = {host.login.name: HostLoad(host).shortage(need, ()) for host in hosts}
        able = [host for host in hosts if not misfits[host.login.name]]
        if len(able) < plan.num_nodes:
            raise InvalidRequest(_shortfall(plan, len(able), misfits, "could ever run it"))
        errors: dict[str, str] = {}
        # What is known may be a second old, so a refusal is checked again.
        for fresh in (False, True):
            loads = await self._loads(plan, able, need, errors, fresh=fresh)
            if len(found := pack(loads, need, plan.num_nodes)) == plan.num_nodes:
                claims = {host.key: claim for host, claim in found}
                self._promises[plan.cluster_id] = (time.monotonic() + _PROMISE_S, claims)
                return found
        busy = {load.host.login.name: load.shortage(need, load.held) for load in loads}
        raise NoCapacity(_shortfall(plan, len(found), errors | busy, "can take it now"))

    async def _loads(
        self,
        plan: ClusterPlan,
        hosts: Sequence[PoolHost],
        need: NodeRequest,
        errors: dict[str, str],
        *,
        fresh: bool,
    ) -> list[HostLoad]:
        machines = {host.key: self.machine(host, plan.access, current=True) for host in hosts}
        answered = set()
        loop = asyncio.get_running_loop()

        async def ask(host: PoolHost) -> None:
            try:
                await machines[host.key].look(fresh=fresh)
            except ProviderError as error:
                raise_if_exhausted(error)
                errors[host.login.name] = f"cannot be used ({str(error).rstrip('.')})"
                return
            answered.add(host.key)
            load = self._load(plan, host, machines[host.key])
            if not load.shortage(need, load.held):
                roomy.add(host.key)
                if len(roomy) == plan.num_nodes:
                    patience.reschedule(loop.time() + _STRAGGLER_S)

        roomy: set[str] = set()
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as patience:
                await asyncio.gather(*map(ask, hosts))
        now = time.monotonic()
        self._promises = {key: promise for key, promise in self._promises.items() if promise[0] > now}
        return [self._load(plan, host, machines[host.key]) for host in hosts if host.key in answered]

    def _load(self, plan: ClusterPlan, host: PoolHost, machine: NodeHost) -> HostLoad:
        nodes = machine.last_seen
        made = {name.cluster_id for name, seen in nodes.items() if seen.is_live}
        promises = (claims for key, (_, claims) in self._promises.items() if key not in made)
        awaited = {key for key, (_, claims) in self._promises.items() if host.key in claims}
        return HostLoad(
            host,
            held=[seen.claim for seen in nodes.values() if seen.is_live],
            promised=[claims[host.key] for claims in promises if host.key in claims],
            stopped=[seen.claim for seen in nodes.values() if not seen.is_live],
            has_rival=not (made | awaited).isdisjoint(plan.apart_from),
        )


def _shortfall(plan: ClusterPlan, found: int, problems: Mapping[str, str | None], predicate: str) -> str:
    causes = [f"{name} {problem}" for name, problem in problems.items() if problem]
    more = [f"and {len(causes) - _NAMED_HOSTS} more"] * (len(causes) > _NAMED_HOSTS)
    listed = f": {'; '.join([*causes[:_NAMED_HOSTS], *more])}" if causes else ""
    if plan.num_nodes == 1:
        return f"No host {predicate}{listed}."
    return f"It needs {plan.num_nodes} hosts, and {found} {predicate}{listed}."
