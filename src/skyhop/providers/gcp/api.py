"""The Compute Engine API: calls, pages, operations and errors."""

from __future__ import annotations

import asyncio
import uuid
from typing import Any
from urllib.parse import quote

from skyhop.credentials.gcp import compute_token
from skyhop.net.paging import PageBudget
from skyhop.placement.plan import Access
from skyhop.providers.base import LoginExpired
from skyhop.providers.logins import Token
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

_ENDPOINT = "https://compute.googleapis.com/compute/v1"
_OPERATION_S = 600
_THROTTLED = ("rateLimitExceeded", "userRateLimitExceeded")


class NotFound(InvalidRequest):
    pass


class AlreadyExists(InvalidRequest):
    pass


class Busy(Unreachable):
    """The resource is in use, or in the middle of another change."""


def refusal(status: int, code: str, message: str) -> ProviderError:
    """`code` is the reason of an HTTP error, or the code of a failed operation."""
    said = f"GCP: {message.strip().rstrip('.') or f'HTTP {status}'}."
    word = code.replace("_", "").lower()
    if "resourcepoolexhausted" in word or word in ("resourceoperationrateexceeded", "stockout"):
        return NoCapacity(f"{said} Another zone may have room.", scope="zone")
    if word == "quotaexceeded":
        advice = "Ask for more under IAM & Admin > Quotas in the console."
        return QuotaExceeded(f"{said} {advice}", scope="provider" if "globally" in message else "region")
    if word in ("notfound", "resourcenotfound") or status == 404:
        return NotFound(said, scope="provider" if "/global/" in message else "zone")
    if word in ("alreadyexists", "resourcealreadyexists"):
        return AlreadyExists(said)
    if word in ("resourcenotready", "resourceinusebyanotherresource"):
        return Busy(said)
    if status == 401:
        return LoginExpired(f"{said} Run `gcloud auth application-default login`.", scope="provider")
    if word == "accessnotconfigured":
        return AccessDenied(f"{said} Run `gcloud services enable compute.googleapis.com`.", scope="provider")
    if "locationpolicy" in word:
        return AccessDenied(said, scope="region")
    if status == 403:
        return AccessDenied(f"{said} See the roles in docs/clouds.md.", scope="provider")
    return InvalidRequest(said, scope="zone") if 400 <= status < 500 else Unreachable(said)


def _reason(reply: Reply) -> str:
    return str(reply.get("error", "errors", 0, "reason"))


class ComputeApi:
    def __init__(self, access: Access, project: str) -> None:
        self.project = project
        self._endpoint = (access.env.get("CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE") or _ENDPOINT).rstrip("/")
        self._rest = Rest("GCP", access, is_throttled=lambda reply: _reason(reply) in _THROTTLED)
        self._token = Token(lambda: asyncio.to_thread(compute_token, access.env))

    async def call(self, method: str, path: str, body: Json | None = None, **query: Any) -> Json:
        """`path` is under the project, unless it names one."""
        if not path.startswith("projects/"):
            path = f"projects/{self.project}/{path}"
        if method != "GET":
            query["requestId"] = uuid.uuid4()  # a repeat then gets the first one's operation
        url = f"{self._endpoint}/{quote(path, safe='/:')}"
        for _ in range(2):
            reply = await self._rest.call(
                method, url, params=query, body=body, sign=self._token.sign, repeatable=True
            )
            if reply.status != 401:
                break
            self._token.forget()
        if reply.status >= 300 or not isinstance(reply.body, dict):
            raise refusal(reply.status, _reason(reply), reply.get("error", "message"))
        return reply.body

    async def find(self, path: str) -> Json | None:
        try:
            return await self.call("GET", path)
        except NotFound:
            return None

    async def items(self, path: str, where: str | None = None) -> list[Json]:
        """Of all pages and, under `aggregated/`, of all zones."""
        found: list[Json] = []
        token, budget = None, PageBudget(f"GCP's list of {last(path)}")
        while True:
            page = await self.call("GET", path, filter=where, pageToken=token)
            if silent := page.get("unreachables"):
                raise Unreachable(f"GCP cannot say what is in {', '.join(silent)}. Try again later.")
            if isinstance(items := page.get("items", []), dict):
                items = [item for scope in items.values() for item in scope.get(last(path), [])]
            found += items
            if not (token := page.get("nextPageToken")):
                return found
            budget.check(token, len(found))

    async def change(self, method: str, path: str, body: Json | None = None, **query: Any) -> Json:
        """Waits for the operation, since only its end tells whether there was room and quota."""
        operation = await self.call(method, path, body, **query)
        link, waited_s = relative(operation["selfLink"]), 0.0
        while operation["status"] != "DONE":
            if waited_s > _OPERATION_S:
                raise Unreachable(f"GCP has not finished {link} after {_OPERATION_S} s.")
            await asyncio.sleep(pause_s := min(waited_s / 2 + 0.02, 2))
            waited_s += pause_s
            try:
                operation = await self.call("GET", link)
            except ProviderError as error:  # which says nothing of how the operation ends
                raise Unreachable(f"{link} cannot be followed. {error}") from None
        for cause in operation.get("error", {}).get("errors", []):
            raise refusal(operation.get("httpErrorStatusCode", 400), cause["code"], cause.get("message", ""))
        return operation

    async def close(self) -> None:
        await self._rest.close()


def last(link: str) -> str:
    return link.rpartition("/")[2]


def relative(link: str) -> str:
    return link[link.index("projects/") :]


def region_of(zone: str) -> str:
    return last(zone).rpartition("-")[0]
