"""Where Slurm's commands run: a login node over SSH, or this machine."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from skyhop.node.channel import Channel
from skyhop.node.shell import quote
from skyhop.placement.plan import Access
from skyhop.providers import process
from skyhop.providers.remote import Connections, Remote, Result, Target
from skyhop.providers.remote.connections import communicate
from skyhop.providers.slurm import sites
from skyhop.spec.errors import InvalidRequest

# Longer than Slurm's own wait for its controller, so that its message is the one that the user sees.
_TIMEOUT_S = 80
_PASSED_ON = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "SLURM_CONF")

Variables = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Login:
    """Equal for all who reach the same cluster as the same user."""

    region: str
    remote: Remote | None = None
    local_env: Variables = ()
    exports: Variables = ()  # what a login shell has, and Slurm's commands need

    async def run(self, script: bytes, *, stdin: bytes = b"", timeout_s: float = _TIMEOUT_S) -> Result:
        exports = b"".join(b"export %s=%s\n" % (name.encode(), quote(value)) for name, value in self.exports)
        if self.remote:
            return await self.remote.run(exports + script, stdin=stdin, timeout_s=timeout_s)
        text = exports + script
        if not stdin:
            return await self._run_here(["sh", "-c", 'eval "$(cat)"'], text, timeout_s)
        return await self._run_here(["sh", "-c", os.fsdecode(text)], stdin, timeout_s)

    async def exec(self, argv: Sequence[str], *, tty: bool = False) -> Channel:
        if self.exports:
            argv = ["env", *(f"{name}={value}" for name, value in self.exports), *argv]
        if self.remote:
            return await self.remote.exec(argv, tty=tty)
        terminal = {"TERM": "xterm-256color"} if tty else {}
        return await process.spawn(argv, dict(self.local_env) | terminal, "/", tty=tty)

    async def _run_here(self, argv: Sequence[str], stdin: bytes, timeout_s: float) -> Result:
        channel = await process.spawn(argv, dict(self.local_env), "/", tty=False)
        return await communicate(channel, stdin, timeout_s, "A Slurm command on this machine")


def said(output: bytes) -> str:
    """A command's complaint, on one line."""
    return " ".join(output[-600:].decode(errors="replace").split()).rstrip(".") or "it gave no reason"


class Logins:
    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._connections = Connections(state_dir)

    def get(self, access: Access, region: str, exports: Mapping[str, str] | None = None) -> Login:
        env, variables = access.env, tuple(sorted((exports or {}).items()))
        if region in sites.hosts(access):
            target = Target(
                region,
                config_files=(sites.ssh_config(access, self._state_dir),),
                agent=env.get("SSH_AUTH_SOCK"),
                home=env.get("HOME"),
                path=env.get("PATH"),
            )
            return Login(region, self._connections.remote(target), exports=variables)
        if region != sites.LOCAL:
            raise InvalidRequest(f"{sites.CONFIG} has no Host {region} any more. Put it back.")
        return Login(region, None, tuple((name, env[name]) for name in _PASSED_ON if name in env), variables)

    def forget_refusals(self) -> None:
        self._connections.forget_refusals()

    async def close(self) -> None:
        await self._connections.close()
