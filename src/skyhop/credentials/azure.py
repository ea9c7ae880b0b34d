"""Finds the subscription, and gets tokens: from a workload identity, or else from the `az` command."""

from __future__ import annotations

import asyncio
import json
import os
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from skyhop.providers.base import LoginExpired
from skyhop.providers.logins import NoLogin, home_path, read_ini, read_json, read_login
from skyhop.providers.vm import Rest
from skyhop.spec.errors import Unreachable
from skyhop.spec.exhaustion import raise_if_exhausted

_LOG_IN = "Install the Azure CLI, and run `az login`."
_WORKLOAD = ("AZURE_FEDERATED_TOKEN_FILE", "AZURE_CLIENT_ID", "AZURE_TENANT_ID")
_ENDPOINTS = {
    "AzureCloud": "https://management.azure.com",
    "AzureUSGovernment": "https://management.usgovcloudapi.net",
    "AzureChinaCloud": "https://management.chinacloudapi.cn",
}
_AZ_TIMEOUT_S = 60


def _folder(env: Mapping[str, str]) -> Path:
    return home_path(env, env.get("AZURE_CONFIG_DIR") or "~/.azure")


def _is_workload(env: Mapping[str, str]) -> bool:
    return all(env.get(name) for name in _WORKLOAD)


def find_account(env: Mapping[str, str]) -> dict[str, str]:
    """The subscription, and the endpoint of its cloud."""
    folder, named = _folder(env), env.get("AZURE_SUBSCRIPTION_ID")
    cloud = read_ini(folder / "config").get("cloud", "name", fallback="AzureCloud")
    if not _is_workload(env):
        profile = folder / "azureProfile.json"
        known = read_json(profile).get("subscriptions") if os.path.isfile(profile) else None
        if not known:
            raise NoLogin("No login was found.", _LOG_IN)
        if not shutil.which("az", path=env.get("PATH", "")):
            raise NoLogin("The `az` command is not on the PATH.", _LOG_IN)
        usual = (
            it["id"] for it in known if it.get("isDefault") and it.get("environmentName", cloud) == cloud
        )
        named = named or next(usual, None)
    if not named:
        raise NoLogin("No subscription is set.", "Run `az account set -s ID`, or set AZURE_SUBSCRIPTION_ID.")
    registered = read_ini(folder / "clouds.config").get(cloud, "endpoint_resource_manager", fallback=None)
    if not (endpoint := _ENDPOINTS.get(cloud) or registered):
        raise NoLogin(f"The cloud {cloud} has no known endpoint.", "Run `az cloud set -n AzureCloud`.")
    return {"subscription": named, "endpoint": endpoint.rstrip("/")}


async def fetch_token(rest: Rest, env: Mapping[str, str], account: Mapping[str, str]) -> tuple[str, float]:
    if _is_workload(env):
        return await _exchange(rest, env, account["endpoint"])
    answer = await _az(env, "account", "get-access-token", "--subscription", account["subscription"])
    # Before 2.54, az gives only a local time. Its tokens are good for five minutes at least.
    return answer["accessToken"], float(answer.get("expires_on") or time.time() + 300)


async def _exchange(rest: Rest, env: Mapping[str, str], endpoint: str) -> tuple[str, float]:
    authority = (env.get("AZURE_AUTHORITY_HOST") or "https://login.microsoftonline.com").rstrip("/")
    form = {
        "grant_type": "client_credentials",
        "client_id": env["AZURE_CLIENT_ID"],
        "scope": f"{endpoint}/.default",
        "client_assertion_type": "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
        "client_assertion": read_login(Path(env["AZURE_FEDERATED_TOKEN_FILE"])).strip(),
    }
    reply = await rest.call(
        "POST",
        f"{authority}/{quote(env['AZURE_TENANT_ID'], safe='')}/oauth2/v2.0/token",
        headers={"content-type": "application/x-www-form-urlencoded"},
        body=urlencode(form).encode(),
        repeatable=True,
    )
    if token := reply.get("access_token"):
        return token, time.time() + int(reply.get("expires_in", default=300))
    cause = (reply.get("error_description") or f"HTTP {reply.status}").splitlines()[0]
    if reply.status >= 500:
        raise Unreachable(f"Azure's token service fails: {cause}")
    raise NoLogin(f"Azure refuses the workload identity: {cause}", "Check its federated credential.")


async def _az(env: Mapping[str, str], *arguments: str) -> Any:
    pipe, nothing = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
    try:
        process = await asyncio.create_subprocess_exec(
            "az", *arguments, "--output", "json", env=env, stdin=nothing, stdout=pipe, stderr=pipe
        )
    except OSError as error:
        raise_if_exhausted(error)
        raise NoLogin(f"The `az` command cannot be run: {error.strerror}.", _LOG_IN) from None
    try:
        out, errors = await asyncio.wait_for(process.communicate(), _AZ_TIMEOUT_S)
    except TimeoutError:
        raise Unreachable(f"`az` gave no token within {_AZ_TIMEOUT_S} s. Check the network.") from None
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    with suppress(ValueError, TypeError):
        if process.returncode == 0 and "accessToken" in (answer := json.loads(out)):
            return answer
    cause = " ".join(errors.decode(errors="replace").split())[:400].removeprefix("ERROR: ")
    if "Max retries exceeded" in cause:
        raise Unreachable(f"`az` cannot reach Azure: {cause}")
    raise LoginExpired(f"`az` gives no token: {cause.rstrip('.')}. Run `az login`.", scope="provider")
