"""Whether a pool's worker or a service's replica has ended, and the back-off before it is replaced. Pure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from skyhop.common.backoff import Backoff
from skyhop.control.clusters import owned
from skyhop.control.clusters.phase import phase
from skyhop.control.runtime.result import Result
from skyhop.store.managed import Member, ReplicaSet
from skyhop.store.records import Cluster, Job
from skyhop.wire.reasons import Reason, ReasonCode
from skyhop.wire.statuses import JobStatus

MAX_FAILURES = 3  # of one version's members, in a row
_BACKOFF = Backoff(first_s=2, max_s=300)

_M = TypeVar("_M", bound=Member)


@dataclass(frozen=True)
class ObservedMember:
    cluster: Cluster
    job: Job  # a worker's `setup`, or a replica's `setup` and `run`


class Ending(NamedTuple):
    # unprovisioned: it got no nodes. failed: its own scripts did. lost: its nodes went away.
    kind: Literal["unprovisioned", "failed", "lost"]
    reason: Reason


def ending(step: Result, observed: ObservedMember, lost_after_s: float) -> Ending | None:
    """How the member has ended, if it has. An unreachable one gets a pass when it would count as lost."""
    cluster, job = observed.cluster, observed.job
    status = job.verdict or job.status
    has_failed = status.is_terminal() and status != JobStatus.SUCCEEDED
    if cluster.unschedulable or (has_failed and job.cause == "undelivered" and not cluster.was_up):
        return Ending(
            "unprovisioned", Reason.from_error(cluster.failure.error()) if cluster.failure else Reason.of(job)
        )
    if has_failed and job.cause not in ("lost", "cancelled"):
        return Ending("failed", Reason.of(job))
    if has_failed or phase(cluster).is_lost:
        reason = Reason.of(job if has_failed else cluster).without_hint()
        return Ending("lost", reason or Reason(ReasonCode.TAKEN_DOWN, "Its cluster was taken down."))
    lost_at = owned.lost_at(cluster, lost_after_s)
    if step.now >= lost_at:
        return Ending("lost", owned.unreachable_reason(cluster, lost_after_s))
    step.requeue_at(lost_at)
    return None


def still_leaving(members: Sequence[_M], observed: Mapping[int, ObservedMember]) -> tuple[_M, ...]:
    """Those whose clusters are not gone yet."""
    return tuple(
        each for each in members if each.number in observed and observed[each.number].cluster.ended_at is None
    )


def count_failure(row: ReplicaSet, member: Member, reason: Reason, now: float) -> None:
    """Backs off after a member's failure. Members that were made before the last pause ended count once."""
    if member.attempt.made_at >= row.retry_at:
        row.failures += 1
    row.retry_at = max(row.retry_at, now + _pause_s(row.failures, member.attempt.cluster_id))
    row.set_reason(reason)


def count_loss(row: ReplicaSet, member: Member, retry_at: float, now: float) -> float:
    """As `count_failure`, but a first loss has no pause. Returns the new `retry_at`, to be stored."""
    if member.attempt.made_at >= retry_at:
        row.losses += 1
    return max(retry_at, now + _pause_s(row.losses - 1, member.attempt.cluster_id))


def count_refusal(row: ReplicaSet, reason: Reason, now: float) -> None:
    """A member could not even be stored, as when its volume is gone. That reaches the limit at once."""
    row.failures = max(MAX_FAILURES, row.failures + 1)
    row.retry_at = now + _pause_s(row.failures + 1, now)
    row.set_reason(reason)


def _pause_s(setbacks: int, key: object) -> float:
    return _BACKOFF.delay_s(setbacks, key) if setbacks > 0 else 0
