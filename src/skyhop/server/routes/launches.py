"""Calls that change clusters. Each stores what is wanted and returns a request to follow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from fastapi import APIRouter, Request, Response
from sqlalchemy import Connection

from skyhop.control.admission.launch import admit
from skyhop.control.admission.workspaces import must_enter
from skyhop.control.clusters.commands import ClusterCommands
from skyhop.control.clusters.preview import preview
from skyhop.control.principal import Principal
from skyhop.server.calls import (
    CATCH_UP_S,
    MAX_IDLE_MINUTES,
    access_of,
    body,
    context,
    record_once,
    replayed,
    reply,
    user,
)
from skyhop.server.guard import allow, who
from skyhop.server.routes.clusters import missing
from skyhop.spec.errors import InvalidTaskError, PermissionDeniedError
from skyhop.store import rows
from skyhop.wire.clusters import CancelCall, ClusterCall, DryRun, LaunchCall
from skyhop.wire.requests import Caller, RequestRecord

router = APIRouter(prefix="/api/v1/clusters")


@router.post("/launch")
@allow("user", call=LaunchCall, reply=RequestRecord)
async def launch(request: Request) -> Response:
    return await _submit(request, is_launch=True)


@router.post("/exec")
@allow("user", call=LaunchCall, reply=RequestRecord)
async def exec_(request: Request) -> Response:
    return await _submit(request, is_launch=False)


@router.post("/dryrun")
@allow("user", call=LaunchCall, reply=DryRun, audited=False)
async def dryrun(
    request: Request, of: Literal["launch", "exec"] = "launch", objects: bool = True
) -> Response:
    call, deps, name = await body(request, LaunchCall), context(request).deps, user(request)
    await _catch_up(request, call.cluster_name)
    await deps.db.run(lambda db: _may_submit(db, who(request), call.cluster_name, is_launch=of == "launch"))
    submission, warnings = await admit(
        deps, call, access_of(request, call.caller), user=name, is_launch=of == "launch", dryrun=True
    )
    result = await preview(
        deps,
        call.cluster_name,
        submission,
        request_id=call.caller.request_id,
        user=name,
        with_objects=objects,
    )
    result.warnings += warnings
    return reply(result)


@router.post("/start")
@allow("user", call=ClusterCall, reply=RequestRecord)
async def start(request: Request) -> Response:
    call = await _cluster_call(request)

    def write(intake: ClusterCommands) -> str:
        _may_submit(intake.db, who(request), call.cluster_name, is_launch=False)
        return intake.start(call.cluster_name, call.autostop, retry_until_up=call.retry_until_up)

    return await _record(request, call, write)


@router.post("/stop")
@allow("user", call=ClusterCall, reply=RequestRecord)
async def stop(request: Request) -> Response:
    call = await _cluster_call(request)
    return await _record(request, call, lambda it: it.stop(call.cluster_name, call.grace_s))


@router.post("/down")
@allow("user", call=ClusterCall, reply=RequestRecord)
async def down(request: Request) -> Response:
    call = await _cluster_call(request)
    return await _record(request, call, lambda it: it.down(call.cluster_name, call.grace_s, purge=call.purge))


@router.post("/autostop")
@allow("user", call=ClusterCall, reply=RequestRecord)
async def autostop(request: Request) -> Response:
    call = await _cluster_call(request)
    return await _record(request, call, lambda it: it.autostop(call.cluster_name, call.autostop))


@router.post("/cancel")
@allow("user", call=CancelCall, reply=RequestRecord)
async def cancel(request: Request) -> Response:
    call = await body(request, CancelCall)
    return await _record(
        request,
        call,
        lambda it: it.cancel(call.cluster_name, call.job_ids, mine=call.all, everyones=call.all_users),
    )


async def _cluster_call(request: Request) -> ClusterCall:
    call = await body(request, ClusterCall)
    for what, value in (
        ("Idle minutes", call.autostop and call.autostop.idle_minutes),
        ("Seconds", call.grace_s),
    ):
        if not 0 <= (value or 0) <= MAX_IDLE_MINUTES:
            raise InvalidTaskError(f"{what} must be from 0 to {MAX_IDLE_MINUTES}, not {value}.")
    return call


async def _submit(request: Request, *, is_launch: bool) -> Response:
    call = await body(request, LaunchCall)
    if earlier := await replayed(request, call.caller):
        return reply(earlier)
    deps = context(request).deps
    submission, warnings = await admit(
        deps, call, access_of(request, call.caller), user=user(request), is_launch=is_launch
    )

    def write(intake: ClusterCommands) -> str:
        _may_submit(intake.db, who(request), call.cluster_name, is_launch=is_launch)
        return intake.submit(call.cluster_name, submission, warnings)

    return await _write(request, call.caller, call.cluster_name, write)


def _may_submit(db: Connection, me: Principal, name: str, *, is_launch: bool) -> None:
    if not me.remote:
        return
    if cluster := rows.live_cluster(db, name):
        if is_launch and not me.owns(cluster.user):
            raise PermissionDeniedError(f"Another user has a cluster named {name}. Choose another with -c.")
        must_enter(me, f"Cluster {name}", cluster.user, cluster.spec.access, cluster.spec.resources)
    elif not is_launch:
        _may_change(db, me, name)


def _may_change(db: Connection, me: Principal, name: str) -> None:
    """With none of that name alive, `down` acts on the newest that is still being removed."""
    if (latest := rows.latest_cluster(db, name)) is None:
        raise missing(db, me, name)
    if me.role == "admin":
        return
    cluster = rows.live_cluster(db, name) or next(iter(rows.find_clusters(db, name=name)), latest)
    me.must_own(f"Cluster {name}", cluster.user)


async def _record(
    request: Request, call: ClusterCall | CancelCall, write: Callable[[ClusterCommands], str]
) -> Response:
    if earlier := await replayed(request, call.caller):
        return reply(earlier)

    def checked(intake: ClusterCommands) -> str:
        _may_change(intake.db, who(request), call.cluster_name)
        return write(intake)

    return await _write(request, call.caller, call.cluster_name, checked)


async def _write(
    request: Request, caller: Caller, name: str, write: Callable[[ClusterCommands], str]
) -> Response:
    ctx = context(request)
    await _catch_up(request, name)
    deps = ctx.deps
    record = await record_once(
        request,
        caller,
        lambda db: write(ClusterCommands(db, deps.providers, caller.request_id, user(request), deps.clock())),
    )
    return reply(record)


async def _catch_up(request: Request, name: str) -> None:
    """So that a cluster which ended while the server was off is not taken for a live one."""
    ctx = context(request)
    if ctx.clusters.behind and (cluster := await ctx.deps.db.run(lambda db: rows.live_cluster(db, name))):
        await ctx.clusters.catch_up([cluster.id], CATCH_UP_S)
