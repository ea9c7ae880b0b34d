"""The hosts that are in use, and the search for room on them."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from skyhop.placement.plan import Access, ClusterPlan
from skyhop.providers.base import Host
from skyhop.providers.remote import Connections
from skyhop.providers.remote.machine import Machine
from skyhop.providers.remote.nodes import Claim
from skyhop.providers.ssh.packing import Load, Need, pack
from skyhop.providers.ssh.records import PoolHost
from skyhop.spec.errors import InvalidRequest, NoCapacity, ProviderError
from skyhop.spec.exhaustion import raise_if_exhausted

_PROMISE_S = 20
# Once there is room, hosts that have not answered get this long.
_STRAGGLER_S = 0.15
_NAMED_HOSTS = 8


class Fleet:
    def __init__(self, server: Host) -> None:
        self.connections = Connections(server.state_dir)
        self._server = server
        self._machines: dict[str, Machine] = {}
        self._promises: dict[str, tuple[float, dict[str, Claim]]] = {}  # by cluster: expiry, claims by host

    def machine(self, host: PoolHost, access: Access, *, current: bool = False) -> Machine:
        """`current` says that both are up to date, and not from an old plan."""
        target = partial(host.login.target, access)
        if host.key not in self._machines:
            self._machines[host.key] = Machine(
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
        self, plan: ClusterPlan, hosts: Sequence[PoolHost], need: Need
    ) -> list[tuple[PoolHost, Claim]]:
        self.end_promise(plan)
        misfits = {host.login.name: Load(host).shortage(need, ()) for host in hosts}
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
        self, plan: ClusterPlan, hosts: Sequence[PoolHost], need: Need, errors: dict[str, str], *, fresh: bool
    ) -> list[Load]:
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

    def _load(self, plan: ClusterPlan, host: PoolHost, machine: Machine) -> Load:
        nodes = machine.last_seen
        made = {name.cluster_id for name, seen in nodes.items() if seen.is_live}
        promises = (claims for key, (_, claims) in self._promises.items() if key not in made)
        awaited = {key for key, (_, claims) in self._promises.items() if host.key in claims}
        return Load(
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
