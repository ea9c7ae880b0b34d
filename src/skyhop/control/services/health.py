"""Each replica's status, from its cluster, its job and the balancer's probes. Pure."""

from __future__ import annotations

from msgspec.structs import replace

from skyhop.control.clusters.phase import ClusterPhase, phase
from skyhop.control.replicaset import decide as replicaset
from skyhop.control.services import ports
from skyhop.control.services.step import ObservedReplica, ServiceStep, drain
from skyhop.placement.rank import place
from skyhop.store.services import Replica
from skyhop.wire.reasons import NO_REASON, Reason, ReasonCode
from skyhop.wire.services import ReplicaStatus as Status
from skyhop.wire.statuses import JobStatus

_FAILURES_KEPT = 5


def check_replicas(step: ServiceStep) -> None:
    """Updates each replica's status, and drains those that have failed or been lost."""
    service = step.service
    for before in service.replicas:
        observed = step.observed.replicas[before.number]
        ending = _ending(step, before, observed)
        replica = before.with_status(*ending) if ending else _with_progress(step, before, observed)
        if replica.status != before.status:
            step.events.append(f"Replica {replica.number} is {replica.status}. {Reason.of(replica)}".strip())
        if ending:
            _record_ending(step, replica)
        elif replica != before:
            service.replicas = tuple(replica if each is before else each for each in service.replicas)
        if replica.ready_at != before.ready_at:
            service.set_version(replace(service.at(replica.version), was_ready=True))
            if replica.version == service.version:
                service.has_given_up = False
                service.set_reason(NO_REASON)


def _ending(step: ServiceStep, replica: Replica, observed: ObservedReplica) -> tuple[Status, Reason] | None:
    """The replica's last status and its reason, if it has ended."""
    job = observed.job
    if ending := replicaset.ending(step, observed, step.service.at(replica.version).lost_after_s):
        if observed.machine and job.cause == "setup" and job.exit_code == ports.EXIT_PORT_TAKEN:
            return Status.FAILED, ports.in_use(f"Port {replica.port} is in use on its machine.")
        return ending
    if holder := _port_holder(step, replica, observed):
        return Status.FAILED, ports.in_use(f"Port {replica.port} on its machine belongs to {holder}.")
    # With the back end out of reach, it may be only the way to the replica that is broken.
    if not step.observed.probe(replica).is_overdue or _is_unknown(observed):
        return None
    probe, problem = step.service.at(replica.version).settings.readiness_probe, _probe_problem(step, replica)
    if replica.ready_at is None:
        waited = f"It was not ready after {probe.initial_delay_seconds:g} s (initial_delay_seconds)."
        return Status.FAILED_INITIAL_DELAY, problem.reword(before=waited)
    waited = f"It failed its probes for {probe.consecutive_failure_threshold_timeout:g} s."
    return Status.FAILED_PROBING, problem.reword(before=waited)


def _port_holder(step: ServiceStep, replica: Replica, observed: ObservedReplica) -> str | None:
    """Another replica that has this one's port on its machine, and so would answer its probes."""
    if replica.address is not None or not observed.machine:
        return None
    key = (observed.machine, replica.port)
    others = (*step.service.replicas, *step.service.leaving)
    own = (f"replica {each.number}" for each in others if (each.machine, each.port) == key)
    return next(own, None) or step.observed.taken_ports.get(key)


def _probe_problem(step: ServiceStep, replica: Replica) -> Reason:
    problem = Reason(ReasonCode.PROBE_FAILED, step.observed.probe(replica).problem)
    has_ended = step.observed.replicas[replica.number].job.status == JobStatus.SUCCEEDED
    return problem.reword(after="Its `run` has ended.") if problem and has_ended else problem


def _is_unknown(observed: ObservedReplica) -> bool:
    return phase(observed.cluster) is ClusterPhase.UNKNOWN


def _with_progress(step: ServiceStep, replica: Replica, observed: ObservedReplica) -> Replica:
    """A replica that has not ended, as it now stands."""
    cluster, is_ready = observed.cluster, step.observed.probe(replica).is_ready
    if cluster.plan:
        replica = replace(replica, place=place(cluster.plan.choice.offer))
    if replica.address is None:
        if observed.job.status in (JobStatus.RUNNING, JobStatus.SUCCEEDED):
            replica = replace(replica, address=cluster.node_ips.get(0, ""), machine=observed.machine)
            return replica.with_status(Status.STARTING)
        status = Status.PROVISIONING if phase(cluster).is_launching else Status.STARTING
        return replica.with_status(status if cluster.plan else Status.PENDING, Reason.of(cluster))
    if is_ready is None:  # not probed yet
        return replica
    if is_ready:
        return replace(replica, ready_at=replica.ready_at or step.now).with_status(Status.READY)
    if _is_unknown(observed):
        return replica.with_status(Status.UNKNOWN, Reason.of(cluster))
    status = Status.STARTING if replica.ready_at is None else Status.NOT_READY
    return replica.with_status(status, _probe_problem(step, replica) or NO_REASON)


def _record_ending(step: ServiceStep, replica: Replica) -> None:
    """Drains a replica that has ended, keeps it for its log, and backs off before its replacement."""
    service, now, reason = step.service, step.now, Reason.of(replica)
    service.failed = (*service.failed, replace(replica, left_at=now))[-_FAILURES_KEPT:]
    drain(service, replica, reason, now)
    if replica.version != service.version:
        return
    if replica.status != Status.PREEMPTED:
        replicaset.count_failure(
            service, replica, reason.reword(before=f"Replica {replica.number} failed."), now
        )
    elif replica.is_spot:  # which must not hold up the on-demand replicas that stand in
        service.spot_retry_at = replicaset.count_loss(service, replica, service.spot_retry_at, now)
    else:
        service.retry_at = replicaset.count_loss(service, replica, service.retry_at, now)
