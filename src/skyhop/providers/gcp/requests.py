"""The bodies that GCP is sent. Pure."""

from __future__ import annotations

import re

from skyhop.providers.vm import Order, setting, ssh_sources, uses_internal_ips
from skyhop.providers.vm.rest import Json
from skyhop.providers.vm.settings import ANYWHERE

LABEL = "skyhop"
DISK_TYPES = {"low": "pd-standard", "medium": "pd-balanced", "high": "pd-ssd", "ultra": "pd-extreme"}
_WITHOUT_PD_STANDARD = ("a3", "c3", "c3d", "g2", "h3", "m3", "z3")


def needs_hyperdisk(machine: str) -> bool:
    """Whether it takes no Persistent Disk, as from the fourth generation on."""
    return bool(re.match(r"[a-z][4-9]|a3-ultragpu", machine))


def boot_disk_type(machine: str, tier: str | None) -> str:
    series = machine.partition("-")[0]
    if needs_hyperdisk(machine):
        return "hyperdisk-balanced"
    if tier is None or series == "h3" or (tier == "low" and series in _WITHOUT_PD_STANDARD):
        return DISK_TYPES["medium"]
    return DISK_TYPES["high" if tier == "best" else tier]


def name_of(order: Order) -> str:
    return order.name if order.name[0].isalpha() else f"n{order.name}"


def _tag(order: Order) -> str:
    return str(order.mark._replace(rank=None))


def instance(order: Order) -> Json:
    plan, pinned = order.plan, order.layout.pinned
    offer, resources = plan.choice.offer, plan.choice.resources
    machine, zone = offer.instance_type or "", f"zones/{offer.zone}"
    labels = {**order.labels, LABEL: str(order.mark)}
    disk = {
        "sourceImage": pinned["image"],
        "diskSizeGb": str(pinned["disk_gb"]),
        "diskType": f"{zone}/diskTypes/{boot_disk_type(machine, resources.disk_tier)}",
        "labels": labels,
    }
    metadata = {"startup-script": order.user_data, "block-project-ssh-keys": "TRUE"}
    body: Json = {
        "name": name_of(order),
        "machineType": f"{zone}/machineTypes/{machine}",
        "labels": labels,
        "tags": {"items": [_tag(order)]},
        "disks": [{"boot": True, "autoDelete": True, "initializeParams": disk}],
        "networkInterfaces": [_interface(order)],
        "metadata": {"items": [{"key": key, "value": value} for key, value in metadata.items()]},
        "scheduling": {"automaticRestart": False},
    }
    if resources.use_spot:
        body["scheduling"] |= {"provisioningModel": "SPOT", "instanceTerminationAction": "DELETE"}
    if resources.use_spot or offer.accelerator or re.match(r"h\d|.*-metal", machine):
        body["scheduling"]["onHostMaintenance"] = "TERMINATE"
    if offer.accelerator and machine.startswith("n1-"):  # other series come with their GPUs
        kind = f"{zone}/acceleratorTypes/nvidia-tesla-{offer.accelerator.lower()}"
        body["guestAccelerators"] = [{"acceleratorType": kind, "acceleratorCount": offer.accelerator_count}]
    if setting(plan.access, "gcp", "remote_identity") == "SERVICE_ACCOUNT":
        scopes = ["https://www.googleapis.com/auth/cloud-platform"]
        body["serviceAccounts"] = [{"email": "default", "scopes": scopes}]
    return body


def _interface(order: Order) -> Json:
    plan = order.plan
    interface: Json = {"subnetwork": order.layout.pinned["subnet"]}
    if not uses_internal_ips(plan) or setting(plan.access, "gcp", "force_enable_external_ips"):
        interface["accessConfigs"] = [{"type": "ONE_TO_ONE_NAT", "name": "External NAT"}]
    if setting(plan.access, "gcp", "enable_gvnic"):
        interface["nicType"] = "GVNIC"
    return interface


def firewalls(order: Order) -> list[Json]:
    plan, sources = order.plan, list(ssh_sources(order.plan))
    if order.layout.pinned["is_shared_vpc"]:
        return []
    ssh = [{"IPProtocol": "tcp", "ports": ["22"]}]
    rules: dict[str, Json] = {"ssh": {"allowed": ssh, "sourceRanges": sources}}
    if ANYWHERE not in sources:  # the default network has a rule of its own that lets everyone in
        rules["no-ssh"] = {"denied": ssh, "sourceRanges": [ANYWHERE], "priority": 901}
    if plan.num_nodes > 1:
        rules["peers"] = {"allowed": [{"IPProtocol": "all"}], "sourceTags": [_tag(order)]}
    if ports := list(plan.choice.resources.ports):
        rules["ports"] = {"allowed": [{"IPProtocol": "tcp", "ports": ports}], "sourceRanges": [ANYWHERE]}
    shared = {
        "description": str(order.mark),  # a rule has no labels
        "network": order.layout.pinned["network"],
        "direction": "INGRESS",
        "targetTags": [_tag(order)],
        "priority": 900,
    }
    return [{"name": f"{name_of(order)}-{suffix}", **shared, **rule} for suffix, rule in rules.items()]
