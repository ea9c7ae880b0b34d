"""Which names already mean something to this user's ssh, so that no cluster takes one over."""

from __future__ import annotations

import binascii
import glob
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path

from skyhop.spec.paths import is_absence, is_file

_MAX_FILES = 200


class KnownNames:
    def __init__(self, folder: Path, ours: Path) -> None:
        """`folder` is ~/.ssh, and `ours` is skyhop's own file, which does not count."""
        self._seen = {os.path.realpath(ours)}
        self._patterns: list[tuple[list[str], Path]] = []
        for base, name in ((folder, "config"), (Path("/etc/ssh"), "ssh_config")):
            self._read_config(base / name, base)
        self._names = {"localhost": Path("/etc/hosts")}
        for line in _lines(Path("/etc/hosts")):
            self._names |= dict.fromkeys(line.partition("#")[0].lower().split()[1:], Path("/etc/hosts"))
        self._known_hosts = folder / "known_hosts"
        self._hashes: list[tuple[bytes, bytes]] = []
        for line in _lines(self._known_hosts):
            self._read_known_host(line)

    def owner(self, name: str, *, hashed: bool) -> Path | None:
        """The file that has this name. Looking among `hashed` names costs a hash for each."""
        name = name.lower()
        for patterns, path in self._patterns:
            # `Host *` gives defaults, and names no host.
            named = any(each.strip("*") and fnmatchcase(name, each) for each in patterns)
            if named and not any(each[:1] == "!" and fnmatchcase(name, each[1:]) for each in patterns):
                return path
        if hashed and self._hashes:
            import hmac

            if any(hmac.digest(salt, name.encode(), "sha1") == mac for salt, mac in self._hashes):
                return self._known_hosts
        return self._names.get(name)

    def _read_config(self, path: Path, base: Path) -> None:
        if (real := os.path.realpath(path)) in self._seen or len(self._seen) > _MAX_FILES:
            return
        self._seen.add(real)
        for keyword, words in directives(path):
            if keyword == "include":
                for word in words:
                    for found in glob.glob(os.path.join(glob.escape(str(base)), os.path.expanduser(word))):
                        self._read_config(Path(found), base)
            elif keyword == "host":
                self._patterns.append(([word.lower() for word in words], path))
            else:
                for criterion, value in pairwise(words):
                    if criterion.lower() in ("host", "originalhost"):
                        self._patterns.append((value.lower().split(","), path))

    def _read_known_host(self, line: str) -> None:
        hosts = (line.split() or ["#"])[0]
        if hosts.startswith("|1|"):
            with suppress(ValueError):
                salt, mac = map(binascii.a2b_base64, hosts[3:].split("|"))
                self._hashes.append((salt, mac))
        elif hosts[0] not in "#@":
            for host in hosts.lower().split(","):
                self._names[host.lstrip("[").partition("]")[0]] = self._known_hosts


def directives(path: Path) -> Iterator[tuple[str, list[str]]]:
    """The Host, Match and Include lines of an ssh config."""
    for line in _lines(path):
        if found := re.match(r"\s*(host|match|include)[\s=]+(.*)", line, re.IGNORECASE):
            with suppress(ValueError):
                yield found[1].lower(), shlex.split(found[2], comments=True)


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8-sig", "surrogateescape").splitlines() if is_file(path) else []
    except OSError as error:
        if not is_absence(error):
            raise
        return []
