"""The server itself: its probes, metrics, backup and OpenAPI document."""

from __future__ import annotations

import os
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask

from skyhop._version import __version__
from skyhop.server import metrics
from skyhop.server.auth import keys
from skyhop.server.auth.team import team
from skyhop.server.calls import reply, server_context
from skyhop.server.guard import allow
from skyhop.wire.home import API_VERSION
from skyhop.wire.requests import ServerInfo

router = APIRouter()


@router.get("/api/v1/health")
@allow("public", reply=ServerInfo)
async def health(request: Request) -> Response:
    return reply(
        ServerInfo(
            "server", "healthy", __version__, API_VERSION, os.getpid(), server_context(request).started_at
        )
    )


@router.get("/openapi.json")
@allow("public", reply=dict[str, Any])
async def openapi_document(request: Request) -> Response:
    from skyhop.server.openapi import document

    state = request.app.state
    if not hasattr(state, "openapi"):
        state.openapi = document(request.app.routes)
    return reply(state.openapi)


@router.post("/api/v1/server/stop")
@allow("admin")
async def stop(request: Request) -> Response:
    server_context(request).stop()
    return reply(None)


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
    from skyhop.server import prometheus

    calls = request.scope.get(metrics.SCOPE_KEY) or metrics.CallMetrics()
    text = await prometheus.scrape(server_context(request), calls)
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


@router.get("/api/v1/backup")
@allow("admin", reply="application/gzip")
async def backup(request: Request) -> Response:
    """The database, logs, uploads and the back ends' keys, for `skyhop api restore`."""
    from skyhop.server.backups import writing

    pieces = writing.stream(server_context(request), _key_to_include(request))
    await anext(pieces)  # so that a failure to copy the rows, as on a full disk, can still be the reply

    async def close() -> None:
        """If the client left midway, the next backup would otherwise wait for the garbage collector."""
        await pieces.aclose()

    return StreamingResponse(pieces, media_type="application/gzip", background=BackgroundTask(close))


def _key_to_include(request: Request) -> str:
    """A personal server's backup must open by itself. A team's, or a key that was given, is kept apart."""
    if team(request).listening or keys.in_variable():
        return ""
    return keys.in_file(server_context(request).home) or ""
