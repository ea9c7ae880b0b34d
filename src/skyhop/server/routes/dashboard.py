"""The dashboard's files, which hold no data and so are public, and the routes that only it calls."""

from __future__ import annotations

import hashlib
import os
from functools import cache
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi import Path as PathParameter
from fastapi.responses import PlainTextResponse, RedirectResponse

import skyhop
from skyhop.control.api import dashboard, log_pages
from skyhop.server.calls import add_post, call_context, reply, server_context
from skyhop.server.guard import allow, principal
from skyhop.server.routes.logs import ClusterId
from skyhop.spec.config import client_layers, merge
from skyhop.wire.requests import Caller

router = APIRouter(include_in_schema=False)
data = APIRouter(prefix="/api/v1/dashboard")

JobNumber = Annotated[int, PathParameter(ge=1, lt=2**31)]
Offset = Annotated[int | None, Query(ge=0, lt=2**62)]

_FOLDER = Path(skyhop.__file__).parent / "dashboard"
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    # The browser then refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@router.get("/")
@router.get("/dashboard")
@allow("public")
async def to_the_dashboard() -> Response:
    """The address is relative, so that it stays under a proxy's prefix."""
    return RedirectResponse("dashboard/")


@router.get("/dashboard/{name:path}")
@allow("public")
async def file(request: Request, name: str) -> Response:
    if (path := _files().get(name or "index.html")) is None:
        return PlainTextResponse("The dashboard has no such file.", 404, _HEADERS)
    content = path.read_bytes()
    tag = f'"{hashlib.sha256(content).hexdigest()[:16]}"'
    if tag in request.headers.get("if-none-match", ""):
        return Response(None, 304, {**_HEADERS, "ETag": tag})
    return Response(content, 200, {**_HEADERS, "ETag": tag}, _TYPES[path.suffix])


@cache
def _files() -> dict[str, Path]:
    """The files by name. A name from a request is looked up here, and never joined to a path."""
    found = (path for path in _FOLDER.rglob("*") if path.suffix in _TYPES)
    return {path.relative_to(_FOLDER).as_posix(): path for path in found}


@data.get("/logs/{cluster_id}/{name}")
@allow("viewer", reply=log_pages.Piece)
async def log_piece(
    request: Request,
    cluster_id: ClusterId,
    name: JobNumber,
    start: Offset = None,
    end: Offset = None,
    near: Offset = None,
) -> Response:
    return reply(await log_pages.read_piece(call_context(request), cluster_id, name, start, end, near))


@data.get("/logs/{cluster_id}/{name}/size")
@allow("viewer", reply=log_pages.LogSize)
async def log_size(request: Request, cluster_id: ClusterId, name: JobNumber, seen: Offset = None) -> Response:
    return reply(await log_pages.wait_for_size(call_context(request), cluster_id, name, seen))


@data.get("/logs/{cluster_id}/{name}/search")
@allow("viewer", reply=log_pages.Matches)
async def search_log(
    request: Request,
    cluster_id: ClusterId,
    name: JobNumber,
    text: Annotated[str, Query(min_length=1, max_length=200)],
    start: Offset = None,
) -> Response:
    return reply(await log_pages.search(call_context(request), cluster_id, name, text, start))


@data.get("/jobs/{job_id}")
@allow("viewer", reply=dashboard.JobPage)
async def job_page(request: Request, job_id: int) -> Response:
    return reply(await dashboard.job_page(call_context(request), job_id))


@data.get("/jobs/{job_id}/task-file")
@allow("viewer", reply=str)
async def task_file(request: Request, job_id: int) -> Response:
    return reply(await dashboard.task_file(call_context(request), job_id))


@data.get("/clusters/{name}")
@allow("viewer", reply=dashboard.ClusterPage)
async def cluster_page(
    request: Request, name: str, offset: Annotated[int, Query(ge=0, lt=2**31)] = 0
) -> Response:
    return reply(await dashboard.cluster_page(call_context(request), name, offset))


@data.get("/gpus")
@allow("viewer", reply=dashboard.GpusPage)
async def gpus_page(request: Request) -> Response:
    return reply(await dashboard.gpus_page(call_context(request), _browser_caller(request)))


def _browser_caller(request: Request) -> Caller:
    """A browser sends no config, so a personal server uses its own variables and its owner's files."""
    if principal(request).remote:
        return Caller()
    layers = client_layers(os.environ, server_context(request).home.path)
    return Caller(env=dict(os.environ), config=merge(*(each.data for each in layers if each.kind == "user")))


add_post(data, "/cost", "viewer", dashboard.cost_page)
router.include_router(data)
