"""Calls to EC2 through botocore, with nothing taken from the server's own environment."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from skyhop._version import __version__
from skyhop.credentials import aws
from skyhop.net.paging import paginate
from skyhop.net.proxy import proxy_for
from skyhop.providers.base import LoginExpired
from skyhop.providers.vm import Throttled
from skyhop.providers.vm.rest import Json
from skyhop.spec.errors import (
    AccessDenied,
    InvalidRequest,
    NoCapacity,
    ProviderError,
    QuotaExceeded,
    Unreachable,
)
from skyhop.spec.exhaustion import reporting_exhaustion

_THREADS = ThreadPoolExecutor(32, "aws")  # not the loop's own few, which a cloud that hangs would use up
_SILENCE_S = 25
_PAGE = 500  # the most that every listing takes
_THROTTLED = ("RequestLimitExceeded", "Throttling", "ThrottlingException", "RequestThrottled")
_ZONE_LACKS = ("Unsupported", "UnfulfillableCapacity", "SpotMaxPriceTooLow", "ZonesMismatch")
_EXPIRED = ("ExpiredToken", "ExpiredTokenException", "RequestExpired")
_UNKNOWN_KEYS = ("InvalidClientTokenId", "SignatureDoesNotMatch", "MissingAuthenticationToken", "Blocked")
_QUOTAS = ("MaxSpotInstanceCountExceeded", "MaxIOPSLimitExceeded", "PendingVerification")


def where(**values: str | Collection[str]) -> list[Json]:
    """Filters, whose names have `_` for `-` and `__` for `:`."""
    return [
        {"Name": name.replace("__", ":").replace("_", "-"), "Values": [it] if isinstance(it, str) else [*it]}
        for name, it in values.items()
    ]


def tags_of(resource: Json) -> dict[str, str]:
    return {tag["Key"]: tag["Value"] for tag in resource.get("Tags", ())}


async def _in_thread(send: Callable[..., Json], *args: object) -> Json:
    return await asyncio.get_running_loop().run_in_executor(_THREADS, send, *args)


@cache
def _sdk() -> SimpleNamespace:
    names = ("config", "configprovider", "credentials", "exceptions", "loaders", "parsers", "session")
    sdk = SimpleNamespace(**{name: import_module(f"botocore.{name}") for name in names})
    sdk.xform_name = import_module("botocore").xform_name
    sdk.loader = sdk.loaders.Loader()  # shared, because EC2's model is large
    return sdk


class AwsClients:
    """The botocore clients of one caller, for all regions."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self._lock = threading.Lock()
        self._session: Any = None
        self._clients: dict[tuple[str, str], Any] = {}
        self.account: str | None = None  # once asked

    def client(self, service: str, region: str) -> Any:
        """The cached client, or a new one. It blocks."""
        with self._lock:
            if (client := self._clients.get((service, region))) is None:
                self._session = self._session or self._new_session()
                client = self._clients[service, region] = self._new_client(service, region)
            return client

    def forget_client(self, service: str, region: str) -> None:
        """Drops a client, whose kept connections may be as silent as one that has just failed."""
        self._clients.pop((service, region), None)

    def forget(self) -> None:
        """Drops the credentials, since the user may have logged in again."""
        self._session, self._clients, self.account = None, {}, None

    def _new_session(self) -> Any:
        sdk, keys = _sdk(), aws.resolve_keys(self._env)
        if keys.get("expiry_time"):
            refresh = partial(aws.resolve_keys, self._env)
            credentials = sdk.credentials.RefreshableCredentials.create_from_metadata(keys, refresh, "skyhop")
        else:
            credentials = sdk.credentials.Credentials(keys["access_key"], keys["secret_key"], keys["token"])
        session = sdk.session.Session()
        fixed = {"profile": None, "config_file": os.devnull, "credentials_file": os.devnull}
        # In the mode "auto" it would ask the metadata address.
        for name, value in (fixed | {"defaults_mode": "legacy", "csm_enabled": False}).items():
            constant = sdk.configprovider.ConstantProvider(value)
            session.get_component("config_store").set_config_provider(name, constant)
        session.register_component("data_loader", sdk.loader)
        provider = SimpleNamespace(load_credentials=lambda: credentials)
        session.register_component("credential_provider", provider)
        return session

    def _new_client(self, service: str, region: str) -> Any:
        env, settings = self._env, aws.read_profile(self._env)
        endpoint = env.get(f"AWS_ENDPOINT_URL_{service.upper()}") or env.get("AWS_ENDPOINT_URL")
        endpoint = endpoint or settings.get("endpoint_url")
        proxy = proxy_for(endpoint or f"https://{service}.{region}.amazonaws.com", env)
        config = _sdk().config.Config(
            connect_timeout=10,
            read_timeout=_SILENCE_S,
            retries={"mode": "standard", "total_max_attempts": 1},  # it would also retry a lack of capacity
            proxies={"http": proxy, "https": proxy} if proxy else {},
            max_pool_connections=32,
            ignore_configured_endpoint_urls=True,
            user_agent_extra=f"skyhop/{__version__}",
        )
        bundle = env.get("AWS_CA_BUNDLE") or settings.get("ca_bundle") or True
        return self._session.create_client(
            service, region, endpoint_url=endpoint, verify=bundle, config=config
        )


class Ec2:
    """Calls EC2 in one region."""

    def __init__(self, clients: AwsClients, region: str) -> None:
        self.region = region
        self.clients = clients

    async def call(
        self, action: str, *, tolerate: Collection[str] = (), retry_on: Collection[str] = (), **params: Any
    ) -> Json:
        """The error codes in `tolerate` give an empty reply. Those in `retry_on` raise `Throttled`."""
        send = partial(_in_thread, self._send, "ec2", action, params, tolerate, retry_on)
        try:
            return await send()
        except Throttled:
            raise
        except Unreachable:
            pass  # as on a kept connection that has closed. Every action is idempotent, or carries a token
        try:
            return await send()
        except Throttled as error:
            raise Unreachable(str(error)) from None  # the first try may have taken effect

    async def describe(self, kind: str, filters: list[Json], **params: Any) -> list[Json]:
        """Lists the resources of a kind, such as "Subnets", from all pages."""
        key = "Reservations" if kind == "Instances" else kind

        async def get_page(token: str | None) -> tuple[list[Json], str | None]:
            start = {"NextToken": token} if token else {}
            page = await self.call(f"Describe{kind}", Filters=filters, MaxResults=_PAGE, **params, **start)
            return page[key], page.get("NextToken")

        return await paginate(f"AWS's list of {key}", get_page)

    async def identity(self) -> Json:
        """Asks whose the credentials are."""
        return await _in_thread(self._send, "sts", "GetCallerIdentity", {}, (), ())

    async def account(self) -> str:
        self.clients.account = account = self.clients.account or str((await self.identity())["Account"])
        return account

    def _send(
        self, service: str, action: str, params: Json, tolerate: Collection[str], retry_on: Collection[str]
    ) -> Json:
        sdk = _sdk()
        try:
            with reporting_exhaustion():
                client = self.clients.client(service, self.region)
                return dict(getattr(client, sdk.xform_name(action))(**params))
        except sdk.exceptions.ClientError as refusal:
            code, message = (refusal.response["Error"].get(key) or "" for key in ("Code", "Message"))
            status = refusal.response["ResponseMetadata"].get("HTTPStatusCode", 500)
            if code in tolerate:
                return {}
            error: ProviderError = to_error(code, message, status, action, self.region)
            if code in retry_on:
                error = Throttled(str(error))
        except (sdk.exceptions.ConnectionError, sdk.exceptions.HTTPClientError) as broken:
            if isinstance(broken, sdk.exceptions.ReadTimeoutError):
                self.clients.forget_client(service, self.region)
            error = Unreachable(f"AWS does not answer in {self.region}: {broken}", hint="Check the network.")
        except (sdk.exceptions.BotoCoreError, ValueError) as wrong:
            error = InvalidRequest(f"AWS cannot be asked for {action}: {' '.join(str(wrong).split())}")
        except sdk.parsers.ResponseParserError:
            error = Unreachable(f"What answers for AWS in {self.region} is not AWS.", hint="Check the proxy.")
        if isinstance(error, AccessDenied):
            self.clients.forget()
        raise error


def to_error(code: str, message: str, status: int, action: str, region: str) -> ProviderError:
    """The error that tells failover what an EC2 error code means."""
    # What follows is for `aws sts decode-authorization-message`, and a screenful.
    message = message.partition("Encoded authorization failure")[0].strip()[:500].rstrip(".")
    text = f"{message} ({code})."
    if code in _THROTTLED:
        return Throttled(f"AWS limits the rate of calls in {region}. Try again later.")
    if code.startswith("Insufficient") or code in _ZONE_LACKS:
        return NoCapacity(text, scope="zone")
    if code.endswith("LimitExceeded") or code in _QUOTAS:
        return QuotaExceeded(text, hint=f"Ask for more under Service Quotas in {region}.")
    if code in _EXPIRED:
        return LoginExpired(f"AWS's credentials have expired: {text}", hint=aws.FIX, scope="provider")
    if code in _UNKNOWN_KEYS:
        return AccessDenied(f"AWS refuses the credentials: {text}", hint=aws.FIX, scope="provider")
    if code in ("AuthFailure", "OptInRequired"):  # also the answer of a region that is not enabled
        hint = f"{aws.FIX} Or enable that region."
        return AccessDenied(f"AWS refuses the credentials in {region}: {text}", hint=hint)
    if code in ("UnauthorizedOperation", "AccessDenied"):  # a policy may forbid some regions only
        return AccessDenied(text, hint=f"Have ec2:{action} allowed in {region}.")
    if status >= 500:
        return Unreachable(f"AWS failed in {region}: {text}", hint="Try again later.")
    return InvalidRequest(f"AWS refuses {action}: {text}")
