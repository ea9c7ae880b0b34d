"""Who may run something on nodes that exist."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from skyhop.control import team_config
from skyhop.control.admission import allowlist
from skyhop.placement.plan import Access
from skyhop.server.auth import workspaces
from skyhop.server.guard import Who
from skyhop.spec.types import ResourceSpec


def must_enter(me: Who, what: str, owner: str, access: Access, resources: Iterable[ResourceSpec]) -> None:
    """`access` and `resources` are what it was made with, perhaps by the server's owner and on the server."""
    me.must_own(what, owner)
    if me.remote:
        config = team_config.current()
        mine = workspaces.usable(config, me.name, me.role)
        name = access.workspace if access.workspace in workspaces.defined(config) else None
        allowed = workspaces.allowances(config, workspaces.choose(config, mine, name, None))
        for asked in resources:
            allowlist.check_backend(
                asked.cloud, replace(access, config={"rbac": {"allow": allowed}}, confined=True)
            )
