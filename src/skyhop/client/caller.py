"""What a call carries of the user's side: config, the variables that back ends need, and the command."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from skyhop.client.notices import warn
from skyhop.wire.requests import Caller

# These say where credentials are; none is one. A cluster stores them, to be reached the same way later.
_PATH_LISTS = (
    "KUBECONFIG",
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "GOOGLE_APPLICATION_CREDENTIALS",
)
_VARIABLES = (
    *("HOME", "PATH", "USER", "LOGNAME", "LANG", "LC_ALL", "TMPDIR", "SSH_AUTH_SOCK", "SLURM_CONF"),
    *("AWS_PROFILE", "AWS_REGION", "AWS_DEFAULT_REGION", "CLOUDSDK_CONFIG", "AZURE_CONFIG_DIR"),
    *("HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY", "https_proxy", "http_proxy", "no_proxy"),
    *("CUSTOM_GPU_RESOURCE_KEY", "SKYPILOT_IN_CLUSTER_CONTEXT_NAME", "SKYPILOT_IN_CLUSTER_NAMESPACE"),
)
_SECRET_FLAGS = ("--secret", "--env", "--config")

_flag_values: ContextVar[Sequence[str]] = ContextVar("config_flags", default=())


@contextmanager
def config_flags(values: Sequence[str]) -> Iterator[None]:
    """Calls made inside get these `--config` values."""
    token = _flag_values.set(values)
    try:
        yield
    finally:
        _flag_values.reset(token)


def new_request_id() -> str:
    raw = os.urandom(16).hex()
    return f"{raw[:8]}-{raw[8:12]}-{raw[12:16]}-{raw[16:20]}-{raw[20:]}"


def bare_caller() -> Caller:
    """For calls about a cluster that exists, which a broken config file must not prevent."""
    return Caller(new_request_id())


def caller() -> Caller:
    from skyhop.spec.config import client_layers, flag_layer, merge, without_server_keys

    layers = client_layers(os.environ, os.getcwd())
    flags = flag_layer(_flag_values.get())
    configs = []
    for layer in (*layers, flags):
        # The user's own file configures their own server, so it may set anything.
        data, dropped = (layer.data, []) if layer.kind == "user" else without_server_keys(layer.data)
        configs.append(data)
        for warning in (
            *layer.warnings,
            *(f"{layer.source}: only a server may set {key}." for key in dropped),
        ):
            warn(warning)
    config = merge(*configs[:-1])
    config.get("api_server", {}).pop("service_account_token", None)
    for name in ("SKYPILOT_API_SERVER_ENDPOINT", "SKYHOP_API_SERVER_ENDPOINT"):
        if os.environ.get(name):
            warn(f"{name} is ignored: skyhop uses the server on this machine.")
    return Caller(new_request_id(), _env(), config, configs[-1], _command(sys.argv))


def _env() -> dict[str, str]:
    env = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    for name in _PATH_LISTS:
        if paths := [path for path in os.environ.get(name, "").split(os.pathsep) if path]:
            env[name] = os.pathsep.join(os.path.abspath(os.path.expanduser(path)) for path in paths)
    return env


def _command(argv: Sequence[str]) -> str:
    """As typed, less the values that may be secrets."""
    words = [os.path.basename(argv[0]), *argv[1:]] if argv else []
    hidden = []
    for before, word in zip(["", *words], words, strict=False):
        flag, _, attached = word.partition("=")
        setting = word if before in _SECRET_FLAGS else attached if flag in _SECRET_FLAGS else ""
        if value := setting.partition("=")[2]:
            word = word.removesuffix(value) + "<redacted>"
        elif "://" in word and "@" in word:
            word = f"{word.partition('://')[0]}://<redacted>@{word.rpartition('@')[2]}"
        hidden.append(word)
    return " ".join(hidden).encode(errors="replace").decode()[:300]
