"""The server itself."""

from __future__ import annotations

import os

from fastapi import APIRouter, Request, Response

from skyhop._version import __version__
from skyhop.server.calls import context, reply
from skyhop.wire.home import API_VERSION
from skyhop.wire.requests import ServerInfo

router = APIRouter(prefix="/api/v1")


@router.get("/health")
async def health(request: Request) -> Response:
    return reply(
        ServerInfo("server", "healthy", __version__, API_VERSION, os.getpid(), context(request).started_at)
    )


@router.post("/server/stop")
async def stop(request: Request) -> Response:
    context(request).stop()
    return reply(None)
