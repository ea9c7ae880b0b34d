"""Managed jobs, pools and services."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response

from skyhop.control.api import jobs, services, why
from skyhop.server.calls import Globs, add_post, call_context, reply
from skyhop.server.guard import allow
from skyhop.wire.clusters import Story
from skyhop.wire.jobs import PoolRecord
from skyhop.wire.services import ServiceRecord

router = APIRouter(prefix="/api/v1")

add_post(router, "/jobs/launch", "user", jobs.launch)
add_post(router, "/jobs/queue", "viewer", jobs.queue)
add_post(router, "/jobs/cancel", "user", jobs.cancel_jobs)
add_post(router, "/jobs/wait", "viewer", jobs.wait)
add_post(router, "/pools/apply", "user", jobs.apply_pool)
add_post(router, "/pools/down", "user", jobs.down_pools)
add_post(router, "/services/up", "user", services.up)
add_post(router, "/services/update", "user", services.update)
add_post(router, "/services/rollback", "user", services.rollback)
add_post(router, "/services/down", "user", services.down)
add_post(router, "/services/terminate-replica", "user", services.terminate_replica)


@router.get("/jobs/in-use")
@allow("viewer", reply=list[str])
async def in_use(request: Request) -> Response:
    """Holds "jobs" if any managed job is unfinished, and "pools" if there is a pool."""
    return reply(await jobs.in_use(call_context(request)))


@router.get("/jobs/{job_id}/story")
@allow("viewer", reply=Story)
async def story(request: Request, job_id: int) -> Response:
    return reply(await why.job_story(call_context(request), job_id))


@router.get("/pools")
@allow("viewer", reply=list[PoolRecord])
async def pool_status(request: Request, name: Globs = None) -> Response:
    return reply(await jobs.pool_status(call_context(request), name or ()))


@router.get("/services")
@allow("viewer", reply=list[ServiceRecord])
async def service_status(request: Request, name: Globs = None, all_users: bool = False) -> Response:
    """A service that is named is listed even if it is another user's."""
    return reply(await services.status(call_context(request), name or (), all_users=all_users))
