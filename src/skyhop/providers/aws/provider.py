"""The `aws` provider: instances, their security groups and volumes, region by region."""

from __future__ import annotations

import hashlib
import re
import secrets
import time
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from msgspec.structs import replace

from skyhop.credentials import aws
from skyhop.placement.offers import Offer, Terms
from skyhop.placement.plan import Access, ClusterPlan, Volume
from skyhop.providers import vm
from skyhop.providers.aws import lookup
from skyhop.providers.aws.declaration import DECLARATION
from skyhop.providers.aws.ec2 import AwsClients, Ec2, tags_of, where
from skyhop.providers.aws.lookup import MARK_TAG, AwsResolvedConfig, check_tags
from skyhop.providers.base import Host, KeyOwner, VolumeState
from skyhop.providers.logins import problem_of
from skyhop.providers.vm import Disk, Instance, Item, Layout, Mark, Order, Throttled, setting
from skyhop.providers.vm.render import VmResolvedConfig
from skyhop.providers.vm.rest import Json
from skyhop.providers.vm.settings import open_tcp_ports, uses_internal_ips
from skyhop.spec.errors import AccessDenied, InvalidRequest, NoCapacity, VolumeInUseError
from skyhop.spec.types import VolumeSpec
from skyhop.wire.backends import Finding

# Volume type, IOPS and MiB/s.
TIERS = {
    "low": ("gp3", 3000, 125),
    "medium": ("gp3", 3500, 250),
    "high": ("gp3", 7000, 500),
    "ultra": ("io2", 20000, None),
}
_STATES: Mapping[str, Any] = {it: it for it in ("pending", "running", "stopping", "stopped")} | {
    "shutting-down": "terminating"
}
_NO_INSTANCE = "InvalidInstanceID.NotFound"
_NO_GROUP = "InvalidGroup.NotFound"
_NO_RULE, _RULE_EXISTS = "InvalidPermission.NotFound", "InvalidPermission.Duplicate"
_GROUP_GONE_OR_HELD = (_NO_GROUP, "DependencyViolation")
_VOLUME_GONE_OR_HELD = ("InvalidVolume.NotFound", "VolumeInUse", "IncorrectState")
_NOT_YET = ("IncorrectInstanceState", "IncorrectState", "IncorrectSpotRequestState")
_GROUP, _DISK, _SPOT_REQUEST = "firewall rule", "disk", "spot request"
_TRANSITION_TIME = re.compile(r"\((\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) (?:GMT|UTC)\)")
_DEVICE_LETTERS = "fghijklmnop"


def disk_shape(tier: str | None, size_gb: int) -> Json:
    kind, iops, throughput = TIERS["ultra" if tier == "best" else tier or "low"]
    iops = min(iops, max(500 * size_gb, 3000 if kind == "gp3" else 100))
    return {"VolumeType": kind, "Iops": iops} | ({"Throughput": throughput} if throughput else {})


def tagged(labels: Mapping[str, str], name: str, mark: Mark, *kinds: str) -> list[Json]:
    tags = [{"Key": key, "Value": it} for key, it in {"Name": name, **labels, MARK_TAG: str(mark)}.items()]
    return [{"ResourceType": kind, "Tags": tags} for kind in kinds]


class Ec2Region(vm.Region):
    def __init__(self, ec2: Ec2) -> None:
        self.ec2 = ec2
        self._zones: dict[str, list[str]] = {}  # by instance type

    async def zones(self, instance_type: str) -> list[str]:
        if instance_type not in self._zones:
            filters = where(instance_type=instance_type)
            found = await self.ec2.describe(
                "InstanceTypeOfferings", filters, LocationType="availability-zone"
            )
            # A Local Zone, such as us-west-2-lax-1a, has other prices.
            names = {each["Location"] for each in found}
            self._zones[instance_type] = sorted(name for name in names if name[:-1] == self.ec2.region)
        return self._zones[instance_type]

    async def prepare(self, plan: ClusterPlan) -> Layout:
        if len({mount.spec.name for mount in plan.volumes}) > len(_DEVICE_LETTERS):
            raise InvalidRequest(
                f"A task on AWS mounts at most {len(_DEVICE_LETTERS)} volumes.", scope="provider"
            )
        return await lookup.layout(self.ec2, plan)

    async def confirm(self, layout: Layout) -> None:
        if (now := await self.ec2.account()) != layout.pinned["account"]:
            self.ec2.clients.forget()
            raise AccessDenied(
                f"The cluster is in the AWS account {layout.pinned['account']}, but the credentials are now "
                f"those of {now}. Switch them back.",
                scope="provider",
            )

    def render(self, order: Order, group: str = "<the cluster's security group>") -> Json:
        plan, pinned, asked = order.plan, AwsResolvedConfig.of(order.layout), order.plan.choice.resources
        disk = {"VolumeSize": pinned.disk_gb, "DeleteOnTermination": True}
        disk |= disk_shape(asked.disk_tier, pinned.disk_gb)
        disk |= {"Encrypted": True} if setting(plan.access, "aws", "disk_encrypted") else {}
        card = {
            "DeviceIndex": 0,
            "SubnetId": pinned.subnet,
            "Groups": [pinned.group or group],
            "AssociatePublicIpAddress": not uses_internal_ips(plan),
            "DeleteOnTermination": True,
        }
        tags = partial(tagged, order.labels, order.name, order.mark)
        request: Json = {
            "ImageId": pinned.image,
            "InstanceType": plan.choice.offer.instance_type,
            "MinCount": 1,
            "MaxCount": 1,
            "ClientToken": order.token,
            "UserData": order.user_data,
            "NetworkInterfaces": [card],
            "BlockDeviceMappings": [{"DeviceName": pinned.root_device, "Ebs": disk}],
            "MetadataOptions": {"HttpTokens": "required"},
            "TagSpecifications": tags("instance", "volume"),
        }
        if profile := pinned.profile:
            request["IamInstanceProfile"] = {"Arn" if profile.startswith("arn:") else "Name": profile}
        if asked.use_spot:
            # Powering off would destroy the instance of a one-time request, and with it its jobs' results.
            options = {"SpotInstanceType": "persistent", "InstanceInterruptionBehavior": "stop"}
            request["TagSpecifications"] += tags("spot-instances-request")
            return request | {"InstanceMarketOptions": {"MarketType": "spot", "SpotOptions": options}}
        return request | {"InstanceInitiatedShutdownBehavior": "stop"}

    async def create(self, order: Order) -> str:
        group = AwsResolvedConfig.of(order.layout).group or (await self._listed_group(order))["GroupId"]
        made = await self.ec2.call("RunInstances", retry_on=[_NO_GROUP], **self.render(order, group))
        return str(made["Instances"][0]["InstanceId"])

    async def instances(self, installation: str) -> Sequence[Instance]:
        filters = _installation_filter(installation) + where(instance_state_name=_STATES)
        reservations = await self.ec2.describe("Instances", filters)
        found = (_instance(each) for reservation in reservations for each in reservation["Instances"])
        return [instance for instance in found if instance]

    async def terminate(self, instance_id: str) -> None:
        found = await self.ec2.call("DescribeInstances", InstanceIds=[instance_id], tolerate=[_NO_INSTANCE])
        for reservation in found.get("Reservations", ()):
            if spot_request := reservation["Instances"][0].get("SpotInstanceRequestId"):
                await self._cancel(spot_request)  # first, or it would launch another
        await self.ec2.call("TerminateInstances", InstanceIds=[instance_id], tolerate=[_NO_INSTANCE])

    async def stop(self, instance_id: str) -> None:
        await self.ec2.call(
            "StopInstances", InstanceIds=[instance_id], tolerate=[_NO_INSTANCE], retry_on=_NOT_YET
        )

    async def start(self, instance_id: str) -> None:
        await self.ec2.call("StartInstances", InstanceIds=[instance_id], retry_on=_NOT_YET)

    def render_shared(self, order: Order) -> Sequence[Json]:
        if AwsResolvedConfig.of(order.layout).group:
            return ()
        rules = [*map(_permission, sorted({*open_tcp_ports(order.plan)})), _peer_rule("<this group>")]
        return [_group_request(order), {"GroupId": "<this group>", "IpPermissions": rules}]

    async def share(self, order: Order) -> None:
        if AwsResolvedConfig.of(order.layout).group:
            return
        if not await self._groups(order):
            await self.ec2.call(
                "CreateSecurityGroup", tolerate=["InvalidGroup.Duplicate"], **_group_request(order)
            )
        group = await self._listed_group(order)
        have = {
            (rule["FromPort"], rule["ToPort"], source["CidrIp"])
            for rule in group["IpPermissions"]
            for source in rule.get("IpRanges", ())
            if rule["IpProtocol"] == "tcp" and source.get("Description") == MARK_TAG
        }
        wanted = {*open_tcp_ports(order.plan)}
        missing = [*map(_permission, sorted(wanted - have))]
        if not any(rule.get("UserIdGroupPairs") for rule in group["IpPermissions"]):
            missing.append(_peer_rule(group["GroupId"]))
        # One by one, because a single rule that exists fails the whole request.
        change = partial(self.ec2.call, GroupId=group["GroupId"], retry_on=[_NO_GROUP])
        for rule in missing:
            await change("AuthorizeSecurityGroupIngress", IpPermissions=[rule], tolerate=[_RULE_EXISTS])
        for rule in map(_permission, sorted(have - wanted)):
            await change("RevokeSecurityGroupIngress", IpPermissions=[rule], tolerate=[_NO_RULE])

    async def attach(self, order: Order, instance: Instance) -> Sequence[Disk]:
        volumes = {mount.spec.name: mount.volume for mount in order.plan.volumes if mount.volume}
        disks = {}
        for letter, (name, volume) in zip(_DEVICE_LETTERS, volumes.items(), strict=False):
            if not (found := await self.volumes(volume.name_on_backend)):
                raise InvalidRequest(
                    f"The volume {name} no longer exists in {self.ec2.region}. Apply it again."
                )
            volume_id = found[0]["VolumeId"]
            if instance.id not in _attached_to(found[0]):
                # Its last machine may still be letting go of it.
                where_to = {"InstanceId": instance.id, "Device": f"/dev/sd{letter}"}
                await self.ec2.call(
                    "AttachVolume", VolumeId=volume_id, retry_on=["VolumeInUse", "IncorrectState"], **where_to
                )
            by_id = f"/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_{volume_id.replace('-', '')}"
            disks[name] = Disk([by_id, f"/dev/xvd{letter}"])
        return [disks[mount.spec.name] for mount in order.plan.volumes]

    async def volumes(self, name: str) -> list[Json]:
        """The volumes with this id or name, oldest first."""
        filters = where(volume_id=name) if re.fullmatch(r"vol-[0-9a-f]+", name) else where(tag__Name=name)
        found = await self.ec2.describe("Volumes", filters)
        return sorted((it for it in found if it["State"] != "deleted"), key=lambda it: it["CreateTime"])

    async def items(self, installation: str) -> Sequence[Item]:
        ours, standing = _installation_filter(installation), where(state=["open", "active", "disabled"])
        requests = await self.ec2.describe("SpotInstanceRequests", ours + standing)
        groups = await self.ec2.describe("SecurityGroups", ours)
        disks = await self.ec2.describe("Volumes", ours)
        items = [
            Item(_SPOT_REQUEST, it["SpotInstanceRequestId"], mark, details={"instance": it.get("InstanceId")})
            for it in requests
            if (mark := _mark(it))
        ]
        items += [Item(_GROUP, group["GroupId"], mark) for group in groups if (mark := _mark(group))]
        return [*items, *filter(None, map(_disk, disks))]

    async def remove(self, item: Item) -> None:
        if item.kind == _SPOT_REQUEST:
            await self._cancel(item.id)
            if item.details["instance"]:  # it has replaced one that someone else terminated
                await self.terminate(item.details["instance"])
        elif item.kind == _GROUP:
            await self.ec2.call("DeleteSecurityGroup", GroupId=item.id, tolerate=_GROUP_GONE_OR_HELD)
        else:
            await self.ec2.call("DeleteVolume", VolumeId=item.id, tolerate=_VOLUME_GONE_OR_HELD)

    async def _cancel(self, spot_request: str) -> None:
        unknown = ["InvalidSpotInstanceRequestID.NotFound"]
        await self.ec2.call(
            "CancelSpotInstanceRequests", SpotInstanceRequestIds=[spot_request], tolerate=unknown
        )

    async def _groups(self, order: Order) -> list[Json]:
        request = _group_request(order)
        filters = where(vpc_id=request["VpcId"], group_name=request["GroupName"])
        return await self.ec2.describe("SecurityGroups", filters)

    async def _listed_group(self, order: Order) -> Json:
        if groups := await self._groups(order):
            return groups[0]
        raise Throttled(f"AWS does not show the cluster's new security group in {self.ec2.region}.")


def _installation_filter(installation: str) -> list[Json]:
    return where(tag__skyhop=f"skyhop-{installation}-*")


def _mark(resource: Json) -> Mark | None:
    return Mark.parse(tags_of(resource).get(MARK_TAG))


def _attached_to(volume: Json) -> list[str]:
    return [each["InstanceId"] for each in volume.get("Attachments", ())]


def _disk(found: Json) -> Item | None:
    mark = _mark(found)
    if mark is None or found["State"] in ("deleting", "deleted"):
        return None
    if not mark.cluster_id:
        return Item(_DISK, found["VolumeId"], mark, tags_of(found).get("Name"))
    # One that is attached goes with its machine.
    return None if found.get("Attachments") else Item(_DISK, found["VolumeId"], mark)


def _instance(found: Json) -> Instance | None:
    mark, state = _mark(found), _STATES.get(found["State"]["Name"])
    if mark is None or state is None:
        return None
    why = found.get("StateReason", {}) if state not in ("pending", "running") else {}
    code, is_the_clouds = why.get("Code", ""), not why.get("Code", "").endswith("InitiatedShutdown")
    when = _TRANSITION_TIME.search(found.get("StateTransitionReason", ""))
    had_no_room = "InsufficientInstanceCapacity" in code or "VolumeLimitExceeded" in code
    never_ran = had_no_room and state == "terminating"
    is_preempted = code.startswith("Server.SpotInstance")
    return Instance(
        found["InstanceId"],
        mark,
        "terminating" if is_preempted else state,  # only AWS could start it again, and at any time
        found.get("PublicIpAddress", ""),
        found.get("PrivateIpAddress", ""),
        preempted=is_preempted,
        reason=why.get("Message", "") if is_the_clouds else "",
        failure=NoCapacity(f"{why.get('Message', code)}.", scope="zone") if never_ran else None,
        ended_at=datetime.fromisoformat(when[1]).replace(tzinfo=UTC).timestamp() if when and why else None,
    )


def _group_request(order: Order) -> Json:
    plan = order.plan
    return {
        "GroupName": f"skyhop-{plan.backend_name}",
        "Description": "The machines of one skyhop cluster",
        "VpcId": AwsResolvedConfig.of(order.layout).vpc,
        "TagSpecifications": tagged(order.labels, plan.backend_name, Mark.of(plan), "security-group"),
    }


def _permission(rule: tuple[int, int, str]) -> Json:
    first, last, source = rule
    sources = [{"CidrIp": source, "Description": MARK_TAG}]
    return {"IpProtocol": "tcp", "FromPort": first, "ToPort": last, "IpRanges": sources}


def _peer_rule(group: str) -> Json:
    return {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}


class AWSProvider(vm.StoppableVMProvider[Ec2Region]):
    name = "aws"
    terms = Terms(max_disk_gb=65536, disk_tiers=tuple(TIERS), egress_per_gb=0.09, region_egress_per_gb=0.02)
    honours = vm.StoppableVMProvider.honours | {"disk_tier"}
    volume_types = frozenset(DECLARATION.volume_types)

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._logins: WeakValueDictionary[frozenset[tuple[str, str]], AwsClients] = WeakValueDictionary()

    def missing_credentials(self, access: Access) -> Finding | None:
        return problem_of(partial(aws.require_login, access.env))

    async def verify(self, access: Access) -> Sequence[str]:
        ec2 = self.region(access, aws.default_region(access.env)).ec2
        ec2.clients.forget()  # the files may have changed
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
        place = spec.region or (spec.zone or "").rstrip("abcdefghij") or aws.default_region(access.env)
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
        state, users = found[0]["State"], _attached_to(found[0])
        is_ready = state in ("available", "in-use")
        return VolumeState(is_ready, "" if is_ready else f"It is {state}.", found[0]["Size"], users)

    async def delete_volume(self, volume: Volume) -> bool:
        """Deletes a volume that skyhop made. One that was only registered stays on AWS."""
        mark, region = Mark(self.installation), self.region(volume.access, volume.spec.region)
        found = [] if volume.spec.use_existing else await self._find(volume)
        ours = [each for each in found if tags_of(each).get(MARK_TAG) == str(mark)]
        for each in ours:
            if users := _attached_to(each):
                raise VolumeInUseError(
                    f"Volume {volume.spec.name} is attached to {users[0]}. Detach it first."
                )
            await self.patiently(region.remove, Item("disk", each["VolumeId"], mark))
        return not ours

    async def _find(self, volume: Volume) -> list[Json]:
        region = self.region(volume.access, volume.spec.region)
        return await self.patiently(region.volumes, volume.name_on_backend)
