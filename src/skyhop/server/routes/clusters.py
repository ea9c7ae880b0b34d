"""Reading clusters and their queues."""

from __future__ import annotations

import asyncio
import re
from fnmatch import fnmatchcase
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from msgspec.structs import replace
from sqlalchemy import Connection

from skyhop.control.clusters import describe
from skyhop.control.clusters.commands import missing_cluster
from skyhop.control.principal import Principal
from skyhop.providers.base import HasPorts
from skyhop.server.calls import CATCH_UP_S, context, reply, shared_reads, user
from skyhop.server.guard import allow, who
from skyhop.server.name_hints import namesake
from skyhop.server.routes import jobs as managed
from skyhop.server.routes import services
from skyhop.spec.errors import ClusterDoesNotExist, ClusterNotUpError, NoCapacity
from skyhop.store import managed_rows, queues, rows
from skyhop.store.database import Database
from skyhop.store.records import Cluster, Job
from skyhop.wire.clusters import ClusterRecord, JobRecord, Story
from skyhop.wire.jobs import JobsQuery
from skyhop.wire.requests import Event
from skyhop.wire.statuses import ClusterStatus, JobStatus

router = APIRouter(prefix="/api/v1/clusters")

_RECENTLY_S = 3600
_STATUS_CATCH_UP_S = 3
_PLAIN_NAME = re.compile(r"[\w.-]+", re.ASCII)


@router.get("")
@allow("viewer", reply=list[ClusterRecord])
async def status(
    request: Request,
    name: Annotated[list[str] | None, Query()] = None,
    refresh: bool = False,
    all_users: bool = False,
    gone: bool = False,
) -> Response:
    """`name` may hold globs. With `gone`, clusters that went within the hour are listed too."""
    ctx, me = context(request), who(request)
    only = name[0] if name and len(name) == 1 and _PLAIN_NAME.fullmatch(name[0]) else None

    def read(db: Connection) -> list[tuple[Cluster, ClusterRecord]]:
        since = ctx.deps.clock() - _RECENTLY_S if gone else None
        clusters = rows.find_clusters(db, ended_since=since, owned=False, name=only)
        return [(cluster, describe.cluster_record(cluster)) for cluster in clusters]

    async def find() -> list[tuple[Cluster, ClusterRecord]]:
        reading = ctx.deps.db.run(read) if only else shared_reads(request).run(f"clusters, gone={gone}", read)
        return [
            (cluster, record)
            for cluster, record in await reading
            if (not name or any(fnmatchcase(cluster.name, pattern) for pattern in name))
            and (all_users or cluster.user == me.name or cluster.name in (name or ()))
            and me.sees(cluster.user, cluster.spec.access.workspace)
        ]

    found = await find()
    ctx.clusters.check_backends(cluster for cluster, _ in found)
    for cluster, _ in found if refresh else ():
        if cluster.ended_at is None:
            ctx.clusters.refresh(cluster.id)
    if ctx.clusters.behind:
        # Counted from the server's start, so that a back end which hangs slows only the first calls.
        left_s = 2 * CATCH_UP_S if refresh else ctx.started_at + _STATUS_CATCH_UP_S - ctx.deps.clock()
        await ctx.clusters.catch_up([cluster.id for cluster, _ in found], left_s)
        found = await find()
    records = []
    for cluster, record in found:
        if cluster.id in ctx.clusters.behind and cluster.status == ClusterStatus.UP:
            record = replace(
                record, status=ClusterStatus.UNKNOWN, reason="The back end has not answered yet."
            )
        if gone or record.status != ClusterStatus.GONE:
            records.append(record)
    return reply(records)


@router.get("/{name}/jobs")
@allow("viewer", reply=list[JobRecord])
async def queue(
    request: Request,
    name: str,
    skip_finished: bool = False,
    all_users: bool = False,
    id: Annotated[list[int] | None, Query(max_length=500)] = None,
    newest: bool = False,
) -> Response:
    """Only those with an `id` that is given, or else with `newest` only the last that was submitted."""
    cluster, me = await latest(request, name), user(request)

    def read(db: Connection) -> list[JobRecord]:
        others: list[Job] = []
        if id or newest:
            jobs = queues.named_or_latest_jobs(db, cluster.id, id or ())
            if any(job.status == JobStatus.PENDING for job in jobs):  # the rest say why it waits
                shown = {job.id for job in jobs}
                others = [job for job in rows.open_jobs(db, cluster.id) if job.id > 0 and job.id not in shown]
        else:
            jobs = rows.open_jobs(db, cluster.id)
        jobs = sorted((job for job in jobs if job.id > 0), key=lambda job: -job.id)
        return describe.job_records(cluster, jobs + others)[: len(jobs)]

    database = context(request).deps.db
    records = await database.run(read)
    if not (id or newest or skip_finished):
        records = await _with_finished(database, cluster, records)
    return reply(
        [
            r
            for r in records
            if (all_users or r.username == me) and not (skip_finished and r.status.is_terminal())
        ]
    )


async def _with_finished(
    database: Database, cluster: Cluster, unfinished: list[JobRecord]
) -> list[JobRecord]:
    """Newest first. A cluster may have run very many, so they are read a page at a time."""
    found = {record.job_id: record for record in unfinished}
    page = await database.run(partial(rows.listed_jobs, cluster_id=cluster.id, limit=rows.PAGE))
    while True:
        for record in describe.job_records(cluster, [job for job in page if job.finished]):
            found[record.job_id] = record
        if len(page) < rows.PAGE:
            return sorted(found.values(), key=lambda record: -record.job_id)
        page = await database.run(
            partial(rows.listed_jobs, cluster_id=cluster.id, before=page[-1].id, limit=rows.PAGE)
        )


@router.get("/{name}/story")
@allow("viewer", reply=Story)
async def story(request: Request, name: str) -> Response:
    """Of the cluster, or else of the service, or of the managed job with this id or name."""
    if told := await services.story(request, name):
        return reply(told)
    if job_id := await context(request).deps.db.run(lambda db: _job_meant(db, name, who(request))):
        return await managed.story(request, job_id)
    cluster = await latest(request, name)

    def read(db: Connection) -> tuple[list[Event], list[str]]:
        jobs = describe.job_records(cluster, [job for job in rows.open_jobs(db, cluster.id) if job.id > 0])
        waits = [
            f"Job {job.job_id}: {job.reason}" for job in jobs if job.reason and job.reason != cluster.reason
        ]
        return rows.events_after(db, cluster.id), waits[:10]

    events, waits = await context(request).deps.db.run(read)
    return reply(
        Story(cluster.name, cluster.status, "\n".join(filter(None, [cluster.reason, *waits])), events)
    )


@router.get("/{name}/endpoints")
@allow("viewer", reply=dict[int, str])
async def endpoints(
    request: Request, name: str, wait_s: Annotated[float, Query(ge=0, le=600)] = 60
) -> Response:
    cluster, deps = await latest(request, name), context(request).deps
    if cluster.plan is None or cluster.status not in (ClusterStatus.UP, ClusterStatus.UNKNOWN):
        raise ClusterNotUpError(f"Cluster {name} is {cluster.status}, so it has no endpoints.")
    provider = deps.providers[cluster.plan.choice.offer.provider]
    if not cluster.opened_ports or not isinstance(provider, HasPorts):
        return reply({})
    deadline = deps.clock() + wait_s
    while True:
        try:
            return reply(await provider.endpoints(cluster.plan))
        except NoCapacity:
            if deps.clock() >= deadline or await request.is_disconnected():
                raise
        await asyncio.sleep(0.5)


def _job_meant(db: Connection, name: str, me: Principal) -> int | None:
    """No cluster's name is a number. A name means a live cluster first, and then whichever is newer."""
    if name.isascii() and name.isdecimal():
        return int(name[:18])
    cluster = rows.latest_cluster(db, name)
    if cluster and not me.sees(cluster.user, cluster.spec.access.workspace):
        cluster = None
    if cluster and cluster.goal != "down":
        return None
    newer = JobsQuery(name=name, after=cluster.created_at if cluster else None, limit=1)
    return next((job.id for job in managed_rows.find_jobs(db, newer, me.name)), None)


def missing(db: Connection, me: Principal, name: str) -> ClusterDoesNotExist:
    """Only an admin is offered names that may be another's."""
    if other := namesake(db, me, name):
        return ClusterDoesNotExist(f"There is no cluster named {name}. {other}")
    if me.role == "admin":
        return missing_cluster(db, name)
    return ClusterDoesNotExist(f"There is no cluster named {name}. `skyhop status` lists the clusters.")


async def latest(request: Request, name: str) -> Cluster:
    """The live cluster of that name or else the last one, up to date, if the caller may see it."""
    ctx, me = context(request), who(request)

    def find(db: Connection) -> Cluster:
        if cluster := rows.latest_cluster(db, name):
            me.must_see(f"Cluster {name}", cluster.user, cluster.spec.access.workspace)
            return cluster
        raise missing(db, me, name)

    cluster = await ctx.deps.db.run(find)
    if cluster.id not in ctx.clusters.behind:
        return cluster
    await ctx.clusters.catch_up([cluster.id], CATCH_UP_S)
    return await ctx.deps.db.run(find)
