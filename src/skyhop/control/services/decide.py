"""One pass over a service: which replicas to make, which take requests, and which to drain. Pure."""

from __future__ import annotations

from copy import copy

from msgspec.structs import replace

from skyhop.control.clusters.phase import phase
from skyhop.control.replicaset.decide import MAX_FAILURES, still_leaving
from skyhop.control.services import scaling
from skyhop.control.services.health import check_replicas
from skyhop.control.services.step import ObservedService, ServiceStep, drain
from skyhop.store.services import Replica, Service
from skyhop.wire.reasons import Reason, ReasonCode
from skyhop.wire.services import ReplicaStatus as Status

# A version whose replicas have all been ready for this long has proved itself.
SETTLE_S = 60
# For a replica that has failed or lost its node, and for `serve down`.
_SHORT_DRAIN_S = 30
_PORT_RELEASE_S = 15
_PLACING_S = 10
_MOST_ADVANCED_FIRST = [
    Status.READY,
    Status.NOT_READY,
    Status.UNKNOWN,
    Status.STARTING,
    Status.PROVISIONING,
    Status.PENDING,
]


def decide(service: Service, observed: ObservedService) -> ServiceStep:
    service = copy(service)
    step = ServiceStep(service, observed, now=observed.now)
    service.replicas = tuple(each for each in service.replicas if each.number in observed.replicas)
    service.leaving = still_leaving(service.leaving, observed.replicas)
    if service.is_deleting:
        service.target = 0
        for replica in service.replicas:
            drain(service, replica, Reason(ReasonCode.TAKEN_DOWN, "The service is being removed."), step.now)
    else:
        check_replicas(step)
        _check_version(step)
        scaling.update_target(step)
        if observed.report:  # without it, what looks ready may not be
            _drain_spare_replicas(step)
        _assign_requests(service)
        _add_replicas(step)
    service.leaving = tuple(_remove_when_drained(step, replica) for replica in service.leaving)
    return step


def _ready_replicas(service: Service) -> list[Replica]:
    return [r for r in service.replicas if r.version == service.version and r.status == Status.READY]


def _check_version(step: ServiceStep) -> None:
    """Rolls back or gives up on a version that keeps failing, and ends the trial of one that has settled."""
    service, ready = step.service, _ready_replicas(step.service)
    has_failed = service.failures >= MAX_FAILURES
    is_on_trial = service.failures or service.losses or service.fallback is not None
    if has_failed and service.fallback is not None:
        service.set_version(replace(service.current, failure=str(Reason.of(service))))
        step.events.append(f"Version {service.version} has failed. Going back to version {service.fallback}.")
        service.version, service.fallback, service.is_blue_green = service.fallback, None, False
        service.reset_failures()
    elif has_failed and not service.current.was_ready and not service.has_given_up:
        service.has_given_up = True
        step.events.append(f"No replica has become ready in {MAX_FAILURES} tries, so no more are made.")
    elif is_on_trial and len(ready) >= max(1, scaling.total(service)):
        settled_at = max(each.ready_at or 0 for each in ready) + SETTLE_S
        step.requeue_at(settled_at)
        if step.now >= settled_at:
            service.failures, service.losses, service.fallback = 0, 0, None


def _drain_spare_replicas(step: ServiceStep) -> None:
    """Drains the replicas beyond the target, and the old version's as the new one's become ready.

    The least advanced go first, and of equals the newest.
    """
    service, now = step.service, step.now
    ranked = sorted(service.replicas, key=lambda each: (_MOST_ADVANCED_FIRST.index(each.status), each.number))
    current = [each for each in ranked if each.version == service.version]
    spare: dict[Replica, Reason] = {}
    for is_spot, count in scaling.by_kind(service).items():
        extra = [each for each in current if each.is_spot == is_spot][count:]
        spare |= dict.fromkeys(extra, Reason(ReasonCode.SCALED_DOWN, "It is no longer needed."))
    # One of the wrong kind, spot or not, stays until its successor is ready.
    ready_first = sorted(_ready_replicas(service), key=lambda each: (each in spare, each.number))
    for replica in ready_first[: scaling.total(service)]:
        spare.pop(replica, None)
    ready = len([each for each in ready_first if each not in spare])
    old = [each for each in ranked if each.version != service.version]
    places = scaling.total(service) - ready
    if service.is_blue_green and places > 0:
        places = scaling.total(service)
    kept = set([each for each in old if each.ready_at is not None][: max(0, places)])
    replaced = Reason(ReasonCode.REPLACED, f"Version {service.version} replaces it.")
    spare |= {each: replaced for each in old if each not in kept}
    for replica, reason in spare.items():
        step.events.append(f"Replica {replica.number} is leaving. {reason}")
        drain(service, replica, reason, now)


def _assign_requests(service: Service) -> None:
    """Marks who takes requests once ready, so that one which starts while the server is off gets them."""
    waits = service.is_blue_green and any(
        each.version != service.version and each.status == Status.READY for each in service.replicas
    )
    service.replicas = tuple(
        replace(each, takes_requests=not (waits and each.version == service.version))
        for each in service.replicas
    )


def _add_replicas(step: ServiceStep) -> None:
    service = step.service
    current = [each for each in service.replicas if each.version == service.version]
    # A replica that is leaving a shared machine gets time to let go of the service's port.
    holders = (
        each for each in service.leaving if each.machine and each.port == service.current.settings.ports
    )
    deadlines = [service.retry_at, *((each.left_at or 0) + _PORT_RELEASE_S for each in holders)]
    for is_spot, count in scaling.by_kind(service).items():
        kind = [each for each in current if each.is_spot == is_spot]
        if len(kind) >= count or service.has_given_up:
            continue
        due_at = max(deadlines + _spot_deadlines(step, kind) if is_spot else deadlines)
        if step.now < due_at:
            step.requeue_at(due_at)
        else:
            step.make += [True] if is_spot else [False] * (count - len(kind))


def _spot_deadlines(step: ServiceStep, spot: list[Replica]) -> list[float]:
    """Spot replicas are made one at a time, since each must know where the others are to go elsewhere."""
    clusters = ((each, step.observed.replicas[each.number].cluster) for each in spot)
    unplaced = (each for each, cluster in clusters if not cluster.plan and not cluster.retries)
    return [step.service.spot_retry_at, *(each.attempt.made_at + _PLACING_S for each in unplaced)]


def _remove_when_drained(step: ServiceStep, replica: Replica) -> Replica:
    """Takes a replica's cluster down once the balancer has confirmed that nothing is in flight on it."""
    service, observed = step.service, step.observed
    if replica.status == Status.DRAINING and replica.address is not None and not service.purged:
        limit_s = service.current.settings.load_balancer.drain_timeout_seconds
        if service.is_deleting or any(each.number == replica.number for each in service.failed):
            limit_s = min(limit_s, _SHORT_DRAIN_S)
        if not (observed.probe(replica).is_drained or observed.has_no_balancer):
            # The balancer may not have heard of it before this server started.
            deadline = max(replica.left_at or 0, observed.since) + limit_s
            if step.now < deadline:
                step.requeue_at(deadline)
                return replica
            step.events.append(f"Replica {replica.number} has not drained in {limit_s:g} s, and is removed.")
    cluster = observed.replicas[replica.number].cluster
    if not phase(cluster).is_ending or (service.purged and not cluster.purged):
        step.take_down.append(replica)
    return replace(replica, status=Status.SHUTTING_DOWN)
