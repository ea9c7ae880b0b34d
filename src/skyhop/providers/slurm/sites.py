"""Which Slurm clusters the user has: the Hosts of `~/.slurm/config`, and the one that this machine is in."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from skyhop.placement.plan import Access
from skyhop.spec.config import get_nested, merge
from skyhop.spec.errors import InvalidRequest
from skyhop.spec.exhaustion import reporting_exhaustion
from skyhop.spec.problems import Report
from skyhop.spec.text_files import read_text

LOCAL = "local"
_AS_THE_SERVER = "slurm.local"  # the entry of `rbac.allow` that opens it to a team
CONFIG = "~/.slurm/config"
HOW_TO_SET_UP = f"Add a Host for the login node to {CONFIG}, or run skyhop where sbatch is on PATH."
_HOST_LINE = re.compile(r"^[^\S\n]*host(?:[^\S\n]*=|[^\S\n])([^#\n]*)", re.IGNORECASE | re.MULTILINE)


def _config_path(access: Access) -> Path | None:
    home = access.env.get("HOME")
    path = Path(home, CONFIG.removeprefix("~/")) if home else None
    return path if path and os.path.lexists(path) else None


@reporting_exhaustion()
def hosts(access: Access) -> list[str]:
    path = _config_path(access)
    text = read_text(path, Report(InvalidRequest)) if path else ""
    names = (word.strip("\"'") for line in _HOST_LINE.findall(text) for word in line.split())
    return list(dict.fromkeys(name for name in names if name and not re.search(r"[*?!]", name)))


def known(access: Access) -> list[str]:
    names = hosts(access)
    is_login_node = LOCAL not in names and shutil.which("sbatch", path=access.env.get("PATH", ""))
    return [*names, LOCAL] if is_login_node else names


def allowed(access: Access, named: str | None) -> Sequence[str]:
    """In failover order."""
    names = known(access)
    listed = get_nested(merge(access.config, access.overrides), ("slurm", "allowed_clusters"), "all")
    usable = names if listed == "all" else [name for name in listed if name in names]
    if access.confined and _AS_THE_SERVER not in get_nested(access.config, ("rbac", "allow"), ()):
        if named == LOCAL and LOCAL in usable:
            raise InvalidRequest(
                f"Jobs on the Slurm cluster {LOCAL} run as the server's own account, and can read its files. "
                f"Ask an admin to log in to Slurm as another, or to add `{_AS_THE_SERVER}` to rbac.allow."
            )
        usable = [name for name in usable if name != LOCAL]
    if named is None or named in usable:
        return [named] if named else usable
    if named in names:
        raise InvalidRequest(f"The Slurm cluster {named} is not in the config's slurm.allowed_clusters.")
    others = f"Those that are set up: {', '.join(usable)}." if usable else HOW_TO_SET_UP
    raise InvalidRequest(f"There is no Slurm cluster {named!r}. {others}")


@reporting_exhaustion()
def ssh_config(access: Access, state_dir: Path) -> str:
    """The path of the config as SSH can read it: a copy, if an editor left a byte-order mark or the like."""
    path = _config_path(access)
    assert path is not None
    text = read_text(path, Report(InvalidRequest)).replace("\xa0", " ")
    # asyncssh decodes by the locale, which may be ASCII.
    lines = ("" if not line.isascii() and line.lstrip()[:1] == "#" else line for line in text.split("\n"))
    tidy = "\n".join(lines).encode()
    if tidy == path.read_bytes():
        return str(path)
    copy = state_dir / f"config-{hashlib.sha256(tidy).hexdigest()[:16]}"
    if not copy.exists():
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = copy.with_suffix(".part")
        draft.write_bytes(tidy)
        draft.replace(copy)
    return str(copy)
