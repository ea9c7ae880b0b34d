"""What a cluster's page shows."""

from __future__ import annotations

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from msgspec import Struct
from sqlalchemy import Connection, func, select

from skyhop.control.clusters import describe
from skyhop.server.calls import context, reply
from skyhop.server.guard import allow, who
from skyhop.server.routes.clusters import latest
from skyhop.store import rows, tables
from skyhop.store.records import Job
from skyhop.wire.clusters import ClusterRecord, JobRecord
from skyhop.wire.requests import Event

router = APIRouter()

_PAGE_SIZE = 50  # as in `dashboard/parts/lists.js`
_MOST_EVENTS = 500


class ClusterPage(Struct):
    id: str
    cluster: ClusterRecord
    jobs: list[JobRecord]
    total_jobs: int
    events: list[Event]


@router.get("/clusters/{name}")
@allow("viewer", reply=ClusterPage)
async def page(request: Request, name: str, offset: Annotated[int, Query(ge=0, lt=2**31)] = 0) -> Response:
    cluster, jobs = await latest(request, name), tables.jobs.c
    who(request).must_see(f"Cluster {name}", cluster.user, cluster.spec.access.workspace)
    listed = (jobs.cluster_id == cluster.id) & (jobs.id > 0)

    def read(db: Connection) -> ClusterPage:
        query = select(jobs.doc).where(listed).order_by(jobs.id.desc()).offset(offset).limit(_PAGE_SIZE)
        shown = {job.id: job for job in rows.decode_all(db, Job, query)}
        # The other unfinished ones explain why these wait.
        others = [job for job in rows.open_jobs(db, cluster.id) if job.id > 0 and job.id not in shown]
        records = describe.job_records(cluster, [*shown.values(), *others])[: len(shown)]
        total = db.execute(select(func.count()).where(listed)).scalar_one()
        events = rows.events_after(db, cluster.id, limit=_MOST_EVENTS)
        return ClusterPage(cluster.id, describe.cluster_record(cluster), records, total, events)

    return reply(await context(request).deps.db.run(read))
