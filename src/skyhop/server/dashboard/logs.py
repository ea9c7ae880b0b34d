"""Reading any part of a log, searching it, and waiting for it to grow."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from msgspec import Struct
from sqlalchemy import Connection

from skyhop.server.calls import context, reply
from skyhop.server.dashboard import log_text
from skyhop.server.guard import allow, who
from skyhop.spec.errors import JobNotFoundError
from skyhop.store import rows
from skyhop.store.logs import Log

router = APIRouter(prefix="/logs/{cluster_id}/{name}")

ClusterId = Annotated[str, Path(pattern=r"^[0-9a-f]+$", max_length=32)]
JobNumber = Annotated[int, Path(ge=1, lt=2**31)]
Offset = Annotated[int | None, Query(ge=0, lt=2**62)]

# Under the time after which proxies give up on a quiet reply.
_WAIT_S = 10  # less than a proxy or a page waits for a quiet connection
_SEARCH_S = 0.3
_SEARCH_MATCHES = 500


class Size(Struct):
    size: int
    is_live: bool
    removed: int  # when this changes, so does what an offset means


class Found(Struct):
    offsets: list[int]
    searched: int
    resume: int  # before `searched` if the last line is unfinished
    size: int


@dataclass(frozen=True)
class _Kept:
    """A log as pages see it: what is left of it begins at offset 0, and has no hole."""

    log: Log

    @property
    def size(self) -> int:
        return self.log.size - self.log.start - len(self.log.hole)

    def read(self, offset: int) -> bytes:
        offset, hole = self.log.start + offset, self.log.hole
        return self.log.read(offset + len(hole) if offset >= hole.start else offset)


@router.get("")
@allow("viewer", reply=log_text.Piece)
async def piece(
    request: Request,
    cluster_id: ClusterId,
    name: JobNumber,
    start: Offset = None,
    end: Offset = None,
    near: Offset = None,
) -> Response:
    """The last one, unless an offset is given."""
    log, _ = await _open(request, cluster_id, name)
    if start is not None:
        return reply(log_text.piece_from(log, start))
    if near is not None:
        return reply(log_text.piece_near(log, near))
    return reply(log_text.piece_before(log, log.size if end is None else end))


@router.get("/size")
@allow("viewer", reply=Size)
async def size(request: Request, cluster_id: ClusterId, name: JobNumber, seen: Offset = None) -> Response:
    """Waits a while for it to differ from `seen`."""
    ctx = context(request)
    logs = ctx.deps.logs
    with ctx.deps.signals.watch(cluster_id, logs.subject(cluster_id, str(name))) as changed:
        log, is_live = await _open(request, cluster_id, name)
        if is_live:
            with logs.following(cluster_id):
                await ctx.clusters.read_logs_now(cluster_id, wait=False)
                if log.size == seen:
                    await changed.wait(_WAIT_S)
    return reply(Size(log.size, is_live, log.log.size - log.size))


@router.get("/search")
@allow("viewer", reply=Found)
async def search(
    request: Request,
    cluster_id: ClusterId,
    name: JobNumber,
    text: Annotated[str, Query(min_length=1, max_length=200)],
    start: Offset = None,
) -> Response:
    """One stretch, so that nothing goes on for a page that has lost interest."""
    log, _ = await _open(request, cluster_id, name)
    found, deadline = Found([], 0, start or 0, log.size), time.monotonic() + _SEARCH_S
    while True:
        offsets, found.searched, found.resume = log_text.search_block(log, found.resume, text.encode())
        found.offsets += offsets
        found.size = log.size
        if len(found.offsets) > _SEARCH_MATCHES:
            found.searched = found.resume = found.offsets[_SEARCH_MATCHES]
            del found.offsets[_SEARCH_MATCHES:]
            return reply(found)
        if found.searched >= found.size or time.monotonic() > deadline:
            return reply(found)
        await asyncio.sleep(0)


async def _open(request: Request, cluster_id: str, job_id: int) -> tuple[_Kept, bool]:
    """With whether it may still grow. That is read first, so a log that may not is whole."""
    deps, me = context(request).deps, who(request)

    def is_live(db: Connection) -> bool:
        cluster, job = rows.cluster(db, cluster_id), rows.job(db, cluster_id, job_id)
        if cluster is None or job is None:
            raise JobNotFoundError("This log is no longer kept.")
        # On a pool's worker, the job's user is not the cluster's.
        if job.user != me.name:
            me.must_see("This log", cluster.user, cluster.spec.access.workspace)
        return not job.finished

    live = await deps.db.run(is_live)
    return _Kept(deps.logs.get(cluster_id, str(job_id))), live
