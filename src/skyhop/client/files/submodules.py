"""The submodules that a commit names. Their paths and addresses are the repository's, and not trusted."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

_GITLINK = r"160000 ([0-9a-f]+) 0\t(.+)"
# What relative addresses may not climb out of: "https://host/", "host:" or "/".
_SERVER = r"\w+://[^/]*/|[^/]*:/?|/"


class Submodule(NamedTuple):
    path: str
    commit: str
    url: str


def list_submodules(git: Callable[..., str]) -> list[Submodule]:
    """Those of a checkout that `git clone --recursive` would fetch. `git` runs a command in it."""
    settings: dict[str, dict[str, str]] = {}
    for line in git("config", "-z", "--no-includes", "--blob", "HEAD:.gitmodules", "--list").split("\0"):
        key, _, value = line.partition("\n")
        name, _, setting = key.rpartition(".")
        settings.setdefault(name, {})[setting] = value
    by_path = {each.get("path"): each for each in settings.values()}
    links = (re.fullmatch(_GITLINK, line, re.S) for line in git("ls-files", "--stage", "-z").split("\0"))
    return [
        Submodule(link[2], link[1], by_path.get(link[2], {}).get("url", ""))
        for link in links
        if link and by_path.get(link[2], {}).get("update") != "none"
    ]


def resolve_url(url: str, parent_url: str) -> str:
    """One that starts with ./ or ../ is relative to its parent's. Empty if it leaves the parent's server."""
    server = re.match(_SERVER, parent_url)
    if not url.startswith(("./", "../")) or not server:
        return url
    names = [name for name in parent_url[server.end() :].split("/") if name]
    for name in url.split("/"):
        if name == "..":
            if not names:
                return ""
            names.pop()
        elif name not in ("", "."):
            names.append(name)
    return server[0] + "/".join(names)
