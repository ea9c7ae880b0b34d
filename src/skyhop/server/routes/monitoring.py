"""What whoever operates a server needs: probes, metrics and backups."""

from __future__ import annotations

import asyncio
import resource
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import AsyncExitStack, suppress
from functools import partial
from itertools import chain
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import iterate_in_threadpool
from fastapi.responses import StreamingResponse
from sqlalchemy import Connection, func, select
from starlette.background import BackgroundTask

from skyhop._version import __version__
from skyhop.server import metrics
from skyhop.server.auth import keys
from skyhop.server.auth.state import team
from skyhop.server.calls import HEARTBEAT_S, context, reply
from skyhop.server.context import Context
from skyhop.server.guard import allow
from skyhop.server.metrics import family, gauge
from skyhop.store import rows, tables
from skyhop.wire.jobs import ManagedJobStatus
from skyhop.wire.statuses import ClusterStatus

router = APIRouter()


# A replica on PostgreSQL answers these two for itself, whether or not it leads.
@router.get("/api/v1/live")
@allow("public", reply=dict[str, str])
async def live() -> Response:
    """The process answers. Restart it if it does not."""
    return reply({"status": "live"})


@router.get("/api/v1/ready")
@allow("public", reply=dict[str, str])
async def ready() -> Response:
    """It can serve calls. Otherwise the reply is 503, with the reason as text."""
    return reply({"status": "ready", "role": "leader"})


@router.get("/metrics")
@allow("viewer", reply="text/plain")
async def scrape(request: Request) -> Response:
    """For Prometheus. Nothing in it names a user, a cluster or a job."""
    ctx = context(request)
    tally: metrics.Tally = request.scope.get(metrics.SCOPE_KEY) or metrics.Tally()
    stored = await ctx.deps.db.run(lambda db: list(_of_the_store(db)))
    return Response(
        "".join(chain(stored, _of_the_process(ctx), tally.lines())), media_type=metrics.MEDIA_TYPE
    )


@router.get("/api/v1/backup")
@allow("admin", reply="application/gzip")
async def backup(request: Request) -> Response:
    """The database, logs, uploads and the back ends' keys, for `skyhop api restore`."""
    pieces = _backup(context(request), _key_to_include(request))
    await anext(pieces)  # so that a failure to copy the rows, as on a full disk, can still be the reply

    async def close() -> None:
        """If the client left midway, the next backup would otherwise wait for the garbage collector."""
        await pieces.aclose()

    return StreamingResponse(pieces, media_type="application/gzip", background=BackgroundTask(close))


def _key_to_include(request: Request) -> str:
    """A personal server's backup must open by itself. A team's, or a key that was given, is kept apart."""
    if team(request).listening or keys.in_variable():
        return ""
    return keys.in_file(context(request).home) or ""


async def _backup(ctx: Context, key: str) -> AsyncGenerator[bytes]:
    """The first piece is empty, and comes once the rows are copied or the reply cannot wait any longer."""
    from skyhop.server.backups import writing

    async def copy_rows() -> None:
        await stack.enter_async_context(ctx.files.keeping)
        await ctx.deps.db.run(partial(writing.write_rows, spool, key=key))

    async def are_rows_copied(within_s: float) -> bool:
        if is_done := bool((await asyncio.wait([copying], timeout=within_s))[0]):
            copying.result()
        return is_done

    async with AsyncExitStack() as stack:
        spool = stack.enter_context(tempfile.TemporaryFile(dir=ctx.home.path))  # noqa: SIM115
        copying = asyncio.create_task(copy_rows())
        try:
            await are_rows_copied(2 * HEARTBEAT_S)
            yield b""
            pieces = writing.archive(spool, ctx.home)
            yield next(pieces)  # the gzip header
            while not await are_rows_copied(HEARTBEAT_S):
                yield writing.EMPTY_BLOCK  # or a proxy would cut the connection as idle
        finally:
            copying.cancel()
        async for piece in iterate_in_threadpool(pieces):
            yield piece


def _of_the_store(db: Connection) -> Iterator[str]:
    clusters = Counter(cluster.status for cluster in rows.find_clusters(db))
    samples = [({"status": status.value}, clusters[status]) for status in ClusterStatus]
    yield from family("skyhop_clusters", "gauge", "Clusters, with those of jobs and services.", samples)
    column = tables.managed_jobs.c.status
    jobs = {status: count for status, count in db.execute(select(column, func.count()).group_by(column))}  # noqa: C416
    samples = [({"status": status.value}, jobs.get(status.value, 0)) for status in ManagedJobStatus]
    yield from family("skyhop_managed_jobs", "gauge", "Managed jobs on record.", samples)
    for name, table in (("jobs", tables.jobs), ("requests", tables.requests)):
        count = db.execute(select(func.count()).where(table.c.open)).scalar_one()
        yield from gauge(f"skyhop_open_{name}", f"Unfinished {name}.", count)
    epoch = db.execute(select(tables.lease.c.epoch)).scalar_one()
    yield from gauge("skyhop_leader_epoch", "Rises with each takeover. It is 0 on SQLite.", epoch)


def _of_the_process(ctx: Context) -> Iterator[str]:
    yield from family("skyhop_build_info", "gauge", "The version.", [({"version": __version__}, 1)])
    free = shutil.disk_usage(ctx.home.path).free
    yield from gauge("skyhop_state_free_bytes", "Room on the state folder's disk.", free)
    yield from gauge("process_start_time_seconds", "When this process began to lead.", ctx.started_at)
    used = resource.getrusage(resource.RUSAGE_SELF)
    seconds: list[metrics.Sample] = [({}, used.ru_utime + used.ru_stime)]
    yield from family("process_cpu_seconds_total", "counter", "User and system time.", seconds)
    resident = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)  # the peak, for want of /proc
    with suppress(OSError):
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    yield from gauge("process_resident_memory_bytes", "Memory in use.", resident)
