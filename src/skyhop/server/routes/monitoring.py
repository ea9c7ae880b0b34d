"""What whoever operates a server needs: probes, metrics and backups."""

from __future__ import annotations

import asyncio
import tempfile
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack
from functools import partial

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import iterate_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask

from skyhop.common.tasks import cancel_and_wait
from skyhop.server import metrics
from skyhop.server.auth import keys
from skyhop.server.auth.state import team
from skyhop.server.calls import HEARTBEAT_S, context, reply
from skyhop.server.context import Context
from skyhop.server.guard import allow
from skyhop.store import totals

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
    from skyhop.server.prometheus import Scrape

    ctx, calls = context(request), request.scope.get(metrics.SCOPE_KEY) or metrics.CallMetrics()
    text = Scrape(ctx, await ctx.deps.db.run(totals.count), calls).render()
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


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
            await cancel_and_wait([copying])
        async for piece in iterate_in_threadpool(pieces):
            yield piece
