"""Builds the `Caller` that a call carries: the user's config, back ends' variables and the command line."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from skyhop.client import remote
from skyhop.client.console import warn
from skyhop.spec.redaction import hide_in_command
from skyhop.wire.home import Home
from skyhop.wire.requests import MAX_COMMAND_CHARS, Caller

_flag_values: ContextVar[Sequence[str]] = ContextVar("config_flags", default=())
_workspace: ContextVar[str | None] = ContextVar("workspace", default=None)


@contextmanager
def config_flags(values: Sequence[str]) -> Iterator[None]:
    """Calls made inside get these `--config` values."""
    token = _flag_values.set(values)
    try:
        yield
    finally:
        _flag_values.reset(token)


@contextmanager
def in_workspace(name: str | None) -> Iterator[None]:
    """Calls made inside are in this workspace, whatever the config says."""
    token = _workspace.set(name or _workspace.get())
    try:
        yield
    finally:
        _workspace.reset(token)


def new_request_id() -> str:
    raw = os.urandom(16).hex()
    return f"{raw[:8]}-{raw[8:12]}-{raw[12:16]}-{raw[16:20]}-{raw[20:]}"


def bare_caller() -> Caller:
    """A caller with no config, for calls about an existing cluster, which a broken file must not prevent."""
    return Caller(new_request_id())


def caller() -> Caller:
    """Reads the user's config files and flags, warns of what is ignored, and returns them with a new id."""
    from skyhop.spec.config import client_layers, flag_layer, merge, without_server_keys
    from skyhop.wire.variables import backend_env

    # First, so that checking the config finds the plugins already known, from their cache.
    env = {} if remote.find() else backend_env(os.environ, Home().path / "cache")
    layers = client_layers(os.environ, os.getcwd())
    flags = flag_layer(_flag_values.get())
    configs = []
    for layer in (*layers, flags):
        # The user's own file configures their own server, so it may set anything.
        data, dropped = (layer.data, []) if layer.kind == "user" else without_server_keys(layer.data)
        configs.append(data)
        warn(*layer.warnings)
        for key in dropped:
            warn(f"{layer.source}: only a server may set {key}.")
        server_settings = layer.data.get("api_server", {})
        if layer.kind != "user" and server_settings.keys() & {"endpoint", "service_account_token"}:
            warn(
                f"{layer.source}: api_server is ignored here. Run `skyhop api login`, or use your own config."
            )
    config, overrides = merge(*configs[:-1]), configs[-1]
    for key in ("api_server", "db"):  # they hold logins, and no call needs them
        config.pop(key, None)
    if workspace := _workspace.get():
        overrides["active_workspace"] = workspace
    return Caller(new_request_id(), env, config, overrides, _command(sys.argv))


def _command(argv: Sequence[str]) -> str:
    """The command line as it was typed, without the values that may be secrets."""
    words = [os.path.basename(argv[0]), *argv[1:]] if argv else []
    return hide_in_command(words).encode(errors="replace").decode()[:MAX_COMMAND_CHARS]
