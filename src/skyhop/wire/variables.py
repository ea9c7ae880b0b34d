"""The environment variables that back ends read. A cluster stores them, to be reached the same way later."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from skyhop.spec import declarations

# For every provider. Each declares its own besides.
_COMMON = (
    *("HOME", "PATH", "USER", "LOGNAME", "LANG", "LC_ALL", "TMPDIR", "SSH_AUTH_SOCK", "GPUHUNT_CATALOG_URL"),
    *("HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY", "https_proxy", "http_proxy", "no_proxy"),
)
_COMMON_PATHS = ("GPUHUNT_CATALOG_DIR",)


def backend_env(environ: Mapping[str, str], cache_folder: Path | None = None) -> dict[str, str]:
    """The part of `environ` that providers get. `cache_folder` is as for `declarations.installed`."""
    env = {name: environ[name] for name in _COMMON if name in environ}
    path_lists = [*_COMMON_PATHS]
    for provider in declarations.installed(cache_folder).values():
        names = (*provider.variables, *provider.secret_variables)
        env |= {name: environ[name] for name in names if name in environ}
        for name, fallback in provider.fallback_variables.items():
            if not env.get(name) and environ.get(fallback):
                env[name] = environ[fallback]
        path_lists += provider.path_variables
    for name in path_lists:
        if paths := [path for path in environ.get(name, "").split(os.pathsep) if path]:
            env[name] = os.pathsep.join(os.path.abspath(os.path.expanduser(path)) for path in paths)
    return env


def is_secret_variable(name: str) -> bool:
    """Whether a stored variable must be hidden, and erased once its cluster has ended.

    So is one that nothing declares: its plugin has been removed, or came after the server started.
    """
    providers = declarations.installed().values()
    if any(name in each.secret_variables for each in providers):
        return True
    is_declared = any(name in (*each.variables, *each.path_variables) for each in providers)
    return not is_declared and name not in (*_COMMON, *_COMMON_PATHS)
