"""What clusters have cost, and where tasks would cost least."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response

from skyhop.control.admission.launch import admit
from skyhop.control.clusters.preview import optimize
from skyhop.control.reports.costs import CostTally
from skyhop.server.calls import CATCH_UP_S, access_of, body, context, reply
from skyhop.server.guard import allow, who
from skyhop.spec.errors import InvalidTaskError
from skyhop.store import rows, usage
from skyhop.wire.placement import CostReport, OptimizeCall, Placed
from skyhop.wire.statuses import ClusterStatus

router = APIRouter(prefix="/api/v1")

_DAY_S = 86400
_MAX_DAYS = 36500


@router.get("/costs")
@allow("viewer", reply=CostReport)
async def report(request: Request, days: int = 30, limit: int = 0) -> Response:
    """For the last `days`, or with 0 for all time. With `limit`, each list has at most so many rows."""
    if not 0 <= days <= _MAX_DAYS:
        raise InvalidTaskError(f"The number of days must be from 1 to {_MAX_DAYS}, or 0 for all, not {days}.")
    ctx, me = context(request), who(request)
    await ctx.clusters.catch_up(list(ctx.clusters.behind), CATCH_UP_S)
    now = ctx.deps.clock()
    since = now - days * _DAY_S if days else 0
    statuses = {cluster.id: cluster.status for cluster in await ctx.deps.db.run(rows.find_clusters)}
    tally = CostTally(since, now, limit if limit > 0 else None)
    async for intervals in usage.by_cluster(ctx.deps.db, since):
        if me.sees((first := intervals[0]).user, first.workspace):
            tally.add(intervals, statuses.get(first.cluster_id, ClusterStatus.GONE))
    return reply(tally.report())


@router.post("/optimize")
@allow("user", call=OptimizeCall, reply=list[Placed], audited=False)
async def optimize_tasks(request: Request) -> Response:
    call, deps, user = await body(request, OptimizeCall), context(request).deps, who(request).name
    admitted = [
        await admit(deps, each, access_of(request, each.caller), user=user, is_launch=True, dryrun=True)
        for each in call.tasks
    ]
    submissions = [submission for submission, _ in admitted]
    return reply(await optimize(deps, submissions, is_pipeline=call.is_pipeline, user=user))
