"""Pools of warm workers."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from sqlalchemy import Connection

from skyhop.control.admission.workspaces import must_enter
from skyhop.control.pools import commands
from skyhop.control.pools.controller import subject
from skyhop.control.pools.describe import pool_record
from skyhop.control.principal import Principal
from skyhop.server.calls import access_of, body, context, record_once, replayed, reply, user
from skyhop.server.guard import allow, who
from skyhop.server.routes.jobs import catch_up, finished
from skyhop.spec.errors import Unreachable
from skyhop.store import managed_rows, rows
from skyhop.wire.jobs import PoolApplyCall, PoolDownCall, PoolRecord
from skyhop.wire.requests import RequestRecord

router = APIRouter(prefix="/api/v1/pools")

_REMOVAL_PATIENCE_S = 120


@router.get("")
@allow("viewer", reply=list[PoolRecord])
async def status(request: Request, name: Annotated[list[str] | None, Query()] = None) -> Response:
    """`name` may hold globs."""

    def read(db: Connection) -> list[PoolRecord]:
        pools = managed_rows.all_pools(db)
        return [
            pool_record(db, pool)
            for pool in pools
            if any(fnmatchcase(pool.name, each) for each in name or "*")
            and who(request).sees(pool.user, pool.order.access.workspace)
        ]

    await catch_up(context(request))
    return reply(await context(request).deps.db.run(read))


@router.post("/apply")
@allow("user", call=PoolApplyCall, reply=RequestRecord)
async def apply(request: Request) -> Response:
    """The request that it returns has already finished, with warnings as its result."""
    call, ctx = await body(request, PoolApplyCall), context(request)
    if earlier := await replayed(request, call.caller):
        return reply(earlier)
    order, warnings = await commands.admit(ctx.deps, call, access_of(request, call.caller), user(request))

    def write(db: Connection) -> None:
        _must_own(db, who(request), call.name)
        pool = managed_rows.pool(db, call.name)
        if pool and order is None and call.workers:  # new workers would be made as the old ones were
            kept = pool.order
            must_enter(who(request), f"Pool {pool.name}", pool.user, kept.access, kept.task.resources)
        commands.apply(db, call, order, user(request), ctx.deps.clock())
        rows.add_request(
            db, finished("jobs.pool_apply", call.caller.request_id, request, call.name, warnings)
        )

    record = await record_once(request, call.caller, write)
    return reply(record)


@router.post("/down")
@allow("user", call=PoolDownCall)
async def down(request: Request) -> Response:
    """Returns once the pools are gone."""
    call, ctx = await body(request, PoolDownCall), context(request)
    deps = ctx.deps

    def write(db: Connection) -> list[int]:
        for name in call.names:
            _must_own(db, who(request), name)
        return [job_id for name in call.names for job_id in commands.down(db, name, purge=call.purge)]

    await deps.db.run(write)
    deadline = deps.clock() + _REMOVAL_PATIENCE_S
    with deps.signals.watch(*map(subject, call.names)) as changed:
        while left := await deps.db.run(
            lambda db: [name for name in call.names if managed_rows.pool(db, name)]
        ):
            if not await changed.wait(deadline - deps.clock()):
                raise Unreachable(
                    f"Pool {left[0]} is still being removed, and will go on being. `skyhop jobs pool status` "
                    "says why. To forget it instead, add --purge."
                )
    return reply(None)


def _must_own(db: Connection, me: Principal, name: str) -> None:
    if pool := managed_rows.pool(db, name):
        me.must_own(f"Pool {name}", pool.user)
