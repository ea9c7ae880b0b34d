"""The `aws` provider."""

from __future__ import annotations

import hashlib
import re
import secrets
import time
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from msgspec.structs import replace

from skyhop.credentials import aws
from skyhop.placement.offers import Offer, Terms
from skyhop.placement.plan import Access, ClusterPlan, Volume
from skyhop.providers.aws.declaration import DECLARATION
from skyhop.providers.aws.ec2 import AwsClients, Ec2, tags_of, where
from skyhop.providers.aws.lookup import MARK_TAG, check_tags
from skyhop.providers.aws.region import TIERS, Ec2Region, disk_shape, tagged
from skyhop.providers.base import Host, KeyOwner, VolumeState
from skyhop.providers.logins import problem_of
from skyhop.providers.vm import Item, Mark, StoppableVMProvider, setting
from skyhop.providers.vm.render import VmResolvedConfig
from skyhop.providers.vm.rest import Json
from skyhop.spec.errors import InvalidRequest, VolumeInUseError
from skyhop.spec.types import VolumeSpec
from skyhop.wire.backends import Finding


class AWSProvider(StoppableVMProvider[Ec2Region]):
    name = "aws"
    terms = Terms(max_disk_gb=65536, disk_tiers=tuple(TIERS), egress_per_gb=0.09, region_egress_per_gb=0.02)
    honours = StoppableVMProvider.honours | {"disk_tier"}
    volume_types = frozenset(DECLARATION.volume_types)

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._logins: WeakValueDictionary[frozenset[tuple[str, str]], AwsClients] = WeakValueDictionary()

    def missing_credentials(self, access: Access) -> Finding | None:
        return problem_of(partial(aws.require_login, access.env))

    async def verify(self, access: Access) -> Sequence[str]:
        ec2 = self.region(access, aws.default_region(access.env)).ec2
        ec2.forget_login()  # the files may have changed
        return sorted(each["RegionName"] for each in (await ec2.call("DescribeRegions"))["Regions"])

    async def identify(self, access: Access) -> KeyOwner:
        found = await self.patiently(self.region(access, aws.default_region(access.env)).ec2.identity)
        # A role's sessions are one principal. A user's session is not the user, whose own keys last.
        principal = re.sub(r"(:assumed-role/.+)/.*", r"\1", found["Arn"])
        is_session = bool(access.env.get("AWS_SESSION_TOKEN"))
        return KeyOwner(found["Account"], f"{principal} (session)" if is_session else principal)

    def account_of(self, plan: ClusterPlan) -> str:
        return str(VmResolvedConfig.of(plan).layout.pinned["account"])

    def connect(self, access: Access, region: str | None, account: Any) -> Ec2Region:
        assert region
        credentials = self._logins.setdefault(frozenset(access.env.items()), AwsClients(access.env))
        return Ec2Region(Ec2(credentials, region))

    async def zones(self, access: Access, offer: Offer) -> Sequence[str]:
        return await self.patiently(self.region(access, offer.region).zones, offer.instance_type or "")

    def bucket_identities(self, plan: ClusterPlan) -> Collection[str]:
        return ["s3"] if VmResolvedConfig.of(plan).layout.pinned.get("profile") else []

    async def prepare_volume(self, spec: VolumeSpec, access: Access) -> Volume:
        check_tags(spec.labels)
        place = (
            spec.region or (spec.zone and spec.zone.rstrip("abcdefghij")) or aws.default_region(access.env)
        )
        region = self.region(access, place)
        if spec.use_existing:
            found = await self.patiently(region.volumes, spec.name)
            if len(found) != 1 or spec.zone not in (None, found[0]["AvailabilityZone"]):
                raise InvalidRequest(
                    f"{spec.zone or place} has {'several volumes' if found[1:] else 'no volume'} named "
                    f"{spec.name}. Give its id as the name, and its region in infra."
                )
            spec = replace(spec, region=place, zone=found[0]["AvailabilityZone"], size_gb=found[0]["Size"])
            return Volume(spec, found[0]["VolumeId"], access)
        filters = where(state="available", zone_type="availability-zone")
        listed = await self.patiently(region.ec2.call, "DescribeAvailabilityZones", Filters=filters)
        zones = sorted(each["ZoneName"] for each in listed["AvailabilityZones"])
        if spec.zone not in (None, *zones):
            raise InvalidRequest(f"{place} has no zone {spec.zone}. Its zones are {', '.join(zones)}.")
        name = f"{spec.name[:200]}-{secrets.token_hex(4)}"
        return Volume(replace(spec, region=place, zone=spec.zone or zones[0]), name, access)

    async def ensure_volume(self, volume: Volume) -> None:
        spec, name = volume.spec, volume.name_on_backend
        if spec.use_existing or await self._find(volume):
            return
        labels = {**setting(volume.access, "aws", "labels", default={}), **spec.labels, "Name": name}
        request: Json = disk_shape(spec.config.get("disk_tier"), spec.size_gb or 1) | {
            "AvailabilityZone": spec.zone,
            "Size": spec.size_gb,
            "TagSpecifications": tagged(labels, name, Mark(self.installation), "volume"),
            # The same for retries, and another for one that is applied again after it was lost.
            "ClientToken": hashlib.sha256(f"{name}/{time.time() // 3600}".encode()).hexdigest(),
        }
        request |= {"Encrypted": True} if setting(volume.access, "aws", "disk_encrypted") else {}
        await self.patiently(self.region(volume.access, spec.region).ec2.call, "CreateVolume", **request)

    async def observe_volume(self, volume: Volume) -> VolumeState:
        if not (found := await self._find(volume)):
            return VolumeState(False, f"AWS does not show it in {volume.spec.region}.")
        state, users = found[0]["State"], [each["InstanceId"] for each in found[0].get("Attachments", ())]
        is_ready = state in ("available", "in-use")
        return VolumeState(is_ready, "" if is_ready else f"It is {state}.", found[0]["Size"], users)

    async def delete_volume(self, volume: Volume) -> bool:
        """Deletes a volume that skyhop made. One that was only registered stays on AWS."""
        mark, region = Mark(self.installation), self.region(volume.access, volume.spec.region)
        found = [] if volume.spec.use_existing else await self._find(volume)
        ours = [each for each in found if tags_of(each).get(MARK_TAG) == str(mark)]
        for each in ours:
            if users := [link["InstanceId"] for link in each.get("Attachments", ())]:
                raise VolumeInUseError(
                    f"Volume {volume.spec.name} is attached to {users[0]}. Detach it first."
                )
            await self.patiently(region.remove, Item("disk", each["VolumeId"], mark))
        return not ours

    async def _find(self, volume: Volume) -> list[Json]:
        region = self.region(volume.access, volume.spec.region)
        return await self.patiently(region.volumes, volume.name_on_backend)
