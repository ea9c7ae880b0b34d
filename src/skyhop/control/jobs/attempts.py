"""One task: following its attempt, judging how that ended, and seeing it gone before the next."""

from __future__ import annotations

from skyhop.control.jobs.changes import EndAttempt
from skyhop.control.jobs.step import JobStep
from skyhop.placement.rank import place, shape
from skyhop.store.managed import TaskRun
from skyhop.store.records import Cluster, Job
from skyhop.wire.jobs import ManagedJobStatus as Status
from skyhop.wire.statuses import JobStatus

# How long a result waits for its cluster's removal, and a replacement for a fence that cannot be had.
_REMOVAL_PATIENCE_S = 60
# Attempts that keep ending sooner than this are spaced out.
_LASTING_S = 60
_FREE_QUICK_ENDS = 3
_MAX_PAUSE_S = 300


def advance(sheet: JobStep, task: TaskRun) -> None:
    if task.attempt and task.attempt in sheet.given.rows:
        _follow(sheet, task, *sheet.given.rows[task.attempt])
    elif task.attempt:
        _recover(sheet, task, "The record of its cluster is gone.")
    if task.verdict is None and task.cancel_reason is not None:
        conclude(sheet, task, Status.CANCELLED, task.cancel_reason)
    if task.leaving:
        _see_off(sheet, task)
    if task.verdict is not None and not task.status.is_terminal():
        _publish(sheet, task, task.verdict)


def conclude(sheet: JobStep, task: TaskRun, verdict: Status, reason: str) -> None:
    release(sheet, task)
    task.verdict, task.reason = verdict, reason


def release(sheet: JobStep, task: TaskRun) -> None:
    _stop_clock(task, sheet.now)
    if task.attempt:
        sheet.changes.append(EndAttempt(task.attempt))
        task.leaving, task.attempt, task.left_at, task.adopted_restarts = task.attempt, None, sheet.now, 0


def show_waiting(sheet: JobStep, task: TaskRun, reason: str, *, has_room: bool = False) -> None:
    first = Status.STARTING if has_room else Status.PENDING
    sheet.show(task, Status.RECOVERING if task.recoveries else first, reason)


def _follow(sheet: JobStep, task: TaskRun, cluster: Cluster, job: Job) -> None:
    _note(sheet, task, cluster, job)
    lost_at = None if cluster.silent_since is None else cluster.silent_since + sheet.job.lost_after_s
    if lost_at is not None:
        sheet.requeue_at(lost_at)
    if job.finished:
        _judge(sheet, task, cluster, job)
    elif lost_at is not None and sheet.now >= lost_at:
        task.was_silent = True
        if job.verdict == JobStatus.SUCCEEDED:
            conclude(sheet, task, Status.SUCCEEDED, "")
        else:
            _recover(sheet, task, f"Given up after {sheet.job.lost_after_s:g} s of silence. {cluster.reason}")
    elif job.cause == "lost":
        # No need to wait for its last output: the cluster's removal does, and that is waited for.
        _recover(sheet, task, job.reason)
    elif not job.verdict and _is_overdue(sheet, task, cluster):
        conclude(
            sheet,
            task,
            Status.FAILED,
            f"It ran for longer than --max-duration, {sheet.job.max_duration_s:g} s.",
        )
    elif task.running_since is not None:
        sheet.show(task, Status.RUNNING, cluster.reason)
    else:
        show_waiting(sheet, task, cluster.reason, has_room=cluster.has_room)


def _is_overdue(sheet: JobStep, task: TaskRun, cluster: Cluster) -> bool:
    job = sheet.job
    if job.max_duration_s is None or task.running_since is None:
        return False
    if cluster.id in sheet.given.behind:  # it may have ended in time, while the server was off
        sheet.requeue_at(sheet.now + 1)
        return False
    ran_s = task.ran_s if job.is_group else sum(each.ran_s for each in job.tasks)
    deadline = task.running_since + job.max_duration_s - ran_s
    sheet.requeue_at(deadline)
    return sheet.now >= deadline


def _note(sheet: JobStep, task: TaskRun, cluster: Cluster, job: Job) -> None:
    assert task.attempt is not None
    if plan := cluster.plan or next(reversed(cluster.abandoned_plans), None):
        task.infra, task.resources = place(plan.choice.offer), f"{plan.num_nodes}x({shape(plan.choice)})"
    if job.restarts > task.adopted_restarts:
        task.recoveries += job.restarts - task.adopted_restarts
        task.adopted_restarts = job.restarts
        sheet.tell("info", task, "Its node was lost, and the back end started it again.")
        _stop_clock(task, job.seen_at)
    if job.started_at is not None and task.running_since is None:
        task.running_since, task.started_at = job.started_at, task.started_at or job.started_at
        sheet.show(task, Status.RUNNING)
    if job.node_uids and task.attempt not in task.history:
        task.history += (task.attempt,)
        sheet.tell("info", task, f"Attempt {len(task.history)} is on {cluster.name} ({task.infra}).")
    if job.ended_at is not None and (job.finished or job.cause == "lost"):
        _stop_clock(task, job.ended_at)


def _stop_clock(task: TaskRun, at: float) -> None:
    if task.running_since is not None:
        task.ran_s, task.running_since = task.ran_s + max(0, at - task.running_since), None


def _judge(sheet: JobStep, task: TaskRun, cluster: Cluster, job: Job) -> None:
    task.exit_code = job.exit_code
    if job.status == JobStatus.SUCCEEDED:
        conclude(sheet, task, Status.SUCCEEDED, job.reason)
    elif job.cause in ("program", "setup", "memory"):
        _judge_error(sheet, task, job)
    elif cluster.unschedulable is not None:
        failed = Status.FAILED_PRECHECKS if cluster.unschedulable == "invalid" else Status.FAILED_NO_RESOURCE
        conclude(sheet, task, failed, job.reason)
    elif job.node_at_fault:
        _recover(sheet, task, job.reason)
    elif job.cause == "undelivered" and job.failure and job.failure.kind == "CommandError":
        conclude(sheet, task, Status.FAILED_SETUP, job.reason)
    elif job.cause == "undelivered" and job.failure and job.failure.kind == "ResourcesMismatchError":
        conclude(sheet, task, Status.FAILED_PRECHECKS, job.reason)
    else:
        _recover(sheet, task, job.reason)


def _judge_error(sheet: JobStep, task: TaskRun, job: Job) -> None:
    recovery = task.recovery
    if job.exit_code in recovery.recover_on_exit_codes:
        _recover(sheet, task, f"{job.reason} That is in recover_on_exit_codes.")
    elif task.restarts_on_errors < recovery.max_restarts_on_errors:
        task.restarts_on_errors += 1
        _recover(
            sheet,
            task,
            f"{job.reason} Restart {task.restarts_on_errors} of {recovery.max_restarts_on_errors}.",
        )
    else:
        failed = Status.FAILED_SETUP if job.status == JobStatus.FAILED_SETUP else Status.FAILED
        conclude(sheet, task, failed, job.reason)


def _recover(sheet: JobStep, task: TaskRun, reason: str) -> None:
    assert task.attempt is not None
    task.quick_ends = task.quick_ends + 1 if sheet.now - task.attempt.made_at < _LASTING_S else 0
    if task.quick_ends > _FREE_QUICK_ENDS:
        task.retry_at = sheet.now + min(_MAX_PAUSE_S, 1 << min(task.quick_ends - _FREE_QUICK_ENDS - 1, 10))
    task.recoveries += task.started_at is not None
    task.exit_code = None
    sheet.tell("info", task, f"The attempt is over. {reason}")
    release(sheet, task)
    show_waiting(sheet, task, reason)


def _see_off(sheet: JobStep, task: TaskRun) -> None:
    assert task.leaving is not None
    cluster, job = sheet.given.rows.get(task.leaving, (None, None))
    if cluster and job:
        if job.node_uids and task.leaving not in task.history:
            task.history += (task.leaving,)
        given_s = cluster.grace_s if sheet.job.pool is None else job.grace_s
        if not job.finished and given_s < sheet.job.grace_s:
            sheet.changes.append(EndAttempt(task.leaving))
        is_gone = cluster.ended_at is not None or (
            sheet.job.pool is not None and job.finished and not task.was_silent
        )
        # Nobody can fence a machine that does not answer. A back end that does not is waited for.
        may_give_up, deadline = task.was_silent and job.finished, task.left_at + _REMOVAL_PATIENCE_S
        if not is_gone and not (may_give_up and sheet.now >= deadline):
            if may_give_up:
                sheet.requeue_at(deadline)
            if task.verdict is None and task.left_at < sheet.now:
                show_waiting(
                    sheet, task, f"Waiting for the last attempt to be gone. {cluster.reason}".strip()
                )
            return
    if task.was_silent:
        sheet.tell(
            "warning", task, "If its machine is cut off and not dead, the old attempt may still run there."
        )
    task.last_left, task.leaving, task.was_silent = task.leaving, None, False


def _publish(sheet: JobStep, task: TaskRun, verdict: Status) -> None:
    """Once nothing is left. A cancelled task may still be running until then, so it waits for ever."""
    task.ended_at = task.ended_at or sheet.now
    if task.leaving and verdict == Status.CANCELLED:
        sheet.show(task, Status.CANCELLING, task.reason)
    elif task.leaving and sheet.now < (deadline := task.left_at + _REMOVAL_PATIENCE_S):
        sheet.requeue_at(deadline)
        sheet.show(task, Status.WINDING_DOWN, task.reason)
    else:
        sheet.show(task, verdict, task.reason)
