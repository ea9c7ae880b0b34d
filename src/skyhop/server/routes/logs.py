"""Streaming a job's or a hook's output. `wire/frames.py` describes the stream."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from itertools import product
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import StreamingResponse
from sqlalchemy import Connection

from skyhop.control.clusters import describe
from skyhop.server.calls import HEARTBEAT_S, context, reply
from skyhop.server.context import Context
from skyhop.server.guard import allow, who
from skyhop.server.routes.clusters import latest
from skyhop.spec.errors import ClusterDoesNotExist, JobNotFoundError
from skyhop.store import rows
from skyhop.store.logs import Log
from skyhop.wire.clusters import JobRecord, LogRef
from skyhop.wire.frames import Frame, frame
from skyhop.wire.statuses import JobStatus

router = APIRouter(prefix="/api/v1")

# A wait that ends sooner than this is not worth a line.
_NOTICE_AFTER_S = 0.5


@router.get("/clusters/{name}/log")
@allow("viewer", reply=LogRef)
async def find_log(
    request: Request,
    name: str,
    job: int | None = None,
    hook: Literal["", "stop", "down", "preemption"] | None = None,
) -> Response:
    """Of the latest job by default. An empty `hook` means whichever event has a log."""
    cluster, deps = await latest(request, name), context(request).deps
    if hook is not None:
        namesakes = await deps.db.run(lambda db: rows.find_clusters(db, ended_since=0, name=name))
        # A managed job's attempts share a name, and the one that was preempted is seldom the latest.
        attempts = [each for each in namesakes if cluster.owner and each.owner == cluster.owner] or [cluster]
        for each, event in product(attempts, [hook] if hook else ["down", "preemption", "stop"]):
            if deps.logs.get(each.id, f"hook-{event}").size:
                return reply(LogRef(each.id, f"hook-{event}", f"hook-{event}"))
        raise JobNotFoundError(f"No {hook + ' ' if hook else ''}hook has written anything on cluster {name}.")
    job_id = cluster.jobs_made if job is None else job
    exists = 0 < job_id <= cluster.jobs_made
    found = await deps.db.run(lambda db: rows.job(db, cluster.id, job_id)) if exists else None
    if found is None:
        raise JobNotFoundError(f"Cluster {name} has no job{'s' if job is None else f' {job}'}.")
    return reply(LogRef(cluster.id, str(found.id), describe.log_label(found)))


@router.get("/logs/{cluster_id}/{name}")
@allow("viewer", reply="application/octet-stream")
async def stream_log(
    request: Request,
    cluster_id: Annotated[str, Path(pattern=r"^[0-9a-f]+$", max_length=32)],
    name: Annotated[str, Path(pattern=r"^([0-9]{1,18}|hook-[a-z]+)$", max_length=32)],
    follow: bool = False,
    tail: Annotated[int, Query(ge=0)] = 0,
    offset: Annotated[int, Query(ge=0, lt=2**63)] = 0,
) -> Response:
    """From byte `offset`, or the last `tail` lines."""
    ctx, me = context(request), who(request)
    if me.role != "admin":
        if (cluster := await ctx.deps.db.run(lambda db: rows.cluster(db, cluster_id))) is None:
            raise ClusterDoesNotExist("The server no longer has that cluster's logs.")
        me.must_see("That log", cluster.user, cluster.spec.access.workspace)
    if tail:
        offset, _ = await ctx.deps.logs.get(cluster_id, name).tail(tail)
    return StreamingResponse(
        _frames(ctx, cluster_id, name, offset, follow), media_type="application/octet-stream"
    )


async def _frames(
    ctx: Context, cluster_id: str, name: str, offset: int, follow: bool
) -> AsyncIterator[bytes]:
    deps, told, explained = ctx.deps, "", False
    log, quiet_s = deps.logs.get(cluster_id, name), _NOTICE_AFTER_S

    def read_job(db: Connection, *, explain: bool = not follow) -> tuple[JobRecord | None, bool]:
        """Why it waits takes the whole queue to tell, so that is left until it can be shown."""
        cluster, job = (
            rows.cluster(db, cluster_id),
            rows.job(db, cluster_id, int(name)) if name.isdigit() else None,
        )
        if cluster is None or job is None:
            return None, True
        jobs = rows.open_jobs(db, cluster_id) if explain and job.status == JobStatus.PENDING else [job]
        return next(r for r in describe.job_records(cluster, jobs) if r.job_id == job.id), job.finished

    with (
        deps.signals.watch(cluster_id, deps.logs.subject(cluster_id, name)) as changed,
        deps.signals.watch(cluster_id) as job_changed,
        deps.logs.following(cluster_id),
    ):
        yield frame(Frame.DATA, offset)
        await ctx.clusters.read_logs_now(cluster_id, wait=not follow)
        job, sealed = await deps.db.run(read_job)
        while True:
            # The job was read first: once it is sealed, what follows is all that there is.
            end = log.size
            while offset < end:
                offset = log.seek(offset)
                data = log.read(offset)
                offset += len(data)
                yield frame(Frame.DATA, offset, data)
                await asyncio.sleep(0)  # sending to a reader that has left never waits
            if sealed or not follow:
                yield frame(Frame.END, offset, msgspec.json.encode(job))
                return
            is_queued = not explained and job is not None and job.status == JobStatus.PENDING
            if not await changed.wait(quiet_s if is_queued or _reason(job, log) != told else HEARTBEAT_S):
                if is_queued:
                    (job, sealed), explained = await deps.db.run(partial(read_job, explain=True)), True
                if _reason(job, log) == told:
                    yield frame(Frame.DATA, offset)
                else:
                    told = _reason(job, log)
                    yield frame(Frame.NOTICE, offset, told.encode())
            if job_changed.take():
                (job, sealed), explained = await deps.db.run(read_job), False


def _reason(job: JobRecord | None, log: Log) -> str:
    return log.trouble or (job.reason if job and not job.status.is_terminal() else "")
