"""Which nodes the server should be connected to, and whose last report it should read."""

from __future__ import annotations

from skyhop.control.clusters.actions import ReadReport, WatchNode
from skyhop.control.clusters.step import Blocker, ClusterStep
from skyhop.providers.base import Phase
from skyhop.wire.statuses import ClusterStatus

# A connection stays this long after the last use, so that the next `exec` need not open one.
LINGER_S = 300
_REPORT_PATIENCE_S = 60
_CATCH_UP_S = 3


def keep(step: ClusterStep) -> None:
    cluster = step.cluster
    has_work = bool(step.jobs or step.requests or cluster.bringing_up or cluster.goal != "up")
    wanted = has_work or cluster.applied_serial < cluster.settings_serial
    if step.jobs and step.now - cluster.used_at > LINGER_S / 2:
        cluster.used_at = step.now
    for rank in step.ranks:
        node = step.node(rank)
        if node is None or node.phase == Phase.PENDING:
            continue
        if node.phase == Phase.EXITED:
            if cluster.established and cluster.status != ClusterStatus.STOPPED and not _is_spared(step, rank):
                step.run(ReadReport(rank, node.uid))
                step.caught_up &= has_reported(step, rank) or is_copying_for_long(step, rank)
        elif wanted or step.view(rank).retiring or _lingers(step, WatchNode(rank, node.uid, node.root)):
            outcome = step.run(WatchNode(rank, node.uid, node.root))
            if outcome and outcome.error and node.phase != Phase.TERMINATING:
                step.block(Blocker(outcome.error, outcome.failing_since))
            step.caught_up &= bool(outcome) or not step.jobs or step.view(rank).connected


def _lingers(step: ClusterStep, attend: WatchNode) -> bool:
    """A server that has just started opens none for the purpose: it may have hundreds of idle clusters."""
    if step.cluster.used_at < step.observed.since and attend not in step.observed.running:
        return False
    deadline = step.cluster.used_at + LINGER_S
    step.requeue_at(deadline)
    return step.now < deadline


def keep_existing(step: ClusterStep) -> None:
    step.actions += [action for action in step.observed.running if isinstance(action, WatchNode)]


def has_reported(step: ClusterStep, rank: int) -> bool:
    """Nothing more will be learnt from this exited node."""
    view = step.view(rank)
    outcome = step.observed.outcomes.get(ReadReport(rank, view.uid))
    if view.final or not step.cluster.established or step.cluster.status == ClusterStatus.STOPPED:
        return True
    if _is_spared(step, rank):
        return True
    if outcome is None or outcome.error is None or view.stalled:
        return False
    deadline = max(outcome.failing_since, view.advanced_at) + _REPORT_PATIENCE_S
    step.requeue_at(deadline)
    return step.now >= deadline


def _is_spared(step: ClusterStep, rank: int) -> bool:
    """A machine that is off is started for its report only if that may tell how a job ended."""
    node = step.node(rank)
    return bool(node and node.is_off) and not any(rank in job.node_uids for job in step.open_jobs)


def is_copying_for_long(step: ClusterStep, rank: int) -> bool:
    """The node answers, and only its output is late. `status` then neither waits nor says UNKNOWN."""
    view = step.view(rank)
    if not view.stalled and view.advanced_at <= step.observed.since:
        return False
    deadline = step.observed.since + _CATCH_UP_S
    step.requeue_at(deadline)
    return step.now >= deadline


def is_unreachable(step: ClusterStep, rank: int, tries: int = 1) -> bool:
    outcome = step.observed.outcomes.get(WatchNode(rank, step.view(rank).uid, ""))
    return bool(outcome and outcome.failures >= tries)
