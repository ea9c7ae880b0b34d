"""Jobs that nodes hold: from each node's part to the job's status, and what the nodes must be told."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from skyhop.control.clusters.actions import CancelJob, StartRun
from skyhop.control.clusters.nodes import connections
from skyhop.control.clusters.nodes.log_copier import DISK_FULL_TIMEOUT_S
from skyhop.control.clusters.step import ClusterStep
from skyhop.node.boot import NODE_GRACE_S, job_grace_s
from skyhop.node.journal import JobOnNode
from skyhop.placement.plan import role
from skyhop.providers.base import Phase
from skyhop.spec.errors import ClusterNotUpError, RequestCancelled
from skyhop.store.records import DEFAULT_GRACE_S, Cause, Job
from skyhop.wire.requests import Failure
from skyhop.wire.statuses import JobStatus

CUT_SHORT = "Its node was lost or removed before the server could copy the last of its output."
NO_ROOM = "The server had no room for the last of its output, which is given up."
_NOTHING_YET = JobOnNode()
_MIN_NOTE_INTERVAL_S = 600
_BUCKET_FAULTS = {
    "died": "A bucket's mount died (the log says why)",
    "unsaved": "Some writes did not reach their bucket (the log names the files)",
}


def follow(step: ClusterStep) -> None:
    running = {
        (rank, node.uid): step.view(rank).parts
        for rank in step.ranks
        if (node := step.node(rank)) and node.phase == Phase.RUNNING
    }
    for job in step.jobs:
        if job.node_uids:
            if not _only_waits(job, running):
                _follow(step, job)
        elif job.verdict is not None:
            _seal(step, job)
        elif step.cluster.goal != "up":
            _judge(job, JobStatus.CANCELLED, "cancelled", _goal_reason(step))
            _seal(step, job)


def _only_waits(job: Job, running: Mapping[tuple[int, str], Mapping[int, JobOnNode]]) -> bool:
    if job.status != JobStatus.PENDING or job.verdict is not None:
        return False
    return all(holder in running and job.id not in running[holder] for holder in job.node_uids.items())


def close_all(step: ClusterStep, reason: str) -> None:
    """The nodes are going, whatever they still had to say."""
    for job in step.open_jobs:
        if job.verdict is None:
            _judge(job, JobStatus.CANCELLED, "cancelled", f"Cancelled because {reason}.")
        _note_cut_log(step, job)
        _seal(step, job)


def _note_cut_log(step: ClusterStep, job: Job) -> None:
    # After a restart of the server, only the stored exit code tells that it had ended by itself.
    has_code = job.exit_code is not None and job.cause != "lost"
    views = [view for view in map(step.view, job.node_uids) if job.id not in view.copied]
    if any(has_code or view.parts.get(job.id, _NOTHING_YET).ending == "exit" for view in views):
        why = NO_ROOM if any(view.stalled for view in views) else CUT_SHORT
        job.reason = f"{job.reason} {why}".strip()


def _follow(step: ClusterStep, job: Job) -> None:
    parts = {rank: _part(step, job, rank) for rank in job.node_uids}
    if job.verdict is None and any(part.ending == "withdrawn" for part in parts.values()):
        job.excluded_ranks += job.ranks
        job.ranks, job.node_uids, job.delivered = (), {}, False
        return
    _note_progress(job, parts)
    _extend_grace(step, job)
    if job.started_at and all(step.view(rank).connected for rank in parts):
        _note_alive(step, job)
    if job.verdict is None:
        _look_for_verdict(step, job, parts)
    elif job.cause in ("program", "setup"):
        _reconsider(step, job, parts)
    unended = [rank for rank, part in parts.items() if part.ending is None and step.view(rank).connected]
    if job.verdict is None:
        if all(part.ready for part in parts.values()):
            step.actions += [
                StartRun(r, job.node_uids[r], job.id) for r in unended if "run" not in parts[r].pids
            ]
        return
    step.actions += [
        CancelJob(rank, job.node_uids[rank], job.id, job.grace_s)
        for rank in unended
        # A node that retires stops its jobs itself, but may not know of a longer grace.
        if not step.view(rank).retiring or job.grace_s > DEFAULT_GRACE_S
    ]
    if job.cause in ("lost", "undelivered") and job.ended_at is None:
        # Its other nodes may take a while to stop it, or never answer; the result is already certain.
        job.status, job.ended_at = job.verdict, _last_known_alive(step, job, parts)
    if all(_is_settled(step, job, rank) for rank in job.node_uids):
        if job.cause == "cancelled" and any(part.bucket_fault == "unsaved" for part in parts.values()):
            job.reason += f" {_BUCKET_FAULTS['unsaved']}."
            step.emit("warning", f"Job {job.id}: {job.reason}")
        _note_cut_log(step, job)
        ends = [part.ended_at for part in parts.values() if part.ended_at]
        job.ended_at = job.ended_at or (max(*ends, job.started_at or job.submitted_at) if ends else None)
        _seal(step, job)
    elif all(part.ending for part in parts.values()):
        step.caught_up &= any(connections.is_copying_for_long(step, rank) for rank in parts)


def _part(step: ClusterStep, job: Job, rank: int) -> JobOnNode:
    """The job's part on that node, with times that the server's clock allows.

    A node that the server knows only from its last report may have had any time. There the part keeps its
    length, and is moved to the job's known start, or else to between its submission and now.
    """
    part, now = step.view(rank).parts.get(job.id, _NOTHING_YET), step.now
    start, end = part.started_at, part.ended_at
    if start and part.is_node_time:
        lasted_s = max(0, (end or start) - start)
        start = job.started_at or max(job.submitted_at, min(start, now - lasted_s))
        end = end and start + lasted_s
    start, end = start and min(start, now), end and min(end, now)
    is_same = (start, end) == (part.started_at, part.ended_at)
    return part if is_same else replace(part, started_at=start, ended_at=end)


def _last_known_alive(step: ClusterStep, job: Job, parts: dict[int, JobOnNode]) -> float:
    """A node that went while the server was off may have gone at any time since it was last seen."""
    if ends := [part.ended_at for part in parts.values() if part.ended_at]:
        return max(min(ends), job.started_at or job.submitted_at)
    if job.started_at is None or any(part is not _NOTHING_YET for part in parts.values()):
        return step.now
    return max(job.started_at, job.seen_at)


def _note_progress(job: Job, parts: dict[int, JobOnNode]) -> None:
    if job.status.is_terminal():
        return
    if starts := [part.started_at for part in parts.values() if part.started_at]:
        # Nodes tell the time in whole seconds.
        job.started_at = job.started_at or max(min(starts), job.submitted_at)
    if any("run" in part.pids for part in parts.values()):
        job.status = JobStatus.RUNNING
    elif starts and job.status != JobStatus.RUNNING:
        job.status = JobStatus.SETTING_UP
    if all(part is not _NOTHING_YET and part.ending in (None, "exit") for part in parts.values()):
        job.delivered = True
        job.status = JobStatus.PENDING if job.status == JobStatus.INIT else job.status


def _note_alive(step: ClusterStep, job: Job) -> None:
    """Seldom, since it costs a write: only often enough to tell roughly how long a lost job had run."""
    assert job.started_at is not None
    last = max(job.started_at, job.seen_at)
    due_at = last + max(_MIN_NOTE_INTERVAL_S, (last - job.started_at) / 10)
    step.requeue_at(due_at)
    if step.now >= due_at:
        job.seen_at = step.now
        step.requeue_now()


def _look_for_verdict(step: ClusterStep, job: Job, parts: dict[int, JobOnNode]) -> None:
    # Lost nodes first: their peers often fail a moment later, and that is not the program's fault.
    for rank, part in parts.items():
        if part.ending == "lost" or (part.ending is None and _is_lost(step, job, rank)):
            ailing = step.is_dead(rank) or step.view(rank).retiring
            fate = step.fate(rank) if ailing else f"its process vanished from node {role(rank)}"
            if step.cluster.goal != "up" and step.cluster.expected_end:
                _judge(job, JobStatus.CANCELLED, "cancelled", _goal_reason(step))
            else:
                node = step.node(rank)
                cause: Cause = "memory" if node and node.out_of_memory else "lost"
                _judge(job, JobStatus.FAILED, cause, f"Its end was not seen: {fate}.")
            return
    for rank, part in sorted(parts.items(), key=lambda item: item[1].ended_at or 0):
        if part.ending == "cancelled":
            autostopped = (step.view(rank).retiring or "").startswith("auto")
            reason = "Cancelled because its cluster autostopped." if autostopped else _goal_reason(step)
            _judge(job, JobStatus.CANCELLED, "cancelled", reason)
            return
        if part.ending == "exit" and part.code:
            _judge_exit(job, rank, part)
            return
    if all(part.ending == "exit" for part in parts.values()):
        job.verdict, job.exit_code = JobStatus.SUCCEEDED, 0


def _reconsider(step: ClusterStep, job: Job, parts: dict[int, JobOnNode]) -> None:
    """A rank often fails because a peer's node is going, and does so before that is known."""
    for rank, part in parts.items():
        preempted = step.view(rank).retiring == "preemption" and (part.ending != "exit" or part.code != 0)
        if step.cluster.goal == "up" and (preempted or (part.ending is None and _is_lost(step, job, rank))):
            _judge(job, JobStatus.FAILED, "lost", f"{job.reason} The likely cause: {step.fate(rank)}.")
            return


def _judge_exit(job: Job, rank: int, part: JobOnNode) -> None:
    in_setup, several = part.stage == "setup", len(job.node_uids) > 1
    reason = f"`{part.stage}` exited with code {part.code}{f' on {role(rank)}' * several}"
    if part.bucket_fault in _BUCKET_FAULTS:
        reason = _BUCKET_FAULTS[part.bucket_fault] + f" on {role(rank)}" * several
    if part.out_of_memory:
        reason += ": a process was killed for lack of memory (OOM). Ask for more `memory`"
    reason += ". The other nodes were stopped." if several else "."
    cause: Cause = "memory" if part.out_of_memory else "setup" if in_setup else "program"
    _judge(job, JobStatus.FAILED_SETUP if in_setup else JobStatus.FAILED, cause, reason)
    job.exit_code = part.code


def _is_lost(step: ClusterStep, job: Job, rank: int) -> bool:
    if step.observed.nodes is None:
        return False
    node = step.node(rank)
    if node is None or node.uid != job.node_uids[rank]:
        return True
    if node.phase == Phase.EXITED:
        return connections.has_reported(step, rank)
    # The job may have ended before the node was deleted, so read the journal first if that can be done.
    return node.phase == Phase.TERMINATING and (
        step.view(rank).connected or connections.is_unreachable(step, rank)
    )


def _is_settled(step: ClusterStep, job: Job, rank: int) -> bool:
    """The job no longer runs there, and no more of its output will come."""
    if job.id in step.view(rank).copied or _has_waited_for_room(step, job, rank):
        return True
    if not _is_lost(step, job, rank):
        return False
    node = step.node(rank)
    if node is None or node.phase != Phase.TERMINATING:
        return True
    job.ended_at = job.ended_at or step.now
    grace_s = max(NODE_GRACE_S, node_grace_s(step, rank))
    deadline = max(job.ended_at, step.observed.since) + grace_s + 5
    step.requeue_at(deadline)
    return step.now >= deadline


def _has_waited_for_room(step: ClusterStep, job: Job, rank: int) -> bool:
    """Output that the server cannot store is given up once it alone keeps a cluster from ending by itself."""
    cluster, view = step.cluster, step.view(rank)
    ended_at = view.parts.get(job.id, _NOTHING_YET).ended_at
    if not (view.stalled and ended_at and cluster.goal == "up" and (cluster.autostop or cluster.owner)):
        return False
    idle_s = cluster.autostop.idle_minutes * 60 if cluster.autostop else 0
    deadline = max(ended_at, view.advanced_at, step.observed.since) + max(DISK_FULL_TIMEOUT_S, idle_s)
    step.requeue_at(deadline)
    return step.now >= deadline and all(each.verdict for each in step.open_jobs)


def _goal_reason(step: ClusterStep) -> str:
    return f"Cancelled because its cluster was {'taken down' if step.cluster.goal == 'down' else 'stopped'}."


def _judge(job: Job, verdict: JobStatus, cause: Cause, reason: str) -> None:
    job.verdict, job.cause, job.reason = verdict, cause, reason


def _seal(step: ClusterStep, job: Job) -> None:
    assert job.verdict is not None
    job.status, job.finished, job.ended_at = job.verdict, True, job.ended_at or step.now
    if not job.delivered and job.failure is None:
        job.failure = Failure.of(
            (RequestCancelled if job.cause == "cancelled" else ClusterNotUpError)(job.reason)
        )
    if job.id > 0 and job.cause in ("lost", "memory"):
        step.emit("info", f"Job {job.id} failed. {job.reason}", job.request_id or "")


def node_grace_s(step: ClusterStep, rank: int) -> int:
    """What the back end allows a node that it is ending. 0 for any other node."""
    node = step.node(rank)
    if node is None or node.phase == Phase.EXITED:
        return 0
    if node.grace_s is not None:
        return node.grace_s
    return NODE_GRACE_S if node.phase == Phase.TERMINATING or step.view(rank).retiring == "preemption" else 0


def _extend_grace(step: ClusterStep, job: Job) -> None:
    """Gives the job its cluster's grace and that of any node that is ending.

    The job gets it on all its nodes, because ranks often save a checkpoint together.
    """
    cluster = step.cluster
    has_mounts = any(use.is_mount for use in cluster.buckets)
    granted = job_grace_s(max(node_grace_s(step, rank) for rank in job.node_uids), has_mounts=has_mounts)
    job.grace_s = max(job.grace_s, granted, 0 if cluster.goal == "up" else cluster.grace_s)


def grace_ends_at(step: ClusterStep) -> float:
    """When every grace is over on a cluster that is being stopped or taken down."""
    cluster = step.cluster
    graces = [*(job.grace_s for job in step.open_jobs), *(node_grace_s(step, rank) for rank in step.ranks)]
    # Kept, so that the hooks that follow a job's long grace do not find the time already spent.
    cluster.grace_ends_at = max(
        cluster.grace_ends_at, max(cluster.goal_at, step.observed.since) + max(cluster.grace_s, *graces)
    )
    return cluster.grace_ends_at
