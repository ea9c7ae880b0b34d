"""One pass over a managed job: rows in; a new row, changes to its clusters, and events out. Pure."""

from __future__ import annotations

from copy import copy

from skyhop.control.jobs import attempts
from skyhop.control.jobs.changes import AnnouncePeers, RetryNow, StartAttempt
from skyhop.control.jobs.step import JobStep, ObservedJob
from skyhop.store.managed import ManagedJob, TaskRun, Turn
from skyhop.store.records import Cluster
from skyhop.wire.jobs import ManagedJobStatus as Status
from skyhop.wire.requests import Event
from skyhop.wire.statuses import ClusterStatus

# A job that has found no room by then no longer counts as a launch in progress.
_SEEKING_S = 3
# A job that recovers keeps others from taking the room that it is about to free, for this long.
_RESERVATION_S = 30
# Two groups that each hold part of what the other needs would wait for ever.
_PARTIAL_GROUP_S = 300


def decide(job: ManagedJob, given: ObservedJob) -> JobStep:
    job = copy(job)
    job.tasks = tuple(map(copy, job.tasks))
    sheet = JobStep(job, given, now=given.now)
    if given.callback_done and job.callbacks and job.callbacks[0][0] == given.callback_done[0]:
        job.callbacks = job.callbacks[1:]
        sheet.events += [Event(given.now, "info", said) for said in given.callback_done[1:] if said]
    for task in job.tasks:
        attempts.advance(sheet, task)
    for task in _doomed(sheet):
        attempts.advance(sheet, task)
    if job.is_group:
        _introduce(sheet)
    job.turn = _take_turn(sheet)
    if not job.callbacks and all(task.status.is_terminal() and not task.leaving for task in job.tasks):
        job.closed_at = given.now
    return sheet


def status(job: ManagedJob) -> Status:
    """Of the whole job, which is unfinished while any task is."""
    unfinished = [task.status for task in job.tasks if not task.status.is_terminal()]
    if unfinished:
        return next((each for each in unfinished if each != Status.PENDING), Status.PENDING)
    return deciding_task(job).status


def deciding_task(job: ManagedJob) -> TaskRun:
    """The one whose reason explains the job's status."""

    def weight(task: TaskRun) -> tuple[bool, ...]:
        done = task.status.is_terminal()
        return (done, not task.is_primary, not task.status.is_failed(), task.status == Status.SUCCEEDED)

    return min(job.tasks, key=weight)


def _doomed(sheet: JobStep) -> list[TaskRun]:
    """Marks the tasks that others' results make pointless."""
    tasks = sheet.job.tasks
    primary = [task for task in tasks if task.is_primary]
    spoilt = next((task for task in primary if task.verdict not in (None, Status.SUCCEEDED)), None)
    # Members wait for each other before they start, so one that cannot start ends them all.
    unborn = next(
        (task for task in tasks if task.verdict and task.verdict.is_failed() and not task.history), None
    )
    doomed = []
    earlier = None  # a step before this one that did not succeed
    for task in tasks:
        if task.verdict is not None:
            earlier = earlier or (task if task.verdict != Status.SUCCEEDED else None)
            continue
        if cause := (earlier if not sheet.job.is_group else None if task.started_at else unborn):
            task.cancel_reason = f"Task {cause.name} did not succeed."
        elif not task.is_primary and all(each.verdict for each in primary):
            ended_at = max(each.ended_at or sheet.now for each in primary)
            if spoilt or sheet.now >= ended_at + task.linger_s:
                task.cancel_reason = "The group's primary tasks have ended."
            else:
                sheet.requeue_at(ended_at + task.linger_s)
        if task.cancel_reason is not None:
            doomed.append(task)
    return doomed


def _due(job: ManagedJob) -> list[TaskRun]:
    """The tasks that should be running. A step waits until the one before it has left nothing behind."""
    if job.is_group:
        return [task for task in job.tasks if task.verdict is None]
    current = next((task for task in job.tasks if not task.status.is_terminal()), None)
    return [current] if current and current.verdict is None else []


def _cluster(sheet: JobStep, task: TaskRun) -> Cluster | None:
    return sheet.given.rows[task.attempt][0] if task.attempt else None


def _introduce(sheet: JobStep) -> None:
    """A group starts once every member has nodes. A member that recovers is announced again."""
    members = [(task, _cluster(sheet, task)) for task in _due(sheet.job)]
    up = [(task, cluster) for task, cluster in members if cluster and cluster.established]
    if len(up) < len(members) and not any(task.started_at for task in sheet.job.tasks):
        placed = sum(cluster is not None and _has_room(cluster) for _, cluster in members)
        since = sheet.job.partial_since or sheet.now
        sheet.job.partial_since = since if 0 < placed < len(members) else None
        if sheet.job.partial_since and sheet.now < since + _PARTIAL_GROUP_S:
            sheet.requeue_at(since + _PARTIAL_GROUP_S)
        elif sheet.job.partial_since:
            sheet.job.partial_since = None
            for task, _ in members:
                attempts.release(sheet, task)
                task.retry_at = sheet.now + _RESERVATION_S + sheet.job.id % _RESERVATION_S
                attempts.show_waiting(
                    sheet, task, "There was room for only part of the group, which gave it back."
                )
        return
    addresses = {
        f"{task.name}-{rank}.{sheet.job.name}": ip
        for task, cluster in up
        for rank, ip in cluster.node_ips.items()
    }
    for task, cluster in up:
        if task.attempt and not addresses.items() <= cluster.peer_addresses.items():
            sheet.changes.append(AnnouncePeers(task.attempt, cluster.peer_addresses | addresses))


def _take_turn(sheet: JobStep) -> Turn | None:
    job, given = sheet.job, sheet.given
    due = _due(job)
    if not due:
        return None
    index = 0 if job.is_group else next(number for number, task in enumerate(job.tasks) if task is due[0])
    has_turn = given.has_turn and index == job.lane_index
    job.lane_index = index
    clusters = [cluster for task in due if (cluster := _cluster(sheet, task))]
    roomless = [task for task in due if (cluster := _cluster(sheet, task)) and not _has_room(cluster)]
    unstarted = [task for task in due if not task.attempt and _is_ready(sheet, task)]
    if given.outranked and len(roomless) == len(clusters) and (roomless or unstarted):
        for task in roomless:
            attempts.release(sheet, task)
        has_turn, unstarted, roomless = False, unstarted + roomless, []
    if unstarted and not has_turn:
        for task in unstarted:
            attempts.show_waiting(sheet, task, task.reason if task.recoveries else "")
        return "waiting"
    starts = [
        StartAttempt(number)
        for number, task in enumerate(job.tasks)
        if any(task is each for each in unstarted) and not task.leaving
    ]
    sheet.changes += starts
    for task in roomless if given.room_appeared else ():
        if task.attempt and given.rows[task.attempt][0].status == ClusterStatus.PENDING:
            sheet.changes.append(RetryNow(task.attempt))
    if starts:
        return "seeking"
    if roomless:
        since = max((task.attempt.made_at for task in roomless if task.attempt), default=sheet.now)
        sheet.requeue_at(since + _SEEKING_S)
        return "stalled" if sheet.now >= since + _SEEKING_S else "seeking"
    if unstarted:
        return "stalled"
    return (
        "launching" if any(not cluster.established and cluster.goal == "up" for cluster in clusters) else None
    )


def _has_room(cluster: Cluster) -> bool:
    return cluster.has_room or cluster.established or cluster.goal != "up"


def _is_ready(sheet: JobStep, task: TaskRun) -> bool:
    if sheet.now < task.retry_at:
        sheet.requeue_at(task.retry_at)
        return False
    if not task.leaving:
        return True
    sheet.requeue_at(task.left_at + _RESERVATION_S)
    return sheet.now < task.left_at + _RESERVATION_S
