"""What one pass over a service sees, and what it concludes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from skyhop.balancer.messages import BalancerReport, ReplicaProbeResult
from skyhop.control.runtime.result import Result
from skyhop.store.records import Cluster, Job
from skyhop.store.services import Replica, Service
from skyhop.wire.services import ReplicaStatus


@dataclass(frozen=True)
class ObservedReplica:
    cluster: Cluster
    job: Job
    machine: str | None = None  # as in `Replica`


@dataclass(frozen=True)
class ObservedService:
    now: float
    seen: Mapping[int, ObservedReplica]  # by replica number
    report: BalancerReport | None  # None while the balancer is out of touch
    since: float = 0  # when this server started
    has_no_balancer: bool = False  # no process at all, so nothing is in flight
    taken_ports: Mapping[tuple[str | None, int], str] = field(default_factory=dict)  # by other services

    def health(self, replica: Replica) -> ReplicaProbeResult:
        return (self.report and self.report.replicas.get(replica.number)) or ReplicaProbeResult()


@dataclass
class ServiceStep(Result):
    service: Service
    facts: ObservedService
    make: list[bool] = field(default_factory=list)  # for each new replica, whether it is spot
    take_down: list[Replica] = field(default_factory=list)
    events: list[str] = field(default_factory=list)


def dismiss(service: Service, replica: Replica, reason: str, now: float) -> None:
    service.replicas = tuple(each for each in service.replicas if each.number != replica.number)
    service.leaving += (
        replace(replica, status=ReplicaStatus.DRAINING, reason=reason, takes_requests=False, left_at=now),
    )
