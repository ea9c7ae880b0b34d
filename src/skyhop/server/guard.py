"""Checks the caller's role before a route runs.

Each route has a `Rule`, from `routes/table.py`. One that has none is refused to all but the socket's owner.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from starlette.requests import HTTPConnection
from starlette.types import Scope

from skyhop.control.principal import Principal
from skyhop.spec.errors import NotLoggedInError, PermissionDeniedError

LeastRole = Literal["public", "viewer", "user", "admin"]

_RANKS = {"viewer": 0, "user": 1, "admin": 2}


@dataclass(frozen=True)
class Rule:
    least: LeastRole
    call: Any = None  # the body's type, or its media type
    reply: Any = None
    audited: bool = False


def rule_of(endpoint: object) -> Rule | None:
    found = getattr(endpoint, "rule", None)
    return found if isinstance(found, Rule) else None


def is_on_socket(scope: Scope) -> bool:
    path, port = scope.get("server") or ("", 0)
    return port is None and str(path).startswith("/")


def principal(request: HTTPConnection) -> Principal:
    found: Principal | None = request.scope.get("skyhop.principal")
    if found is None:
        raise NotLoggedInError(
            request.scope.get("skyhop.refusal") or "This server needs a login. Run `skyhop api login`."
        )
    return found


def audit(request: HTTPConnection, subject: str) -> None:
    """Names what the call acts on in its audit entry, where the path does not."""
    request.scope["skyhop.subject"] = subject


async def enforce(request: HTTPConnection) -> None:
    """Refuses a caller whose role is too low. It runs before every route."""
    rule = rule_of(request.scope.get("endpoint"))
    if rule and rule.least == "public":
        return
    caller = principal(request)
    if not caller.remote:
        return
    if rule is None:
        raise PermissionDeniedError("This route does not say who may call it, so nobody may.")
    if _RANKS[caller.role] < _RANKS[rule.least]:
        needed = "an admin" if rule.least == "admin" else "a user or an admin"
        raise PermissionDeniedError(f"Only {needed} may do that. Your role is {caller.role}.")
