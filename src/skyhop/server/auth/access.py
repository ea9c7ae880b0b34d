"""From what a caller sent to the environment and config that back ends act on."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from typing import Any

from skyhop.control import team_config
from skyhop.control.admission import allowlist, workspaces
from skyhop.control.principal import Principal
from skyhop.placement.plan import Access
from skyhop.spec.config import merge, only_server_keys, read_config, server_layer, without_server_keys
from skyhop.wire.requests import Caller
from skyhop.wire.team import DEFAULT_WORKSPACE
from skyhop.wire.variables import backend_env

# A cluster stores its config, and an admin policy is shown it.
_NEVER_PASSED_ON = ("db", "api_server")


def owners_config(caller: Caller) -> dict[str, Any]:
    """The server's config under the caller's, but for the keys that only a server may set.

    The caller's own file may set those that the server's does not: the socket admits only its owner.
    The client has already warned of what is in its config.
    """
    servers = server_layer(os.environ).data
    return merge(servers, read_config(caller.config, "the client's config").data, only_server_keys(servers))


def owners(
    caller: Caller, preferred: str | None, installed: Collection[str], warn: Callable[[str], None]
) -> Access:
    config = owners_config(caller)
    overrides, _ = without_server_keys(read_config(caller.overrides, "--config").data)
    asked = _asked(config, overrides)
    if not config.get("workspaces") and asked not in (None, DEFAULT_WORKSPACE):
        warn(f"The workspace {asked} is ignored: there is only the default one.")
        asked = None
    name = workspaces.choose(config, list(workspaces.defined(config)), asked, preferred)
    return workspaces.enter(Access(caller.env, _passed_on(config), overrides), name, installed)


def confined(
    caller: Caller,
    me: Principal,
    preferred: str | None,
    installed: Collection[str],
    warn: Callable[[str], None],
) -> Access:
    """The server's own variables and config, with what is safe of the caller's."""
    servers = _passed_on(team_config.current())
    own, ignored = without_server_keys(read_config(caller.config, "the client's config").data)
    overrides, _ = without_server_keys(read_config(caller.overrides, "--config").data)
    mine = workspaces.usable(servers, me.name, me.role)
    name = workspaces.choose(servers, mine, _asked(own, overrides), preferred)
    allowed = workspaces.allowances(servers, name) + ["volumes.shared"] * (me.role == "admin")
    servers["rbac"] = {"allow": allowed}
    allowlist.check_config(overrides, servers, "--config")
    own, forbidden = allowlist.sift_config(own, servers)
    if ignored := ignored + forbidden:
        warn(f"Ignored in your config, since only the server may set it: {', '.join(ignored[:20])}.")
    access = Access(backend_env(os.environ), merge(servers, own), overrides, confined=True)
    access = workspaces.enter(access, name, installed)
    access.config.pop("workspaces", None)
    return access


def _asked(config: dict[str, Any], overrides: dict[str, Any]) -> str | None:
    """Taken out of the overrides, where it would pass for a change to a cluster's config."""
    name: str | None = overrides.pop("active_workspace", None) or config.get("active_workspace")
    return name


def _passed_on(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _NEVER_PASSED_ON}
