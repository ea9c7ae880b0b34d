"""SSH node pools: machines that you already have, used with `infra: ssh/POOL`."""

from __future__ import annotations

import os

from skyhop.client.caller import caller
from skyhop.client.console import warn
from skyhop.client.requests import RequestId, run_now
from skyhop.client.transport import Transport, url
from skyhop.wire.home import Home
from skyhop.wire.hosts import HostResult, PoolsDownCall, PoolsUpCall

__all__ = ["HostResult", "down", "up"]


def up(infra: str | None = None, file: str | os.PathLike[str] | None = None) -> RequestId[list[HostResult]]:
    """Find out what the hosts of the pool `infra`, or of all pools, have. Nothing is installed on them.

    `file` replaces ~/.sky/ssh_node_pools.yaml. A host that fails has a result that says why, and the pool is
    used without it.
    """
    from skyhop.spec import ssh_pools

    path = os.path.abspath(os.path.expanduser(file)) if file else ssh_pools.default_path(Home().path)
    transport = Transport()
    if transport.remote is None:  # a team's server reads its own file
        pools, warnings = ssh_pools.load_pools(path)
        warn(*warnings)
        ssh_pools.select(pools, _pool(infra), path)
    call = PoolsUpCall(caller(), path, os.getcwd(), _pool(infra))
    return run_now(lambda: transport.call("POST", url("hosts", "up"), call, reply=list[HostResult]))


def down(infra: str | None = None, force: bool = False) -> RequestId[list[HostResult]]:
    """Stop using one pool, or all, and remove skyhop's folder from the hosts.

    It is refused while a pool has clusters, unless `force` takes them down first.
    """
    call = PoolsDownCall(caller(), _pool(infra), force)
    return run_now(lambda: Transport().call("POST", url("hosts", "down"), call, reply=list[HostResult]))


def _pool(infra: str | None) -> str | None:
    """The pool's name, from `POOL` or `ssh/POOL`."""
    return infra[4:] if infra and infra.lower().startswith("ssh/") else infra
