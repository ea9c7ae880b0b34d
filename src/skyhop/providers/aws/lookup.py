"""Looks up the image, the network and the settings that a plan's machines get."""

from __future__ import annotations

import asyncio
import shlex
from typing import Any

import msgspec
from msgspec import Struct

from skyhop.placement.plan import ClusterPlan
from skyhop.providers.aws.ec2 import Ec2, tags_of, where
from skyhop.providers.vm import Layout, machine_image, setting, uses_internal_ips
from skyhop.providers.vm.rest import Json
from skyhop.providers.vm.settings import labels_of, name_for_cluster
from skyhop.spec.accelerators import maker
from skyhop.spec.errors import InvalidRequest
from skyhop.spec.resources import DEFAULT_DISK_GB

MARK_TAG = "skyhop"
_CANONICAL = "099720109477"
_SKYPILOT_PROFILE = "skypilot-v1"
_CLOSED_DRIVER = ("V100", "V100-32GB", "M60", "K80")  # NVIDIA's open one needs Turing or later


class AwsResolvedConfig(Struct, frozen=True):
    account: str
    image: str
    root_device: str
    disk_gb: int
    vpc: str
    subnet: str
    group: str | None = None  # the user's own security group, in place of one for the cluster
    profile: str | None = None

    @classmethod
    def of(cls, layout: Layout) -> AwsResolvedConfig:
        return msgspec.convert(layout.pinned, cls)


def check_tags(labels: dict[str, str]) -> None:
    for key, value in labels.items():
        if not 0 < len(key) <= 128 or len(value) > 256 or key.lower().startswith("aws:") or key == MARK_TAG:
            raise InvalidRequest(
                f"The label {key[:140]!r} cannot be a tag on AWS. A key has at most 128 characters, is not "
                f"{MARK_TAG} and does not start with aws:, and a value has at most 256.",
                scope="provider",
            )


async def layout(ec2: Ec2, plan: ClusterPlan) -> Layout:
    check_tags(labels_of(plan))
    warnings: list[str] = []
    account = await ec2.account()
    image, (vpc, subnet) = await asyncio.gather(_image(ec2, plan, warnings), _network(ec2, plan))
    group = await _named_group(ec2, plan, vpc, warnings)
    root, disk_gb, profile = image["RootDeviceName"], _disk_gb(plan, image), _profile(plan, warnings)
    pinned = AwsResolvedConfig(account, image["ImageId"], root, disk_gb, vpc, subnet, group, profile)
    if plan.access.env.get("AWS_SESSION_TOKEN"):
        warnings.append(
            "Once AWS_SESSION_TOKEN expires, this cluster cannot be managed until you run a command with new "
            "keys. For unattended work, use a profile."
        )
    commands = setting(plan.access, "aws", "post_provision_runcmd", default=())
    return Layout(
        user=setting(plan.access, "aws", "ssh_user", default="ubuntu"),
        pinned=msgspec.to_builtins(pinned),
        first_boot=tuple(it if isinstance(it, str) else shlex.join(it) for it in commands),
        warnings=tuple(warnings),
    )


def _default_image(plan: ClusterPlan, warnings: list[str]) -> tuple[str, str]:
    """The default image's owner, and a pattern for its name."""
    name, is_arm = plan.choice.accelerator, plan.choice.offer.is_arm
    made_by = name and (maker(name) or "NVIDIA")
    if name in _CLOSED_DRIVER:
        return "amazon", "Deep Learning Base Proprietary Nvidia Driver GPU AMI (Ubuntu 20.04) ????????"
    if made_by == "NVIDIA":
        arch = "ARM64 " if is_arm else ""
        return "amazon", f"Deep Learning {arch}Base OSS Nvidia Driver GPU AMI (Ubuntu 22.04) ????????"
    if made_by == "AWS":
        return "amazon", "Deep Learning AMI Neuron (Ubuntu 22.04) ????????"
    if name:
        warnings.append(f"The default image has no driver for {name}. Name one that has, with image_id.")
    return _CANONICAL, f"ubuntu/images/hvm-ssd/ubuntu-jammy-22.04-{'arm64' if is_arm else 'amd64'}-server-*"


async def _image(ec2: Ec2, plan: ClusterPlan, warnings: list[str]) -> Json:
    if named := machine_image(plan):
        unknown = ("InvalidAMIID.NotFound", "InvalidAMIID.Unavailable", "InvalidAMIID.Malformed")
        images = (await ec2.call("DescribeImages", ImageIds=[named], tolerate=unknown)).get("Images")
        advice = "An image belongs to one region. A container's starts with docker:."
    else:
        owner, named = _default_image(plan, warnings)
        filters = where(name=named, state="available")
        images = await ec2.describe("Images", filters, Owners=[owner], IncludeDeprecated=True)
        advice = "Name one with image_id."
    if not images:
        raise InvalidRequest(f"{ec2.region} has no image {named}. {advice}")
    newest: Json = max(images, key=lambda image: image.get("CreationDate", ""))
    return newest


def _disk_gb(plan: ClusterPlan, image: Json) -> int:
    disks = {each["DeviceName"]: each.get("Ebs", {}) for each in image.get("BlockDeviceMappings", ())}
    least: int = disks.get(image["RootDeviceName"], {}).get("VolumeSize", 1)
    asked = plan.choice.resources.disk_size
    if asked and asked < least:
        raise InvalidRequest(f"The image {image['ImageId']} needs a disk of {least} GB. Raise disk_size.")
    return asked or max(least, DEFAULT_DISK_GB)


def _names(plan: ClusterPlan, *keys: str) -> list[str]:
    given: Any = next(filter(None, (setting(plan.access, "aws", key) for key in keys)), [])
    return [given] if isinstance(given, str) else given


async def _network(ec2: Ec2, plan: ClusterPlan) -> tuple[str, str]:
    """The ids of the VPC and the subnet."""
    zone, subnet_names = plan.choice.offer.zone, _names(plan, "subnet_names")
    vpc_names = _names(plan, "vpc_names", "vpc_name")
    filters = where(state="available") + (where(availability_zone=zone) if zone else [])
    vpcs = await _vpcs(ec2, vpc_names) if vpc_names or not subnet_names else []
    filters += (where(vpc_id=vpcs) if vpcs else []) + (where(tag__Name=subnet_names) if subnet_names else [])
    subnets = await ec2.describe("Subnets", filters)
    if not subnet_names and subnets:
        tables = await ec2.describe("RouteTables", where(vpc_id=vpcs))
        public = [subnet for subnet in subnets if _is_public(subnet, tables)]
        private = [subnet for subnet in subnets if subnet not in public]
        subnets = private if private and uses_internal_ips(plan) else public
    if not subnets:
        wanted = f"named {' or '.join(subnet_names)}" if subnet_names else "with a route to the internet"
        raise InvalidRequest(
            f"{zone or ec2.region} has no subnet {wanted}. Make one, or see aws.subnet_names and "
            "aws.use_internal_ips.",
            scope="zone",
        )
    best = min(
        subnets,
        key=lambda it: (vpcs.index(it["VpcId"]) if vpcs else 0, -it.get("AvailableIpAddressCount", 0)),
    )
    return best["VpcId"], best["SubnetId"]


async def _vpcs(ec2: Ec2, names: list[str]) -> list[str]:
    """The ids of the VPCs with these names, in that order, or else of the default one."""
    vpcs = await ec2.describe("Vpcs", where(tag__Name=names) if names else where(is_default="true"))
    if not vpcs:
        what = f"VPC named {' or '.join(names)}" if names else "default VPC"
        raise InvalidRequest(f"{ec2.region} has no {what}. Make it, or name another in aws.vpc_name.")
    order = {name: index for index, name in enumerate(names)}
    return [vpc["VpcId"] for vpc in sorted(vpcs, key=lambda vpc: order.get(tags_of(vpc).get("Name", ""), 0))]


def _is_public(subnet: Json, tables: list[Json]) -> bool:
    """Whether its route table, or else its VPC's main one, leads to an internet gateway."""
    tables = [table for table in tables if table["VpcId"] == subnet["VpcId"]]
    links = [(link, table["Routes"]) for table in tables for link in table["Associations"]]
    own = [routes for link, routes in links if link.get("SubnetId") == subnet["SubnetId"]]
    main = [routes for link, routes in links if link.get("Main")]
    return any(route.get("GatewayId", "").startswith("igw-") for routes in own or main for route in routes)


async def _named_group(ec2: Ec2, plan: ClusterPlan, vpc: str, warnings: list[str]) -> str | None:
    if not (name := name_for_cluster(plan, "security_group_name")):
        return None
    groups = await ec2.describe("SecurityGroups", where(vpc_id=vpc, group_name=name))
    if not groups:
        raise InvalidRequest(
            f"{vpc} has no security group {name}. Make it, or remove aws.security_group_name."
        )
    if plan.choice.resources.ports:
        warnings.append(f"The security group {name} is left as it is, so it must allow the task's ports.")
    return str(groups[0]["GroupId"])


def _profile(plan: ClusterPlan, warnings: list[str]) -> str | None:
    identity = name_for_cluster(plan, "remote_identity")
    if identity == "LOCAL_CREDENTIALS":
        warnings.append(
            "aws.remote_identity: your credentials are never put on a node. Name an instance profile."
        )
    if identity == "SERVICE_ACCOUNT":
        return _SKYPILOT_PROFILE
    return None if identity in ("LOCAL_CREDENTIALS", "NO_UPLOAD") else identity
