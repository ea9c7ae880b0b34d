"""The `gcp` provider."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from skyhop.credentials.gcp import find_project
from skyhop.placement.offers import Offer, Terms
from skyhop.placement.plan import Access, ClusterPlan, Volume
from skyhop.providers.base import VolumeState
from skyhop.providers.gcp import volumes
from skyhop.providers.gcp.api import ComputeApi
from skyhop.providers.gcp.project import Project
from skyhop.providers.logins import problem_of
from skyhop.providers.prices import catalog
from skyhop.providers.vm import StoppableVMProvider, setting
from skyhop.spec.types import VolumeSpec
from skyhop.wire.backends import Finding


class GCPProvider(StoppableVMProvider[Project]):
    name = "gcp"
    terms = Terms(
        max_disk_gb=65536, disk_tiers=("low", "medium", "high"), egress_per_gb=0.12, region_egress_per_gb=0.02
    )
    honours = StoppableVMProvider.honours | {"disk_tier"}
    is_regional = False
    volume_types = frozenset({volumes.TYPE})

    def missing_credentials(self, access: Access) -> Finding | None:
        return problem_of(lambda: self.account(access))

    def account(self, access: Access) -> str:
        return find_project(access.env, setting(access, "gcp", "project_id"))

    def connect(self, access: Access, region: str | None, account: Any) -> Project:
        return Project(ComputeApi(access, account))

    async def verify(self, access: Access) -> Sequence[str]:
        return [region["name"] for region in await self._api(access).items("regions")]

    async def fetch_offers(self, access: Access) -> Sequence[Offer]:
        return await catalog(access, self.name, flags=("gcp-a4", "gcp-g4"), by_zone=True)

    def bucket_identities(self, plan: ClusterPlan) -> Collection[str]:
        return ["gcs"] if setting(plan.access, "gcp", "remote_identity") == "SERVICE_ACCOUNT" else []

    def _api(self, access: Access, project: str | None = None) -> ComputeApi:
        return self.region(access, None, account=project).api

    async def prepare_volume(self, spec: VolumeSpec, access: Access) -> Volume:
        return await self.patiently(volumes.prepare, self._api(access), spec, access, self.installation)

    async def ensure_volume(self, volume: Volume) -> None:
        api = self._api(volume.access, volume.pinned["project"])
        await self.patiently(volumes.ensure, api, volume, self.installation)

    async def observe_volume(self, volume: Volume) -> VolumeState:
        api = self._api(volume.access, volume.pinned["project"])
        return await self.patiently(volumes.observe, api, volume)

    async def delete_volume(self, volume: Volume) -> bool:
        api = self._api(volume.access, volume.pinned["project"])
        return await self.patiently(volumes.delete, api, volume)
