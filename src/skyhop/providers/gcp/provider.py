"""The `gcp` provider: the machines, disks and firewall rules of one project, in all regions."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal

from msgspec.structs import replace

from skyhop.common.tasks import gather_all
from skyhop.credentials.gcp import find_project
from skyhop.placement.offers import Offer, Terms
from skyhop.placement.plan import Access, ClusterPlan, Volume
from skyhop.providers import vm
from skyhop.providers.base import VolumeState
from skyhop.providers.gcp import requests
from skyhop.providers.gcp.api import ComputeApi, last, region_of, relative
from skyhop.providers.gcp.declaration import DECLARATION
from skyhop.providers.logins import problem_of
from skyhop.providers.prices import catalog
from skyhop.providers.vm import Disk, Instance, Item, Layout, Mark, Order, setting
from skyhop.providers.vm.rest import Busy, Json, NotFound
from skyhop.providers.vm.settings import LabelRule, named_volumes
from skyhop.spec import errors
from skyhop.spec.errors import InvalidRequest, VolumeInUseError, VolumeNotFoundError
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


def _disk_path(volume: Volume) -> str:
    """The volume's path in the API. It is a zonal Persistent Disk, which one machine holds at a time."""
    return f"zones/{volume.spec.zone}/disks/{volume.name_on_backend}"


class Project(vm.Region):
    def __init__(self, api: ComputeApi) -> None:
        self.api = api

    async def prepare(self, plan: ClusterPlan) -> Layout:
        _LABELS.check(plan)
        vpc_name = setting(plan.access, "gcp", "vpc_name") or ""
        image, subnet = await self._image(plan), await self._subnet(plan, vpc_name)
        await self._check_volumes(plan)
        least_gb, asked_gb = int(image["diskSizeGb"]), plan.choice.resources.disk_size
        if asked_gb and asked_gb < least_gb:
            message = f"The GCP image {image['name']} needs a disk of {least_gb} GB. Raise disk_size."
            raise InvalidRequest(message, scope="provider")
        network = relative(subnet["network"])
        is_shared = network.split("/")[1] != self.api.project and "/" in vpc_name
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
        is_too_old = plan.choice.offer.accelerator in _BEFORE_TURING and not vm.machine_image(plan)
        return Layout(
            pinned=pinned, first_boot=(_CLOSED_MODULE,) if is_too_old else (), warnings=tuple(warnings)
        )

    async def _image(self, plan: ClusterPlan) -> Json:
        offer = plan.choice.offer
        usual = _WITH_DRIVERS if offer.accelerator else _UBUNTU + ("arm64" if offer.is_arm else "amd64")
        named = vm.machine_image(plan) or usual
        path = relative(named) if "projects/" in named else f"global/images/{named}"
        if "global/images/" not in path or not (image := await self.api.find(path)):
            raise InvalidRequest(
                f"GCP has no disk image {named}. Set image_id to projects/PROJECT/global/images/NAME, or to "
                "projects/PROJECT/global/images/family/FAMILY.",
                scope="provider",
            )
        return image

    async def _subnet(self, plan: ClusterPlan, vpc_name: str) -> Json:
        region, names = plan.choice.offer.region, setting(plan.access, "gcp", "subnet_names") or []
        names = [names] if isinstance(names, str) else names
        host, _, network = (vpc_name or ("" if names else "default")).rpartition("/")
        listed = await self.api.items(f"projects/{host or self.api.project}/regions/{region}/subnetworks")
        subnets = {
            subnet["name"]: subnet
            for subnet in listed
            if network in ("", last(subnet["network"])) and subnet.get("purpose", "PRIVATE") == "PRIVATE"
        }
        for name in names or sorted(subnets):
            if name in subnets:
                return subnets[name]
        wanted = " ".join(["subnet", *names, *(["of the network", network] if network else [])])
        raise InvalidRequest(f"GCP has no {wanted} in {region}. Check gcp.vpc_name and gcp.subnet_names.")

    async def _check_volumes(self, plan: ClusterPlan) -> None:
        if any(mount.spec.type not in DECLARATION.volume_types for mount in plan.volumes):
            raise InvalidRequest("GCP mounts only named volumes of type gcp-pd.", scope="provider")
        offer, project = plan.choice.offer, self.api.project
        for volume in named_volumes(plan).values():
            name, zone = volume.spec.name, volume.spec.zone
            if plan.num_nodes > 1:
                raise errors.VolumeTopologyConflictError(
                    f"Volume {name!r} is a disk, which only one node can mount."
                )
            if zone != offer.zone:
                raise InvalidRequest(f"Volume {name!r} is in {zone}, not in {offer.zone}.", scope="zone")
            if not (disk := await self.api.find(_disk_path(volume))):
                raise VolumeNotFoundError(f"The disk of volume {name!r} is not in the project {project}.")
            if last(disk["type"]).startswith("pd-") and requests.needs_hyperdisk(offer.instance_type or ""):
                raise InvalidRequest(f"{offer.instance_type} cannot attach a Persistent Disk.", scope="zone")
            # An earlier generation of this cluster may be on its way out.
            stem = plan.backend_name.rpartition("-")[0]
            for user in map(last, disk.get("users", [])):
                if not re.fullmatch(rf"n?{stem}-[0-9a-f]{{8}}-head", user):
                    raise VolumeInUseError(
                        f"Volume {name!r} is attached to {user}. Take that cluster down first."
                    )

    def render(self, order: Order) -> Json:
        return requests.instance(order)

    async def create(self, order: Order) -> str:
        path, body = f"zones/{order.plan.choice.offer.zone}/instances", self.render(order)
        if operation := await self.api.insert(path, body):
            return f"{path}/{operation['targetId']}"
        return f"{path}/{(await self.api.call('GET', f'{path}/' + body['name']))['id']}"

    async def _labelled(self, kind: str, installation: str) -> list[tuple[Json, Mark]]:
        where = f"labels.{requests.LABEL} eq skyhop-{installation}-.*"
        found = await self.api.items(f"aggregated/{kind}", where)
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
        changes = []
        for rule in self.render_shared(order):
            if (old := present.pop(rule["name"], None)) is None:
                changes.append(self.api.insert("global/firewalls", rule))
            elif any(old.get(key) != rule.get(key) for key in ("allowed", "sourceRanges")):
                changes.append(self.api.change("PATCH", f"global/firewalls/{rule['name']}", rule))
        changes += [self.api.change("DELETE", f"global/firewalls/{name}") for name in present]
        await gather_all(changes)  # each takes some seconds

    async def attach(self, order: Order, instance: Instance) -> Sequence[Disk]:
        present = {disk["deviceName"] for disk in (await self.api.call("GET", instance.id))["disks"]}
        for name, volume in named_volumes(order.plan).items():
            if name not in present:
                source = f"projects/{self.api.project}/{_disk_path(volume)}"
                body = {"source": source, "deviceName": name, "autoDelete": False}
                await self.api.change("POST", f"{instance.id}/attachDisk", body)
        names = (mount.volume.name_on_backend for mount in order.plan.volumes if mount.volume)
        return [Disk([f"/dev/disk/by-id/google-{name}"]) for name in names]

    async def items(self, installation: str) -> Sequence[Item]:
        items = []
        for raw, mark in await self._labelled("disks", installation):
            if zone := last(raw.get("zone", "")):
                volume = None if mark.cluster_id else raw["name"]
                items.append(Item("disk", f"zones/{zone}/disks/{raw['name']}", mark, volume, region_of(zone)))
        for raw in await self.api.items("global/firewalls", f"description eq skyhop-{installation}-.*"):
            if owner := Mark.parse(raw["description"]):
                items.append(Item("firewall rule", f"global/firewalls/{raw['name']}", owner))
        return items

    async def remove(self, item: Item) -> None:
        with suppress(NotFound, Busy):
            await self.api.call("DELETE", item.id)

    async def close(self) -> None:
        await self.api.rest.close()


class GCPProvider(vm.StoppableVMProvider[Project]):
    name = "gcp"
    terms = Terms(
        max_disk_gb=65536, disk_tiers=("low", "medium", "high"), egress_per_gb=0.12, region_egress_per_gb=0.02
    )
    honours = vm.StoppableVMProvider.honours | {"disk_tier"}
    is_regional = False
    volume_types = frozenset(DECLARATION.volume_types)

    def missing_credentials(self, access: Access) -> Finding | None:
        return problem_of(lambda: self.account(access))

    def account(self, access: Access) -> str:
        return find_project(access.env, setting(access, "gcp", "project_id"))

    def connect(self, access: Access, region: str | None, account: Any) -> Project:
        return Project(ComputeApi(access, account))

    async def verify(self, access: Access) -> Sequence[str]:
        return [region["name"] for region in await self.region(access, None).api.items("regions")]

    async def fetch_offers(self, access: Access) -> Sequence[Offer]:
        return await catalog(access, self.name, flags=("gcp-a4", "gcp-g4"), by_zone=True)

    def bucket_identities(self, plan: ClusterPlan) -> Collection[str]:
        return ["gcs"] if setting(plan.access, "gcp", "remote_identity") == "SERVICE_ACCOUNT" else []

    async def prepare_volume(self, spec: VolumeSpec, access: Access) -> Volume:
        api, name, zone = self.region(access, None).api, spec.name, spec.zone
        if not zone:
            raise InvalidRequest(f"Volume {name!r} needs a zone, as in infra: gcp/us-central1/us-central1-a.")
        if not await self.patiently(api.find, f"zones/{zone}"):
            raise InvalidRequest(f"GCP has no zone {zone}. `gcloud compute zones list` shows them.")
        spec = replace(spec, cloud="gcp", region=region_of(zone))
        if spec.use_existing:
            if not (disk := await self.patiently(api.find, f"zones/{zone}/disks/{name}")):
                raise VolumeNotFoundError(
                    f"GCP has no disk {name!r} in {zone}. Drop use_existing to make it."
                )
            spec = replace(spec, size_gb=int(disk["sizeGb"]))
        elif (spec.size_gb or 0) < 10:
            raise InvalidRequest(f"Volume {name!r} needs a size of at least 10 GB, GCP's smallest disk.")
        else:
            digest = hashlib.sha256(f"{self.installation}/{name}".encode()).hexdigest()[:8]
            name = f"skyhop-{re.sub('[^a-z0-9]+', '-', name.lower())[:46]}-{digest}"
        return Volume(spec, name, access, {"project": api.project})

    async def ensure_volume(self, volume: Volume) -> None:
        spec = volume.spec
        if spec.use_existing:
            return
        kind = requests.DISK_TYPES.get(spec.config.get("disk_tier") or "medium", "pd-ssd")
        body = {
            "name": volume.name_on_backend,
            "sizeGb": str(spec.size_gb),
            "type": f"zones/{spec.zone}/diskTypes/{kind}",
            "labels": {**spec.labels, requests.LABEL: str(Mark(self.installation))},
        }
        await self.patiently(self._volume_api(volume).insert, f"zones/{spec.zone}/disks", body)

    async def observe_volume(self, volume: Volume) -> VolumeState:
        if not (disk := await self._find(volume)):
            return VolumeState(False, f"GCP has no disk {volume.name_on_backend} in {volume.spec.zone}.")
        is_ready = disk["status"] == "READY"
        reason = "" if is_ready else f"The disk is {disk['status'].lower()}."
        return VolumeState(is_ready, reason, int(disk["sizeGb"]), [last(it) for it in disk.get("users", [])])

    async def delete_volume(self, volume: Volume) -> bool:
        """Deletes a disk that skyhop made. One that was only registered stays on GCP."""
        if volume.spec.use_existing or not (disk := await self._find(volume)):
            return True
        if users := disk.get("users"):
            raise VolumeInUseError(
                f"Volume {volume.spec.name!r} is attached to {last(users[0])}. Remove that first."
            )
        with suppress(NotFound, Busy):
            await self.patiently(self._volume_api(volume).change, "DELETE", _disk_path(volume))
        return not await self._find(volume)

    async def _find(self, volume: Volume) -> Json | None:
        return await self.patiently(self._volume_api(volume).find, _disk_path(volume))

    def _volume_api(self, volume: Volume) -> ComputeApi:
        return self.region(volume.access, None, volume.pinned["project"]).api
