"""OCI's Core Services and Identity APIs in one region: calls, pages and errors."""

from __future__ import annotations

import re
import time
import uuid
from typing import Any
from urllib.parse import quote

from skyhop.net.paging import paginate
from skyhop.placement.plan import Access
from skyhop.providers.base import LoginExpired
from skyhop.providers.oci.login import find_profile, signed_headers
from skyhop.providers.vm.rest import Busy, Json, Reply, Rest, poll
from skyhop.spec import errors

_DOMAINS = {
    "oc1": "oraclecloud.com",
    "oc2": "oraclegovcloud.com",
    "oc3": "oraclegovcloud.com",
    "oc4": "oraclegovcloud.uk",
    "oc19": "oraclecloud.eu",
}
_IDENTITY = ("availabilityDomains", "tenancies/")
_READY_TIMEOUT_S = 120
_CACHE_S = 300


class NotFound(errors.AccessDenied):
    """OCI does not tell a missing thing from a missing right."""


def _to_error(reply: Reply) -> errors.ProviderError:
    code, message = reply.get("code"), reply.get("message").rstrip(".")
    cause = f"OCI: {message or f'HTTP {reply.status}'}."
    if "out of host capacity" in message.lower():  # its code is only InternalError
        return errors.NoCapacity(cause, hint="Another availability domain may have room.", scope="zone")
    if code in ("LimitExceeded", "QuotaExceeded"):
        advice = "Ask for more under Limits, Quotas and Usage in the console."
        return errors.QuotaExceeded(cause, hint=advice, scope="zone")  # each domain has limits of its own
    if reply.status == 401:
        advice = "Check the key and this machine's clock, or run `oci session refresh`."
        return LoginExpired(cause, hint=advice, scope="provider")
    if reply.status in (403, 404):
        kind = NotFound if reply.status == 404 else errors.AccessDenied
        return kind(cause, hint="Check the compartment, and the policies in docs/clouds.md.")
    if reply.status in (409, 412):
        return Busy(cause)
    return (
        errors.InvalidRequest(cause, scope="zone") if 400 <= reply.status < 500 else errors.Unreachable(cause)
    )


class OciApi:
    def __init__(self, access: Access, profile: str, region: str) -> None:
        self._access = access
        self._profile = profile
        self._region = region
        self.rest = Rest("OCI", access)
        self._cache: dict[str, tuple[float, list[Json]]] = {}

    def _endpoint(self, path: str, tenancy: str) -> str:
        if named := self._access.env.get("OCI_CLI_ENDPOINT"):
            return named.rstrip("/")
        realm = [*tenancy.split("."), "", ""][2]
        if realm not in _DOMAINS or not re.fullmatch("[a-z0-9-]+", self._region):
            raise errors.InvalidRequest(
                f"skyhop knows no OCI region {self._region!r} in the realm {realm!r}."
            )
        host = f"identity.{self._region}.oci" if path.startswith(_IDENTITY) else f"iaas.{self._region}"
        return f"https://{host}.{_DOMAINS[realm]}"

    async def _send(self, method: str, path: str, body: Json | None, token: str, query: Json) -> Reply:
        profile = find_profile(self._access, self._profile)

        async def sign(method: str, url: str, data: bytes) -> dict[str, str]:
            return signed_headers(profile, method, url, data)

        reply = await self.rest.call(
            method,
            f"{self._endpoint(path, profile.tenancy)}/20160918/{quote(path)}",
            headers={"opc-retry-token": token or str(uuid.uuid4())} if method == "POST" else None,
            params=query,
            body=body,
            sign=sign,
            repeatable="/actions/" not in path,  # those take no token
        )
        if reply.status >= 300 or (method == "GET" and isinstance(reply.body, str)):
            raise _to_error(reply)
        return reply

    async def call(
        self, method: str, path: str, body: Json | None = None, token: str = "", **query: Any
    ) -> Any:
        return (await self._send(method, path, body, token, query)).body

    async def items(self, path: str, **query: Any) -> list[Json]:
        """Lists a collection, from all pages, without what is terminated."""

        async def get_page(page: str | None) -> tuple[list[Json], str | None]:
            reply = await self._send("GET", path, None, "", {**query, "page": page})
            live = [it for it in reply.body if it.get("lifecycleState") != "TERMINATED"]
            return live, reply.headers.get("opc-next-page")

        return await paginate(f"OCI's list of {path.rpartition('/')[2]}", get_page)

    async def cached_items(self, path: str, **query: Any) -> list[Json]:
        """`items`, cached: for what seldom changes, and is asked at every step of a failover."""
        key = f"{path} {query}"
        if key not in self._cache or time.monotonic() > self._cache[key][0]:
            self._cache[key] = time.monotonic() + _CACHE_S, await self.items(path, **query)
        return self._cache[key][1]

    async def ensure(self, path: str, body: Json) -> Json:
        """Finds the oldest resource of that name, or else makes one, and waits until it can be used."""
        query = {key: body.get(key) for key in ("compartmentId", "vcnId", "displayName")}
        made = None
        async for _ in poll(_READY_TIMEOUT_S, max_pause_s=2):
            found = await self.items(path, **query, sortBy="TIMECREATED", sortOrder="ASC")
            found = [it for it in found if it["lifecycleState"] != "TERMINATING"]
            if not found and not made:
                found = [made := await self.call("POST", path, body)]
            if found and found[0]["lifecycleState"] == "AVAILABLE":
                return found[0]
        raise errors.Unreachable(
            f"OCI has not made {body['displayName']} in {path} after {_READY_TIMEOUT_S} s."
        )
