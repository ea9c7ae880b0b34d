"""The server itself: its probes, metrics, backup and OpenAPI document."""

from __future__ import annotations

import os
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask

from skyhop._version import __version__
from skyhop.control.api.context import ServerContext
from skyhop.server import metrics
from skyhop.server.auth import keys
from skyhop.server.auth.team import Team
from skyhop.wire.home import API_VERSION
from skyhop.wire.requests import ServerInfo


async def health(server: ServerContext) -> ServerInfo:
    return ServerInfo("server", "healthy", __version__, API_VERSION, os.getpid(), server.started_at)


async def openapi_document(request: Request) -> dict[str, Any]:
    from skyhop.server.openapi import document

    state = request.app.state
    if not hasattr(state, "openapi"):
        state.openapi = document(request.app.routes)
    return dict(state.openapi)


async def stop(server: ServerContext) -> None:
    server.stop()


# A replica on PostgreSQL answers these two for itself, whether or not it leads.
async def live() -> dict[str, str]:
    """The process answers. Restart it if it does not."""
    return {"status": "live"}


async def ready() -> dict[str, str]:
    """It can serve calls. Otherwise the reply is 503, with the reason as text."""
    return {"status": "ready", "role": "leader"}


async def scrape(request: Request, server: ServerContext) -> Response:
    """For Prometheus. Nothing in it names a user, a cluster or a job."""
    from skyhop.server import prometheus

    text = await prometheus.scrape(server, request.scope[metrics.SCOPE_KEY])
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


async def backup(server: ServerContext, team: Team) -> Response:
    """The database, logs, uploads and the back ends' keys, for `skyhop api restore`."""
    from skyhop.server.backups import writing

    # A personal server's own key goes in, so that its backup opens by itself.
    key = None if team.listening or keys.in_variable() else keys.in_file(server.home)
    pieces = writing.stream(server, key or "")
    await anext(pieces)  # so that a failure to copy the rows, as on a full disk, can still be the reply

    async def close() -> None:
        """If the client left midway, the next backup would otherwise wait for the garbage collector."""
        await pieces.aclose()

    return StreamingResponse(pieces, media_type="application/gzip", background=BackgroundTask(close))
