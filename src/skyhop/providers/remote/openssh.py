"""What a user's OpenSSH config files say about a target."""

from __future__ import annotations

import getpass
import io
import os
import re
import shlex
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from types import FunctionType
from typing import Any

from asyncssh.config import SSHClientConfig
from asyncssh.encryption import get_encryption_algs
from asyncssh.kex import get_kex_algs
from asyncssh.mac import get_mac_algs

from skyhop.common.files import decode_text
from skyhop.providers.remote.destination import SshDestination
from skyhop.spec.errors import InvalidRequest
from skyhop.spec.text_files import normalize_newlines

_DEFAULT_KEYS = ("id_ed25519", "id_ecdsa", "id_rsa")
_MAX_JUMPS = 8
_JUMP = re.compile(r"(?:ssh://)?(?:(?P<user>.+)@)?(?:\[(?P<v6>.+)\]|(?P<host>[^:]+))(?::(?P<port>\d+))?")
# Options that asyncssh takes as OpenSSH writes them.
_PASSED_ON = {
    "PreferredAuthentications": "preferred_auth",
    "PubkeyAuthentication": "public_key_auth",
    "AddressFamily": "family",
}
_ALGORITHMS = {
    "Ciphers": ("encryption_algs", get_encryption_algs),
    "KexAlgorithms": ("kex_algs", get_kex_algs),
    "MACs": ("mac_algs", get_mac_algs),
}


@dataclass(frozen=True)
class SshRoute:
    host: str
    port: int
    user: str
    keys: tuple[str, ...]
    certificates: tuple[str, ...]
    keys_only: bool  # of the agent's keys, offer only those in `keys`
    agent: str | None
    jump: SshDestination | None
    proxy_command: str | None
    key_name: str  # what the host's key is pinned under
    options: dict[str, Any]


def _open_config(path: Path) -> io.StringIO:
    """A config's text, whatever encoding, line ends and no-break spaces an editor has saved it with."""
    data = path.read_bytes()
    try:
        text = decode_text(data)
    except UnicodeDecodeError:
        text = os.fsdecode(data)
    return io.StringIO(normalize_newlines(text).replace("\xa0", " "))


class _UserSshConfig(SSHClientConfig):
    """asyncssh's reader, with the user's home in place of this process's."""

    # asyncssh opens each file itself, and decodes it by the locale. This is its parser with another `open`.
    parse = FunctionType(
        SSHClientConfig.parse.__code__, SSHClientConfig.parse.__globals__ | {"open": _open_config}
    )

    def __init__(self, target: SshDestination, home: str, *, final: bool) -> None:
        unset: Any = ()
        nothing: Any = None
        user, port = target.user or unset, target.port or unset
        super().__init__(nothing, False, False, final, _local_user(), user, target.host, port)
        self._home = home
        self._default_user = target.default_user
        self._in_own_block = False
        self._default_path = Path(home, ".ssh")

    def _begin_host(self, option: str, args: list[str]) -> None:
        self._in_own_block = "*" not in args
        self._match_host(option, args)

    def _set_user(self, option: str, args: list[str]) -> None:
        if self._default_user and not self._in_own_block:
            args.clear()
        else:
            self._set_string(option, args)

    def _set_tokens(self) -> None:
        super()._set_tokens()
        self._tokens["d"] = self._home
        if self._default_user and not self._options.get("User"):
            self._tokens["r"] = self._default_user

    def _include_from_home(self, option: str, args: list[str]) -> None:
        args[:] = [expand(pattern, self._home) for pattern in args]
        # Tokens are expanded after every file, but only the last knows the final host and user.
        outer, self._percent_expand = self._percent_expand, set()
        self._include(option, args)
        self._percent_expand = outer

    _handlers: Any = SSHClientConfig._handlers | {
        "host": ("Host", _begin_host),
        "user": ("User", _set_user),
        "include": ("Include", _include_from_home),
    }


def _local_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())


def home_of(target: SshDestination) -> str:
    return target.home or os.path.expanduser("~")


def expand(path: str, home: str) -> str:
    return home + path[1:] if path == "~" or path.startswith("~/") else os.path.expanduser(path)


def _read(target: SshDestination, home: str, *, final: bool = False) -> _UserSshConfig:
    config = _UserSshConfig(target, home, final=final)
    for name in target.config_files:
        try:
            config.parse(Path(expand(name, home)))
        except FileNotFoundError:
            continue
        except (OSError, ValueError) as error:
            raise InvalidRequest(
                f"The SSH config {name} cannot be read: {error}.", hint="Correct it."
            ) from None
    return _read(target, home, final=True) if config.has_match_final() and not final else config


def route(target: SshDestination) -> SshRoute:
    """How to reach the target. It blocks: it reads files, and `Match exec` runs commands."""
    home = home_of(target)
    found: dict[str, Any] = _read(target, home).get_options(False)
    host, port = found.get("Hostname") or target.host, found.get("Port", 22)
    keys = [*filter(None, [target.identity_file]), *found.get("IdentityFile", ())]
    agent = found.get("IdentityAgent", "SSH_AUTH_SOCK")
    agent = target.agent if agent in ("SSH_AUTH_SOCK", "$SSH_AUTH_SOCK") else agent and expand(agent, home)
    jumps, command = found.get("ProxyJump"), found.get("ProxyCommand")
    user = found.get("User") or target.default_user or _local_user()
    if target.proxy_command:
        tokens = {"h": shlex.quote(host), "p": str(port), "r": shlex.quote(user), "%": "%"}
        jumps, command = None, re.sub(r"%([hpr%])", lambda token: tokens[token[1]], target.proxy_command)
    # Private addresses repeat behind different jump hosts.
    name = f"{host}_{port}" + (f"_via_{jumps}" if jumps else "")
    return SshRoute(
        host=host,
        port=port,
        user=user,
        keys=tuple(expand(key, home) for key in keys or [f"~/.ssh/{key}" for key in _DEFAULT_KEYS]),
        certificates=tuple(expand(path, home) for path in found.get("CertificateFile", ())),
        keys_only=bool(found.get("IdentitiesOnly")),
        agent=agent,
        jump=_last_jump(jumps, target) if jumps else None,
        proxy_command=command.lstrip("= ") if command and not jumps else None,
        key_name=target.pin_name or found.get("HostKeyAlias") or name,
        options=_options(found),
    )


def _options(found: dict[str, Any]) -> dict[str, Any]:
    options = {ours: found[theirs] for theirs, ours in _PASSED_ON.items() if found.get(theirs) is not None}
    for theirs, (ours, known) in _ALGORITHMS.items():
        if usable := _supported_algorithms(found.get(theirs) or "", [name.decode() for name in known()]):
            options[ours] = usable
    return options


def _supported_algorithms(algorithms: str, known: list[str]) -> str:
    """The list without those that only OpenSSH has, over which asyncssh would refuse all of it."""
    names = algorithms.lstrip("+-^")
    change = algorithms.removesuffix(names)
    if kept := [name for name in names.split(",") if any(fnmatchcase(each, name) for each in known)]:
        return change + ",".join(kept)
    # A list that allows nothing else must fail, and not give way to the defaults.
    return "" if change else algorithms


def refuse_loops(target: SshDestination) -> None:
    hop: SshDestination | None = target
    for _ in range(_MAX_JUMPS + 1):
        if not (hop := hop and (hop.via or route(hop).jump)):
            return
    raise InvalidRequest(
        f"The ProxyJump of {target.host} loops, or has more than {_MAX_JUMPS} hops.",
        hint="Correct your SSH config.",
    )


def _last_jump(jumps: str, target: SshDestination) -> SshDestination:
    """The last hop of a ProxyJump, which is reached through the others."""
    hop: SshDestination | None = None
    shared = replace(target, identity_file=None, password=None, default_user=None)
    for text in jumps.split(","):
        parts = _JUMP.fullmatch(text.strip())
        if not parts:
            raise InvalidRequest(f"The ProxyJump of {target.host} is not [USER@]HOST[:PORT]: {text!r}.")
        port = int(parts["port"]) if parts["port"] else None
        host = parts["v6"] or parts["host"]
        hop = replace(shared, host=host, port=port, user=parts["user"], via=hop)
    assert hop
    return hop
