"""Lambda's API: its key, calls and errors."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from skyhop.placement.plan import Access
from skyhop.providers.logins import NoLogin, home_path, read_ini
from skyhop.providers.vm import Reply, Rest
from skyhop.spec.errors import (
    AccessDenied,
    InvalidRequest,
    NoCapacity,
    ProviderError,
    QuotaExceeded,
    Unreachable,
)

_KEYS = "~/.lambda_cloud/lambda_keys"
_ENDPOINT = "https://cloud.lambda.com/api/v1"
_FIX = f"Make an API key in Lambda's console, and write `api_key = KEY` into {_KEYS}."


def find_login(access: Access) -> tuple[str, str]:
    """The endpoint and the key."""
    values = read_ini(home_path(access.env, _KEYS)).defaults()
    key = values.get("api_key", "").partition("#")[0].strip(" \t'\"")
    if not key:
        raise NoLogin("No API key was found.", _FIX)
    if not (key.isascii() and key.isprintable()):
        raise NoLogin("The API key has a line break, or another character that no key has.", _FIX)
    return (values.get("endpoint") or _ENDPOINT).rstrip("/"), key


def refusal(reply: Reply) -> ProviderError:
    code = reply.get("error", "code")
    words = [reply.get("error", "message") or f"HTTP {reply.status}.", reply.get("error", "suggestion")]
    said = f"Lambda: {' '.join(words).strip()}"
    if code == "instance-operations/launch/insufficient-capacity":
        return NoCapacity(said, scope="zone")
    if code == "global/quota-exceeded":
        return QuotaExceeded(said, scope="provider")
    if reply.status in (401, 403):
        return AccessDenied(f"{said} {_FIX}" if reply.status == 401 else said, scope="provider")
    if 400 <= reply.status < 500 and not code.startswith(("provider/", "global/internal-error")):
        return InvalidRequest(said)
    return Unreachable(said)


class LambdaApi:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._rest = Rest("Lambda", access)

    async def send(
        self, method: str, path: str, body: Any = None, *, tolerate: Collection[str] = (), **query: Any
    ) -> Reply:
        endpoint, key = find_login(self._access)
        headers = {"authorization": f"Bearer {key}"}
        reply = await self._rest.call(method, f"{endpoint}/{path}", headers=headers, params=query, body=body)
        if reply.get("data", default=None) is None and reply.get("error", "code") not in tolerate:
            raise refusal(reply)
        return reply

    async def get(self, path: str) -> Any:
        """Lambda pages only when asked to, and a page may skip what ends meanwhile. So this does not ask."""
        reply = await self.send("GET", path)
        data = reply.body["data"]
        while token := reply.get("page_token"):
            reply = await self.send("GET", path, page_token=token)
            data += reply.body["data"]
        return data

    async def close(self) -> None:
        await self._rest.close()
