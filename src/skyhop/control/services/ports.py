"""A replica's port. On `local`, SSH hosts and Slurm it is its machine's, which others may want too."""

from __future__ import annotations

import hashlib
from collections.abc import Collection

from skyhop.providers.base import SharesMachine
from skyhop.providers.registry import Providers
from skyhop.spec.errors import SkyhopError
from skyhop.store.records import Cluster
from skyhop.store.services import Version
from skyhop.wire.reasons import Reason, ReasonCode

VARIABLE = "SKYHOP_SERVE_PORT"
EXIT_PORT_TAKEN = 98

# Below every system's range for outgoing connections, and Kubernetes' node ports.
_OWN_PORTS = range(20000, 30000)
# Whatever listens before the replica has started is someone else, and would answer its probes. This is one
# line, so that the numbers of the user's lines stay as they are.
_GUARD = (
    'if [ "${{SKYPILOT_SETUP_NODE_RANK:-0}}" = 0 ] && {{ if [ -r /proc/net/tcp ]; then '
    "grep -Eqs ':{port:04X} [0-9A-F]+:0000 0A' /proc/net/tcp /proc/net/tcp6; else "
    "netstat -an 2>/dev/null | grep -q '[.:]{port} .*LISTEN'; fi; }}; "
    "then echo 'Port {port} is already in use on this machine.' >&2; exit {code}; fi; "
)


def shares_machines(providers: Providers, name: str) -> bool:
    try:
        return isinstance(providers[name], SharesMachine)
    except SkyhopError:  # placing the replica says what is wrong with it
        return False


def shared_machine(providers: Providers, cluster: Cluster) -> str | None:
    """A name for the machine of the cluster's head, if other nodes may have the same ports."""
    if cluster.plan is None or not (address := cluster.node_ips.get(0)):
        return None
    offer = cluster.plan.choice.offer
    is_shared = shares_machines(providers, offer.provider)
    return f"{offer.provider}/{offer.region}/{address}" if is_shared else None


def in_use(message: str) -> Reason:
    hint = f"Have `run` listen on ${VARIABLE}, which gives each replica a port of its own."
    return Reason(ReasonCode.PORT_IN_USE, message, hint)


def choose(version: Version, key: str, taken: Collection[int]) -> int:
    """A port of the replica's own, if it may share a machine and its `run` reads the variable."""
    if not version.may_share_machine or VARIABLE not in (version.admitted.task.run or ""):
        return version.settings.ports
    start = int.from_bytes(hashlib.sha256(key.encode()).digest()[:4])
    ports = (_OWN_PORTS[(start + step) % len(_OWN_PORTS)] for step in range(len(_OWN_PORTS)))
    return next((port for port in ports if port not in taken), version.settings.ports)


def guarded_setup(version: Version, port: int) -> str | None:
    """The task's `setup`, after a check that the port is free where the machine may be shared."""
    setup = version.admitted.task.setup
    if not version.may_share_machine:
        return setup
    return _GUARD.format(port=port, code=EXIT_PORT_TAKEN) + (setup or "")
