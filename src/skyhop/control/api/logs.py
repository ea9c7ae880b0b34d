"""Finding and reading logs: of jobs, hooks and services, and the server's own."""

from __future__ import annotations

import asyncio
import os
import time
from collections import deque
from collections.abc import AsyncIterator
from itertools import product
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from skyhop.control.api import clusters, jobs
from skyhop.control.api.context import CallContext, Offset
from skyhop.control.api.log_follower import ClusterLogFollower, FollowedLog, ManagedJobFollower
from skyhop.control.clusters.describe import log_label
from skyhop.control.services import commands as services
from skyhop.spec.errors import ClusterDoesNotExist, JobNotFoundError
from skyhop.store import rows, service_rows
from skyhop.store.records import Cluster
from skyhop.wire.clusters import LogRef
from skyhop.wire.jobs import JobLogsCall
from skyhop.wire.services import LogPiece, LogSource
from skyhop.wire.team import ServerLog

ClusterId = Annotated[str, Meta(pattern=r"^[0-9a-f]+$", max_length=32)]
LogName = Annotated[str, Meta(pattern=r"^([0-9]{1,18}|hook-[a-z]+)$", max_length=32)]
Lines = Annotated[int, Meta(ge=0)]

_BALANCER_LOG_BYTES = 1 << 20


async def find_log(
    ctx: CallContext,
    name: str,
    job: int | None = None,
    hook: Literal["", "stop", "down", "preemption"] | None = None,
) -> LogRef:
    """Finds a job's log, by default the latest job's. An empty `hook` means whichever event has a log."""
    cluster = await clusters.find_cluster(ctx, name)
    if hook is not None:
        return await _find_hook_log(ctx, cluster, hook)
    job_id = cluster.jobs_made if job is None else job
    if 0 < job_id <= cluster.jobs_made and (
        row := await ctx.db.run(lambda db: rows.job(db, cluster.id, job_id))
    ):
        return LogRef(cluster.id, str(job_id), log_label(row))
    raise JobNotFoundError(f"Cluster {name} has no job{'s' if job is None else f' {job}'}.")


async def _find_hook_log(ctx: CallContext, cluster: Cluster, hook: str) -> LogRef:
    same_name = await ctx.db.run(lambda db: rows.find_clusters(db, ended_since=0, name=cluster.name))
    # A managed job's attempts share a name, and the one that was preempted is seldom the latest.
    attempts = [each for each in same_name if cluster.owner and each.owner == cluster.owner] or [cluster]
    for each, event in product(attempts, [hook] if hook else ["down", "preemption", "stop"]):
        if ctx.deps.logs.get(each.id, f"hook-{event}").size:
            return LogRef(each.id, f"hook-{event}", f"hook-{event}")
    raise JobNotFoundError(
        f"No {hook + ' ' if hook else ''}hook has written anything on cluster {cluster.name}."
    )


async def stream_log(
    ctx: CallContext,
    cluster_id: ClusterId,
    name: LogName,
    follow: bool = False,
    tail: Lines = 0,
    offset: Offset = 0,
) -> AsyncIterator[bytes]:
    """The log from byte `offset`, or its last `tail` lines."""
    if ctx.me.role != "admin":
        if (cluster := await ctx.db.run(lambda db: rows.cluster(db, cluster_id))) is None:
            raise ClusterDoesNotExist("The server no longer has that cluster's logs.")
        ctx.me.must_see("That log", cluster.user, cluster.spec.access.workspace)
    if tail:
        offset, _ = await ctx.deps.logs.get(cluster_id, name).tail(tail)
    return ClusterLogFollower(ctx.server, FollowedLog(cluster_id, name), offset, follow=follow).frames()


async def managed_job_log(ctx: CallContext, job_id: int, call: JobLogsCall) -> AsyncIterator[bytes]:
    """The logs of all attempts of a managed job, in one stream."""
    return ManagedJobFollower(ctx.server, await jobs.find_job(ctx, job_id), call).frames()


async def service_log(
    ctx: CallContext, name: str, source: LogSource = "controller", after: Offset = 0, tail: Lines = 0
) -> LogPiece:
    """What has come since `after`, or its last `tail` lines."""
    service = await ctx.db.run(lambda db: services.find(db, name, even_if_deleting=True))
    ctx.me.must_see(f"Service {name}", service.user, service.workspace)
    if source == "controller":
        events = await ctx.db.run(lambda db: rows.events_after(db, service_rows.subject(name), after))
        text = "".join(f"{time.strftime('%F %T', time.localtime(e.at))} {e.message}\n" for e in events)
        return LogPiece("".join(text.splitlines(keepends=True)[-tail:]), events[-1].id if events else after)
    if link := ctx.server.services.links.get(name):
        return LogPiece(*await _read_file(link.folder.log, after, tail, _BALANCER_LOG_BYTES))
    return LogPiece("", after)


async def server_log(ctx: CallContext, offset: Offset = 0, tail: Lines = 0) -> ServerLog:
    """The server's own log from byte `offset`, or its last `tail` lines."""
    return ServerLog(*await _read_file(ctx.server.home.server_log, offset, tail))


async def _read_file(path: Path, offset: int, tail: int, max_bytes: int | None = None) -> tuple[str, int]:
    """A plain file's text from `offset`, or only its last `tail` lines, and the offset to go on from.

    A file that is shorter than `offset` has been rotated or cut, and is read from its start.
    """

    def read() -> tuple[str, int]:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(max(offset if offset <= size else 0, size - (max_bytes or size)))
            return b"".join(deque(file, min(tail, size) or None)).decode(errors="replace"), file.tell()

    try:
        return await asyncio.to_thread(read)
    except FileNotFoundError:
        return "", 0
