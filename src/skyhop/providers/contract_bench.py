"""Drives a provider with no server, for the contract suite and a provider's own tests."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from skyhop.placement import rank as placement
from skyhop.placement.offers import Choice
from skyhop.placement.plan import Access, ClusterPlan
from skyhop.providers.base import HasZones, Host, NodeState, Owned, Phase, Provider, Rents
from skyhop.spec.types import ResourceSpec


@dataclass(frozen=True)
class Subject:
    make: Callable[[Host], Provider]
    access: Access
    resources: ResourceSpec = field(default_factory=ResourceSpec)
    cpus: float = 0.01
    memory_gb: float = 0.03
    # A command for a node: echo one TCP connection on its loopback. Gives the port to use, too.
    echo_server: Callable[[], tuple[Sequence[str], int]] | None = None
    timeout_s: float = 60  # for a node to start, to end or to go


class Result(NamedTuple):
    code: int
    stdout: bytes
    stderr: bytes


def owned_by(plan: ClusterPlan) -> Owned:
    return Owned(plan.cluster_id, plan.generation)


async def drain(read: Callable[[], Awaitable[bytes]]) -> bytes:
    parts = []
    while part := await read():
        parts.append(part)
    return b"".join(parts)


class Bench:
    """A provider with the least of a server around it."""

    def __init__(self, subject: Subject, state_dir: Path) -> None:
        self.subject = subject
        self._woken: dict[str, asyncio.Event] = {}
        self._made: list[ClusterPlan] = []
        self._host = Host(secrets.token_hex(8), state_dir, lambda cluster_id: self._wake(cluster_id).set())
        self.provider = subject.make(self._host)

    def _wake(self, cluster_id: str) -> asyncio.Event:
        return self._woken.setdefault(cluster_id, asyncio.Event())

    async def restart(self) -> None:
        await self.provider.close()
        self.provider = self.subject.make(self._host)

    async def draft(self, num_nodes: int = 1, **fields: Any) -> ClusterPlan:
        """A plan for the first offer or, in a cloud, the cheapest that fits. It is not yet prepared."""
        subject = self.subject
        access, resources = (
            fields.setdefault("access", subject.access),
            fields.pop("resources", subject.resources),
        )
        offers = await self.provider.offers(access, self.provider.regions(access, resources.region)[0])
        choice = Choice(offers[0], resources, subject.cpus, subject.memory_gb)
        if isinstance(self.provider, Rents):
            ranking = placement.rank(
                [resources], offers, ordered=False, terms={self.provider.name: self.provider.terms}
            )
            assert ranking.choices, ranking.reasons
            choice = ranking.choices[0]
        if isinstance(self.provider, HasZones) and choice.offer.zone is None:
            zones = await self.provider.zones(access, choice.offer)
            choice = replace(choice, offer=replace(choice.offer, zone=resources.zone or zones[0]))
        usual: dict[str, Any] = {
            "installation": self._host.installation,
            "cluster_id": secrets.token_hex(8),
            "generation": 1,
            "name": "Contract_Test.1",
            "user": "zoë o'brien",
            "choice": choice,
        }
        return ClusterPlan(num_nodes=num_nodes, **usual | fields)

    async def prepare(self, draft: ClusterPlan) -> ClusterPlan:
        """As it comes back from the store. Whatever is made for it is removed with the bench."""
        prepared = await self.provider.prepare(draft)
        plan = msgspec.json.decode(msgspec.json.encode(prepared.plan), type=ClusterPlan)
        self._made.append(plan)
        return plan

    async def plan(self, num_nodes: int = 1, **fields: Any) -> ClusterPlan:
        return await self.prepare(await self.draft(num_nodes, **fields))

    async def woken(self, plan: ClusterPlan) -> None:
        """Waits for the next call of `Host.wake` for this cluster."""
        self._wake(plan.cluster_id).clear()
        await asyncio.wait_for(self._wake(plan.cluster_id).wait(), self.subject.timeout_s)

    async def until(
        self,
        plan: ClusterPlan,
        test: Callable[[dict[int, NodeState]], object],
        timeout_s: float | None = None,
    ) -> dict[int, NodeState]:
        """Looks again only when woken, so a change that the provider does not report fails the test."""
        wake, timeout_s = self._wake(plan.cluster_id), timeout_s or self.subject.timeout_s
        while True:
            wake.clear()
            if test(nodes := await self.provider.observe(plan)):
                return nodes
            try:
                await asyncio.wait_for(wake.wait(), timeout_s)
            except TimeoutError:
                raise AssertionError(f"not woken for {timeout_s} s; last seen: {nodes}") from None

    async def running(self, plan: ClusterPlan, ranks: Sequence[int] | None = None) -> dict[int, NodeState]:
        wanted = range(plan.num_nodes) if ranks is None else ranks

        def all_run(nodes: dict[int, NodeState]) -> bool:
            assert not any(node.failure for node in nodes.values()), nodes
            return all(rank in nodes and nodes[rank].phase is Phase.RUNNING for rank in wanted)

        await self.provider.ensure(plan, wanted)
        return await self.until(plan, all_run)

    async def remove(
        self, plan: ClusterPlan, owned: Owned | None = None, ranks: Sequence[int] | None = None
    ) -> None:
        async with asyncio.timeout(self.subject.timeout_s):
            pause_s = 0.02
            while not await self.provider.delete(plan, owned or owned_by(plan), ranks):
                await asyncio.sleep(pause_s := min(3, pause_s * 1.3))

    async def run(self, plan: ClusterPlan, *argv: str, rank: int = 0, stdin: bytes = b"") -> Result:
        channel = await self.provider.exec(plan, rank, argv)

        async def feed() -> None:
            if stdin:
                await channel.write(stdin)
            await channel.write_eof()

        try:
            _, stdout, stderr = await asyncio.gather(feed(), drain(channel.read), drain(channel.read_stderr))
            return Result(await channel.wait(), stdout, stderr)
        finally:
            await channel.close()

    async def retire(self, plan: ClusterPlan, root: str, rank: int = 0) -> None:
        """Has the supervisor end itself, as on autostop."""
        script = (
            'until [ -e "$1/ready" ]; do sleep 0.05; done; echo 0 none down >"$1/autostop"; echo >"$1/wake"'
        )
        channel = await self.provider.exec(plan, rank, ["sh", "-c", script, "sh", root])
        try:
            await self.until(plan, lambda nodes: nodes[rank].phase is Phase.EXITED)
        finally:
            await channel.close()

    async def close(self, *, remove: bool = True) -> None:
        try:
            await asyncio.gather(*(self.remove(plan) for plan in self._made if remove))
        finally:
            await self.provider.close()


@asynccontextmanager
async def open_bench(subject: Subject, state_dir: Path) -> AsyncIterator[Bench]:
    bench = Bench(subject, state_dir)
    try:
        yield bench
    finally:
        await bench.close()
