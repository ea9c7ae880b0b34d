"""The `oci` provider."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from skyhop.placement.offers import Offer, Terms
from skyhop.placement.plan import Access, ClusterPlan
from skyhop.providers.logins import problem_of
from skyhop.providers.oci.api import OciApi
from skyhop.providers.oci.compartment import Compartment, region_setting, zone_of
from skyhop.providers.oci.login import find_profile
from skyhop.providers.prices import catalog
from skyhop.providers.vm import StoppableVMProvider, setting
from skyhop.spec.errors import Unreachable
from skyhop.wire.backends import Finding


def _profile_name(access: Access) -> str:
    return (
        region_setting(access, None, "oci_config_profile") or access.env.get("OCI_CLI_PROFILE") or "DEFAULT"
    )


class OCIProvider(StoppableVMProvider[Compartment]):
    name = "oci"
    terms = Terms(max_disk_gb=32768, disk_tiers=("low", "medium", "high", "ultra"), egress_per_gb=0.0085)
    honours = StoppableVMProvider.honours | {"disk_tier"}

    def missing_credentials(self, access: Access) -> Finding | None:
        return problem_of(lambda: find_profile(access, _profile_name(access)))

    def account(self, access: Access) -> dict[str, Any]:
        """The profile, and the compartment of each region."""
        name = _profile_name(access)
        regions = ["default", *setting(access, "oci", "region_configs", default={})]
        named = {region: region_setting(access, region, "compartment_ocid") for region in regions}
        tenancy = find_profile(access, name).tenancy
        return {"profile": name, "compartments": {region: it or tenancy for region, it in named.items()}}

    def connect(self, access: Access, region: str | None, account: Any) -> Compartment:
        compartment = account["compartments"].get(region, account["compartments"]["default"])
        return Compartment(OciApi(access, account["profile"], region or ""), compartment)

    async def _subscribed(self, access: Access, *, fresh: bool) -> Sequence[str]:
        profile = find_profile(access, _profile_name(access))
        api, path = (
            self.region(access, profile.region).api,
            f"tenancies/{profile.tenancy}/regionSubscriptions",
        )
        found = await (api.items if fresh else api.cached_items)(path)
        return [it["regionName"] for it in found if it["status"] == "READY"]

    async def verify(self, access: Access) -> Sequence[str]:
        return await self._subscribed(access, fresh=True)

    async def offers(self, access: Access, region: str | None) -> Sequence[Offer]:
        offers = await super().offers(access, region)
        try:
            subscribed = await self._subscribed(access, fresh=False)
        except Unreachable:  # the prices are still worth showing
            return offers
        return [it for it in offers if it.region in subscribed]

    async def zones(self, access: Access, offer: Offer) -> Sequence[str]:
        # A region that the tenancy has not subscribed to would answer as to a wrong key.
        if offer.region not in await self.patiently(self._subscribed, access, fresh=False):
            return []
        domains = await self.patiently(self.region(access, offer.region).domains, offer.instance_type or "")
        return [zone_of(it) for it in domains]

    async def fetch_offers(self, access: Access) -> Sequence[Offer]:
        return await catalog(access, self.name, flags=("oci-spot",))

    def stop_obstacle(self, plan: ClusterPlan) -> str | None:
        return "A preemptible machine on OCI cannot be stopped." if plan.choice.resources.use_spot else None
