"""The `gcp` provider: the machines, disks and firewall rules of one project, in all regions."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal

from skyhop.credentials.gcp import find_project
from skyhop.placement.offers import Offer, Terms
from skyhop.placement.plan import Access, ClusterPlan, Volume
from skyhop.providers.base import VolumeState
from skyhop.providers.gcp import requests, volumes
from skyhop.providers.gcp.api import AlreadyExists, ComputeApi, last, region_of, relative
from skyhop.providers.logins import problem_of
from skyhop.providers.prices import catalog
from skyhop.providers.vm import (
    Disk,
    Instance,
    Item,
    Layout,
    Mark,
    Order,
    Region,
    StoppableVMProvider,
    machine_image,
    setting,
)
from skyhop.providers.vm.rest import Busy, Json, NotFound
from skyhop.providers.vm.settings import LabelRule
from skyhop.spec.errors import InvalidRequest
from skyhop.spec.resources import DEFAULT_DISK_GB
from skyhop.spec.types import VolumeSpec
from skyhop.wire.backends import Finding

_UBUNTU = "projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-"
_WITH_DRIVERS = (
    "projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2204-nvidia-580"
)
# That image has NVIDIA's open kernel module, which needs Turing or later.
_BEFORE_TURING = ("V100", "P100", "P4")
_APT = "DEBIAN_FRONTEND=noninteractive apt-get -y -o DPkg::Lock::Timeout=300"
_CLOSED_MODULE = (
    f'nvidia-smi || {{ {_APT} update; {_APT} install "linux-modules-nvidia-580-server-$(uname -r)" && '
    f'{_APT} remove "linux-modules-nvidia-580-server-open-$(uname -r)"; depmod -a; modprobe nvidia; }}'
)
_LABELS = LabelRule(
    r"[^\W\dA-Z_](?:-|[^\WA-Z]){0,62}",
    r"(?:-|[^\WA-Z]){0,63}",
    "GCP takes up to 63 lower-case letters, digits, _ and -, and a key starts with a letter.",
)
_STATES: dict[str, Literal["running", "stopping", "stopped"]] = {
    "RUNNING": "running",
    **dict.fromkeys(("PENDING_STOP", "STOPPING", "SUSPENDING", "DEPROVISIONING"), "stopping"),
    **dict.fromkeys(("TERMINATED", "STOPPED", "SUSPENDED"), "stopped"),
}


def _instance(raw: Json, mark: Mark) -> Instance:
    interface = raw["networkInterfaces"][0]
    stopped = raw["status"] == "TERMINATED" and raw.get("lastStopTimestamp")
    return Instance(
        f"zones/{last(raw['zone'])}/instances/{raw['id']}",  # by number, since a name can be used again
        mark,
        _STATES.get(raw["status"], "pending"),
        public_ip=(interface.get("accessConfigs") or [{}])[0].get("natIP", ""),
        private_ip=interface.get("networkIP", ""),
        reason=raw.get("statusMessage", ""),
        region=region_of(raw["zone"]),
        ended_at=datetime.fromisoformat(stopped).timestamp() if stopped else None,
    )


class Project(Region):
    def __init__(self, api: ComputeApi) -> None:
        self.api = api

    async def prepare(self, plan: ClusterPlan) -> Layout:
        _LABELS.check(plan)
        image, subnet = await self._image(plan), await self._subnet(plan)
        await volumes.check(self.api, plan)
        least_gb, asked_gb = int(image["diskSizeGb"]), plan.choice.resources.disk_size
        if asked_gb and asked_gb < least_gb:
            message = f"The GCP image {image['name']} needs a disk of {least_gb} GB. Raise disk_size."
            raise InvalidRequest(message, scope="provider")
        network = relative(subnet["network"])
        is_shared = network.split("/")[1] != self.api.project and "/" in self._vpc_name(plan)
        warnings = []
        if is_shared:
            warnings.append(
                f"skyhop makes no firewall rule in the Shared VPC {network}: its own rules apply."
            )
        if setting(plan.access, "gcp", "remote_identity") == "LOCAL_CREDENTIALS":
            warnings.append(
                "gcp.remote_identity: skyhop copies no credentials to nodes. Use SERVICE_ACCOUNT."
            )
        pinned = {
            "image": relative(image["selfLink"]),
            "disk_gb": asked_gb or max(DEFAULT_DISK_GB, least_gb),
            "network": network,
            "subnet": relative(subnet["selfLink"]),
            "is_shared_vpc": is_shared,
        }
        is_too_old = plan.choice.offer.accelerator in _BEFORE_TURING and not machine_image(plan)
        return Layout(
            pinned=pinned, first_boot=(_CLOSED_MODULE,) if is_too_old else (), warnings=tuple(warnings)
        )

    async def _image(self, plan: ClusterPlan) -> Json:
        offer = plan.choice.offer
        usual = _WITH_DRIVERS if offer.accelerator else _UBUNTU + ("arm64" if offer.is_arm else "amd64")
        named = machine_image(plan) or usual
        path = relative(named) if "projects/" in named else f"global/images/{named}"
        if "global/images/" not in path or not (image := await self.api.find(path)):
            raise InvalidRequest(
                f"GCP has no disk image {named}. Set image_id to projects/PROJECT/global/images/NAME, or to "
                "projects/PROJECT/global/images/family/FAMILY.",
                scope="provider",
            )
        return image

    def _vpc_name(self, plan: ClusterPlan) -> str:
        return setting(plan.access, "gcp", "vpc_name") or ""

    async def _subnet(self, plan: ClusterPlan) -> Json:
        region, names = plan.choice.offer.region, setting(plan.access, "gcp", "subnet_names") or []
        names = [names] if isinstance(names, str) else names
        host, _, network = (self._vpc_name(plan) or ("" if names else "default")).rpartition("/")
        subnets = {
            subnet["name"]: subnet
            for subnet in await self.api.items(
                f"projects/{host or self.api.project}/regions/{region}/subnetworks"
            )
            if network in ("", last(subnet["network"])) and subnet.get("purpose", "PRIVATE") == "PRIVATE"
        }
        for name in names or sorted(subnets):
            if name in subnets:
                return subnets[name]
        wanted = " ".join(["subnet", *names, *(["of the network", network] if network else [])])
        raise InvalidRequest(f"GCP has no {wanted} in {region}. Check gcp.vpc_name and gcp.subnet_names.")

    def render(self, order: Order) -> Json:
        return requests.instance(order)

    async def create(self, order: Order) -> str:
        path, body = f"zones/{order.plan.choice.offer.zone}/instances", self.render(order)
        try:
            return f"{path}/{(await self.api.change('POST', path, body))['targetId']}"
        except AlreadyExists:
            return f"{path}/{(await self.api.call('GET', f'{path}/' + body['name']))['id']}"

    async def _labelled(self, kind: str, installation: str) -> list[tuple[Json, Mark]]:
        found = await self.api.items(
            f"aggregated/{kind}", f"labels.{requests.LABEL} eq skyhop-{installation}-.*"
        )
        return [(raw, mark) for raw in found if (mark := Mark.parse(raw["labels"][requests.LABEL]))]

    async def instances(self, installation: str) -> Sequence[Instance]:
        return [_instance(raw, mark) for raw, mark in await self._labelled("instances", installation)]

    async def terminate(self, instance_id: str) -> None:
        with suppress(NotFound, Busy):
            await self.api.call("DELETE", instance_id)

    async def stop(self, instance_id: str) -> None:
        await self.api.call("POST", f"{instance_id}/stop", discardLocalSsd="true")

    async def start(self, instance_id: str) -> None:
        await self.api.change("POST", f"{instance_id}/start")

    def render_shared(self, order: Order) -> Sequence[Json]:
        return requests.firewalls(order)

    async def share(self, order: Order) -> None:
        rules = await self.api.items("global/firewalls", f"description eq {order.mark}")
        present = {rule["name"]: rule for rule in rules}
        changes: list[tuple[str, str, Json | None]] = []
        for rule in self.render_shared(order):
            if (old := present.pop(rule["name"], None)) is None:
                changes.append(("POST", "global/firewalls", rule))
            elif any(old.get(key) != rule.get(key) for key in ("allowed", "sourceRanges")):
                changes.append(("PATCH", f"global/firewalls/{rule['name']}", rule))
        changes += [("DELETE", f"global/firewalls/{name}", None) for name in present]
        # Each takes some seconds.
        for outcome in await asyncio.gather(
            *(self.api.change(*it) for it in changes), return_exceptions=True
        ):
            if isinstance(outcome, BaseException) and not isinstance(outcome, AlreadyExists):
                raise outcome

    async def attach(self, order: Order, instance: Instance) -> Sequence[Disk]:
        return await volumes.attach(self.api, order.plan, instance.id)

    async def items(self, installation: str) -> Sequence[Item]:
        items = [
            Item(
                "disk",
                f"zones/{last(raw['zone'])}/disks/{raw['name']}",
                mark,
                volume=None if mark.cluster_id else raw["name"],
                region=region_of(raw["zone"]),
            )
            for raw, mark in await self._labelled("disks", installation)
            if "zone" in raw
        ]
        for raw in await self.api.items("global/firewalls", f"description eq skyhop-{installation}-.*"):
            if owner := Mark.parse(raw["description"]):
                items.append(Item("firewall rule", f"global/firewalls/{raw['name']}", owner))
        return items

    async def remove(self, item: Item) -> None:
        with suppress(NotFound, Busy):
            await self.api.call("DELETE", item.id)

    async def close(self) -> None:
        await self.api.rest.close()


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
