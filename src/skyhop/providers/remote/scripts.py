"""The shell files beside this one, and Python values as their variables."""

from __future__ import annotations

import shlex

from skyhop.node import boot


def script(*names: str) -> str:
    return boot.script(*names, package=__package__)


def variables(**values: object) -> str:
    return "".join(f"{name}={shlex.quote(str(value))}\n" for name, value in values.items())
