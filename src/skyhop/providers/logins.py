"""Reads the files that a cloud's own tools leave after a login, and keeps the tokens that they buy.

A problem with a file is a `NoLogin` that never quotes it.
"""

from __future__ import annotations

import asyncio
import configparser
import json
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from skyhop.spec.diagnostics import Diagnostics
from skyhop.spec.errors import AccessDenied, InvalidTaskError, Scope
from skyhop.spec.exhaustion import raise_if_exhausted
from skyhop.spec.text_files import read_text
from skyhop.wire.backends import Finding

__all__ = ["NoLogin", "Token", "home_path", "problem_of", "read_ini", "read_json", "read_login"]

_MARGIN_S = 120


class NoLogin(AccessDenied):
    def __init__(self, problem: str, fix: str = "", *, scope: Scope = "provider") -> None:
        super().__init__(f"{problem} {fix}".strip(), scope=scope)
        self.finding = Finding(problem, fix)


def home_path(env: Mapping[str, str], path: str) -> Path:
    """With `~` as the caller's home, which need not be the server's."""
    return Path(env.get("HOME", "/nonexistent"), path[2:]) if path.startswith("~/") else Path(path)


def read_login(path: Path) -> str:
    try:
        return read_text(path, Diagnostics(InvalidTaskError))
    except InvalidTaskError as error:
        raise_if_exhausted(error)
        raise NoLogin(" ".join(str(error).split()), "Mend the file.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(read_login(path))
    except (ValueError, RecursionError):
        data = None
    if not isinstance(data, dict):
        raise NoLogin(f"{path} does not hold a JSON object.", "Log in again, or download it again.")
    return data


def read_ini(path: Path) -> configparser.ConfigParser:
    """Empty if there is no such file. Keys before the first section count as `DEFAULT`."""
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read_string(f"[DEFAULT]\n{read_login(path) if os.path.exists(path) else ''}")
    except configparser.ParsingError as error:
        raise NoLogin(
            f"{path}:{error.errors[0][0] - 1} cannot be read.", "Write KEY = VALUE there."
        ) from None
    return parser


def problem_of(find_login: Callable[[], object]) -> Finding | None:
    """For `missing_credentials`."""
    try:
        find_login()
    except NoLogin as error:
        return error.finding
    return None


class Token:
    """Serves until shortly before it expires. One fetch runs at a time."""

    def __init__(self, fetch: Callable[[], Awaitable[tuple[str, float]]]) -> None:
        """`fetch` gives a token and the Unix time at which it expires."""
        self._fetch = fetch
        self._lock = asyncio.Lock()
        self._text, self._expires_at = "", 0.0

    async def sign(self, *_: object) -> dict[str, str]:
        async with self._lock:
            if self._expires_at < time.time() + _MARGIN_S:
                self._text, self._expires_at = await self._fetch()
        return {"authorization": f"Bearer {self._text}"}

    def forget(self) -> None:
        self._expires_at = 0
