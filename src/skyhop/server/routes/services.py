"""Services and their replicas."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from sqlalchemy import Connection

from skyhop.control.admission.policy import Occasion
from skyhop.control.admission.workspaces import must_enter
from skyhop.control.services import commands, describe
from skyhop.control.services.balancer_link import listen
from skyhop.server.calls import access_of, body, context, record_once, replayed, reply, user
from skyhop.server.context import Context
from skyhop.server.guard import allow, audit, who
from skyhop.server.routes.jobs import finished
from skyhop.spec.errors import InvalidTaskError, Unreachable
from skyhop.store import rows, service_rows
from skyhop.store.services import Service
from skyhop.wire.clusters import Story
from skyhop.wire.requests import Caller, RequestRecord
from skyhop.wire.services import (
    LogPiece,
    LogSource,
    RollbackCall,
    ServeCall,
    Served,
    ServeDownCall,
    ServiceRecord,
    TerminateReplicaCall,
)

router = APIRouter(prefix="/api/v1")

_REMOVAL_PATIENCE_S = 120
_START_PATIENCE_S = 20
_CATCH_UP_S = 5
_LOG_BYTES = 1 << 20


@router.get("/services")
@allow("viewer", reply=list[ServiceRecord])
async def status(
    request: Request, name: Annotated[list[str] | None, Query()] = None, all_users: bool = False
) -> Response:
    """`name` may hold globs. A service that is named is found whoever's it is."""
    ctx, me = context(request), who(request)

    def find(db: Connection) -> list[Service]:
        return [
            each
            for each in service_rows.all_services(db)
            if me.sees(each.user, each.workspace)
            and (all_users or not me.remote or each.user == me.name or each.name in (name or ()))
            and any(fnmatchcase(each.name, pattern) for pattern in name or "*")
        ]

    def read(db: Connection) -> list[ServiceRecord]:
        return [describe.service_record(db, each, ctx.services.links.get(each.name)) for each in find(db)]

    await _catch_up(ctx, await ctx.deps.db.run(find))
    records = await ctx.deps.db.run(read)
    for record in records:
        describe.add_log_tails(record, ctx.deps.logs)
    return reply(records)


@router.post("/services/up")
@allow("user", call=ServeCall, reply=RequestRecord)
async def up(request: Request) -> Response:
    """The request that it returns has already finished. It waits for the endpoint, not for replicas."""
    call, ctx = await body(request, ServeCall), context(request)
    audit(request, call.name)
    if not (record := await replayed(request, call.caller)):
        occasion = Occasion("serve.up", user(request))
        version, warnings = await commands.admit(ctx.deps, call, access_of(request, call.caller), occasion)
        asked = version.settings.load_balancer
        if who(request).remote and (asked.port or 1024) < 1024:
            raise InvalidTaskError("service.load_balancer.port must be 1024 or above on a team server.")
        if not await ctx.deps.db.run(lambda db: service_rows.service(db, call.name)):
            (await asyncio.to_thread(listen, commands.listen_host(version), [asked.port or 0])).close()

        def write(db: Connection) -> Served:
            return Served(commands.create(db, call.name, version, user(request)).version, warnings)

        record = await _record(request, "serve.up", call.caller, call.name, write)
    await _balancers(ctx, [call.name], _START_PATIENCE_S)
    return reply(record)


@router.post("/services/update")
@allow("user", call=ServeCall, reply=RequestRecord)
async def update(request: Request) -> Response:
    """The request that it returns has already finished: the new version is stored."""
    call, ctx = await body(request, ServeCall), context(request)
    audit(request, call.name)
    if earlier := await replayed(request, call.caller):
        return reply(earlier)
    await ctx.deps.db.run(lambda db: _own(db, request, call.name))
    occasion = Occasion("serve.update", user(request))
    version, warnings = await commands.admit(ctx.deps, call, access_of(request, call.caller), occasion)

    def write(db: Connection) -> Served:
        commands.update(db, service := _own(db, request, call.name), version, call.mode)
        return Served(service.version, warnings)

    return reply(await _record(request, "serve.update", call.caller, call.name, write))


@router.post("/services/rollback")
@allow("user", call=RollbackCall, reply=RequestRecord)
async def rollback(request: Request) -> Response:
    call, ctx = await body(request, RollbackCall), context(request)
    audit(request, call.name)

    def write(db: Connection) -> Served:
        service = _own(db, request, call.name)
        commands.roll_back(db, service, call.version, call.mode, ctx.deps.clock())
        order = service.current.order
        must_enter(who(request), f"Service {call.name}", service.user, order.access, order.task.resources)
        return Served(service.version)

    return reply(await _record(request, "serve.rollback", call.caller, call.name, write))


@router.post("/services/down")
@allow("user", call=ServeDownCall)
async def down(request: Request) -> Response:
    """Returns once the services are gone."""
    call, ctx = await body(request, ServeDownCall), context(request)
    audit(request, ", ".join(call.names))

    def write(db: Connection) -> set[str]:
        found = [_own(db, request, name, going_too=True) for name in call.names]
        for service in found:
            commands.down(db, service, purge=call.purge)
        return {service.id for service in found}

    async def left() -> list[str]:
        return [each.name for each in await ctx.deps.db.run(service_rows.all_services) if each.id in ids]

    ids = await ctx.deps.db.run(write)
    if names := await _wait(ctx, left, _REMOVAL_PATIENCE_S):
        raise Unreachable(
            f"Service {names[0]} is still being removed, and will go on being. `skyhop serve status` says "
            "why. To forget it instead, add --purge."
        )
    return reply(None)


@router.post("/services/terminate-replica")
@allow("user", call=TerminateReplicaCall)
async def terminate_replica(request: Request) -> Response:
    """It drains, and is replaced."""
    call, ctx = await body(request, TerminateReplicaCall), context(request)
    audit(request, call.name)

    def write(db: Connection) -> str | None:
        service = _own(db, request, call.name, going_too=True)
        return commands.terminate(db, service, call.replica_id, purge=call.purge, now=ctx.deps.clock())

    await ctx.deps.db.run(write)
    return reply(None)


@router.get("/services/{name}/log")
@allow("viewer", reply=LogPiece)
async def log(
    request: Request,
    name: str,
    source: LogSource = "controller",
    after: Annotated[int, Query(ge=0, lt=2**62)] = 0,
    tail: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    """What has come since `after`, or its last `tail` lines."""
    ctx = context(request)
    service = await ctx.deps.db.run(lambda db: commands.find(db, name, going_too=True))
    who(request).must_see(f"Service {name}", service.user, service.workspace)
    if source == "controller":
        events = await ctx.deps.db.run(lambda db: rows.events_after(db, service_rows.subject(name), after))
        text = "".join(f"{time.strftime('%F %T', time.localtime(e.at))} {e.message}\n" for e in events)
        piece = LogPiece(text, events[-1].id if events else after)
    else:
        link = ctx.services.links.get(name)
        piece = _read_from(link.folder.log, after) if link else LogPiece("", after)
    if tail:
        piece.text = "".join(piece.text.splitlines(keepends=True)[-tail:])
    return reply(piece)


async def story(request: Request, name: str) -> Story | None:
    """For `skyhop why`, where a live cluster of that name comes first."""
    ctx, me = context(request), who(request)

    def find(db: Connection) -> Service | None:
        service = service_rows.service(db, name)
        if service is None or not me.sees(service.user, service.workspace):
            return None
        cluster = rows.latest_cluster(db, name)
        is_live = cluster and cluster.goal != "down" and me.sees(cluster.user, cluster.spec.access.workspace)
        return None if is_live else service

    if (service := await ctx.deps.db.run(find)) is None:
        return None
    await _catch_up(ctx, [service])
    return await ctx.deps.db.run(lambda db: describe.story(db, service, ctx.services.links.get(name)))


async def _catch_up(ctx: Context, services: list[Service]) -> None:
    """A server that has just started has not heard from the balancers."""
    if (left_s := ctx.started_at + _CATCH_UP_S - ctx.deps.clock()) > 0:
        await _balancers(ctx, [each.name for each in services if not each.is_going], left_s)


def _read_from(path: Path, offset: int) -> LogPiece:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        size = file.seek(0, 2)
        file.seek(max(offset if offset <= size else 0, size - _LOG_BYTES))  # it is cut when it grows large
        return LogPiece(file.read().decode(errors="replace"), file.tell())
    return LogPiece("", offset)


def _own(db: Connection, request: Request, name: str, *, going_too: bool = False) -> Service:
    service = commands.find(db, name, going_too=going_too)
    who(request).must_own(f"Service {name}", service.user)
    return service


async def _record(
    request: Request, what: str, caller: Caller, name: str, write: Callable[[Connection], Served]
) -> RequestRecord:
    return await record_once(
        request,
        caller,
        lambda db: rows.add_request(db, finished(what, caller.request_id, request, name, write(db))),
    )


async def _balancers(ctx: Context, names: list[str], limit_s: float) -> None:
    """Until each has been heard from, or is known not to start."""

    async def silent() -> list[str]:
        links = {name: ctx.services.links.get(name) for name in names}
        return [name for name, link in links.items() if not (link and (link.report or link.problem))]

    await _wait(ctx, silent, limit_s)


async def _wait(ctx: Context, left: Callable[[], Awaitable[list[str]]], limit_s: float) -> list[str]:
    """Until nothing is `left`, or the time is up."""
    deadline = ctx.deps.clock() + limit_s
    with ctx.deps.signals.watch(service_rows.CHANGED) as changed:
        while (names := await left()) and (left_s := deadline - ctx.deps.clock()) > 0:
            await changed.wait(left_s)
    return names
