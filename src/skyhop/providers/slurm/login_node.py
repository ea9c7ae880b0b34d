"""Which Slurm clusters the user has, and where their commands run: on a login node over SSH, or here.

The clusters are the Hosts of `~/.slurm/config`, and the one that this machine is in.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from skyhop.node.channel import Channel
from skyhop.node.shell import quote
from skyhop.placement.plan import Access
from skyhop.providers import process
from skyhop.providers.remote.connections import CommandResult, SshClient, SshConnections, communicate
from skyhop.providers.remote.destination import SshDestination
from skyhop.spec.config import get_nested, merge
from skyhop.spec.diagnostics import Diagnostics
from skyhop.spec.errors import InvalidRequest
from skyhop.spec.exhaustion import reporting_exhaustion
from skyhop.spec.text_files import read_text

LOCAL = "local"
_AS_THE_SERVER = "slurm.local"  # the entry of `rbac.allow` that opens it to a team
CONFIG = "~/.slurm/config"
HOW_TO_SET_UP = f"Add a Host for the login node to {CONFIG}, or run skyhop where sbatch is on PATH."
_HOST_LINE = re.compile(r"^[^\S\n]*host(?:[^\S\n]*=|[^\S\n])([^#\n]*)", re.IGNORECASE | re.MULTILINE)


@reporting_exhaustion()
def configured_hosts(access: Access) -> list[str]:
    path = Path(home := access.env.get("HOME", ""), CONFIG.removeprefix("~/"))
    text = read_text(path, Diagnostics(InvalidRequest)) if home and os.path.lexists(path) else ""
    names = (word.strip("\"'") for line in _HOST_LINE.findall(text) for word in line.split())
    return list(dict.fromkeys(name for name in names if name and not re.search(r"[*?!]", name)))


def known_clusters(access: Access) -> list[str]:
    names = configured_hosts(access)
    is_login_node = LOCAL not in names and shutil.which("sbatch", path=access.env.get("PATH", ""))
    return [*names, LOCAL] if is_login_node else names


def allowed_clusters(access: Access, named: str | None) -> Sequence[str]:
    """The clusters that the caller may use, in failover order."""
    names = known_clusters(access)
    listed = get_nested(merge(access.config, access.overrides), ("slurm", "allowed_clusters"), "all")
    usable = names if listed == "all" else [name for name in listed if name in names]
    if access.confined and _AS_THE_SERVER not in get_nested(access.config, ("rbac", "allow"), ()):
        if named == LOCAL and LOCAL in usable:
            raise InvalidRequest(
                f"Jobs on the Slurm cluster {LOCAL} run as the server's own account, and can read its files.",
                hint=f"Ask an admin to log in to Slurm as another, or to add `{_AS_THE_SERVER}` to "
                "rbac.allow.",
            )
        usable = [name for name in usable if name != LOCAL]
    if named is None or named in usable:
        return [named] if named else usable
    if named in names:
        raise InvalidRequest(f"The Slurm cluster {named} is not in the config's slurm.allowed_clusters.")
    hint = f"Those that are set up: {', '.join(usable)}." if usable else HOW_TO_SET_UP
    raise InvalidRequest(f"There is no Slurm cluster {named!r}.", hint=hint)


# Longer than Slurm's own wait for its controller, so that its message is the one that the user sees.
_TIMEOUT_S = 80
_PASSED_ON = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "SLURM_CONF")

Variables = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class LoginNode:
    """Where Slurm's commands run. It is equal for all who reach the same cluster as the same user."""

    region: str
    remote: SshClient | None = None
    local_env: Variables = ()
    exports: Variables = ()  # what a login shell has, and Slurm's commands need

    async def run(self, script: bytes, *, stdin: bytes = b"", timeout_s: float = _TIMEOUT_S) -> CommandResult:
        exports = b"".join(b"export %s=%s\n" % (name.encode(), quote(value)) for name, value in self.exports)
        if self.remote:
            return await self.remote.run(exports + script, stdin=stdin, timeout_s=timeout_s)
        if stdin:
            command = os.fsdecode(exports + script)
        else:
            command, stdin = 'eval "$(cat)"', exports + script
        channel = await process.spawn(["sh", "-c", command], dict(self.local_env), "/", tty=False)
        return await communicate(channel, stdin, timeout_s, "A Slurm command on this machine")

    async def exec(self, argv: Sequence[str], *, tty: bool = False) -> Channel:
        if self.exports:
            argv = ["env", *(f"{name}={value}" for name, value in self.exports), *argv]
        if self.remote:
            return await self.remote.exec(argv, tty=tty)
        terminal = {"TERM": "xterm-256color"} if tty else {}
        return await process.spawn(argv, dict(self.local_env) | terminal, "/", tty=tty)


def find_login(
    connections: SshConnections, access: Access, region: str, exports: Mapping[str, str] | None = None
) -> LoginNode:
    env, variables = access.env, tuple(sorted((exports or {}).items()))
    if region in configured_hosts(access):
        agent, home, path = env.get("SSH_AUTH_SOCK"), env.get("HOME"), env.get("PATH")
        target = SshDestination(region, config_files=(CONFIG,), agent=agent, home=home, path=path)
        return LoginNode(region, connections.remote(target), exports=variables)
    if region != LOCAL:
        raise InvalidRequest(f"{CONFIG} has no Host {region} any more.", hint="Put it back.")
    return LoginNode(region, None, tuple((name, env[name]) for name in _PASSED_ON if name in env), variables)
