"""Stopping a cluster or taking it down: jobs end, hooks run, logs are copied, and only then do nodes go."""

from __future__ import annotations

from skyhop.control.clusters import credentials
from skyhop.control.clusters.actions import (
    CancelJob,
    CreateNodes,
    DeleteGeneration,
    OpenPorts,
    RetireNode,
    StopNodes,
)
from skyhop.control.clusters.jobs import progress
from skyhop.control.clusters.nodes import connections
from skyhop.control.clusters.nodes.log_copier import DISK_FULL_TIMEOUT_S
from skyhop.control.clusters.step import Blocker, ClusterStep
from skyhop.placement.rank import place
from skyhop.providers.base import Phase
from skyhop.store.records import DEFAULT_GRACE_S, Cluster, Goal
from skyhop.wire.statuses import ClusterStatus

_SPARE_S = 15
_FLUSHING = "Waiting for cached writes to reach their bucket."


def begin(step: ClusterStep, goal: Goal, reason: str) -> None:
    """An end that no user asked for."""
    cluster = step.cluster
    if cluster.goal == "up":
        cluster.grace_s, cluster.grace_ends_at = DEFAULT_GRACE_S, 0
    cluster.goal, cluster.goal_at, cluster.reason = goal, step.now, reason
    cluster.status = ClusterStatus.GONE if goal == "down" else ClusterStatus.AUTOSTOPPING
    if cluster.established:
        step.emit("info", reason)
    step.requeue_now()


def retire(step: ClusterStep) -> None:
    cluster = step.cluster
    cluster.bringing_up = None
    if cluster.status == ClusterStatus.UNKNOWN:
        step.set_status(ClusterStatus.TERMINATING if cluster.goal == "down" else ClusterStatus.INIT)
    if cluster.status == ClusterStatus.STOPPED and cluster.goal == "stopped":
        if not step.observed.nodes:
            cluster.expected_end = False
            begin(step, "down", "Its stopped nodes are gone.")
        return
    hooks_s = sum(hook.timeout_s for hook in cluster.hooks)
    unfinished = [rank for rank in step.ranks if not _has_finished(step, rank)]
    # The time counts from the last progress, so a backlog of output is copied however long that takes.
    since = max(cluster.goal_at, step.observed.since, *(step.view(rank).advanced_at for rank in unfinished))
    stalled = next(filter(None, (step.view(rank).stalled for rank in unfinished)), "")
    deadline = max(since + cluster.grace_s, progress.grace_ends_at(step)) + hooks_s
    deadline += DISK_FULL_TIMEOUT_S if stalled else _SPARE_S
    if unfinished and step.now < deadline:
        step.requeue_at(deadline)
        if stalled:
            step.set_status(cluster.status, f"{stalled} `skyhop down --purge` gives it up.")
        return
    # The node itself gives up on writes that make no progress.
    if _has_mounts(cluster) and not all(
        connections.is_unreachable(step, rank, tries=8) for rank in unfinished
    ):
        if not cluster.reason.endswith(_FLUSHING):
            step.set_status(cluster.status, f"{cluster.reason} {_FLUSHING}".strip())
        return
    cluster.reason = cluster.reason.removesuffix(_FLUSHING).strip()
    step.blocker = None
    if cluster.goal == "down":
        _warn_of_unsaved(step)
        abandon(step, "its cluster was taken down")
        return
    progress.close_all(step, "its cluster was stopped")
    if not step.is_running(CreateNodes) and step.run_blocking(StopNodes(cluster.revision)):
        cluster.status, cluster.autostop = ClusterStatus.STOPPED, None
        cluster.applied_serial = cluster.settings_serial
        _warn_of_unsaved(step)
        step.emit("phase", "Stopped")


def _has_mounts(cluster: Cluster) -> bool:
    return cluster.established and any(use.is_mount for use in cluster.buckets)


def _warn_of_unsaved(step: ClusterStep) -> None:
    if any(step.view(rank).unsaved for rank in step.ranks):
        names = f"`skyhop logs {step.cluster.name} --hook` names the files"
        step.emit("warning", f"Some writes did not reach their bucket. {names}.")


def _has_finished(step: ClusterStep, rank: int) -> bool:
    cluster, node, view = step.cluster, step.node(rank), step.view(rank)
    if node is None or node.phase == Phase.PENDING or cluster.purged or view.retired:
        return True
    if node.phase == Phase.SILENT and not (view.connected and view.retiring):
        return True
    if node.phase == Phase.EXITED:
        return connections.has_reported(step, rank)
    has_hooks = bool(cluster.hooks) and cluster.established
    if not (has_hooks or _has_mounts(cluster) or any(rank in job.node_uids for job in step.open_jobs)):
        return True
    if view.connected and view.behind and not view.retiring:
        # Its jobs end now, but the node only when they are copied: its last report could not hold it all.
        step.actions += [
            CancelJob(rank, node.uid, job.id, job.grace_s if job.verdict else cluster.grace_s)
            for job in step.open_jobs
            if rank in job.node_uids and not (job.id in view.parts and view.parts[job.id].ending)
        ]
    elif view.connected and node.grace_s is None:  # else the back end's TERM retires it, as a preemption
        step.run(RetireNode(rank, node.uid, "down" if cluster.goal == "down" else "stop", cluster.grace_s))
    # A node that is retiring breaks the connection as it ends, and then has a report to be read.
    return not view.retiring and connections.is_unreachable(step, rank, tries=5)


def abandon(step: ClusterStep, reason: str) -> None:
    progress.close_all(step, reason)
    drop_plan(step)


def drop_plan(step: ClusterStep) -> None:
    cluster = step.cluster
    assert cluster.plan is not None
    plan = cluster.plan
    elsewhere = (
        old for old in cluster.abandoned_plans if place(old.choice.offer) != place(plan.choice.offer)
    )
    cluster.abandoned_plans, cluster.abandoned_at = (*elsewhere, plan), step.now
    cluster.plans_to_delete += (plan,)
    cluster.generation += 1
    cluster.plan, cluster.established, cluster.bringing_up = None, False, "raise"
    cluster.node_uids, cluster.stopped_uids, cluster.node_ips, cluster.opened_ports = {}, {}, {}, ()
    cluster.settings_serial += 1
    cluster.has_room, cluster.node_machines = False, {}
    # They were meant for the plan that is going.
    step.actions.clear()


def discard(step: ClusterStep) -> None:
    cluster = step.cluster
    # A create that is still in flight could land after the delete.
    if not step.is_running(CreateNodes, OpenPorts) or cluster.plan:
        for plan in cluster.plans_to_delete:
            outcome = step.run(DeleteGeneration(plan.generation, plan))
            if outcome and (outcome.error is None or cluster.purged):
                cluster.plans_to_delete = tuple(
                    other for other in cluster.plans_to_delete if other is not plan
                )
                step.requeue_now()
            elif outcome and outcome.error and cluster.goal == "down":
                step.block(Blocker(outcome.error, outcome.failing_since))
                step.set_status(ClusterStatus.TERMINATING, f"Still deleting: {outcome.error}")
    if (
        cluster.goal == "down"
        and cluster.plan is None
        and not cluster.plans_to_delete
        and cluster.ended_at is None
    ):
        progress.close_all(step, "its cluster was taken down")
        if cluster.status != ClusterStatus.GONE:
            cluster.reason = cluster.failure.message if cluster.failure else "It was taken down."
        cluster.status, cluster.ended_at = ClusterStatus.GONE, step.now
        credentials.erase_at_end(cluster)
        if cluster.abandoned_plans:
            step.emit("phase", "Removed")
