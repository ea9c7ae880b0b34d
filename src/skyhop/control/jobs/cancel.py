"""Marks jobs as cancelled. Their controller does the rest, whatever state they are in."""

from __future__ import annotations

from fnmatch import fnmatchcase

from sqlalchemy import Connection

from skyhop.control.jobs.decide import status
from skyhop.spec.errors import InvalidTaskError, JobNotFoundError
from skyhop.store import managed_rows
from skyhop.store.managed import ManagedJob, TaskRun
from skyhop.wire.jobs import JobsCancelCall, JobsQuery


def cancel(db: Connection, call: JobsCancelCall, user: str) -> list[int]:
    """Cancels the jobs that the call names. Returns the ids of those that had not ended."""
    selectors = [bool(call.job_ids), call.name is not None, call.pool is not None, call.all or call.all_users]
    if selectors.count(True) != 1:
        raise InvalidTaskError("Give exactly one of: job ids, a name, a pool, or all.")
    everyones = call.all_users or call.pool is not None
    query = JobsQuery(
        call.job_ids or None, call.name, call.pool, skip_finished=not call.job_ids, all_users=everyones
    )
    # The query may ignore case, which is good for listing and not for this.
    jobs = [job for job in managed_rows.find_jobs(db, query, user) if fnmatchcase(job.name, call.name or "*")]
    if missing := sorted(set(call.job_ids) - {job.id for job in jobs}):
        raise JobNotFoundError(
            f"There is no managed job {missing[0]}.", hint="`skyhop jobs queue` lists them."
        )
    return [
        job.id
        for job in reversed(jobs)
        if mark_cancelled(db, job, f"Cancelled by {user}.", call.task, call.grace_s)
    ]


def mark_cancelled(
    db: Connection, job: ManagedJob, reason: str, task: int | str | None = None, grace_s: int | None = None
) -> bool:
    tasks = [each for each in chosen_tasks(job, task) if not each.status.is_terminal()]
    # A later `cancel` may lengthen the grace of a task that is being cancelled, but never shortens it.
    least_s = job.grace_s if any(each.cancel_reason is not None for each in tasks) else 0
    for each in tasks:
        each.cancel_reason = each.cancel_reason or reason
    if tasks:
        job.grace_s = job.grace_s if grace_s is None else max(least_s, grace_s)
        managed_rows.save_job(db, job, status(job))
    return bool(tasks)


def chosen_tasks(job: ManagedJob, task: int | str | None) -> list[TaskRun]:
    """The job's task with that name or index, or all of them for None."""
    found = [
        each for index, each in enumerate(job.tasks) if task is None or str(task) in (each.name, str(index))
    ]
    if not found:
        raise JobNotFoundError(
            f"Job {job.id} has no task {task}. It has: {', '.join(t.name for t in job.tasks)}."
        )
    return found
