"""One pass over a cluster: records and observations in; new records, actions and events out. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

from skyhop.control.clusters import health, provisioning, request_completion, teardown
from skyhop.control.clusters.jobs import delivery, progress
from skyhop.control.clusters.nodes import connections
from skyhop.control.clusters.step import ClusterStep, ObservedCluster
from skyhop.providers.base import Phase
from skyhop.store.records import Cluster, Job, Request
from skyhop.wire.statuses import ClusterStatus


def decide(
    cluster: Cluster, jobs: Sequence[Job], requests: Sequence[Request], observed: ObservedCluster
) -> ClusterStep:
    observed = _without_relapses(cluster, observed)
    step = ClusterStep(
        copy(cluster),
        [copy(job) for job in jobs],
        [copy(request) for request in requests],
        observed,
        now=observed.now,
    )
    if cluster.plan is None:
        progress.follow(step)
        if cluster.goal == "up":
            provisioning.place(step)
    elif observed.nodes is None:
        _without_sight(step)
    elif not health.is_being_traced(step):
        _with_sight(step)
    teardown.discard(step)
    delivery.give_up(step)
    request_completion.finish(step)
    return step


def _without_relapses(cluster: Cluster, observed: ObservedCluster) -> ObservedCluster:
    """A node that has run is never taken for one that did not start: a back end's record can be behind."""
    behind = {
        rank: replace(node, phase=Phase.SILENT, failure=None)
        for rank, node in (observed.nodes or {}).items()
        if node.phase == Phase.PENDING and node.uid in cluster.up_uids
    }
    return replace(observed, nodes={**(observed.nodes or {}), **behind}) if behind else observed


def _with_sight(step: ClusterStep) -> None:
    provisioning.note_new_nodes(step)
    connections.keep(step)
    progress.follow(step)
    if step.cluster.goal != "up":
        teardown.retire(step)
    elif step.cluster.bringing_up:
        provisioning.advance(step)
    if step.cluster.goal == "up" and not step.cluster.bringing_up and health.assess(step):
        delivery.deliver(step)


def _without_sight(step: ClusterStep) -> None:
    """The back end did not answer. Nothing is concluded about any node, and no record is lost."""
    unknown, cluster = step.observed.unknown, step.cluster
    assert unknown is not None
    connections.keep_existing(step)
    progress.follow(step)
    may_fail = cluster.plan is not None and not cluster.plan.unattended
    if cluster.purged or (cluster.goal == "down" and not cluster.established):
        teardown.abandon(step, "its cluster was taken down")
    elif cluster.established:
        cluster.silent_since = None
        step.set_status(ClusterStatus.UNKNOWN, str(unknown.error))
        step.block(unknown)
    elif may_fail and step.now >= unknown.deadline(0):
        provisioning.fail(step, unknown.error)
    else:
        if may_fail:
            step.requeue_at(unknown.deadline(0))
        step.set_status(ClusterStatus.INIT, str(unknown.error))
    # Providers wake a cluster when they can see it again; this is for one that fails to.
    step.requeue_at(step.now + 10)
