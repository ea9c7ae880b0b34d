"""How each replica stands, from its cluster, its job and the balancer's probes. Pure."""

from __future__ import annotations

from msgspec.structs import replace

from skyhop.control.services.ports import ADVICE, EXIT_PORT_TAKEN
from skyhop.control.services.step import ObservedReplica, ServiceStep, dismiss
from skyhop.placement.rank import place
from skyhop.store.services import Replica
from skyhop.wire.services import ReplicaStatus as Status
from skyhop.wire.statuses import ClusterStatus, JobStatus

MAX_PAUSE_S = 300
_FAILURES_KEPT = 5


def examine(step: ServiceStep) -> None:
    service = step.service
    for before in service.replicas:
        seen = step.facts.seen[before.number]
        if ending := _ending(step, before, seen):
            _bury(step, replace(before, status=ending[0], reason=ending[1]))
            continue
        replica = _standing(step, before, seen)
        if replica == before:
            continue
        service.replicas = tuple(replica if each is before else each for each in service.replicas)
        if replica.status != before.status:
            step.events.append(f"Replica {replica.number} is {replica.status}. {replica.reason}".strip())
        if replica.ready_at != before.ready_at:
            service.versions = tuple(
                replace(each, was_ready=True) if each.number == replica.version else each
                for each in service.versions
            )
            if replica.version == service.version:
                service.has_given_up, service.reason = False, ""


def _ending(step: ServiceStep, replica: Replica, seen: ObservedReplica) -> tuple[Status, str] | None:
    cluster, job = seen.cluster, seen.job
    has_failed = (job.verdict or job.status).is_terminal() and (
        job.verdict or job.status
    ) != JobStatus.SUCCEEDED
    if cluster.unschedulable or (has_failed and job.cause == "undelivered" and not cluster.was_up):
        return Status.FAILED_PROVISION, cluster.failure.message if cluster.failure else job.reason
    if has_failed and (job.cause, job.exit_code) == ("setup", EXIT_PORT_TAKEN) and seen.machine:
        return Status.FAILED, f"Port {replica.port} is in use on its machine. {ADVICE}"
    if has_failed and job.cause not in ("lost", "cancelled"):
        return Status.FAILED, job.reason
    if (
        has_failed
        or cluster.goal != "up"
        or (cluster.status == ClusterStatus.INIT and not cluster.bringing_up)
    ):
        said = job.reason if has_failed else cluster.reason.partition(" Launch on")[0]
        return Status.PREEMPTED, said or "Its cluster was taken down."
    lost_after_s = step.service.at(replica.version).lost_after_s
    if cluster.silent_since is not None:
        step.requeue_at(cluster.silent_since + lost_after_s)
    if cluster.silent_since is not None and step.now >= cluster.silent_since + lost_after_s:
        return Status.PREEMPTED, f"It has been silent for {lost_after_s:g} s. {cluster.reason}"
    if holder := _port_holder(step, replica, seen):
        return Status.FAILED, f"Port {replica.port} on its machine belongs to {holder}. {ADVICE}"
    return _overdue(step, replica, seen)


def _port_holder(step: ServiceStep, replica: Replica, seen: ObservedReplica) -> str | None:
    """Its probes would be answered by that other replica, so it is never shown to the balancer."""
    if replica.address is not None or not seen.machine:
        return None
    key = (seen.machine, replica.port)
    others = (*step.service.replicas, *step.service.leaving)
    own = (f"replica {each.number}" for each in others if (each.machine, each.port) == key)
    return next(own, None) or step.facts.taken_ports.get(key)


def _overdue(step: ServiceStep, replica: Replica, seen: ObservedReplica) -> tuple[Status, str] | None:
    health, probe = step.facts.health(replica), step.service.at(replica.version).settings.readiness_probe
    # With the back end out of reach, it may be only the way to the replica that is broken.
    if not health.is_overdue or seen.cluster.status == ClusterStatus.UNKNOWN:
        return None
    if replica.ready_at is None:
        waited = f"It was not ready after {probe.initial_delay_seconds:g} s (initial_delay_seconds)."
        return Status.FAILED_INITIAL_DELAY, f"{waited} {_problem(step, replica, seen)}"
    waited = f"It failed its probes for {probe.consecutive_failure_threshold_timeout:g} s."
    return Status.FAILED_PROBING, f"{waited} {_problem(step, replica, seen)}"


def _problem(step: ServiceStep, replica: Replica, seen: ObservedReplica) -> str:
    problem = step.facts.health(replica).problem
    return problem + " Its `run` has ended." * bool(problem and seen.job.status == JobStatus.SUCCEEDED)


def _standing(step: ServiceStep, replica: Replica, seen: ObservedReplica) -> Replica:
    cluster, health = seen.cluster, step.facts.health(replica)
    if cluster.plan:
        replica = replace(replica, place=place(cluster.plan.choice.offer))
    if replica.address is None:
        if seen.job.status in (JobStatus.RUNNING, JobStatus.SUCCEEDED):
            address = cluster.node_ips.get(0, "")
            return replace(replica, status=Status.STARTING, reason="", address=address, machine=seen.machine)
        status = Status.STARTING if cluster.established else Status.PROVISIONING
        return replace(replica, status=status if cluster.plan else Status.PENDING, reason=cluster.reason)
    if health.is_ready is None:
        return replica
    if health.is_ready:
        return replace(replica, status=Status.READY, reason="", ready_at=replica.ready_at or step.facts.now)
    if cluster.status == ClusterStatus.UNKNOWN:
        return replace(replica, status=Status.UNKNOWN, reason=cluster.reason)
    status = Status.STARTING if replica.ready_at is None else Status.NOT_READY
    return replace(replica, status=status, reason=_problem(step, replica, seen))


def _bury(step: ServiceStep, replica: Replica) -> None:
    service, now = step.service, step.facts.now
    step.events.append(f"Replica {replica.number} is {replica.status}. {replica.reason}")
    service.failed = (*service.failed, replace(replica, left_at=now))[-_FAILURES_KEPT:]
    dismiss(service, replica, replica.reason, now)
    if replica.version != service.version:
        return
    # Replicas that end side by side count once.
    if replica.status != Status.PREEMPTED:
        service.failures += replica.attempt.made_at >= service.retry_at
        service.retry_at = max(service.retry_at, now + _pause_s(service.failures))
        service.reason = f"Replica {replica.number} failed. {replica.reason}"
        return
    retry_at = service.spot_retry_at if replica.is_spot else service.retry_at
    service.losses += replica.attempt.made_at >= retry_at
    retry_at = max(retry_at, now + _pause_s(service.losses - 1))
    if replica.is_spot:  # which must not hold up the on-demand replicas that stand in
        service.spot_retry_at = retry_at
    else:
        service.retry_at = retry_at


def _pause_s(setbacks: int) -> float:
    return min(MAX_PAUSE_S, 2.0 ** min(setbacks, 16) - 1) if setbacks > 0 else 0
