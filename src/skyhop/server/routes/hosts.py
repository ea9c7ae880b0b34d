"""Pools of machines that the user already has."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Collection
from contextlib import suppress

from fastapi import APIRouter, Request, Response
from sqlalchemy import Connection

from skyhop.control.clusters.commands import take_down
from skyhop.providers.base import HasPools
from skyhop.providers.registry import Providers
from skyhop.server.calls import CATCH_UP_S, access_of, body, context, reply, warn_caller
from skyhop.server.context import Context
from skyhop.server.guard import allow, who
from skyhop.spec import ssh_pools
from skyhop.spec.errors import NotSupportedError, SkyhopError
from skyhop.store import rows
from skyhop.store.records import Cluster
from skyhop.wire.hosts import HostResult, PoolsDownCall, PoolsUpCall

router = APIRouter(prefix="/api/v1/hosts")

_FORCE_LIMIT_S = 300
_NAMED_CLUSTERS = 10


@router.post("/up")
@allow("admin", call=PoolsUpCall, reply=list[HostResult])
async def up(request: Request) -> Response:
    call = await body(request, PoolsUpCall)
    _, provider = _provider(context(request).deps.providers)
    if who(request).remote:
        # The file names keys and commands, which would be the server's.
        call.file = ssh_pools.default_path(context(request).home.path)
        call.folder = os.path.dirname(call.file)
        warn_caller(request, f"A team's server reads its own {call.file}, and not a file of yours.")
    return reply(await provider.add_pools(access_of(request, call.caller), call.file, call.folder, call.pool))


@router.post("/down")
@allow("admin", call=PoolsDownCall, reply=list[HostResult])
async def down(request: Request) -> Response:
    call, ctx = await body(request, PoolsDownCall), context(request)
    name, provider = _provider(ctx.deps.providers)
    pools, given = provider.pools_in_use(call.pool), access_of(request, call.caller)
    places = {(name, pool) for pool in pools}
    found = await ctx.deps.db.run(lambda db: _clusters_at(db, places))
    await ctx.clusters.catch_up([cluster.id for cluster in found], CATCH_UP_S)
    if call.force:
        await _evict(ctx, places)
    if found := await ctx.deps.db.run(lambda db: _clusters_at(db, places)):
        names = ", ".join(cluster.name for cluster in found[:_NAMED_CLUSTERS])
        more = f" and {len(found) - _NAMED_CLUSTERS} more" * (len(found) > _NAMED_CLUSTERS)
        advice = "Take them down first, or add --force."
        if call.force:
            advice = "Cancel any managed jobs there; `skyhop why CLUSTER` says what else holds one up."
        raise SkyhopError(f"These clusters are still in the pool: {names}{more}. {advice}")
    removed = await asyncio.gather(*(provider.remove_pool(given, pool) for pool in pools))
    return reply([result for results in removed for result in results])


def _provider(providers: Providers) -> tuple[str, HasPools]:
    for name in providers.names:
        with suppress(NotSupportedError):
            if isinstance(provider := providers[name], HasPools):
                return name, provider
    raise NotSupportedError("No back end has pools of hosts. Reinstall skyhop.")


def _clusters_at(db: Connection, places: Collection[tuple[str, str]]) -> list[Cluster]:
    return [
        cluster
        for cluster in rows.find_clusters(db)
        if cluster.plan and (cluster.plan.choice.offer.provider, cluster.plan.choice.offer.region) in places
    ]


async def _evict(ctx: Context, places: Collection[tuple[str, str]]) -> None:
    """Jobs get their grace and logs are copied. Then a purge, so that a dead host holds nothing up."""

    def mark(db: Connection) -> list[str]:
        found = _clusters_at(db, places)
        for cluster in found:
            take_down(cluster, ctx.deps.clock())
            rows.save_cluster(db, cluster)
        return [cluster.id for cluster in found]

    def have_ended(db: Connection) -> bool:
        left = [found for each in ids if (found := rows.cluster(db, each)) and found.ended_at is None]
        for cluster in left:
            cluster.purged |= cluster.plan is None
            rows.save_cluster(db, cluster)
        return not left

    ids = await ctx.deps.db.run(mark)
    with suppress(TimeoutError):
        async with asyncio.timeout(_FORCE_LIMIT_S):
            while not await ctx.deps.db.run(have_ended):
                await asyncio.sleep(0.2)
