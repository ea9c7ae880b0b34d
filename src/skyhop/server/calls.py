"""What every route does: read the call, tell who made it, and write the reply."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import msgspec
from fastapi import Request, Response
from sqlalchemy import Connection

from skyhop.control.clusters.describe import request_record
from skyhop.placement.plan import Access
from skyhop.server.auth import access as team_access
from skyhop.server.auth.state import team
from skyhop.server.auth.uploads import Uploads
from skyhop.server.context import Context
from skyhop.server.guard import audit, who
from skyhop.server.shared_reads import SharedReads
from skyhop.spec.config import get_nested
from skyhop.spec.errors import InvalidTaskError, PermissionDeniedError
from skyhop.store import records, rows
from skyhop.wire import liveness
from skyhop.wire.requests import Caller, RequestRecord

T = TypeVar("T")

MAX_BODY_BYTES = 16 << 20
_MAX_ANONYMOUS_BYTES = 1 << 20
_SUBJECT_FIELDS = ("cluster_name", "name", "names", "job_ids", "pool")
REQUEST_ID = "[A-Za-z0-9_-]{8,64}"
MAX_IDLE_MINUTES = 10 * 365 * 24 * 60
HEARTBEAT_S = liveness.HEARTBEAT_S
# How long a reply waits for a server that has just started to learn what happened while it was off.
CATCH_UP_S = 8


def context(request: Request) -> Context:
    found: Context = request.app.state.context
    return found


def shared_reads(request: Request) -> SharedReads:
    return team(request).reads


def user(request: Request) -> str:
    return who(request).name


async def body(request: Request, kind: type[T]) -> T:
    """Also checks that the uploads which it names are the caller's, and notes its subject for the audit."""
    raw, limit = bytearray(), MAX_BODY_BYTES if "skyhop.who" in request.scope else _MAX_ANONYMOUS_BYTES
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
    if (uploads := getattr(call, "uploads", None)) and who(request).remote:
        await Uploads(team(request), user(request)).check(uploads)
    _lift_workspace(call)
    return call


def _lift_workspace(call: object) -> None:
    """A task's `config` may name the workspace, which must be known before the task is read."""
    for task in (getattr(call, "task", None), *getattr(call, "documents", ())):
        name = get_nested(task, ("config", "active_workspace")) if isinstance(task, dict) else None
        if name is not None and isinstance(caller := getattr(call, "caller", None), Caller):
            caller.overrides.setdefault("active_workspace", name)


def reply(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def access_of(request: Request, caller: Caller) -> Access:
    me, warn = who(request), partial(warn_caller, request)
    preferred, installed = team(request).preferred.get(me.name), context(request).deps.providers.names
    if me.remote:
        return team_access.confined(caller, me, preferred, installed, warn)
    return team_access.owners(caller, preferred, installed, warn)


def warn_caller(request: Request, warning: str) -> None:
    request.scope.setdefault("skyhop.warnings", []).append(warning)


def _check_id(caller: Caller) -> None:
    if not re.fullmatch(REQUEST_ID, caller.request_id):
        raise InvalidTaskError("The request needs a `request_id` of 8 to 64 letters, digits and dashes.")


async def replayed(request: Request, caller: Caller) -> RequestRecord | None:
    """The earlier request with this id, if the client is repeating one whose reply it lost."""
    _check_id(caller)
    found = await context(request).deps.db.run(lambda db: rows.request(db, caller.request_id))
    return _own_record(request, found) if found else None


async def record_once(
    request: Request, caller: Caller, write: Callable[[Connection], object]
) -> RequestRecord:
    """Run `write`, which adds the caller's request, unless that has been done."""

    _check_id(caller)

    def once(db: Connection) -> RequestRecord:
        if rows.request(db, caller.request_id) is None:
            write(db)
        found = rows.request(db, caller.request_id)
        assert found is not None
        return _own_record(request, found)

    return await context(request).deps.db.run(once)


def _own_record(request: Request, found: records.Request) -> RequestRecord:
    if who(request).remote and found.user != user(request):
        raise PermissionDeniedError("Another user's request has that id. Choose a random one.")
    return request_record(found)
