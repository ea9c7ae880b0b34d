"""Where a team's server listens. It is saved until `api stop`, so that it outlasts a crash."""

from __future__ import annotations

import os
import socket
from pathlib import Path

import msgspec

from skyhop.common.files import write_atomic
from skyhop.spec.config_files import SERVER_CONFIG_VARIABLE
from skyhop.wire.home import Home

DEFAULT_HOST, DEFAULT_PORT = "0.0.0.0", 46580
TOKEN_VARIABLE = "SKYHOP_ADMIN_TOKEN"


class Listening(msgspec.Struct, frozen=True):
    host: str
    port: int
    config: str | None = None  # the file with its rules, if a variable named it

    def url(self, any_host: str = "127.0.0.1") -> str:
        host = any_host if self.host in ("0.0.0.0", "::") else self.host
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}"


def from_flags(host: str, port: int) -> Listening:
    named = os.environ.get(SERVER_CONFIG_VARIABLE)
    return Listening(host, port, os.path.abspath(os.path.expanduser(named)) if named else None)


def first_token_notice(token: str, listening: Listening) -> str:
    return (
        f"The first token, of the user admin, is shown only this once:\n\n  {token}\n\n"
        f"To log in with it: skyhop api login -e {listening.url(socket.gethostname())}"
    )


def load(home: Home) -> Listening | None:
    try:
        return msgspec.json.decode(_file(home).read_bytes(), type=Listening)
    except (FileNotFoundError, NotADirectoryError, msgspec.MsgspecError):
        return None


def save(home: Home, listening: Listening | None) -> None:
    if listening is None:
        _file(home).unlink(missing_ok=True)
    else:
        write_atomic(_file(home), msgspec.json.encode(listening))


def _file(home: Home) -> Path:
    return home.run / "listening.json"
