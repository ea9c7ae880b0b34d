"""Volumes as zonal Persistent Disks, which one machine holds at a time."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from skyhop.placement.plan import Access, ClusterPlan, Volume
from skyhop.providers.base import VolumeState
from skyhop.providers.gcp import requests
from skyhop.providers.gcp.api import AlreadyExists, ComputeApi, last, region_of
from skyhop.providers.vm import Disk, Mark
from skyhop.providers.vm.rest import Busy, NotFound
from skyhop.spec.errors import (
    InvalidRequest,
    VolumeInUseError,
    VolumeNotFoundError,
    VolumeTopologyConflictError,
)
from skyhop.spec.types import VolumeSpec

TYPE = "gcp-pd"


def _path(volume: Volume) -> str:
    return f"zones/{volume.spec.zone}/disks/{volume.name_on_backend}"


def _volumes_of(plan: ClusterPlan) -> list[Volume]:
    if any(mount.spec.type != TYPE for mount in plan.volumes):
        raise InvalidRequest(f"GCP mounts only named volumes of type {TYPE}.", scope="provider")
    return [mount.volume for mount in plan.volumes if mount.volume]


async def prepare(api: ComputeApi, spec: VolumeSpec, access: Access, installation: str) -> Volume:
    if not spec.zone:
        raise InvalidRequest(
            f"Volume {spec.name!r} needs a zone, as in infra: gcp/us-central1/us-central1-a."
        )
    if not await api.find(f"zones/{spec.zone}"):
        raise InvalidRequest(f"GCP has no zone {spec.zone}. `gcloud compute zones list` shows them.")
    spec = replace(spec, cloud="gcp", region=region_of(spec.zone))
    name = spec.name
    if spec.use_existing:
        if not (disk := await api.find(f"zones/{spec.zone}/disks/{name}")):
            raise VolumeNotFoundError(
                f"GCP has no disk {name!r} in {spec.zone}. Drop use_existing to make it."
            )
        spec = replace(spec, size_gb=int(disk["sizeGb"]))
    elif (spec.size_gb or 0) < 10:
        raise InvalidRequest(f"Volume {spec.name!r} needs a size of at least 10 GB, GCP's smallest disk.")
    else:
        digest = hashlib.sha256(f"{installation}/{name}".encode()).hexdigest()[:8]
        name = f"skyhop-{re.sub('[^a-z0-9]+', '-', name.lower())[:46]}-{digest}"
    return Volume(spec, name, access, {"project": api.project})


async def ensure(api: ComputeApi, volume: Volume, installation: str) -> None:
    spec = volume.spec
    if spec.use_existing:
        return
    kind = requests.DISK_TYPES.get(spec.config.get("disk_tier") or "medium", "pd-ssd")
    body = {
        "name": volume.name_on_backend,
        "sizeGb": str(spec.size_gb),
        "type": f"zones/{spec.zone}/diskTypes/{kind}",
        "labels": {**spec.labels, requests.LABEL: str(Mark(installation))},
    }
    with suppress(AlreadyExists):
        await api.change("POST", f"zones/{spec.zone}/disks", body)


async def observe(api: ComputeApi, volume: Volume) -> VolumeState:
    if not (disk := await api.find(_path(volume))):
        return VolumeState(False, f"GCP has no disk {volume.name_on_backend} in {volume.spec.zone}.")
    is_ready = disk["status"] == "READY"
    reason = "" if is_ready else f"The disk is {disk['status'].lower()}."
    return VolumeState(is_ready, reason, int(disk["sizeGb"]), [last(it) for it in disk.get("users", [])])


async def delete(api: ComputeApi, volume: Volume) -> bool:
    """Deletes a disk that skyhop made. One that was only registered stays on GCP."""
    if volume.spec.use_existing or not (disk := await api.find(_path(volume))):
        return True
    if users := disk.get("users"):
        raise VolumeInUseError(
            f"Volume {volume.spec.name!r} is attached to {last(users[0])}. Remove that first."
        )
    with suppress(NotFound, Busy):
        await api.change("DELETE", _path(volume))
    return not await api.find(_path(volume))


async def check(api: ComputeApi, plan: ClusterPlan) -> None:
    offer = plan.choice.offer
    for volume in _volumes_of(plan):
        name, zone = volume.spec.name, volume.spec.zone
        if plan.num_nodes > 1:
            raise VolumeTopologyConflictError(f"Volume {name!r} is a disk, which only one node can mount.")
        if zone != offer.zone:
            raise InvalidRequest(f"Volume {name!r} is in {zone}, not in {offer.zone}.", scope="zone")
        if not (disk := await api.find(_path(volume))):
            raise VolumeNotFoundError(f"The disk of volume {name!r} is not in the project {api.project}.")
        if last(disk["type"]).startswith("pd-") and requests.needs_hyperdisk(offer.instance_type or ""):
            raise InvalidRequest(f"{offer.instance_type} cannot attach a Persistent Disk.", scope="zone")
        # An earlier generation of this cluster may be on its way out.
        stem = plan.backend_name.rpartition("-")[0]
        for user in map(last, disk.get("users", [])):
            if not re.fullmatch(rf"n?{stem}-[0-9a-f]{{8}}-head", user):
                raise VolumeInUseError(
                    f"Volume {name!r} is attached to {user}. Take that cluster down first."
                )


async def attach(api: ComputeApi, plan: ClusterPlan, instance: str) -> Sequence[Disk]:
    if not (wanted := _volumes_of(plan)):
        return ()
    present = {disk["deviceName"] for disk in (await api.call("GET", instance))["disks"]}
    for name, volume in {volume.name_on_backend: volume for volume in wanted}.items():
        if name not in present:
            body = {
                "source": f"projects/{api.project}/{_path(volume)}",
                "deviceName": name,
                "autoDelete": False,
            }
            await api.change("POST", f"{instance}/attachDisk", body)
    return [Disk([f"/dev/disk/by-id/google-{volume.name_on_backend}"]) for volume in wanted]
