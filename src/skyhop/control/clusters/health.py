"""A cluster that has been up: is it still, and does it have its settings?"""

from __future__ import annotations

from msgspec.structs import replace

from skyhop.control.clusters import teardown
from skyhop.control.clusters.actions import ConfigureNode, DeleteNode, OpenPorts, ReadExitCode
from skyhop.control.clusters.jobs import delivery
from skyhop.control.clusters.jobs.progress import CUT_SHORT
from skyhop.control.clusters.nodes import connections
from skyhop.control.clusters.step import Blocker, ClusterStep
from skyhop.node.boot import EXIT_FAILED, EXIT_SUCCEEDED
from skyhop.placement.plan import role
from skyhop.providers.base import Phase
from skyhop.spec.errors import ClusterNotUpError, Unreachable
from skyhop.wire.statuses import ClusterStatus, JobStatus


def assess(step: ClusterStep) -> bool:
    """True if it can take jobs now."""
    nodes = {rank: node for rank in step.ranks if (node := step.node(rank))}
    if any(
        node.phase == Phase.EXITED and not connections.has_reported(step, rank)
        for rank, node in nodes.items()
    ):
        return False
    never_started = [rank for rank, node in nodes.items() if node.phase == Phase.PENDING]
    for rank in never_started:
        step.run(DeleteNode(rank, nodes[rank].uid))
    if ailing := [r for r in step.ranks if step.is_dead(r) or step.view(r).retiring or r in never_started]:
        _decline(step, ailing)
        return False
    for rank, node in nodes.items():
        if node.phase == Phase.SILENT:
            reason = f"Node {role(rank)} does not answer: {node.reason}"
            step.set_status(ClusterStatus.UNKNOWN, reason)
            step.cluster.silent_since = step.cluster.silent_since or step.now
            step.block(Blocker(Unreachable(reason), step.cluster.silent_since))
            return False
    step.cluster.silent_since = None
    step.set_status(ClusterStatus.UP)
    return all([_open_ports(step), configure(step)]) and all(step.view(rank).connected for rank in step.ranks)


def _decline(step: ClusterStep, ailing: list[int]) -> None:
    """Nothing is resurrected here: only a new launch asks for that."""
    cluster = step.cluster
    retiring = {step.view(rank).retiring for rank in ailing}
    if cluster.autostop and any((node := step.node(rank)) and node.is_off for rank in ailing):
        retiring.add("autodown" if cluster.autostop.down else "autostop")  # it powered itself off
    fate = step.fate(ailing[0])
    sentence = f"{fate[0].upper()}{fate[1:]}."
    delivery.refuse_all(
        step, ClusterNotUpError(f"Cluster {cluster.name} is not up: {fate}. Launch it again.")
    )
    delivery.finish_begun(step, ailing)
    if retiring & {"autostop", "autodown"}:
        step.set_status(ClusterStatus.AUTOSTOPPING)
        if not step.open_jobs:
            stays = "autostop" in retiring and step.observed.abilities.stop
            teardown.begin(step, "stopped" if stays else "down", "It autostopped.")
    elif not all(step.is_dead(rank) for rank in step.ranks):
        step.set_status(ClusterStatus.INIT, f"{sentence} Launch on this cluster again to replace it.")
        configure(step)
    elif step.observed.abilities.stop and step.observed.nodes:
        teardown.begin(step, "stopped", sentence)
    else:
        cluster.expected_end = False
        teardown.begin(step, "down", sentence)


def configure(step: ClusterStep) -> bool:
    cluster = step.cluster
    if cluster.applied_serial < cluster.settings_serial:
        views = {rank: step.view(rank) for rank in step.ranks if not step.is_dead(rank)}
        # All at once, so that every node is being held awake before any gets a timer.
        if not all(view.connected for view in views.values()):
            return False
        actions = [ConfigureNode(rank, view.uid, cluster.settings_serial) for rank, view in views.items()]
        if not all(list(map(step.run_blocking, actions))):
            return False
        cluster.peer_problem = next(
            filter(None, (step.observed.outcomes[each].value for each in actions)), ""
        )
        cluster.applied_serial = cluster.settings_serial
    return True


def _open_ports(step: ClusterStep) -> bool:
    cluster, plan = step.cluster, step.cluster.plan
    assert plan is not None
    ports = plan.choice.resources.ports
    if ports == cluster.opened_ports or not step.observed.abilities.ports:
        return True
    outcome = step.run(OpenPorts(cluster.generation, ports))
    if outcome and outcome.error is None:
        cluster.opened_ports = ports
    elif outcome and outcome.error and (outcome.failures >= 5 or not isinstance(outcome.error, Unreachable)):
        resources = replace(plan.choice.resources, ports=cluster.opened_ports)
        cluster.plan = replace(plan, choice=replace(plan.choice, resources=resources))
        delivery.refuse_all(step, outcome.error)
    return ports == cluster.opened_ports


def is_being_traced(step: ClusterStep) -> bool:
    """True while nothing else should be concluded."""
    cluster, jobs = step.cluster, [job for job in step.open_jobs if job.verdict is None]
    if not (step.observed.abilities.remembers_exit and jobs and cluster.goal == "up") or step.observed.nodes:
        return False
    # Otherwise this server has been watching all along, and the node has yet to be made.
    if not cluster.node_uids and step.observed.since < cluster.created_at + 1:
        return False
    outcome = step.run(ReadExitCode(cluster.generation, cluster.revision))
    if outcome is None or outcome.error:
        step.caught_up = outcome is not None
        return True
    if outcome.value not in (EXIT_SUCCEEDED, EXIT_FAILED):
        return False
    for job in jobs:
        job.delivered, job.finished, job.ended_at = True, True, job.started_at or step.now
        if outcome.value == EXIT_SUCCEEDED:
            job.status, job.reason, job.exit_code = JobStatus.SUCCEEDED, CUT_SHORT, 0
        else:
            job.status, job.reason, job.cause = JobStatus.FAILED, f"It failed. {CUT_SHORT}", "program"
        job.verdict = job.status
    teardown.begin(step, "down", "Its job ended.")
    return True
