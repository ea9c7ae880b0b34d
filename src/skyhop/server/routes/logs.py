"""Logs of jobs, hooks, services and the server. `wire/frames.py` describes the streams."""

from __future__ import annotations

from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import StreamingResponse

from skyhop.control.api import logs
from skyhop.server.calls import body, call_context, reply, server_context
from skyhop.server.guard import allow
from skyhop.wire.clusters import LogRef
from skyhop.wire.jobs import JobLogsCall
from skyhop.wire.services import LogPiece, LogSource
from skyhop.wire.team import ServerLog

router = APIRouter(prefix="/api/v1")

ClusterId = Annotated[str, Path(pattern=r"^[0-9a-f]+$", max_length=32)]
Offset = Annotated[int, Query(ge=0, lt=2**63)]
Lines = Annotated[int, Query(ge=0)]

_FRAMES = "application/octet-stream"


@router.get("/clusters/{name}/log")
@allow("viewer", reply=LogRef)
async def find_log(
    request: Request,
    name: str,
    job: int | None = None,
    hook: Literal["", "stop", "down", "preemption"] | None = None,
) -> Response:
    """Finds a job's log, by default the latest job's. An empty `hook` means whichever event has a log."""
    if hook is None:
        return reply(await logs.find_job_log(call_context(request), name, job))
    return reply(await logs.find_hook_log(call_context(request), name, hook))


@router.get("/logs/{cluster_id}/{name}")
@allow("viewer", reply=_FRAMES)
async def stream_log(
    request: Request,
    cluster_id: ClusterId,
    name: Annotated[str, Path(pattern=r"^([0-9]{1,18}|hook-[a-z]+)$", max_length=32)],
    follow: bool = False,
    tail: Lines = 0,
    offset: Offset = 0,
) -> Response:
    """The log from byte `offset`, or its last `tail` lines."""
    frames = await logs.cluster_log(call_context(request), cluster_id, name, offset, tail, follow=follow)
    return StreamingResponse(frames, media_type=_FRAMES)


@router.post("/jobs/{job_id}/logs")
@allow("viewer", call=JobLogsCall, reply=_FRAMES)
async def stream_job_log(request: Request, job_id: int) -> Response:
    """The logs of all attempts of a managed job, in one stream."""
    frames = await logs.managed_job_log(call_context(request), job_id, await body(request, JobLogsCall))
    return StreamingResponse(frames, media_type=_FRAMES)


@router.get("/services/{name}/log")
@allow("viewer", reply=LogPiece)
async def service_log(
    request: Request, name: str, source: LogSource = "controller", after: Offset = 0, tail: Lines = 0
) -> Response:
    """What has come since `after`, or its last `tail` lines."""
    return reply(await logs.service_log(call_context(request), name, source, after, tail))


@router.get("/server/log")
@allow("admin", reply=ServerLog, audited=False)
async def server_log(request: Request, offset: Offset = 0, tail: Lines = 0) -> Response:
    """The server's own log from byte `offset`, or its last `tail` lines."""
    return reply(ServerLog(*await logs.read_log_file(server_context(request).home.server_log, offset, tail)))
