"""The file that lists SSH node pools."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from skyhop.common.files import exists
from skyhop.spec.diagnostics import Diagnostics, Location, did_you_mean
from skyhop.spec.errors import InvalidSkyPilotConfigError
from skyhop.spec.limits import plain_copy
from skyhop.spec.ports import host_and_port
from skyhop.spec.text_files import read_text
from skyhop.spec.validators import Converted, Either, Fields, Integer, ListOf, MapOf, Text, Validator
from skyhop.spec.yaml_documents import load_document

MAX_HOSTS = 1000
_NAME = "ssh_node_pools.yaml"
_EXAMPLE = "  my-pool:\n    user: alice\n    hosts: [10.0.0.11, 10.0.0.12]"
_USER = r"[\w.][\w.@\\$-]*"
# Without brackets, only a lone colon comes before a port: more make an IPv6 address.
_HOST = re.compile(
    rf"(?:(?P<user>{_USER})@)?"
    r"(?:(?:\[(?P<bracketed>[0-9a-fA-F:.]+)\]|(?P<name>\w[\w.+-]*))(?::(?P<port>[0-9]{1,5}))?"
    r"|(?P<v6>[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*))"
)


@dataclass(frozen=True)
class HostSpec:
    host: str
    port: int | None = None
    user: str | None = None
    identity_file: str | None = None
    password: str | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return self.host if self.port is None else host_and_port(self.host, self.port)


class _LiteralText(Text):
    """Text that YAML may take for something else, such as the password 0123."""

    def accepts_type(self, value: object) -> bool:
        return isinstance(value, str | int | float)

    def convert(self, value: Any, at: Location) -> str | None:
        written = at.node.written if at.node and not isinstance(value, str) else None
        return super().convert(written or str(value), at)


class _Password(_LiteralText):
    def read(self, value: Any, at: Location) -> Any:
        if self.accepts_type(value):
            return self.convert(value, at)
        at.error("Expected text. Put the password in quotes.")
        return None


def _address(text: str, at: Location) -> dict[str, Any]:
    found = _HOST.fullmatch(text.strip())
    if found is None or not 0 < int(found["port"] or 22) < 65536:
        # Not quoted: people write user:password@host.
        at.error("This is not a host. Write one name or address for each entry, as [USER@]HOST[:PORT].")
        return {}
    parts = {
        "host": found["bracketed"] or found["name"] or found["v6"],
        "user": found["user"],
        "port": found["port"] and int(found["port"]),
    }
    return {key: value for key, value in parts.items() if value}


def _host(fields: dict[str, Any], at: Location) -> dict[str, Any]:
    if "ip" not in fields:
        at.warn("This host has no `ip`, and is skipped.")
        return {}
    return {**fields.pop("ip"), **fields}


def _pool(fields: dict[str, Any], at: Location) -> tuple[HostSpec, ...]:
    hosts: dict[str, HostSpec] = {}
    for index, own in enumerate(fields.pop("hosts")):
        if own:
            host = HostSpec(**{key: value for key, value in (fields | own).items() if value})
            if hosts.setdefault(host.name.lower(), host) is not host:
                (at / "hosts" / index).error(f"{host.name} is in this pool twice. Remove one.")
    if not hosts:
        (at / "hosts").error("The pool has no hosts. Add one.")
    return tuple(hosts.values())


_ADDRESS = Converted(_LiteralText(), _address)
_LOGIN: dict[str, Validator] = {
    "user": _LiteralText(f"(?:{_USER})?", "Give a user name."),
    "identity_file": Text(r"[^\0\n]*", "Give the path of a private key.", secret=True),
    "password": _Password(),
    "port": Integer(1, 65535),
}
_ENTRY = Either(_ADDRESS, Converted(Fields({"ip": _ADDRESS, **_LOGIN}, lenient=True), _host))
_POOL = Fields({"hosts": ListOf(_ENTRY, most=MAX_HOSTS), **_LOGIN}, required=["hosts"], lenient=True)
_POOLS = MapOf(
    Converted(_POOL, _pool),
    key=Text(r"\w[\w.-]{0,62}", "Name a pool with at most 63 letters, digits, dots, dashes and underscores."),
)


def default_path(skyhop_home: str | os.PathLike[str]) -> str:
    own = os.path.join(skyhop_home, _NAME)
    return own if exists(own) else os.path.expanduser(f"~/.sky/{_NAME}")


def load_pools(path: str) -> tuple[dict[str, tuple[HostSpec, ...]], list[str]]:
    """Each pool's hosts, and the warnings. A value that a host lacks is its pool's."""
    report = Diagnostics(InvalidSkyPilotConfigError)
    if not exists(path):
        report.root(path).stop(f"There is no such file. List your machines in it, as in:\n{_EXAMPLE}")
    data, at = load_document(read_text(path, report), path, report)
    if not data:
        at.stop("The file has no pools. Write a pool's name, and under it `hosts`.")
    if isinstance(data, dict) and isinstance(data.get("hosts"), list):
        at.stop("`hosts` belongs under a pool's name. Add the name, and indent the rest.")
    pools = _POOLS.read(plain_copy(data, at), at)
    return pools, report.finish()


def select(pools: Mapping[str, tuple[HostSpec, ...]], name: str | None, path: str) -> list[str]:
    """The names of the pools to act on: the one named, or else all."""
    if name is not None and name not in pools:
        advice = did_you_mean(name, pools) or f" It has {', '.join(pools)}."
        raise InvalidSkyPilotConfigError(f"{path} has no pool named {name!r}.{advice}")
    return [name] if name else list(pools)
