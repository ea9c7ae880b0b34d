"""Lambda's API: its key, calls and errors."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from skyhop.net.paging import paginate
from skyhop.placement.plan import Access
from skyhop.providers.logins import NoLogin, home_path, read_ini
from skyhop.providers.vm import Reply, Rest
from skyhop.spec import errors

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


def _to_error(reply: Reply) -> errors.ProviderError:
    code = reply.get("error", "code")
    words = [reply.get("error", "message") or f"HTTP {reply.status}.", reply.get("error", "suggestion")]
    cause = f"Lambda: {' '.join(words).strip()}"
    if code == "instance-operations/launch/insufficient-capacity":
        return errors.NoCapacity(cause, scope="zone")
    if code == "global/quota-exceeded":
        return errors.QuotaExceeded(cause, scope="provider")
    if reply.status in (401, 403):
        return errors.AccessDenied(cause, hint=_FIX if reply.status == 401 else "", scope="provider")
    if 400 <= reply.status < 500 and not code.startswith(("provider/", "global/internal-error")):
        return errors.InvalidRequest(cause)
    return errors.Unreachable(cause)


class LambdaApi:
    def __init__(self, access: Access) -> None:
        self._access = access
        self.rest = Rest("Lambda", access)

    async def send(
        self, method: str, path: str, body: Any = None, *, tolerate: Collection[str] = (), **query: Any
    ) -> Reply:
        endpoint, key = find_login(self._access)
        headers = {"authorization": f"Bearer {key}"}
        reply = await self.rest.call(method, f"{endpoint}/{path}", headers=headers, params=query, body=body)
        if reply.get("data", default=None) is None and reply.get("error", "code") not in tolerate:
            raise _to_error(reply)
        return reply

    async def get(self, path: str) -> Any:
        """A reply's `data`. It asks for no pages, which may skip rows, but follows any that Lambda sends."""
        reply = await self.send("GET", path)
        if not reply.get("page_token"):
            return reply.body["data"]

        async def get_page(later: str | None) -> tuple[list[Any], str]:
            page = await self.send("GET", path, page_token=later) if later else reply
            return page.body["data"], page.get("page_token")

        return await paginate(f"Lambda's list of {path}", get_page)
