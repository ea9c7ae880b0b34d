"""Cost and use over time."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from skyhop.server.calls import body, context, reply
from skyhop.server.guard import allow, who
from skyhop.store import usage

router = APIRouter()

Grouping = Literal["user", "infra", "workspace", "gpu"]


class CostCall(Struct):
    # Where the periods begin and end. The browser knows when its days do.
    edges: Annotated[list[float], Meta(min_length=2, max_length=101)]
    by: Grouping = "user"


class Series(Struct):
    """An amount for each period."""

    name: str
    dollars: list[float]
    gpu_hours: list[float]
    node_hours: list[float]


class CostPage(Struct):
    series: list[Series]
    dollars_per_hour: float  # now


@router.post("/cost")
@allow("viewer", call=CostCall, reply=CostPage)
async def page(request: Request) -> Response:
    call, deps, me = await body(request, CostCall), context(request).deps, who(request)
    edges = sorted(call.edges)
    found, rate, now = dict[str, Series](), 0.0, deps.clock()
    async for intervals in usage.by_cluster(deps.db, edges[0]):
        seen = [each for each in intervals if me.sees(each.user, each.workspace)]
        rate += sum(each.price * each.nodes for each in seen if each.ended_at is None)
        spread(seen, edges, call.by, now, found)
    return reply(CostPage(list(found.values()), rate))


def spread(
    intervals: Iterable[usage.Interval],
    edges: Sequence[float],
    by: Grouping,
    now: float,
    found: dict[str, Series],
) -> None:
    """Shares each interval out over the periods that it touches, and adds that to the series in `found`."""
    periods = len(edges) - 1
    for each in intervals:
        name = getattr(each, by) if by != "gpu" else ", ".join(each.accelerators) or "No GPU"
        end = now if each.ended_at is None else each.ended_at
        for index in range(max(0, bisect_right(edges, each.started_at) - 1), periods):
            if edges[index] >= end:
                break
            hours = each.nodes * (min(end, edges[index + 1]) - max(each.started_at, edges[index])) / 3600
            if hours <= 0:
                continue
            if name not in found:
                found[name] = Series(name, [0.0] * periods, [0.0] * periods, [0.0] * periods)
            found[name].dollars[index] += hours * each.price
            found[name].gpu_hours[index] += hours * sum(each.accelerators.values())
            found[name].node_hours[index] += hours
