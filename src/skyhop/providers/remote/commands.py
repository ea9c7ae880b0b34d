"""Command lines that mean the same to every login shell, and the mark that ends the shell's own output."""

from __future__ import annotations

import re
import secrets
import shlex
from collections.abc import Sequence

# What sh, csh or fish would act on inside single quotes, or printf in its format.
_SPECIAL = re.compile(rb"[^ -~]|['\\!%]")


def new_mark() -> str:
    return secrets.token_hex(12)


def for_argv(argv: Sequence[str], mark: str, *, tty: bool) -> str:
    return _portable(f"{_announce(mark, tty=tty)}; exec {shlex.join(argv)}")


def for_script(size: int, mark: str, *, more_input: bool) -> str:
    """Runs the first `size` bytes of stdin. Of the standard tools, only dd never reads ahead."""
    reader = f"dd bs=1 count={size} 2>/dev/null" if more_input else "cat"
    return _portable(f'{_announce(mark, tty=False)}; set --; eval "$({reader})"')


def _announce(mark: str, *, tty: bool) -> str:
    # In two halves, in case the login shell prints the command.
    printing = f"printf %s%s {mark[:8]} {mark[8:]}"
    return printing if tty else f"{printing}; {printing} >&2"


def _portable(script: str) -> str:
    raw = script.encode(errors="surrogateescape")
    escaped = _SPECIAL.sub(lambda found: b"\\%03o" % found[0][0], raw).decode()
    return f"""exec /bin/sh -c 'eval "$(printf "$1")"' sh '{escaped}'"""
