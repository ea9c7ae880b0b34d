"""Back ends: checks, accelerators, pools of hosts, costs and orphans."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from skyhop.common.tasks import TaskSet
from skyhop.control.api import backends
from skyhop.server.calls import add_post, body, call_context, reply, server_context, warn_caller
from skyhop.server.guard import allow, principal
from skyhop.spec import ssh_pools
from skyhop.spec.errors import SkyhopError
from skyhop.wire.gpus import LabelCall, LabelLine
from skyhop.wire.hosts import HostResult, PoolsUpCall
from skyhop.wire.liveness import HEARTBEAT_S
from skyhop.wire.placement import CostReport
from skyhop.wire.requests import Failure

router = APIRouter(prefix="/api/v1")

add_post(router, "/check", "user", backends.check, audited=False)
add_post(router, "/accelerators", "viewer", backends.list_accelerators)
add_post(router, "/manifests", "admin", backends.manifest)
add_post(router, "/gc", "admin", backends.gc)
add_post(router, "/hosts/down", "admin", backends.remove_hosts)


@router.post("/hosts/up")
@allow("admin", call=PoolsUpCall, reply=list[HostResult])
async def add_hosts(request: Request) -> Response:
    call = await body(request, PoolsUpCall)
    if principal(request).remote:
        # The file names keys and commands, which would be the server's.
        call.file = ssh_pools.default_path(server_context(request).home.path)
        call.folder = os.path.dirname(call.file)
        warn_caller(request, f"A team's server reads its own {call.file}, and not a file of yours.")
    return reply(await backends.add_hosts(call_context(request), call))


@router.get("/costs")
@allow("viewer", reply=CostReport)
async def report(request: Request, days: int = 30, limit: int = 0) -> Response:
    """The costs of the last `days`, or with 0 of all time. `limit` bounds the rows of each list."""
    return reply(await backends.cost_report(call_context(request), days, limit))


@router.post("/accelerators/label")
@allow("admin", call=LabelCall, reply="application/x-ndjson")
async def label(request: Request) -> Response:
    """Lines of JSON. The work ends with the connection, and may be repeated."""
    lines = backends.label_accelerators(call_context(request), await body(request, LabelCall))
    return StreamingResponse(_with_heartbeats(lines), media_type="application/x-ndjson")


async def _with_heartbeats(lines: AsyncIterator[str]) -> AsyncIterator[bytes]:
    async def next_line() -> LabelLine:
        try:
            text = await anext(lines, None)
        except SkyhopError as error:
            return LabelLine(done=True, failure=Failure.of(error))
        return LabelLine(text or "", done=text is None)

    line = LabelLine()
    while not line.done:
        async with TaskSet() as tasks:
            waiting = tasks.spawn(next_line())
            while not (await asyncio.wait([waiting], timeout=HEARTBEAT_S))[0]:
                yield b"{}\n"
        line = waiting.result()
        yield msgspec.json.encode(line) + b"\n"
