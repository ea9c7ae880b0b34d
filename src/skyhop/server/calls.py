"""What every route does: read the call, tell who made it, and write the reply."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from types import NoneType
from typing import Annotated, Any, TypeVar, get_type_hints

import msgspec
from fastapi import APIRouter, Query, Request, Response
from starlette.requests import HTTPConnection

from skyhop.control.api.context import CallContext
from skyhop.placement.plan import Access
from skyhop.server.auth import access as team_access
from skyhop.server.auth.team import team
from skyhop.server.auth.uploads import Uploads
from skyhop.server.context import ServerContext
from skyhop.server.guard import LeastRole, allow, audit, principal
from skyhop.spec.config import get_nested
from skyhop.spec.errors import InvalidTaskError
from skyhop.wire.requests import Caller

T = TypeVar("T")

MAX_BODY_BYTES = 16 << 20
_MAX_ANONYMOUS_BYTES = 1 << 20
_SUBJECT_FIELDS = ("cluster_name", "name", "names", "job_ids", "pool")

Globs = Annotated[list[str] | None, Query(description="Names, which may be globs.")]


def server_context(request: HTTPConnection) -> ServerContext:
    found: ServerContext = request.app.state.context
    return found


def call_context(request: HTTPConnection) -> CallContext:
    server = server_context(request)
    return CallContext(
        server, server.started_at, server.shared_reads, principal(request), partial(_access, request)
    )


async def body(request: Request, kind: type[T]) -> T:
    """Decodes the JSON body, checks that its uploads are the caller's, and names its audit subject."""
    raw, limit = bytearray(), MAX_BODY_BYTES if "skyhop.principal" in request.scope else _MAX_ANONYMOUS_BYTES
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > limit:
            raise InvalidTaskError(f"The request is larger than {limit >> 20} MiB, the limit.")
    try:
        call = msgspec.json.decode(raw, type=kind)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise InvalidTaskError(f"The request is not valid: {error}.") from None
    if subject := next(filter(None, (getattr(call, field, None) for field in _SUBJECT_FIELDS)), None):
        audit(request, subject if isinstance(subject, str) else " ".join(map(str, subject[:50])))
    if (uploads := getattr(call, "uploads", None)) and principal(request).remote:
        await Uploads(team(request), principal(request).name).check(uploads)
    _lift_workspace(call)
    return call


def _lift_workspace(call: object) -> None:
    """Copies the workspace from a task's `config` to the caller: it is needed before the task is parsed."""
    for task in (getattr(call, "task", None), *getattr(call, "documents", ())):
        name = get_nested(task, ("config", "active_workspace")) if isinstance(task, dict) else None
        if name is not None and isinstance(caller := getattr(call, "caller", None), Caller):
            caller.overrides.setdefault("active_workspace", name)


def reply(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def _access(request: HTTPConnection, caller: Caller) -> Access:
    me, warn = principal(request), partial(warn_caller, request)
    preferred, installed = team(request).preferred.get(me.name), server_context(request).deps.providers.names
    if me.remote:
        return team_access.confined(caller, me, preferred, installed, warn)
    return team_access.owners(caller, preferred, installed, warn)


def warn_caller(request: HTTPConnection, warning: str) -> None:
    request.scope.setdefault("skyhop.warnings", []).append(warning)


def add_post(
    router: APIRouter,
    path: str,
    least: LeastRole,
    handler: Callable[[CallContext, Any], Awaitable[object]],
    *,
    audited: bool | None = None,
) -> None:
    """Adds a route that passes its JSON body to `handler(ctx, call)`, and replies with the result.

    The handler's annotations and docstring describe the route in the OpenAPI document.
    """
    types = get_type_hints(handler)

    async def endpoint(request: Request) -> Response:
        return reply(await handler(call_context(request), await body(request, types["call"])))

    endpoint.__name__, endpoint.__doc__ = handler.__name__, handler.__doc__
    result = None if types["return"] is NoneType else types["return"]
    router.post(path)(allow(least, call=types["call"], reply=result, audited=audited)(endpoint))
