"""The entries that make `ssh CLUSTER` work: a file in skyhop's folder, which ~/.ssh/config includes."""

from __future__ import annotations

import fcntl
import os
import re
import shlex
import stat
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from skyhop.client.notices import warn
from skyhop.client.retries import Broken
from skyhop.client.ssh_hosts import KnownNames, directives
from skyhop.client.transport import Transport, url
from skyhop.spec.errors import SkyhopError
from skyhop.spec.names import check_cluster_name
from skyhop.spec.paths import exists
from skyhop.wire.clusters import ClusterRecord
from skyhop.wire.home import Home
from skyhop.wire.statuses import ClusterStatus

OPT_OUT = "SKYHOP_NO_SSH_CONFIG"

_SUFFIX = ".skyhop"
_STATUS_LIMIT_S = 5
_HEADER = "# Written by skyhop, which replaces this file. Put your own options in ~/.ssh/config.\n"
# The server's socket proves who both sides are, so there is no key to offer or to check.
_OPTIONS = (
    "StrictHostKeyChecking no",
    "UserKnownHostsFile /dev/null",
    "GlobalKnownHostsFile /dev/null",
    "CheckHostIP no",
    "CanonicalizeHostname no",
    "ForwardX11 no",
    "LogLevel ERROR",
)


def refresh(only: str | None = None) -> None:
    """Bring the entries, or one cluster's, in line with `skyhop.status()`.

    Never raises, and never starts the server.
    """
    try:
        home = Home()
        folder = home.path / "ssh"
        home.make()
        folder.mkdir(mode=0o700, exist_ok=True)
        with open(folder / "lock", "a+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            had, clusters = _stored(folder / "clusters.json"), _ask_server(only)
            if only:
                clusters |= {name: nodes for name, nodes in had.items() if name != only}
            if had or clusters:
                _write(home, clusters, had)
    except (SkyhopError, Broken, msgspec.MsgspecError):
        pass  # The server cannot say just now. The entries stay as they are.
    except (OSError, RuntimeError, ValueError) as error:
        warn(f"Cannot update the entries for `ssh CLUSTER`: {error}. `skyhop ssh CLUSTER` needs none.")


def _ask_server(only: str | None) -> dict[str, int]:
    """How many nodes each cluster has."""
    query = url("clusters", name=only)
    listed = Transport(start_server=False).glance(query, _STATUS_LIMIT_S)
    records = msgspec.json.decode(listed, type=list[ClusterRecord])
    return {each.name: each.nodes for each in records if each.status != ClusterStatus.TERMINATING}


def _stored(path: Path) -> dict[str, int]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, int])
    except (FileNotFoundError, msgspec.MsgspecError):
        return {}


def _write(home: Home, clusters: Mapping[str, int], had: Mapping[str, int]) -> None:
    """Warns only of what concerns a new cluster, so that `status` does not nag."""
    entries, ssh_folder = home.path / "ssh" / "config", Path.home() / ".ssh"
    known, blocks = KnownNames(ssh_folder, entries), [_HEADER]
    python = (f"SKYHOP_HOME={home.path}", sys.executable, "-P", "-m", "skyhop")
    proxy = shlex.join(["/usr/bin/env", *python, "ssh-proxy"])
    for name, count in sorted(clusters.items()):
        check_cluster_name(name)
        for rank in range(count):
            alias = f"{name}-worker{rank}" if rank else name
            if rank and alias in clusters:
                continue
            owner = known.owner(alias, hashed=not rank)
            if owner and name not in had and not rank:
                warn(f"{owner} already has a host {alias}, so the cluster is `ssh {alias}{_SUFFIX}`.")
            aliases = [alias] * (not owner) + [alias + _SUFFIX] * (alias + _SUFFIX not in clusters)
            if aliases:
                blocks.append(_entry(proxy, aliases, name, rank))
    _replace(entries, os.fsencode("\n".join(blocks)))
    _replace(entries.with_name("clusters.json"), msgspec.json.encode(dict(sorted(clusters.items()))))
    if clusters and os.environ.get(OPT_OUT, "").lower() in ("", "0", "false"):
        pattern = _pattern(entries)
        try:
            _include(ssh_folder / "config", pattern)
        except OSError as error:
            if clusters.keys() - had.keys():
                warn(
                    f"Cannot change {ssh_folder / 'config'}: {error.strerror}. For `ssh CLUSTER`, put "
                    f'`Include "{pattern}"` at its top. {OPT_OUT}=1 silences this.'
                )


def _entry(proxy: str, aliases: list[str], cluster: str, rank: int) -> str:
    command = f"{proxy} {shlex.quote(cluster)} --node={rank}"
    if "\n" in command or "\r" in command:
        raise ValueError("the path of SKYHOP_HOME or of Python holds a line break")
    lines = [f"Host {' '.join(aliases)}", f"ProxyCommand {command.replace('%', '%%')}", *_OPTIONS]
    return "\n  ".join(lines) + "\n"


def _pattern(entries: Path) -> str:
    """The path as Include takes it. Versions of ssh differ on how to escape, but all know the wildcard."""
    under_home = entries.is_relative_to(Path.home())
    path = f"~/{entries.relative_to(Path.home())}" if under_home else str(entries)
    return re.sub(r'[\\"%$*\[]', "?", path)


def _include(config: Path, pattern: str) -> None:
    """First in the file, because after a Host line it would apply to that host alone."""
    if any(keyword == "include" and pattern in words for keyword, words in directives(config)):
        return
    config.parent.mkdir(mode=0o700, exist_ok=True)
    target, content = Path(os.path.realpath(config)), b""
    if exists(target):
        if not (target.is_file() and target.stat().st_mode & stat.S_IWUSR and os.access(target, os.W_OK)):
            raise PermissionError(0, "it is read-only")
        content = target.read_bytes()
    ending = b"\r\n" if content.partition(b"\n")[0].endswith(b"\r") else b"\n"
    _replace(target, os.fsencode(f'Include "{pattern}"') + ending + content)


def _replace(path: Path, content: bytes) -> None:
    """All at once, keeping the mode and the owner."""
    before = None
    with suppress(FileNotFoundError):
        before = path.stat()
        if path.read_bytes() == content:
            return
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
            file.flush()
            if before:
                with suppress(PermissionError):
                    os.fchown(file.fileno(), before.st_uid, before.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(before.st_mode))
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
