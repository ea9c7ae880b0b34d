"""Finds the caller's credentials as AWS's own tools would."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from skyhop.providers.base import LoginExpired
from skyhop.providers.logins import NoLogin, home_path, read_ini
from skyhop.spec.errors import AccessDenied, Unreachable
from skyhop.spec.exhaustion import raise_if_exhausted
from skyhop.wire.backends import Finding

FIX = "Run `aws configure` or `aws sso login`, or set AWS_PROFILE."
_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_SOURCES = (
    "aws_access_key_id",
    "role_arn",
    "sso_session",
    "sso_start_url",
    "credential_process",
    "login_session",
)
_SIGNS_OF_EC2 = {"/sys/class/dmi/id/board_asset_tag": "i-", "/sys/hypervisor/uuid": "ec2"}
_RESOLVE_LIMIT_S = 60
# The SDK reads the process's own environment in a dozen places, so it gets a process with the caller's.
_RESOLVE = """
import json, sys, botocore.session
try:
    found = botocore.session.Session().get_credentials()
    keys = found and found.get_frozen_credentials()
except Exception as error:
    sys.exit(f"{type(error).__name__}: {' '.join(str(error).split())}")
expiry = getattr(found, "_expiry_time", None)
print(json.dumps(keys and {"access_key": keys[0], "secret_key": keys[1], "token": keys[2],
                           "expiry_time": expiry and expiry.isoformat()}))
"""


def profile(env: Mapping[str, str]) -> dict[str, str]:
    """The settings of the profile in use, from both files."""
    name = env.get("AWS_PROFILE") or "default"
    config = read_ini(home_path(env, env.get("AWS_CONFIG_FILE") or "~/.aws/config"))
    keys = read_ini(home_path(env, env.get("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials"))
    sections = [(config, "default")] * (name == "default") + [(config, f"profile {name}"), (keys, name)]
    return {
        key: value for file, section in sections if section in file for key, value in file[section].items()
    }


def default_region(env: Mapping[str, str]) -> str:
    return env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION") or profile(env).get("region") or "us-east-1"


def missing(env: Mapping[str, str]) -> Finding | None:
    if any(map(env.get, _VARIABLES)):
        return None
    try:
        settings = profile(env)
    except AccessDenied as error:
        return Finding(str(error), FIX)
    if any(map(settings.get, _SOURCES)) or _may_ask_metadata(env, settings):
        return None
    if name := env.get("AWS_PROFILE"):
        return Finding(f"The profile {name}, which AWS_PROFILE names, has no credentials.", FIX)
    return Finding("No credentials are set up.", FIX)


def _may_ask_metadata(env: Mapping[str, str], settings: Mapping[str, str]) -> bool:
    """Anywhere but on EC2, asking for an instance role costs a time-out."""
    if switch := env.get("AWS_EC2_METADATA_DISABLED"):
        return switch.lower() == "false"
    if settings.get("credential_source") == "Ec2InstanceMetadata":
        return True
    for path, start in _SIGNS_OF_EC2.items():
        try:
            if Path(path).read_text().startswith(start):
                return True
        except OSError as error:
            raise_if_exhausted(error)
    return False


def resolve(env: Mapping[str, str]) -> dict[str, str | None]:
    """The keys, and when they expire. Blocks."""
    if env.get("AWS_ACCESS_KEY_ID") and env.get("AWS_SECRET_ACCESS_KEY"):
        names = {"access_key": "ACCESS_KEY_ID", "secret_key": "SECRET_ACCESS_KEY", "token": "SESSION_TOKEN"}
        return {key: env.get(f"AWS_{name}") for key, name in names.items()}
    switch = {"AWS_EC2_METADATA_DISABLED": str(not _may_ask_metadata(env, profile(env))).lower()}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _RESOLVE],
            env={**env, **switch, "PYTHONPATH": ":".join(filter(None, sys.path))},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_RESOLVE_LIMIT_S,
            start_new_session=True,  # so that nothing can ask for a code on the server's terminal
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise_if_exhausted(error)
        raise Unreachable(
            f"AWS's credentials did not come in {_RESOLVE_LIMIT_S} s. {FIX}", scope="provider"
        ) from None
    if done.returncode:
        kind, _, said = (done.stderr.decode(errors="replace").strip().splitlines() or [""])[-1].partition(
            ": "
        )
        message = f"AWS's credentials cannot be had: {said[:400].rstrip('.')}. {FIX}"
        if "Connect" in kind or "Timeout" in kind:
            raise Unreachable(message, scope="provider")
        raise (LoginExpired if "Token" in kind or "Login" in kind else AccessDenied)(
            message, scope="provider"
        )
    keys: dict[str, str | None] | None = json.loads(done.stdout)
    if not keys:
        raise NoLogin(f"No credentials for AWS were found. {FIX}")
    return keys
