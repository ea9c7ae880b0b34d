"""Reading a part of a cluster's queue, at a cost that does not grow with the rest of it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from sqlalchemy import Connection, bindparam, false, func, select

from skyhop.store.records import Job, Request
from skyhop.store.rows import decode_all
from skyhop.store.tables import jobs, requests

# With `!= false`, which no index serves, so that the database goes by the primary key.
_OPEN_JOBS = select(jobs.c.doc).where(jobs.c.cluster_id == bindparam("key"), jobs.c.open != false())
_NUMBERED = _OPEN_JOBS.where(jobs.c.id.in_(bindparam("ids", expanding=True)))
_UNLISTED = _OPEN_JOBS.where(jobs.c.id < 0)
_NEXT_IDS = (
    _OPEN_JOBS.with_only_columns(jobs.c.id)
    .where(jobs.c.id > bindparam("after"))
    .order_by(jobs.c.id)
    .limit(bindparam("count"))
)
_OPEN_REQUESTS = select(requests.c.doc).where(requests.c.open != false())
_NAMED = _OPEN_REQUESTS.where(requests.c.id.in_(bindparam("ids", expanding=True)))
_NOT_SUBMISSIONS = select(requests.c.doc).where(
    requests.c.subject == bindparam("key"),
    requests.c.open,
    *(~requests.c.doc.contains(f'"name":"{name}"') for name in ("exec", "launch")),
)


def some_open_jobs(db: Connection, cluster_id: str, ids: Collection[int]) -> list[Job]:
    """The open jobs with these ids, and those that only copy files. Oldest first."""
    numbered = decode_all(db, Job, _NUMBERED, key=cluster_id, ids=[each for each in ids if each > 0])
    return sorted(numbered + decode_all(db, Job, _UNLISTED, key=cluster_id), key=lambda job: job.id)


def next_open_ids(db: Connection, cluster_id: str, after: int, count: int) -> Sequence[int]:
    """The ids of the next open jobs. They need not be close together, since a restore skips many."""
    return db.scalars(_NEXT_IDS, {"key": cluster_id, "after": after, "count": count}).all()


def open_submissions(db: Connection, of_jobs: Collection[Job]) -> list[Request]:
    """The launches and execs that wait for these jobs to reach their nodes."""
    ids = [job.request_id for job in of_jobs if job.request_id and not job.delivered]
    found = decode_all(db, Request, _NAMED, ids=ids) if ids else []
    return [request for request in found if request.name in ("exec", "launch")]


def other_open_requests(db: Connection, cluster_id: str) -> list[Request]:
    """The open requests, but for launches and execs."""
    return decode_all(db, Request, _NOT_SUBMISSIONS, key=cluster_id)


def named_or_latest_jobs(db: Connection, cluster_id: str, ids: Collection[int]) -> list[Job]:
    """The jobs with these ids. With no ids, the latest job."""
    query = select(jobs.c.doc).where(jobs.c.cluster_id == cluster_id, jobs.c.id > 0)
    if not ids:
        return decode_all(db, Job, query.order_by(jobs.c.id.desc()).limit(1))
    return decode_all(db, Job, query.where(jobs.c.id.in_([each for each in ids if 0 < each < 2**31])))


def page_of_jobs(db: Connection, cluster_id: str, offset: int, limit: int) -> tuple[list[Job], int]:
    """A page of all its jobs, newest first, and how many there are."""
    listed = (jobs.c.cluster_id == cluster_id) & (jobs.c.id > 0)
    page = select(jobs.c.doc).where(listed).order_by(jobs.c.id.desc()).offset(offset).limit(limit)
    return decode_all(db, Job, page), db.execute(select(func.count()).where(listed)).scalar_one()
