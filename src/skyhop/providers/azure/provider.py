"""The `azure` provider."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from msgspec.structs import replace

from skyhop.credentials.azure import find_account
from skyhop.placement.offers import Offer, Terms
from skyhop.placement.plan import Access, ClusterPlan
from skyhop.providers.azure.api import ResourceManagerApi
from skyhop.providers.azure.requests import has_premium_disks
from skyhop.providers.azure.subscription import NO_IDENTITY, Subscription, identity_name
from skyhop.providers.logins import NoLogin, problem_of
from skyhop.providers.vm import StoppableVMProvider
from skyhop.wire.backends import Finding


class AzureProvider(StoppableVMProvider[Subscription]):
    name = "azure"
    terms = Terms(
        max_disk_gb=4095, disk_tiers=("low", "medium", "high"), egress_per_gb=0.087, region_egress_per_gb=0.02
    )
    honours = StoppableVMProvider.honours | {"disk_tier"}
    is_regional = False
    settle_s = 120.0  # a subscription-wide listing is slow to learn of a new region

    def missing_credentials(self, access: Access) -> Finding | None:
        return problem_of(lambda: find_account(access.env))

    def account(self, access: Access) -> dict[str, str]:
        return find_account(access.env)

    def connect(self, access: Access, region: str | None, account: Any) -> Subscription:
        return Subscription(ResourceManagerApi(access, account))

    async def verify(self, access: Access) -> Sequence[str]:
        api = self.region(access, None).api
        for namespace in ("Microsoft.Network", "Microsoft.Compute"):
            service = (await api.call("GET", f"{api.root}/providers/{namespace}")).body
            if service["registrationState"] != "Registered":
                fix = f"Run `az provider register --namespace {namespace}`."
                raise NoLogin(f"The subscription has not registered {namespace}.", fix)
        kind = next(it for it in service["resourceTypes"] if it["resourceType"] == "virtualMachines")
        return [title.replace(" ", "").lower() for title in kind["locations"]]

    async def fetch_offers(self, access: Access) -> Sequence[Offer]:
        return [
            it if has_premium_disks(it.instance_type or "") else replace(it, disk_tiers=("low", "medium"))
            for it in await super().fetch_offers(access)
        ]

    def bucket_identities(self, plan: ClusterPlan) -> Collection[str]:
        return ["azure"] if identity_name(plan).upper() not in NO_IDENTITY else []

    def stop_obstacle(self, plan: ClusterPlan) -> str | None:
        return "A spot machine on Azure cannot be stopped." if plan.choice.resources.use_spot else None
