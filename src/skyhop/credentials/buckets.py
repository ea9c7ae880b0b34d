"""Finds a user's login to a store where that store's own tools keep it. It never asks a metadata server."""

from __future__ import annotations

import configparser
import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from skyhop.spec.buckets import Login
from skyhop.spec.config import get_nested
from skyhop.spec.errors import AccessDenied
from skyhop.spec.text_files import normalise_newlines

# The stores that speak S3 and have files of their own: the profile, its credentials and its config.
_OWN_FILES = {
    "r2": ("r2", ".cloudflare/r2.credentials", ".cloudflare/r2.config"),
    "coreweave": ("cw", ".coreweave/cw.credentials", ".coreweave/cw.config"),
    "vastdata": ("vastdata", ".vastdata/vastdata.credentials", ".vastdata/vastdata.config"),
}
_AWS_KEYS = ("access_key_id", "secret_access_key", "session_token")
_COMMAND_LIMIT_S = 60


class Logins:
    """Without `with_keys`, only where each store is."""

    def __init__(self, env: Mapping[str, str], config: Mapping[str, Any], *, with_keys: bool = True) -> None:
        self._env, self._config, self._with_keys = env, config, with_keys
        self._home = Path(env.get("HOME") or os.path.expanduser("~"))

    def find(self, store: str, account: str = "") -> Login:
        match store:
            case "s3":
                return self._s3()
            case "gcs":
                return self._gcs()
            case "azure":
                return self._azure(account)
            case "ibm":
                return self._ibm()
            case "r2" | "coreweave" | "vastdata" | "nebius" | "oci":
                return self._like_s3(store)
        return Login(store)

    def _setting(self, *key: str) -> str:
        return str(get_nested(self._config, key, None) or "")

    def _variable(self, *names: str) -> str:
        return next(filter(None, (self._env.get(name, "").strip() for name in names)), "")

    def _aws_files(self) -> tuple[Path, Path]:
        return (
            Path(
                self._variable("AWS_SHARED_CREDENTIALS_FILE") or self._home / ".aws/credentials"
            ).expanduser(),
            Path(self._variable("AWS_CONFIG_FILE") or self._home / ".aws/config").expanduser(),
        )

    def _s3(self) -> Login:
        configured = self._setting("data", "s3", "profile")
        name = configured or self._variable("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
        profile = _profile(name or "default", *self._aws_files())
        keys = {key: value for key in _AWS_KEYS if (value := self._variable(f"AWS_{key.upper()}"))}
        if configured or not keys:
            if name and not profile:
                raise AccessDenied(f"There is no AWS profile {name!r}. Add it, or name another.")
            keys = self._profile_keys(name or "default", profile)
        elif missing := {"access_key_id", "secret_access_key"} - keys.keys():
            raise AccessDenied(f"AWS_{min(missing).upper()} is not set, though its partner is. Set both.")
        endpoint = self._setting("data", "s3", "endpoint") or self._variable(
            "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"
        )
        region = self._setting("data", "s3", "region") or self._variable("AWS_REGION", "AWS_DEFAULT_REGION")
        return self._login(
            "s3", endpoint or profile.get("endpoint_url", ""), region or profile.get("region", ""), keys=keys
        )

    def _like_s3(self, store: str) -> Login:
        name, files = store, self._aws_files()
        if store in _OWN_FILES:
            name, credentials, config = _OWN_FILES[store]
            files = (self._home / credentials, self._home / config)
        profile = _profile(name, *files)
        endpoint, region = profile.get("endpoint_url", ""), profile.get("region", "")
        if store == "r2":
            account, region = _text(self._home / ".cloudflare/accountid").strip(), "auto"
            endpoint = endpoint or (account and f"https://{account}.r2.cloudflarestorage.com")
        return self._login(store, endpoint, region, keys=self._profile_keys(name, profile))

    def _profile_keys(self, name: str, profile: Mapping[str, str]) -> dict[str, str]:
        if not self._with_keys:
            return {}
        if "aws_access_key_id" in profile and "role_arn" not in profile:
            return {key: profile[f"aws_{key}"] for key in _AWS_KEYS if profile.get(f"aws_{key}")}
        if "credential_process" in profile:
            try:
                command = shlex.split(profile["credential_process"])
            except ValueError:
                raise AccessDenied(
                    f"The credential_process of the AWS profile {name!r} has an unclosed quote, or ends "
                    "with a backslash. Correct it."
                ) from None
        elif profile.keys() & {"role_arn", "sso_session", "sso_start_url", "login_session"}:
            command = ["aws", "configure", "export-credentials", "--profile", name, "--format", "process"]
        else:
            return {}
        found = _json(self._output(command, f"the AWS profile {name!r}"), f"The output of {command[0]}")
        given = zip(_AWS_KEYS, ("AccessKeyId", "SecretAccessKey", "SessionToken"), strict=True)
        return {key: str(found[field]) for key, field in given if found.get(field)}

    def _gcs(self) -> Login:
        folder = Path(self._variable("CLOUDSDK_CONFIG") or self._home / ".config/gcloud")
        named = self._variable("GOOGLE_APPLICATION_CREDENTIALS")
        path = Path(named or folder / "application_default_credentials.json")
        text = _text(path) if self._with_keys else "{}"
        if named and not text:
            raise AccessDenied(f"GOOGLE_APPLICATION_CREDENTIALS names {path}, which is missing or empty.")
        found = _json(text or "{}", str(path))
        keys = {}
        if found.get("type") == "service_account":
            pem = str(found.get("private_key")).replace("\n", "\\n")
            keys = {"google_email": str(found.get("client_email")), "google_key": pem}
        elif found.get("type") == "authorized_user":
            keys = {key: str(found.get(key)) for key in ("client_id", "client_secret", "refresh_token")}
        elif found:
            raise AccessDenied(
                f"{path} holds credentials of type {found.get('type')}, which cannot be given to a node. Use "
                "a user's login or a service account's key, or set `data.credentials: node`."
            )
        active = self._variable("CLOUDSDK_ACTIVE_CONFIG_NAME") or _text(folder / "active_config").strip()
        settings = folder / "configurations" / f"config_{active or 'default'}"
        project = (
            self._setting("data", "gcs", "project")
            or self._variable("GOOGLE_CLOUD_PROJECT", "CLOUDSDK_CORE_PROJECT")
            or found.get("project_id")
            or _sections(settings).get("core", {}).get("project")
            or found.get("quota_project_id")
        )
        return self._login("gcs", self._setting("data", "gcs", "endpoint"), account=project or "", keys=keys)

    def _azure(self, account: str) -> Login:
        pairs = (part.partition("=") for part in self._variable("AZURE_STORAGE_CONNECTION_STRING").split(";"))
        joined = {name: value for name, _, value in pairs}
        own = joined.get("AccountName") or self._variable(
            "AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME"
        )
        account = account or self._setting("azure", "storage_account") or own
        key = joined.get("AccountKey") or self._variable("AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY")
        sas = joined.get("SharedAccessSignature") or self._variable("AZURE_STORAGE_SAS_TOKEN")
        names = {"tenant": "TENANT_ID", "client_id": "CLIENT_ID", "client_secret": "CLIENT_SECRET"}
        principal = {name: self._variable(f"AZURE_{variable}") for name, variable in names.items()}
        keys, endpoint = {}, self._setting("data", "azure", "endpoint")
        if (key or sas) and own in ("", account):
            keys = {"key": key} if key else {"sas": sas.lstrip("?")}
            endpoint = endpoint or joined.get("BlobEndpoint", "")
        elif all(principal.values()):
            keys = principal
        elif self._with_keys and account and not endpoint and (key := self._key_from_az(account)):
            keys = {"key": key}
        return self._login("azure", endpoint, account=account, keys=keys)

    def _key_from_az(self, account: str) -> str:
        if not (
            Path(self._variable("AZURE_CONFIG_DIR") or self._home / ".azure") / "azureProfile.json"
        ).exists():
            return ""
        listing = ["az", "storage", "account", "keys", "list", f"--account-name={account}"]
        try:
            return self._output([*listing, "--query=[0].value", "--output=tsv"], account).strip()
        except AccessDenied:  # someone else's account may still be public
            return ""

    def _ibm(self) -> Login:
        path = self._home / ".ibm/credentials.yaml"
        try:
            found = yaml.safe_load(_text(path)) or {}
            keys = {key: str(found[key]) for key in _AWS_KEYS if key in found}
        except (yaml.YAMLError, TypeError, ValueError, RecursionError):
            raise AccessDenied(f"{path} is not a YAML map. Correct it.") from None
        return self._login("ibm", "", keys=keys)

    def _login(
        self, store: str, endpoint: str, region: str = "", *, account: str = "", keys: dict[str, str]
    ) -> Login:
        keys = keys if self._with_keys else {}
        return Login(store, endpoint, region, account, keys, is_temporary="session_token" in keys)

    def _output(self, command: Sequence[str], what: str) -> str:
        program = shutil.which(command[0], path=self._env.get("PATH")) if command else None
        if program is None:
            raise AccessDenied(
                f"The keys of {what} come from `{' '.join(command[:1])}`, which is not on PATH."
            )
        try:
            done = subprocess.run(
                [program, *command[1:]],
                env=self._env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_COMMAND_LIMIT_S,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise AccessDenied(f"Cannot get the keys of {what}: {type(error).__name__}.") from None
        if done.returncode:
            said = " ".join(done.stderr.decode(errors="replace").split())[:400]
            raise AccessDenied(f"Cannot get the keys of {what}. Log in again. {command[0]} said: {said}")
        return done.stdout.decode(errors="replace")


def _text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except OSError as error:
        raise AccessDenied(f"Cannot read {path}: {error.strerror}.") from None
    return normalise_newlines(
        raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8", "replace")
    )


def _json(text: str, what: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except ValueError:
        found = None
    if not isinstance(found, dict):
        raise AccessDenied(f"{what} is not a JSON object, so it gives no credentials.")
    return found


def _sections(path: Path) -> dict[str, dict[str, str]]:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read_string(_text(path))
    except configparser.Error:  # whose message would quote a line, and so perhaps a key
        raise AccessDenied(
            f"{path} is not made of [sections] and `name = value` lines. Correct it."
        ) from None
    return {" ".join(name.split()): dict(parser[name]) for name in parser.sections()}


def _profile(name: str, credentials: Path, config: Path) -> dict[str, str]:
    """Its values from both files, with `endpoint_url` as it applies to S3."""
    sections = _sections(config)
    found = (
        sections.get(name, {}) | sections.get(f"profile {name}", {}) | _sections(credentials).get(name, {})
    )
    for nested in (found.get("s3", ""), sections.get(f"services {found.get('services')}", {}).get("s3", "")):
        for key, _, value in (line.partition("=") for line in nested.splitlines()):
            if key.strip() == "endpoint_url":
                found["endpoint_url"] = value.strip()
    return found
