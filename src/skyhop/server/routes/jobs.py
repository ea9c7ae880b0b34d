"""Submitting, listing, cancelling and waiting for managed jobs."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import msgspec
from fastapi import APIRouter, Request, Response
from sqlalchemy import Connection

from skyhop.control.admission.workspaces import must_enter
from skyhop.control.jobs import describe, submit
from skyhop.control.jobs.cancel import cancel
from skyhop.control.principal import Principal
from skyhop.server.calls import access_of, body, context, record_once, replayed, reply, shared_reads, user
from skyhop.server.context import Context
from skyhop.server.guard import allow, who
from skyhop.spec.errors import JobNotFoundError, SkyhopError
from skyhop.store import managed_rows, records, rows
from skyhop.store.managed import ManagedJob
from skyhop.wire.clusters import Story
from skyhop.wire.jobs import (
    JobOutcome,
    JobsCancelCall,
    JobsLaunchCall,
    JobsPage,
    JobsQuery,
    JobsSubmitted,
    JobsWaitCall,
    ManagedJobRecord,
)
from skyhop.wire.requests import RequestRecord
from skyhop.wire.statuses import RequestStatus

router = APIRouter(prefix="/api/v1/jobs")

# Counted from the server's start, so that a back end which hangs slows only the first calls.
_CATCH_UP_S = 5


@router.post("/launch")
@allow("user", call=JobsLaunchCall, reply=RequestRecord)
async def launch(request: Request) -> Response:
    """The request that it returns has already finished: the jobs are stored."""
    call, ctx = await body(request, JobsLaunchCall), context(request)
    try:
        admitted = await ctx.submitter.admit(call, access_of(request, call.caller), user(request))
    except SkyhopError:
        if earlier := await replayed(request, call.caller):
            return reply(earlier)
        raise

    def write(db: Connection) -> None:
        if call.pool and (pool := managed_rows.pool(db, call.pool)):
            order = pool.order
            must_enter(who(request), f"Pool {pool.name}", pool.user, order.access, order.task.resources)
        added = submit.store(db, admitted)
        result = JobsSubmitted([job.id for job in added], admitted.recovery, list(admitted.warnings))
        rows.add_request(db, finished("jobs.launch", call.caller.request_id, request, added[0].name, result))

    record = await record_once(request, call.caller, write)
    return reply(record)


@router.post("/queue")
@allow("viewer", call=JobsQuery, reply=JobsPage)
async def queue(request: Request) -> Response:
    query, ctx, me = await body(request, JobsQuery), context(request), who(request)
    await catch_up(ctx)

    def listed(db: Connection, ids: Sequence[int]) -> list[ManagedJobRecord]:
        now = ctx.deps.clock()
        return [
            record for job in managed_rows.jobs_with_ids(db, ids) for record in describe.records(job, now)
        ]

    def read(db: Connection) -> tuple[JobsPage, Sequence[int]]:
        everything = JobsQuery(all_users=query.all_users)
        ids = managed_rows.find_job_ids(db, query, me.name, barred=me.hidden_workspaces)
        found = listed(db, ids[: rows.PAGE])
        counts = managed_rows.count_jobs(db, everything, me.name, barred=me.hidden_workspaces)
        is_filtered = msgspec.structs.replace(query, limit=None, offset=0) != everything
        matching = (
            managed_rows.count_jobs(db, query, me.name, barred=me.hidden_workspaces)
            if is_filtered
            else counts
        )
        return JobsPage(found, sum(matching.values()), counts, sum(counts.values())), ids

    page, ids = await ctx.deps.db.run(read)
    for at in range(rows.PAGE, len(ids), rows.PAGE):
        page.records.extend(await ctx.deps.db.run(partial(listed, ids=ids[at : at + rows.PAGE])))
    return reply(page)


@router.get("/in-use")
@allow("viewer", reply=list[str])
async def in_use(request: Request) -> Response:
    """Which of "jobs" and "pools" there are unfinished ones of."""
    return reply(await shared_reads(request).run("in use", managed_rows.in_use))


@router.post("/cancel")
@allow("user", call=JobsCancelCall, reply=list[int])
async def cancel_jobs(request: Request) -> Response:
    """Returns the ids of the jobs that are now being cancelled."""
    call, ctx = await body(request, JobsCancelCall), context(request)
    ids = await ctx.deps.db.run(lambda db: _cancel(db, call, who(request)))
    return reply(ids)


@router.post("/wait")
@allow("viewer", call=JobsWaitCall, reply=list[JobOutcome])
async def wait(request: Request) -> Response:
    """Returns those that are unfinished when the time is up, or else the last."""
    call, deps = await body(request, JobsWaitCall), context(request).deps
    outcomes: list[JobOutcome] = []
    deadline = deps.clock() + call.timeout_s
    await catch_up(context(request))
    for job_id in call.job_ids:
        with deps.signals.watch(managed_rows.subject(job_id)) as changed:
            while True:
                outcome = describe.outcome(await find_visible(request, job_id), call.task)
                if outcome.status.is_terminal() or not await changed.wait(deadline - deps.clock()):
                    break
        outcomes.append(outcome)
    return reply([each for each in outcomes if not each.status.is_terminal()] or outcomes[-1:])


@router.get("/{job_id}/story")
@allow("viewer", reply=Story)
async def story(request: Request, job_id: int) -> Response:
    ctx = context(request)
    await catch_up(ctx)
    job = await find_visible(request, job_id)
    return reply(await ctx.deps.db.run(lambda db: describe.story(db, job)))


def _cancel(db: Connection, call: JobsCancelCall, me: Principal) -> list[int]:
    """A refusal undoes the transaction, and so all that was marked."""
    if call.all_users:
        me.must_be_admin("cancel all users' jobs")
    ids = cancel(db, call, me.name)
    for job_id in () if me.role == "admin" else {*ids, *call.job_ids}:
        if job := managed_rows.job(db, job_id):
            me.must_own(f"Managed job {job_id}", job.user)
    return ids


def finished(
    name: str, request_id: str, request: Request, subject_name: str, result: object
) -> records.Request:
    """A request that was done in its own transaction. Storing it lets the call be repeated safely."""
    now = context(request).deps.clock()
    row = records.Request(
        request_id, name, user(request), now, "", subject_name, status=RequestStatus.SUCCEEDED
    )
    row.result, row.finished_at = msgspec.to_builtins(result), now
    return row


async def find(ctx: Context, job_id: int) -> ManagedJob:
    if job := await ctx.deps.db.run(lambda db: managed_rows.job(db, job_id)):
        return job
    raise JobNotFoundError(f"There is no managed job {job_id}. `skyhop jobs queue` lists them.")


async def find_visible(request: Request, job_id: int) -> ManagedJob:
    job = await find(context(request), job_id)
    who(request).must_see(f"Managed job {job_id}", job.user, job.workspace)
    return job


async def catch_up(ctx: Context) -> None:
    """A server that has just started learns what happened while it was off before it reports on jobs."""
    if (left_s := ctx.started_at + _CATCH_UP_S - ctx.deps.clock()) > 0:
        with suppress(TimeoutError):
            async with asyncio.timeout(left_s):
                await ctx.clusters.catch_up(list(ctx.clusters.behind), left_s)
                await ctx.jobs.settle()
