"""From a wish to running nodes: placement, creation, failover, and bringing dead nodes back when asked."""

from __future__ import annotations

from skyhop.control.clusters import teardown
from skyhop.control.clusters.actions import (
    ChoosePlace,
    CreateNodes,
    DeleteGeneration,
    DeleteNode,
    RetireNode,
    StopNodes,
)
from skyhop.control.clusters.jobs import delivery
from skyhop.control.clusters.placement.choose import Placement, Unschedulable, is_transient
from skyhop.control.clusters.step import ClusterStep
from skyhop.placement import rank as placement
from skyhop.placement.failover import false_start, refusal
from skyhop.placement.plan import role
from skyhop.providers.base import NodeState, Phase, WillNotStart
from skyhop.spec.errors import (
    NoCapacity,
    SkyhopError,
    Unreachable,
)
from skyhop.store.records import Cluster
from skyhop.wire.requests import Failure
from skyhop.wire.statuses import ClusterStatus, JobStatus

_CREATE_TRIES = 3
_MAKE_PATIENCE_S = 120
_MAX_RETRY_PAUSE_S = 60


def place(step: ClusterStep) -> None:
    cluster = step.cluster
    # What was given back may be what the next try needs. A back end that cannot delete holds nobody up.
    # But a node that carried its job may be running it.
    if any(
        old.unattended or DeleteGeneration(old.generation, old) not in step.observed.outcomes
        for old in cluster.plans_to_delete
    ):
        return
    step.requeue_at(cluster.retry_at)
    if step.now < cluster.retry_at or not (outcome := step.run(ChoosePlace(cluster.generation))):
        return
    if outcome.error is None:
        prepared: Placement = outcome.value
        cluster.has_alternatives = prepared.has_alternatives
        cluster.plan = prepared.plan
        for warning in prepared.warnings:
            step.emit("warning", warning)
        for table in prepared.news(cluster, step.now):
            step.emit("info", table)
        step.emit("phase", f"Launching {prepared.summary}")
        step.set_status(ClusterStatus.INIT)
    elif _is_worth_retrying(cluster, outcome.error):
        cluster.generation += 1
        cluster.refusals = ()
        _pause(step, outcome.error)
    else:
        cluster.failure = Failure.of(outcome.error)
        cluster.unschedulable = outcome.error.kind if isinstance(outcome.error, Unschedulable) else "invalid"
        delivery.refuse_all(step, outcome.error)
        teardown.begin(step, "down", f"The launch failed. {outcome.error}")
    step.requeue_now()


def _is_worth_retrying(cluster: Cluster, error: SkyhopError) -> bool:
    patience = "always" if cluster.retry_until_up else cluster.spec.wait_policy
    if not isinstance(error, Unschedulable):
        return cluster.spec.wait_policy is not None and is_transient(error)
    return patience is not None and (
        error.kind == "later" or (error.kind, patience) == ("unoffered", "always")
    )


def _pause(step: ClusterStep, error: SkyhopError) -> None:
    cluster = step.cluster
    pause_s = min(_MAX_RETRY_PAUSE_S, 2 << min(cluster.retries, 10))
    cluster.retries, cluster.retry_at = cluster.retries + 1, step.now + pause_s
    step.set_status(ClusterStatus.PENDING, f"{error}\nTrying again in {pause_s} s.")


def note_new_nodes(step: ClusterStep) -> None:
    cluster = step.cluster
    if cluster.plan and cluster.plan.unattended:
        _adopt_restart(step)
    if cluster.bringing_up != "raise":
        return
    for rank, node in (step.observed.nodes or {}).items():
        if rank not in cluster.node_uids and node.uid != cluster.stopped_uids.get(rank):
            cluster.node_uids = {**cluster.node_uids, rank: node.uid}


def _adopt_restart(step: ClusterStep) -> None:
    """The back end has replaced the node, and the new one runs the job from its beginning."""
    cluster, node = step.cluster, (step.observed.nodes or {}).get(0)
    jobs = [job for job in step.open_jobs if job.verdict is None]
    if node is None or cluster.node_uids.get(0, node.uid) == node.uid or cluster.goal != "up" or not jobs:
        return
    cluster.node_uids, cluster.bringing_up = {}, "raise"
    cluster.revision += 1
    cluster.settings_serial += 1
    for job in jobs:
        job.restarts += 1
        job.status, job.node_uids, job.ranks, job.delivered = JobStatus.INIT, {}, (), False
        job.submitted_at, job.started_at, job.synced = step.now, None, False
    step.emit("info", "Its node was lost, and the back end has started the job again on a new one.")


def advance(step: ClusterStep) -> None:
    if step.cluster.bringing_up == "clear":
        _clear(step)
    else:
        _raise(step)


def _clear(step: ClusterStep) -> None:
    """Make way for new nodes, once their forerunners' jobs are accounted for."""
    cluster, nodes = step.cluster, step.observed.nodes or {}
    step.requeue_at(cluster.retry_at)
    if step.is_running(StopNodes, RetireNode, CreateNodes) or step.now < cluster.retry_at:
        return
    dead = [rank for rank in step.ranks if step.is_dead(rank) or nodes[rank].phase == Phase.PENDING]
    alive = [step.view(rank) for rank in step.ranks if rank not in dead]
    if any(not view.connected or view.retiring for view in alive):
        return
    if not dead:
        cluster.bringing_up = None
        return
    step.set_status(ClusterStatus.INIT)
    if any(rank in job.node_uids for job in step.open_jobs for rank in dead):
        return
    stopped = {
        rank: nodes[rank].uid
        for rank in dead
        if rank in nodes and nodes[rank].phase == Phase.EXITED and step.observed.abilities.stop
    }
    if remains := [rank for rank in dead if rank in nodes and rank not in stopped]:
        for rank in remains:
            step.run_blocking(DeleteNode(rank, nodes[rank].uid))
        return
    step.emit("phase", f"{'Starting' if stopped else 'Replacing'} {', '.join(map(role, dead))}")
    cluster.node_uids = {rank: uid for rank, uid in cluster.node_uids.items() if rank not in dead}
    cluster.stopped_uids, cluster.bringing_up = stopped, "raise"
    cluster.revision += 1
    cluster.settings_serial += 1
    step.requeue_now()


def _raise(step: ClusterStep) -> None:
    cluster = step.cluster
    missing = [rank for rank in step.ranks if rank not in cluster.node_uids]
    make = tuple(rank for rank in missing if rank not in cluster.stopped_uids)
    start = tuple(rank for rank in missing if rank in cluster.stopped_uids)
    created = step.run(CreateNodes(cluster.generation, cluster.revision, make, start))
    nodes = [node for rank in step.ranks if (node := step.node(rank))]
    cluster.node_machines = {
        rank: node.machine for rank in step.ranks if (node := step.node(rank)) and node.machine
    }
    cluster.has_room = not missing and not any(node.seeks_room for node in nodes)
    if created and created.error:
        if not isinstance(created.error, Unreachable) or created.failures >= _CREATE_TRIES:
            fail(step, created.error)
    elif error := _hopeless(step, missing if created and _should_exist(step, created.at) else []):
        fail(step, error)
    elif created and all(step.view(rank).connected or _ran_alone(step, rank) for rank in step.ranks):
        cluster.bringing_up, cluster.established, cluster.was_up = None, True, True
        cluster.refusals, cluster.retries = (), 0
        cluster.node_ips = {rank: node.ip for rank in step.ranks if (node := step.node(rank))}
        cluster.up_uids = tuple(node.uid for node in nodes)
        step.emit("phase", "Nodes are up")
        if cluster.plan and cluster.plan.unattended:
            delivery.assign_carried_job(step)
    else:
        waiting = [(rank, node.reason) for rank in step.ranks if (node := step.node(rank)) and node.reason]
        step.set_status(ClusterStatus.INIT, _name_node(step, *waiting[0]) if waiting else "")


def _should_exist(step: ClusterStep, created_at: float) -> bool:
    """A node that the back end restarts is also made by the back end, a moment after it was asked."""
    assert step.cluster.plan is not None
    if not step.cluster.plan.unattended:
        return True
    deadline = created_at + _MAKE_PATIENCE_S
    step.requeue_at(deadline)
    return step.now >= deadline


def _ran_alone(step: ClusterStep, rank: int) -> bool:
    """A node that brings its own job may have run it, or begun to, before the server could connect."""
    plan, node = step.cluster.plan, step.node(rank)
    return bool(plan and plan.unattended and node and step.is_dead(rank) and not node.failure)


def _hopeless(step: ClusterStep, vanished: list[int]) -> SkyhopError | None:
    nodes = {rank: step.node(rank) for rank in step.cluster.node_uids}
    for node in nodes.values():
        if node and node.failure and not _keeps_its_turn(step, node):
            return node.failure
    for rank in (*nodes, *vanished):
        if step.is_dead(rank) and not _ran_alone(step, rank):
            return NoCapacity(f"While starting, {step.fate(rank)}.")
    return step.wait_for_blocker(0)


def _keeps_its_turn(step: ClusterStep, node: NodeState) -> bool:
    """One node with nowhere else to go is best left in the back end's queue, to start when there is room."""
    cluster = step.cluster
    is_patient = (
        cluster.spec.wait_policy is not None and not cluster.has_alternatives and len(step.ranks) == 1
    )
    return is_patient and node.seeks_room and isinstance(node.failure, NoCapacity)


def _name_node(step: ClusterStep, rank: int, reason: str) -> str:
    return f"{role(rank)}: {reason}" if len(step.ranks) > 1 else reason


def fail(step: ClusterStep, error: SkyhopError) -> None:
    """A new cluster gives its nodes back and moves on. One that has been up stays where it is."""
    cluster, plan = step.cluster, step.cluster.plan
    assert plan is not None
    step.blocker = None
    step.requeue_now()
    if cluster.established:
        if cluster.retry_until_up and isinstance(error, NoCapacity):
            cluster.bringing_up = "clear"
            _pause(step, error)
        else:
            cluster.bringing_up, cluster.failure = None, Failure.of(error)
            delivery.refuse_all(step, error)
        return
    cluster.start_failures += isinstance(error, WillNotStart)
    # What has never started is likely a mistake. What has run before, or was asked to keep trying, is not.
    gives_up = (
        isinstance(error, WillNotStart) and cluster.start_failures > 1 and cluster.spec.wait_policy == "room"
    )
    offer, passes = plan.choice.offer, is_transient(error) and not gives_up
    is_repeat = bool(cluster.refusals) and cluster.refusals[-1].message == str(error)
    cluster.refusals += (
        false_start(plan.choice, error, is_transient=passes, is_repeat=cluster.start_failures > 1)
        if isinstance(error, WillNotStart)
        else refusal(plan.choice, error, is_transient=passes, at=step.now),
    )
    step.emit("info", f"Giving up on {placement.place(offer)}: {'the same reason.' if is_repeat else error}")
    teardown.drop_plan(step)
