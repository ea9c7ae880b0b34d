"""Where config files are looked for. It is quick to import, since every command looks for the user's."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Literal

from skyhop.common.files import exists
from skyhop.spec.errors import InvalidSkyPilotConfigError

ConfigKind = Literal["server", "user", "project"]
Env = Mapping[str, str]

SERVER_CONFIG_VARIABLE = "SKYHOP_SERVER_CONFIG"
_ONLY_FILE_VARIABLE = "SKYPILOT_CONFIG"  # names the user's file, and turns the project's off
_VARIABLES = {
    "server": (SERVER_CONFIG_VARIABLE,),
    "user": (_ONLY_FILE_VARIABLE, "SKYPILOT_GLOBAL_CONFIG"),
    "project": ("SKYPILOT_PROJECT_CONFIG",),
}


def find(kind: ConfigKind, env: Env, cwd: str = "") -> str | None:
    """The config file of this kind, if there is one. A broken link counts, so that it is reported."""
    if kind == "project" and env.get(_ONLY_FILE_VARIABLE):
        return None
    paths = candidates(kind, env, cwd)
    if (variable := _naming_variable(kind, env)) and not exists(paths[0]):
        raise InvalidSkyPilotConfigError(
            f"{variable} names {paths[0]}, which does not exist.", hint="Correct it or unset it."
        )
    return next((path for path in paths if exists(path, follow_symlinks=False)), None)


def candidates(kind: ConfigKind, env: Env, cwd: str = "") -> list[str]:
    """The paths to try, in order: the one that a variable names, or else the defaults."""
    if variable := _naming_variable(kind, env):
        return [os.path.join(cwd, _expand_home(env[variable], env))]
    return default_paths(kind, env, cwd)


def default_paths(kind: ConfigKind, env: Env, cwd: str) -> list[str]:
    if kind == "project":
        return [os.path.join(cwd, ".sky.yaml")]
    if kind == "server":
        return [os.path.join(skyhop_home(env), "server.yaml")]
    skypilots = [_expand_home(f"~/.sky/{name}", env) for name in ("config.yaml", "skyconfig.yaml")]
    return [os.path.join(skyhop_home(env), "config.yaml"), *skypilots]


def skyhop_home(env: Env) -> str:
    return _expand_home(env.get("SKYHOP_HOME") or "~/.skyhop", env)


def _naming_variable(kind: ConfigKind, env: Env) -> str | None:
    return next(filter(env.get, _VARIABLES[kind]), None)


def _expand_home(path: str, env: Env) -> str:
    if env.get("HOME") and (path == "~" or path.startswith("~/")):
        return env["HOME"].rstrip("/") + path[1:]
    return os.path.expanduser(path)
