"""Reads credentials from the files, variables and commands of a cloud's own tools. No error quotes a file."""

from __future__ import annotations

import configparser
import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from skyhop.common.files import decode_text
from skyhop.spec.errors import AccessDenied, Scope, Unreachable
from skyhop.spec.exhaustion import raise_if_exhausted
from skyhop.spec.limits import MAX_FILE_BYTES
from skyhop.spec.text_files import TOO_BIG, normalize_newlines
from skyhop.wire.backends import Finding

Env = Mapping[str, str]
BearerToken = tuple[str, float]  # with the Unix time at which it expires

TOKEN_TIMEOUT_S = 20
_COMMAND_TIMEOUT_S = 60


class NoLogin(AccessDenied):
    """There are no usable credentials. `check` shows its `finding`."""

    def __init__(self, problem: str, fix: str = "", *, scope: Scope = "provider") -> None:
        super().__init__(problem, hint=fix, scope=scope)
        self.finding = Finding(problem, fix)


class LoginExpired(AccessDenied):
    """The user must log in again. That mends it, so work that was left to wait goes on waiting."""

    __module__ = "skyhop.providers.base"  # where plugins import it from


def first_set(env: Env, *names: str) -> str:
    """The value of the first of these variables that has one."""
    return next(filter(None, (env.get(name, "").strip() for name in names)), "")


def home_path(env: Env, path: str) -> Path:
    """Expands `~/` to the caller's home, which need not be the server's."""
    return Path(env.get("HOME", "/nonexistent"), path[2:]) if path.startswith("~/") else Path(path)


def read_login(path: Path) -> str:
    """The text of a file that holds credentials."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise_if_exhausted(error)
        raise NoLogin(f"Cannot read {path}: {getattr(error, 'strerror', error)}.", "Mend the file.") from None
    if len(data) > MAX_FILE_BYTES:
        raise NoLogin(f"{path}: {TOO_BIG}", "Mend the file.")
    return normalize_newlines(decode_text(data, "replace"))


def read_if_present(path: Path) -> str:
    return read_login(path) if os.path.exists(path) else ""


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(read_login(path))
    except (ValueError, RecursionError):
        data = None
    if not isinstance(data, dict):
        raise NoLogin(f"{path} does not hold a JSON object.", "Log in again, or download it again.")
    return data


def read_ini(path: Path) -> configparser.ConfigParser:
    """The file's sections, or none if it is missing. Keys before the first section count as `DEFAULT`."""
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read_string(f"[DEFAULT]\n{read_if_present(path)}")
    except configparser.ParsingError as error:
        line = error.errors[0][0] - 1
        raise NoLogin(f"{path}:{line} cannot be read.", "Write KEY = VALUE there.") from None
    return parser


def run_command(env: Env, program: str, *arguments: str, may_prompt: bool = False) -> tuple[bool, str]:
    """Runs a login tool, and blocks. Returns whether it succeeded, with its stdout or else its stderr.

    Unless it `may_prompt`, it gets no terminal, so that it cannot ask for a code on the server's.
    """
    name = os.path.basename(program)
    try:
        done = subprocess.run(
            [shutil.which(program, path=env.get("PATH")) or program, *arguments],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_COMMAND_TIMEOUT_S,
            start_new_session=not may_prompt,
        )
    except subprocess.TimeoutExpired:
        problem = f"`{name}` gave no credentials within {_COMMAND_TIMEOUT_S} s."
        raise Unreachable(problem, hint="Check the network.", scope="provider") from None
    except OSError as error:
        raise_if_exhausted(error)
        raise NoLogin(f"The `{name}` command cannot be run: {error.strerror}.", "Install it.") from None
    succeeded = done.returncode == 0
    return succeeded, (done.stdout if succeeded else done.stderr).decode(errors="replace").strip()
