"""Following, listing and cancelling requests."""

from __future__ import annotations

from collections.abc import AsyncIterator
from itertools import islice
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from sqlalchemy import Connection

from skyhop.control.clusters.commands import ClusterCommands
from skyhop.control.clusters.describe import request_record
from skyhop.control.principal import Principal
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.server.calls import HEARTBEAT_S, context, reply, user
from skyhop.server.guard import allow, who
from skyhop.spec.errors import RequestNotFoundError
from skyhop.store import records, rows
from skyhop.wire.requests import Event, Progress, RequestRecord

router = APIRouter(prefix="/api/v1/requests")


@router.get("")
@allow("viewer", reply=list[RequestRecord])
async def list_requests(
    request: Request,
    id: Annotated[list[str] | None, Query()] = None,
    finished: bool = False,
    cluster: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1_000_000)] = 50,
) -> Response:
    """`id` may hold prefixes. Only an admin sees other users'."""
    me = who(request)

    def find(db: Connection) -> list[records.Request]:
        found = rows.find_requests(db, id or (), finished_too=finished or bool(id))
        wanted = (each for each in found if cluster in (None, each.subject_name) and me.owns(each.user))
        return list(islice(wanted, limit))

    return reply([request_record(each) for each in await context(request).deps.db.run(find)])


@router.get("/{request_id}/progress")
@allow("viewer", reply="application/x-ndjson")
async def progress(
    request: Request, request_id: str, after: Annotated[int, Query(ge=0, lt=2**63)] = 0, follow: bool = True
) -> Response:
    """Lines of JSON: the events after the one numbered `after`, then the request."""
    deps = context(request).deps
    found = await deps.db.run(lambda db: _find(db, who(request), request_id))
    return StreamingResponse(_progress(deps, found, after, follow), media_type="application/x-ndjson")


@router.post("/{request_id}/cancel")
@allow("user", reply=RequestRecord)
async def cancel(request: Request, request_id: str) -> Response:
    ctx = context(request)

    def write(db: Connection) -> records.Request:
        found = _find(db, who(request), request_id)
        if not found.status.is_terminal():
            ClusterCommands(db, ctx.deps.providers, found.id, user(request), ctx.deps.clock()).cancel_request(
                found
            )
        return found

    found = await ctx.deps.db.run(write)
    ctx.deps.signals.notify(found.subject)
    return reply(request_record(found))


def _find(db: Connection, me: Principal, prefix: str) -> records.Request:
    if exact := rows.request(db, prefix):
        me.must_own(f"Request {exact.id[:8]}", exact.user)
        return exact
    alike = rows.find_requests(db, [prefix], finished_too=True)
    found = list(islice((each for each in alike if me.owns(each.user)), 2))
    if len(found) != 1:
        problem = "More than one request has" if found else "No request has"
        raise RequestNotFoundError(
            f"{problem} an id that starts with {prefix}. `skyhop api status -a` lists them."
        )
    return found[0]


async def _progress(
    deps: Dependencies, first: records.Request, after: int, follow: bool
) -> AsyncIterator[bytes]:
    after = max(after, first.after_event)

    def read(db: Connection) -> tuple[records.Request, list[Event]]:
        return rows.request(db, first.id) or first, rows.events_after(db, first.subject, after)

    with deps.signals.watch(first.subject) as changed:
        while True:
            current, events = await deps.db.run(read)
            after = events[-1].id if events else after
            lines = [Progress(event) for event in events if _concerns(event, current)]
            if done := current.status.is_terminal() or not follow:
                lines.append(Progress(request=request_record(current)))
            if lines:
                yield msgspec.json.Encoder().encode_lines(lines)
            if done:
                return
            while not await changed.wait(HEARTBEAT_S):
                yield b"{}\n"


def _concerns(event: Event, request: records.Request) -> bool:
    in_time = request.finished_at is None or event.at <= request.finished_at
    return event.kind != "span" and event.request_id in (None, request.id) and in_time
