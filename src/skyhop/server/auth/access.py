"""Builds the `Access` of a call: who asks, and the variables and config that back ends act on."""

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


def access_of(
    caller: Caller,
    me: Principal,
    preferred: str | None,
    installed: Collection[str],
    warn: Callable[[str], None],
) -> Access:
    """The owner's variables and config or, for a remote caller, the server's with what is safe of theirs."""
    overrides, _ = without_server_keys(read_config(caller.overrides, "--config").data)
    if not me.remote:
        config = owners_config(caller)
        asked = _take_workspace(config, overrides)
        if not config.get("workspaces") and asked not in (None, DEFAULT_WORKSPACE):
            warn(f"The workspace {asked} is ignored: there is only the default one.")
            asked = None
        name = workspaces.choose(config, list(workspaces.defined(config)), asked, preferred)
        return workspaces.enter(
            Access(caller.env, _passed_on(config), overrides, user=me.name), name, installed
        )
    servers = _passed_on(team_config.current())
    own, ignored = without_server_keys(read_config(caller.config, "the client's config").data)
    mine = workspaces.usable(servers, me.name, me.role)
    name = workspaces.choose(servers, mine, _take_workspace(own, overrides), preferred)
    by_role = ["volumes.shared"] if me.role == "admin" else []
    servers["rbac"] = {"allow": workspaces.allowances(servers, name) + by_role}
    allowlist.check_config(overrides, servers, "--config")
    own, forbidden = allowlist.sift_config(own, servers)
    if ignored := ignored + forbidden:
        warn(f"Ignored in your config, since only the server may set it: {', '.join(ignored[:20])}.")
    access = Access(backend_env(os.environ), merge(servers, own), overrides, confined=True, user=me.name)
    access = workspaces.enter(access, name, installed)
    access.config.pop("workspaces", None)
    return access


def _take_workspace(config: dict[str, Any], overrides: dict[str, Any]) -> str | None:
    """The workspace that is asked for. It leaves the overrides, where it would pass for a changed config."""
    name: str | None = overrides.pop("active_workspace", None) or config.get("active_workspace")
    return name


def _passed_on(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _NEVER_PASSED_ON}
