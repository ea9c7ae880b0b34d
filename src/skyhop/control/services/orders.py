"""What a service's balancer should be doing. Pure."""

from __future__ import annotations

from collections.abc import Mapping

from skyhop.balancer.messages import Orders, ReplicaOrder, Role
from skyhop.control.services.scaling import capacity
from skyhop.control.services.step import ObservedReplica
from skyhop.providers.registry import Providers
from skyhop.store.services import Replica, Service
from skyhop.wire.services import ReplicaStatus

# Enough for a probe to clear a replica that refused one connection, or for a new worker's first probes.
_BRIEF_HOLD_S = 5


def orders_for(service: Service, seen: Mapping[int, ObservedReplica], providers: Providers) -> Orders:
    settings = service.current.settings
    targets = tuple(
        ReplicaOrder(
            replica.number,
            _role(replica),
            plan,
            replica.address,
            replica.port,
            service.at(replica.version).settings.readiness_probe,
            was_ready=replica.ready_at is not None,
            weight=capacity(settings.replica_policy, plan.choice),
        )
        for replica in (*service.replicas, *service.leaving)
        if replica.address is not None and replica.status != ReplicaStatus.SHUTTING_DOWN
        if (plan := seen[replica.number].cluster.plan)
    )
    policy, hold_s = settings.replica_policy, settings.load_balancer.hold_timeout_seconds
    if service.is_going or service.has_given_up:
        hold_s = 0
    elif not policy.min_replicas == 0 < policy.max_replicas:
        hold_s = min(hold_s, _BRIEF_HOLD_S) * any(each.was_ready and each.role != "drain" for each in targets)
    return Orders(
        providers.installation,
        str(providers.state_dir),
        targets,
        settings.load_balancing_policy,
        settings.load_balancer.auth_token,
        service.current.certificate,
        settings.load_balancer.stream_timeout_seconds,
        hold_s,
        policy.qps_window_seconds,
        f"No replica is ready. `skyhop serve status {service.name}` says why.",
    )


def _role(replica: Replica) -> Role:
    if replica.status == ReplicaStatus.DRAINING:
        return "drain"
    return "serve" if replica.takes_requests else "standby"
