"""What a managed job's page shows."""

from __future__ import annotations

import asyncio
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Struct
from sqlalchemy import Connection

from skyhop.control.clusters.describe import cluster_record
from skyhop.control.jobs import describe
from skyhop.server.calls import context, reply
from skyhop.server.guard import allow, who
from skyhop.server.routes.jobs import catch_up, find
from skyhop.spec import task_display
from skyhop.spec.types import DagSpec
from skyhop.store import managed_rows, rows
from skyhop.store.managed import Attempt, ManagedJob
from skyhop.wire.clusters import LogRef
from skyhop.wire.jobs import JobOutcome, ManagedJobRecord
from skyhop.wire.requests import Event

router = APIRouter(prefix="/jobs/{job_id}")

_MOST_ATTEMPTS = 100  # of each task; the latest
_MOST_EVENTS = 500


class AttemptRecord(Struct):
    task_id: int
    number: int
    status: str  # of its job on the cluster, or LOST
    reason: str
    infra: str
    made_at: float
    started_at: float | None
    ended_at: float | None
    restarts: int  # by the back end itself
    log: LogRef | None  # once it has reached a node


class JobPage(Struct):
    outcome: JobOutcome
    workspace: str
    tasks: list[ManagedJobRecord]
    attempts: list[AttemptRecord]
    events: list[Event]
    now: float


@router.get("")
@allow("viewer", reply=JobPage)
async def page(request: Request, job_id: int) -> Response:
    ctx = context(request)
    await catch_up(ctx)
    job, now = await _visible(request, job_id), ctx.deps.clock()

    def read(db: Connection) -> JobPage:
        events = describe.story(db, job).events[-_MOST_EVENTS:]
        tasks = describe.records(job, now)
        return JobPage(describe.outcome(job), job.workspace, tasks, _attempts(db, job), events, now)

    return reply(await ctx.deps.db.run(read))


@router.get("/task-file")
@allow("viewer", reply=str)
async def task_file(request: Request, job_id: int) -> Response:
    """Empty for a job that ended before task files were kept."""
    job = await _visible(request, job_id)

    def read(db: Connection) -> list[dict[str, Any]]:
        if kept := managed_rows.task_file(db, job_id):
            return msgspec.json.decode(kept, type=list[dict[str, Any]])
        tasks = tuple(order.task for order in managed_rows.orders(db, job_id))
        dag = DagSpec(name=job.name, tasks=tasks, execution="parallel" if job.is_group else "serial")
        return task_display.without_secrets(dag) if tasks else []

    documents = await context(request).deps.db.run(read)
    return reply(
        await asyncio.to_thread(lambda: task_display.to_yaml_text(task_display.redact_documents(documents)))
    )


async def _visible(request: Request, job_id: int) -> ManagedJob:
    job = await find(context(request), job_id)
    who(request).must_see(f"Job {job_id}", job.user, job.workspace)
    return job


def _attempts(db: Connection, job: ManagedJob) -> list[AttemptRecord]:
    found = []
    for task_id, task in enumerate(job.tasks):
        # One that never reached a node is not in the history, and is of interest only while it is the last.
        last = task.attempt or task.leaving or task.last_left
        attempts = list(enumerate(dict.fromkeys(filter(None, [*task.history, last])), 1))
        for number, attempt in attempts[-_MOST_ATTEMPTS:]:
            if record := _attempt(db, task_id, number, attempt):
                found.append(record)
    return found


def _attempt(db: Connection, task_id: int, number: int, attempt: Attempt) -> AttemptRecord | None:
    cluster, job = rows.cluster(db, attempt.cluster_id), rows.job(db, attempt.cluster_id, attempt.job_id)
    if cluster is None or job is None:
        return None
    return AttemptRecord(
        task_id,
        number,
        status="LOST" if job.cause == "lost" else job.status,
        reason=job.reason or ("" if job.finished else cluster.reason),
        infra=cluster_record(cluster).infra,
        made_at=attempt.made_at,
        started_at=job.started_at,
        ended_at=job.ended_at or cluster.ended_at,
        restarts=job.restarts,
        log=LogRef(cluster.id, str(job.id), cluster.name) if job.node_uids else None,
    )
