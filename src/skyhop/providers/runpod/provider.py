"""The `runpod` provider."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from skyhop.placement.offers import Offer, Terms
from skyhop.placement.plan import Access, ClusterPlan, Volume
from skyhop.providers.base import VolumeState
from skyhop.providers.logins import problem_of
from skyhop.providers.prices import catalog
from skyhop.providers.runpod.api import RunPodApi, read_key
from skyhop.providers.runpod.declaration import DECLARATION
from skyhop.providers.runpod.pods import VOLUME, Pods, keeps_home
from skyhop.providers.vm import Item, Mark, StoppableVMProvider
from skyhop.providers.vm.rest import Json
from skyhop.spec.errors import InvalidRequest, VolumeInUseError
from skyhop.spec.types import VolumeSpec
from skyhop.wire.backends import Finding

_VOLUME_GB = range(10, 4097)


class RunPodProvider(StoppableVMProvider[Pods]):
    name = "runpod"
    terms = Terms(machine_images=False, max_nodes=1)
    honours = StoppableVMProvider.honours - {"labels"}
    is_regional = False
    prices_last_s = 3600  # its catalog lists only what is in stock
    volume_types = frozenset(DECLARATION.volume_types)

    def missing_credentials(self, access: Access) -> Finding | None:
        return problem_of(lambda: read_key(access.env))

    async def verify(self, access: Access) -> Sequence[str]:
        await self._pods(access).api.call("GET", "pods", limit=1)
        return ()

    def connect(self, access: Access, region: str | None, account: Any) -> Pods:
        return Pods(RunPodApi(access))

    async def fetch_offers(self, access: Access) -> Sequence[Offer]:
        """Only on-demand pods of the Secure Cloud.

        The API sells no spot pods. The Community Cloud, listed by country, may give no public address.
        """
        offers = await catalog(access, self.name, flags=["runpod-cpu"])
        secure = (offer for offer in offers if offer.price and "-" in (offer.region or ""))
        return [replace(offer, spot=False, spot_price=None) for offer in secure]

    def stop_obstacle(self, plan: ClusterPlan) -> str | None:
        return (
            None if keeps_home(plan) else "A pod on RunPod with no GPU, or with a volume, cannot be stopped."
        )

    async def prepare_volume(self, spec: VolumeSpec, access: Access) -> Volume:
        # SkyPilot writes a data centre as the zone of a country.
        place = spec.zone or spec.region
        if spec.use_existing:
            found = await self.patiently(self._pods(access).volumes, spec.name)
            found = [each for each in found if place in (None, each["dataCenter"])]
            if len(found) != 1:
                raise InvalidRequest(
                    f"RunPod has {'several volumes' if found else 'no volume'} named {spec.name}"
                    f"{f' in {place}' if place else ''}. Give its id as the name."
                )
            spec = replace(spec, region=found[0]["dataCenter"], zone=None, size_gb=found[0]["size"])
            return Volume(spec, found[0]["id"], access)
        if not place or "-" not in place:
            raise InvalidRequest(
                "A volume on RunPod needs a data centre. Add `infra: runpod/EU-RO-1`, or another."
            )
        if spec.size_gb not in _VOLUME_GB:
            raise InvalidRequest("A volume on RunPod has from 10 to 4096 GB. Change its size.")
        self._pods(access)  # which says so if there is no key
        name = f"{spec.name[:100]}-{secrets.token_hex(4)}.{Mark(self.installation)}"
        return Volume(replace(spec, region=place, zone=None), name, access)

    async def ensure_volume(self, volume: Volume) -> None:
        spec = volume.spec
        if not spec.use_existing and not await self._find(volume):
            request = {"name": volume.name_on_backend, "size": spec.size_gb, "dataCenter": spec.region}
            await self.patiently(self._pods(volume.access).api.call, "POST", "network-volumes", request)

    async def observe_volume(self, volume: Volume) -> VolumeState:
        if not (found := await self._find(volume)):
            return VolumeState(False, "RunPod does not show it.")
        return VolumeState(True, "", found[0]["size"], await self._users(volume, found[0]["id"]))

    async def delete_volume(self, volume: Volume) -> bool:
        """Deletes a volume that skyhop made. One that was only registered stays on RunPod."""
        found = [] if volume.spec.use_existing else await self._find(volume)
        for each in found:
            if users := await self._users(volume, each["id"]):
                raise VolumeInUseError(
                    f"Volume {volume.spec.name} is mounted by the pod {users[0]}. End that first."
                )
            item = Item(VOLUME, each["id"], Mark(self.installation))
            await self.patiently(self._pods(volume.access).remove, item)
        return not found

    async def _find(self, volume: Volume) -> list[Json]:
        return await self.patiently(self._pods(volume.access).volumes, volume.name_on_backend)

    async def _users(self, volume: Volume, volume_id: str) -> list[str]:
        pods = await self.patiently(self._pods(volume.access).api.pages, "pods", "pods")
        mounts = ((pod, it) for pod in pods for it in (pod.get("mounts") or {}).get("network") or ())
        return [
            pod["name"] for pod, it in mounts if it["volumeId"] == volume_id and pod["status"] != "TERMINATED"
        ]

    def _pods(self, access: Access) -> Pods:
        return self.region(access, None)
