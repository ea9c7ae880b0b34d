"""The HTTP application."""

from __future__ import annotations

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse

from skyhop._version import __version__
from skyhop.server.auth.gate import Gate
from skyhop.server.auth.state import Team
from skyhop.server.calls import reply
from skyhop.server.context import Context
from skyhop.server.guard import enforce
from skyhop.server.routes import (
    accelerators,
    backends,
    clusters,
    costs,
    dashboard,
    files,
    hosts,
    job_logs,
    jobs,
    launches,
    login,
    logs,
    monitoring,
    orphans,
    pools,
    requests,
    server,
    services,
    storage,
    tunnels,
    users,
    volumes,
    workspaces,
)
from skyhop.spec import errors
from skyhop.spec.exhaustion import exhausted_resource, server_exhausted_message
from skyhop.spec.redaction import hide_in_message
from skyhop.wire.requests import Failure

# Tried in order, so the busiest come first.
_ROUTES = (
    jobs,
    clusters,
    launches,
    server,
    logs,
    requests,
    files,
    backends,
    accelerators,
    hosts,
    job_logs,
    pools,
    tunnels,
    volumes,
    costs,
    orphans,
    storage,
    services,
    login,
    users,
    workspaces,
    dashboard,
    monitoring,
)
_NOT_FOUND = (
    errors.ClusterDoesNotExist,
    errors.JobNotFoundError,
    errors.RequestNotFoundError,
    errors.VolumeNotFoundError,
)


def create_app(context: Context, team: Team) -> FastAPI:
    # With no `openapi_url` there are no interactive pages either, which load scripts from another host.
    app = FastAPI(
        title="skyhop",
        version=__version__,
        openapi_url=None,
        dependencies=[Depends(enforce)],
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.add_middleware(Gate)
    app.state.context, app.state.team = context, team
    for module in _ROUTES:
        app.include_router(module.router)
    for kind in (errors.SkyhopError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _explain)
    return app


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, errors.NotLoggedInError):
        response = reply(Failure.of(error), 401)
        response.headers["WWW-Authenticate"] = "Bearer"
        return response
    if isinstance(error, errors.PermissionDeniedError):
        return reply(Failure.of(error), 403)
    if isinstance(error, errors.SkyhopError):
        return reply(Failure.of(error), 404 if isinstance(error, _NOT_FOUND) else 400)
    if isinstance(error, HTTPException):
        message = (
            f"{request.method} {request.url.path}: {error.detail}. Client and server may differ in version."
        )
        return reply(Failure("NotSupportedError", message), error.status_code)
    if isinstance(error, RequestValidationError):
        problems = "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
        return reply(Failure("SkyhopError", f"The request is not valid. {problems}."), 422)
    if isinstance(error, ClientDisconnect):
        return reply(Failure("RequestCancelled", "The client left before its request ended."), 400)
    if (lacking := exhausted_resource(error)) == "disk space":
        return reply(Failure("SkyhopError", server_exhausted_message(lacking)), 507)
    if lacking:  # it may soon pass, and a client tries again after a reply that is not JSON
        return PlainTextResponse(f"{server_exhausted_message(lacking)}\n", 503, {"Retry-After": "1"})
    cause = getattr(error, "orig", None) or error
    message = f"The server failed: {type(cause).__name__}: {cause}. `skyhop api logs` has the details."
    return reply(Failure("SkyhopError", hide_in_message(message)), 500)
