"""OCI's Core Services and Identity APIs in one region: calls, pages and errors."""

from __future__ import annotations

import asyncio
import re
import time
import uuid
from typing import Any
from urllib.parse import quote

from skyhop.net.paging import PageBudget
from skyhop.placement.plan import Access
from skyhop.providers.base import LoginExpired
from skyhop.providers.oci.login import find_profile, signed_headers
from skyhop.providers.vm import Reply, Rest
from skyhop.spec.errors import (
    AccessDenied,
    InvalidRequest,
    NoCapacity,
    ProviderError,
    QuotaExceeded,
    Unreachable,
)

Json = dict[str, Any]

_DOMAINS = {
    "oc1": "oraclecloud.com",
    "oc2": "oraclegovcloud.com",
    "oc3": "oraclegovcloud.com",
    "oc4": "oraclegovcloud.uk",
    "oc19": "oraclecloud.eu",
}
_IDENTITY = ("availabilityDomains", "tenancies/")
_READY_S = 120
_KEPT_S = 300


class NotFound(AccessDenied):
    """OCI does not tell a missing thing from a missing right."""


class Conflict(Unreachable):
    """The resource is in use, or in the middle of another change."""


def refusal(reply: Reply) -> ProviderError:
    code, message = reply.get("code"), reply.get("message").rstrip(".")
    said = f"OCI: {message or f'HTTP {reply.status}'}."
    if "out of host capacity" in message.lower():  # its code is only InternalError
        return NoCapacity(f"{said} Another availability domain may have room.", scope="zone")
    if code in ("LimitExceeded", "QuotaExceeded"):
        advice = "Ask for more under Limits, Quotas and Usage in the console."
        return QuotaExceeded(f"{said} {advice}", scope="zone")  # each domain has limits of its own
    if reply.status == 401:
        advice = "Check the key and this machine's clock, or run `oci session refresh`."
        return LoginExpired(f"{said} {advice}", scope="provider")
    if reply.status in (403, 404):
        kind = NotFound if reply.status == 404 else AccessDenied
        return kind(f"{said} Check the compartment, and the policies in docs/clouds.md.")
    if reply.status in (409, 412):
        return Conflict(said)
    return InvalidRequest(said, scope="zone") if 400 <= reply.status < 500 else Unreachable(said)


class OciApi:
    def __init__(self, access: Access, profile: str, region: str) -> None:
        self._access = access
        self._profile = profile
        self._region = region
        self._rest = Rest("OCI", access)
        self._kept: dict[str, tuple[float, list[Json]]] = {}

    def _endpoint(self, path: str, tenancy: str) -> str:
        if named := self._access.env.get("OCI_CLI_ENDPOINT"):
            return named.rstrip("/")
        realm = [*tenancy.split("."), "", ""][2]
        if realm not in _DOMAINS or not re.fullmatch("[a-z0-9-]+", self._region):
            raise InvalidRequest(f"skyhop knows no OCI region {self._region!r} in the realm {realm!r}.")
        host = f"identity.{self._region}.oci" if path.startswith(_IDENTITY) else f"iaas.{self._region}"
        return f"https://{host}.{_DOMAINS[realm]}"

    async def _send(self, method: str, path: str, body: Json | None, token: str, query: Json) -> Reply:
        profile = find_profile(self._access, self._profile)

        async def sign(method: str, url: str, data: bytes) -> dict[str, str]:
            return signed_headers(profile, method, url, data)

        reply = await self._rest.call(
            method,
            f"{self._endpoint(path, profile.tenancy)}/20160918/{quote(path)}",
            headers={"opc-retry-token": token or str(uuid.uuid4())} if method == "POST" else None,
            params=query,
            body=body,
            sign=sign,
            repeatable="/actions/" not in path,  # those take no token
        )
        if reply.status >= 300 or (method == "GET" and isinstance(reply.body, str)):
            raise refusal(reply)
        return reply

    async def call(
        self, method: str, path: str, body: Json | None = None, token: str = "", **query: Any
    ) -> Any:
        return (await self._send(method, path, body, token, query)).body

    async def items(self, path: str, **query: Any) -> list[Json]:
        """Of all pages, without what is terminated."""
        found: list[Json] = []
        budget = PageBudget(f"OCI's list of {path.rpartition('/')[2]}")
        while True:
            reply = await self._send("GET", path, None, "", query)
            found += [it for it in reply.body if it.get("lifecycleState") != "TERMINATED"]
            if not (page := reply.headers.get("opc-next-page")):
                return found
            budget.check(page, len(found))
            query["page"] = page

    async def steady_items(self, path: str, **query: Any) -> list[Json]:
        """For what seldom changes, and is asked at every step of a failover."""
        key = f"{path} {query}"
        if key not in self._kept or time.monotonic() > self._kept[key][0]:
            self._kept[key] = time.monotonic() + _KEPT_S, await self.items(path, **query)
        return self._kept[key][1]

    async def ensure(self, path: str, body: Json) -> Json:
        """The oldest of that name, or else a new one, once it can be used."""
        query = {key: body.get(key) for key in ("compartmentId", "vcnId", "displayName")}
        waited_s, made = 0.0, None
        while waited_s < _READY_S:
            found = await self.items(path, **query, sortBy="TIMECREATED", sortOrder="ASC")
            found = [it for it in found if it["lifecycleState"] != "TERMINATING"]
            if not found and not made:
                found = [made := await self.call("POST", path, body)]
            if found and found[0]["lifecycleState"] == "AVAILABLE":
                return found[0]
            await asyncio.sleep(pause_s := min(waited_s + 0.05, 2))
            waited_s += pause_s
        raise Unreachable(f"OCI has not made {body['displayName']} in {path} after {_READY_S} s.")

    async def close(self) -> None:
        await self._rest.close()
