"""Finds Application Default Credentials and a project in the caller's files, and trades them for a token."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Mapping
from datetime import UTC
from importlib import import_module
from pathlib import Path
from typing import Any

from skyhop.placement.plan import Access
from skyhop.providers.base import LoginExpired
from skyhop.providers.logins import NoLogin, home_path, read_ini, read_json, read_login
from skyhop.providers.vm import setting
from skyhop.spec.errors import Unreachable
from skyhop.spec.exhaustion import raise_if_exhausted

_LOG_IN = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS to a key file."
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


def _folder(env: Mapping[str, str]) -> Path:
    return home_path(env, env.get("CLOUDSDK_CONFIG") or "~/.config/gcloud")


def credentials_file(env: Mapping[str, str]) -> Path:
    named = env.get("GOOGLE_APPLICATION_CREDENTIALS")
    path = Path(named) if named else _folder(env) / "application_default_credentials.json"
    if not os.path.isfile(path):
        raise NoLogin(f"There is no file {named}." if named else "No credentials were found.", _LOG_IN)
    return path


def find_project(access: Access) -> str:
    env = access.env
    info = read_json(credentials_file(env))
    project = (
        setting(access, "gcp", "project_id")
        or env.get("GOOGLE_CLOUD_PROJECT")
        or env.get("CLOUDSDK_CORE_PROJECT")
        or info.get("project_id")
        or _gcloud_project(_folder(env), env)
        or info.get("quota_project_id")
    )
    if not project:
        raise NoLogin(
            "No project is set.", "Run `gcloud config set project ID`, or set GOOGLE_CLOUD_PROJECT."
        )
    return str(project)


def _gcloud_project(folder: Path, env: Mapping[str, str]) -> str | None:
    marker = folder / "active_config"
    active = env.get("CLOUDSDK_ACTIVE_CONFIG_NAME") or (marker.is_file() and read_login(marker).strip())
    settings = read_ini(folder / "configurations" / f"config_{active or 'default'}")
    return settings.get("core", "project", fallback=None)


def fetch_token(env: Mapping[str, str]) -> tuple[str, float]:
    """Blocks."""
    errors, transport = (
        import_module("google.auth.exceptions"),
        import_module("google.auth.transport.requests"),
    )
    info = read_json(path := credentials_file(env))
    proxies = {"https": env.get("HTTPS_PROXY") or env.get("https_proxy")}
    try:
        with import_module("requests").Session() as session:
            request = functools.partial(transport.Request(session), timeout=20, proxies=proxies)
            credentials = _credentials(info)
            credentials.refresh(request)
    except (errors.GoogleAuthError, ValueError, KeyError, TypeError, OSError) as error:
        raise_if_exhausted(error)
        cause = str(error.args[0] if error.args else error).rstrip(".")
        if isinstance(error, errors.TransportError) or getattr(error, "retryable", False):
            raise Unreachable(f"GCP's token service cannot be asked: {cause}. Try again later.") from None
        if isinstance(error, errors.RefreshError):
            raise LoginExpired(f"GCP refuses {path}: {cause}. {_LOG_IN}", scope="provider") from None
        raise NoLogin(f"{path} does not hold credentials that GCP can use.", _LOG_IN) from None
    expiry = credentials.expiry
    return credentials.token, expiry.replace(tzinfo=UTC).timestamp() if expiry else time.time() + 600


def _credentials(info: dict[str, Any]) -> Any:
    """By the file's own type: the library's search would read the server's variables and probe for GCE."""
    match info["type"]:
        case "service_account":
            maker = import_module("google.oauth2.service_account").Credentials.from_service_account_info
        case "authorized_user":
            return import_module("google.oauth2.credentials").Credentials(
                None,
                token_uri=info.get("token_uri", "https://oauth2.googleapis.com/token"),
                **{key: info[key] for key in ("refresh_token", "client_id", "client_secret")},
            )
        case "impersonated_service_account":
            kind = import_module("google.auth.impersonated_credentials").Credentials
            maker = kind.from_impersonated_service_account_info
        case "external_account":
            maker = import_module("google.auth.identity_pool").Credentials.from_info
        case "external_account_authorized_user":
            maker = import_module("google.auth.external_account_authorized_user").Credentials.from_info
        case other:
            raise ValueError(other)
    return maker(info, scopes=_SCOPES)
