"""What one pass over a service observes, and its result."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from skyhop.balancer.messages import BalancerReport, ReplicaProbeResult
from skyhop.control.replicaset.decide import ObservedMember
from skyhop.control.runtime.result import Result
from skyhop.store.services import Replica, Service
from skyhop.wire.reasons import Reason
from skyhop.wire.services import ReplicaStatus


@dataclass(frozen=True)
class ObservedReplica(ObservedMember):
    machine: str | None = None  # as in `Replica`


@dataclass(frozen=True)
class ObservedService:
    now: float
    replicas: Mapping[int, ObservedReplica]  # by number
    report: BalancerReport | None  # None while the balancer is out of touch
    since: float = 0  # when this server started
    has_no_balancer: bool = False  # no process at all, so nothing is in flight
    taken_ports: Mapping[tuple[str | None, int], str] = field(default_factory=dict)  # by other services

    def probe(self, replica: Replica) -> ReplicaProbeResult:
        probes = self.report.replicas if self.report else {}
        return probes.get(replica.number) or ReplicaProbeResult()


@dataclass
class ServiceStep(Result):
    service: Service
    observed: ObservedService
    make: list[bool] = field(default_factory=list)  # for each new replica, whether it is spot
    take_down: list[Replica] = field(default_factory=list)
    events: list[str] = field(default_factory=list)


def drain(service: Service, replica: Replica, reason: Reason, now: float) -> None:
    """Takes a replica out of the service. Its cluster stays until its requests have been answered."""
    service.replicas = tuple(each for each in service.replicas if each.number != replica.number)
    leaving = replace(replica, takes_requests=False, left_at=now)
    service.leaving += (leaving.with_status(ReplicaStatus.DRAINING, reason),)
