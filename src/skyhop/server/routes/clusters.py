"""Clusters, and the requests that their commands return."""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response, WebSocket
from fastapi.responses import StreamingResponse

from skyhop.control.api import clusters, requests, why
from skyhop.server.calls import Globs, add_post, body, call_context, reply
from skyhop.server.guard import allow
from skyhop.server.ssh import tunnel
from skyhop.wire.clusters import ClusterRecord, DryRun, JobRecord, LaunchCall, Story
from skyhop.wire.requests import RequestRecord

router = APIRouter(prefix="/api/v1")


@router.get("/clusters")
@allow("viewer", reply=list[ClusterRecord])
async def status(
    request: Request, name: Globs = None, refresh: bool = False, all_users: bool = False, gone: bool = False
) -> Response:
    """With `gone`, clusters that went within the hour are listed too."""
    ctx = call_context(request)
    return reply(await clusters.status(ctx, name or (), refresh=refresh, all_users=all_users, gone=gone))


@router.get("/clusters/{name}/jobs")
@allow("viewer", reply=list[JobRecord])
async def queue(
    request: Request,
    name: str,
    skip_finished: bool = False,
    all_users: bool = False,
    id: Annotated[list[int] | None, Query(max_length=500)] = None,
    newest: bool = False,
) -> Response:
    """Only those with an `id` that is given, or else with `newest` only the last that was submitted."""
    records = await clusters.queue(
        call_context(request), name, id or (), newest=newest, skip_finished=skip_finished, all_users=all_users
    )
    return reply(records)


add_post(router, "/clusters/launch", "user", clusters.launch)
add_post(router, "/clusters/exec", "user", clusters.exec_)
add_post(router, "/clusters/start", "user", clusters.start)
add_post(router, "/clusters/stop", "user", clusters.stop)
add_post(router, "/clusters/down", "user", clusters.down)
add_post(router, "/clusters/autostop", "user", clusters.autostop)
add_post(router, "/clusters/cancel", "user", clusters.cancel)
add_post(router, "/optimize", "user", clusters.optimize_tasks, audited=False)


@router.post("/clusters/dryrun")
@allow("user", call=LaunchCall, reply=DryRun, audited=False)
async def dryrun(
    request: Request, of: Literal["launch", "exec"] = "launch", objects: bool = True
) -> Response:
    ctx, call = call_context(request), await body(request, LaunchCall)
    return reply(await clusters.dryrun(ctx, call, is_launch=of == "launch", with_objects=objects))


@router.get("/clusters/{name}/story")
@allow("viewer", reply=Story)
async def story(request: Request, name: str) -> Response:
    """The story of the cluster, or else of the service, or of the managed job with this id or name."""
    return reply(await why.story(call_context(request), name))


@router.get("/clusters/{name}/endpoints")
@allow("viewer", reply=dict[int, str])
async def endpoints(
    request: Request, name: str, wait_s: Annotated[float, Query(ge=0, le=600)] = 60
) -> Response:
    return reply(await clusters.endpoints(call_context(request), name, wait_s, request.is_disconnected))


@router.websocket("/clusters/{name}/tunnel")
@allow("user")
async def open_tunnel(socket: WebSocket, name: str, node: int = 0) -> None:
    ctx = call_context(socket)
    await clusters.authorize_tunnel(ctx, name)  # before accepting too, so that a refusal is audited as one
    await socket.accept()
    await tunnel.serve(socket, ctx, name, node)


@router.get("/requests")
@allow("viewer", reply=list[RequestRecord])
async def list_requests(
    request: Request,
    id: Annotated[list[str] | None, Query()] = None,
    finished: bool = False,
    cluster: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1_000_000)] = 50,
) -> Response:
    """`id` may hold prefixes. Only an admin sees other users' requests."""
    return reply(
        await requests.list_requests(call_context(request), id or (), cluster, limit, finished=finished)
    )


@router.get("/requests/{request_id}/progress")
@allow("viewer", reply="application/x-ndjson")
async def progress(
    request: Request, request_id: str, after: Annotated[int, Query(ge=0, lt=2**63)] = 0, follow: bool = True
) -> Response:
    """Lines of JSON: the events after the one numbered `after`, then the request."""
    batches = await requests.progress(call_context(request), request_id, after, follow=follow)
    lines = (msgspec.json.Encoder().encode_lines(batch) or b"{}\n" async for batch in batches)
    return StreamingResponse(lines, media_type="application/x-ndjson")


@router.post("/requests/{request_id}/cancel")
@allow("user", reply=RequestRecord)
async def cancel(request: Request, request_id: str) -> Response:
    return reply(await requests.cancel(call_context(request), request_id))
