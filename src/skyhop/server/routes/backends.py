"""What the back ends say of themselves."""

from __future__ import annotations

import asyncio

from fastapi import APIRouter, Request, Response

from skyhop.control.admission import allowlist
from skyhop.placement.plan import Access
from skyhop.providers.registry import Providers
from skyhop.server.calls import access_of, body, context, reply
from skyhop.server.guard import allow
from skyhop.spec.errors import SkyhopError
from skyhop.spec.infra import parse_infra
from skyhop.wire.backends import CheckResult, Finding
from skyhop.wire.clusters import CheckCall

router = APIRouter(prefix="/api/v1")


@router.post("/check")
@allow("user", call=CheckCall, reply=list[CheckResult], audited=False)
async def check(request: Request) -> Response:
    call, providers = await body(request, CheckCall), context(request).deps.providers
    names = dict.fromkeys(name for infra in call.infra if (name := parse_infra(infra)[0])) or providers.names
    given = access_of(request, call.caller)
    return reply(await asyncio.gather(*(_check(providers, name, given) for name in names)))


async def _check(providers: Providers, name: str, given: Access) -> CheckResult:
    try:
        allowlist.check_backend(name, given)
        provider = providers[name]
    except SkyhopError as error:
        return CheckResult(name, "disabled", findings=(Finding(str(error), ""),))
    allowed = [each.lower() for each in given.config.get("allowed_clouds", [name])]
    if name not in allowed and not provider.explicit_only:
        return CheckResult(name, "disabled", findings=(_not_allowed(given),))
    return await provider.check(given)


def _not_allowed(given: Access) -> Finding:
    if given.confined or given.workspace in given.config.get("workspaces", ()):
        return Finding(
            f"It is not among the back ends of workspace {given.workspace}.",
            "`skyhop workspace info` lists those of each. The server's config sets them, in allowed_clouds.",
        )
    return Finding("It is not in allowed_clouds.", "Add it there: `skyhop config show` names the file.")
