"""How long jobs get between TERM and KILL. Of all the graces that apply to a job, it gets the longest."""

from __future__ import annotations

from skyhop.control.clusters.step import ClusterStep
from skyhop.node.boot import NODE_GRACE_S, job_grace_s
from skyhop.providers.base import Phase
from skyhop.store.records import Job


def of_node(step: ClusterStep, rank: int) -> int:
    """What the back end allows a node that it is ending. 0 for any other node."""
    node = step.node(rank)
    if node is None or node.phase == Phase.EXITED:
        return 0
    if node.grace_s is not None:
        return node.grace_s
    return NODE_GRACE_S if node.phase == Phase.TERMINATING or step.view(rank).retiring == "preemption" else 0


def extend(step: ClusterStep, job: Job) -> None:
    """Gives the job its cluster's grace and that of any node that is ending.

    The job gets it on all its nodes, because ranks often save a checkpoint together.
    """
    cluster = step.cluster
    has_mounts = any(use.is_mount for use in cluster.buckets)
    granted = job_grace_s(max(of_node(step, rank) for rank in job.holders), has_mounts=has_mounts)
    job.grace_s = max(job.grace_s, granted, 0 if cluster.goal == "up" else cluster.grace_s)


def ends_at(step: ClusterStep) -> float:
    """When every grace is over on a cluster that is being stopped or taken down."""
    cluster = step.cluster
    graces = [*(job.grace_s for job in step.open_jobs), *(of_node(step, rank) for rank in step.ranks)]
    # Kept, so that the hooks that follow a job's long grace do not find the time already spent.
    cluster.grace_ends_at = max(
        cluster.grace_ends_at, max(cluster.goal_at, step.seen.since) + max(cluster.grace_s, *graces)
    )
    return cluster.grace_ends_at
