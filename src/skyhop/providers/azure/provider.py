"""The `azure` provider: the machines of one subscription, and their disks and networking, in all regions."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, Literal

from msgspec.structs import replace

from skyhop.credentials.azure import find_account
from skyhop.placement.offers import Offer, Terms
from skyhop.placement.plan import Access, ClusterPlan
from skyhop.providers import vm
from skyhop.providers.azure import api as arm
from skyhop.providers.azure import requests
from skyhop.providers.azure.api import Conflict, ResourceManagerApi, to_error
from skyhop.providers.logins import NoLogin, problem_of
from skyhop.providers.vm import Instance, Item, Layout, Mark, Order, setting
from skyhop.providers.vm.rest import Json, NotFound
from skyhop.providers.vm.settings import LabelRule, billed_while_off, name_for_cluster
from skyhop.spec.errors import InvalidRequest
from skyhop.wire.backends import Finding

_UBUNTU = "Canonical:ubuntu-24_04-lts:server{}:latest"
_WITH_DRIVERS = "microsoft-dsvm:ubuntu-hpc:2204{}:latest"
_OWN_SUBNET = "nodes"
_LABELS = LabelRule(
    r"[^<>%&\\?/]{1,512}",
    ".{0,256}",
    "Azure takes no < > % & \\ ? / in a key, and values of up to 256 characters.",
)
_ITEMS = {
    arm.INTERFACES: "network interface",
    arm.ADDRESSES: "address",
    arm.DISKS: "disk",
    arm.FIREWALLS: "security group",
    arm.PLACEMENTS: "placement group",
}
_STATES: dict[str, Literal["running", "stopping", "stopped"]] = {
    "running": "running",
    **dict.fromkeys(("stopping", "deallocating"), "stopping"),
    **dict.fromkeys(("stopped", "deallocated"), "stopped"),
}


def _identity(plan: ClusterPlan, group: str = "") -> tuple[str, tuple[str, ...]]:
    """The id of the managed identity that the config gives this cluster, and warnings."""
    named = name_for_cluster(plan, "remote_identity") or ""
    if named.upper() in ("", "NO_UPLOAD"):
        return "", ()
    if named.upper() in ("LOCAL_CREDENTIALS", "SERVICE_ACCOUNT"):
        return "", (f"azure.remote_identity: {named} is ignored. Name a user-assigned managed identity.",)
    kind = "Microsoft.ManagedIdentity/userAssignedIdentities"
    return named if named.startswith("/") else f"{group}/providers/{kind}/{named}", ()


def _instance(raw: Json, mark: Mark, view: Json, addresses: dict[tuple[str, Mark], str]) -> Instance:
    statuses = {status["code"].partition("/")[0]: status for status in view.get("statuses", [])}
    progress = statuses.get("ProvisioningState", {"code": ""})
    _, step, code = [*progress["code"].split("/"), "", ""][:3]
    power = statuses.get("PowerState", {"code": ""})["code"].partition("/")[2]
    has_failed = step == "failed" and power != "running"
    return Instance(
        _instance_id(raw),
        mark,
        "terminating" if step == "deleting" else _STATES.get(power, "pending"),
        public_ip=addresses.get((arm.ADDRESSES, mark), ""),
        private_ip=addresses.get((arm.INTERFACES, mark), ""),
        reason=progress.get("message", "") if step == "failed" else "",
        failure=to_error(400, code, progress.get("message", "")) if has_failed else None,
        region=raw["location"],
    )


def _instance_id(raw: Json) -> str:
    """Its path and `vmId`, since a name can be used again. A listing has the group in capitals."""
    path = re.sub("(?i)(?<=/resourceGroups/)[^/]+", lambda group: group[0].lower(), raw["id"], count=1)
    return f"{path}#{raw['properties']['vmId']}"


def _usual_image(offer: Offer) -> str:
    if not offer.accelerator:
        return _UBUNTU.format("-arm64" if offer.is_arm else "")
    # The main image has NVIDIA's open driver, which needs Turing or later.
    return _WITH_DRIVERS.format("-v100" if offer.accelerator.startswith("V100") else "")


def _path(instance_id: str) -> str:
    return instance_id.partition("#")[0]


class Subscription(vm.Region):
    def __init__(self, api: ResourceManagerApi) -> None:
        self.api = api
        self._share_lock = asyncio.Lock()

    async def prepare(self, plan: ClusterPlan) -> Layout:
        _LABELS.check(plan)
        offer, image = plan.choice.offer, vm.machine_image(plan)
        if not image and offer.accelerator and not re.match("Standard_N[CD]", offer.instance_type or ""):
            message = f"{offer.instance_type} needs a GRID driver, which the default image lacks."
            raise InvalidRequest(message, hint="Set image_id.", scope="zone")
        named_group = setting(plan.access, "azure", "resource_group_vm")
        group = f"{self.api.root}/resourceGroups/{named_group or f'skyhop-{offer.region}'}"
        if named_group and not await self.api.find(group):
            message = f"Azure has no resource group {named_group!r}. Check azure.resource_group_vm."
            raise InvalidRequest(message, scope="provider")
        own_network = f"{group}/providers/{arm.NETWORKS}/skyhop-{offer.region}"
        subnet = await self._named_subnet(plan, group)
        identity, warnings = _identity(plan, group)
        pinned = {
            "image": requests.image_reference(image or _usual_image(offer)),
            "group": group,
            "own_network": None if subnet else own_network,
            "subnet": subnet or f"{own_network}/subnets/{_OWN_SUBNET}",
            "identity": identity,
        }
        return Layout(
            user="azureuser", pinned=pinned, power_off="", warnings=(billed_while_off("Azure"), *warnings)
        )

    async def _named_subnet(self, plan: ClusterPlan, group: str) -> str | None:
        if not (name := setting(plan.access, "azure", "vpc_name")):
            return None
        region = plan.choice.offer.region
        networks = await self.api.items(arm.NETWORKS)
        found = [it for it in networks if (it["name"], it["location"]) == (name, region)]
        found = [it for it in found if it["id"].lower().startswith(f"{group.lower()}/")] or found
        if len(found) > 1:
            raise InvalidRequest(
                f"Azure has several networks {name!r} in {region}. Set azure.resource_group_vm."
            )
        for subnet in found[0]["properties"]["subnets"] if found else ():
            is_reserved = re.fullmatch(r"(Gateway|Azure\w+|RouteServer)Subnet", subnet["name"])
            if not is_reserved and not subnet["properties"].get("delegations"):
                return str(subnet["id"])
        raise InvalidRequest(
            f"Azure has no network {name!r} with a subnet in {region}. Check azure.vpc_name."
        )

    def render(self, order: Order) -> Json:
        return requests.machine(order)

    async def create(self, order: Order) -> str:
        """Asks for the machine, without waiting for room. `instances` tells if Azure found none."""
        machine = self.render(order)
        if not (made := await self.api.find(path := machine.pop("id"))):
            for resource in requests.networking(order):
                await self.api.change("PUT", resource.pop("id"), resource)
            made = (await self.api.call("PUT", path, machine)).body
        return _instance_id(made)

    async def _marked(self, kind: str, installation: str) -> list[tuple[Json, Mark]]:
        found = await self.api.items(kind)
        marks = [(raw, Mark.parse((raw.get("tags") or {}).get(requests.TAG))) for raw in found]
        return [(raw, mark) for raw, mark in marks if mark and mark.installation == installation]

    async def instances(self, installation: str) -> Sequence[Instance]:
        if not (machines := await self._marked(arm.MACHINES, installation)):
            return []
        addresses = {}
        for raw, mark in await self._marked(arm.ADDRESSES, installation):
            addresses[arm.ADDRESSES, mark] = raw["properties"].get("ipAddress", "")
        for raw, mark in await self._marked(arm.INTERFACES, installation):
            link = raw["properties"]["ipConfigurations"][0]["properties"]
            addresses[arm.INTERFACES, mark] = link.get("privateIPAddress", "")
        views = await asyncio.gather(*(self.api.find(f"{raw['id']}/instanceView") for raw, _ in machines))
        return [
            _instance(raw, mark, view, addresses)
            for (raw, mark), view in zip(machines, views, strict=True)
            if view is not None
        ]

    async def terminate(self, instance_id: str) -> None:
        with suppress(NotFound):
            await self.api.call("DELETE", _path(instance_id))

    async def stop(self, instance_id: str) -> None:
        await self.api.call("POST", f"{_path(instance_id)}/deallocate")

    async def start(self, instance_id: str) -> None:
        await self.api.change("POST", f"{_path(instance_id)}/start")

    def render_shared(self, order: Order) -> Sequence[Json]:
        return requests.shared(order)

    async def share(self, order: Order) -> None:
        """Makes what the cluster's machines share, and the region's free resource group and network."""
        pinned, place = order.layout.pinned, {"location": order.plan.choice.offer.region}
        subnet = {"name": _OWN_SUBNET, "properties": {"addressPrefix": "10.77.0.0/16"}}
        network = {"addressSpace": {"addressPrefixes": ["10.77.0.0/16"]}, "subnets": [subnet]}
        async with self._share_lock:
            if not await self.api.find(pinned["group"]):
                await self.api.call("PUT", pinned["group"], place)
            if pinned["own_network"] and not await self.api.find(pinned["own_network"]):
                await self.api.change("PUT", pinned["own_network"], {**place, "properties": network})
        for resource in self.render_shared(order):
            await self.api.change("PUT", resource.pop("id"), resource)

    async def items(self, installation: str) -> Sequence[Item]:
        return [
            Item(title, raw["id"], mark, region=raw["location"])
            for kind, title in _ITEMS.items()
            for raw, mark in await self._marked(kind, installation)
        ]

    async def remove(self, item: Item) -> None:
        with suppress(NotFound, Conflict):
            await self.api.call("DELETE", item.id)

    async def close(self) -> None:
        await self.api.rest.close()


class AzureProvider(vm.StoppableVMProvider[Subscription]):
    name = "azure"
    terms = Terms(
        max_disk_gb=4095, disk_tiers=("low", "medium", "high"), egress_per_gb=0.087, region_egress_per_gb=0.02
    )
    honours = vm.StoppableVMProvider.honours | {"disk_tier"}
    is_regional = False
    settle_s = 120.0  # a subscription-wide listing is slow to learn of a new region

    def missing_credentials(self, access: Access) -> Finding | None:
        return problem_of(lambda: find_account(access.env))

    def account(self, access: Access) -> dict[str, str]:
        return find_account(access.env)

    def connect(self, access: Access, region: str | None, account: Any) -> Subscription:
        return Subscription(ResourceManagerApi(access, account))

    async def verify(self, access: Access) -> Sequence[str]:
        api = self.region(access, None).api
        for namespace in ("Microsoft.Network", "Microsoft.Compute"):
            service = (await api.call("GET", f"{api.root}/providers/{namespace}")).body
            if service["registrationState"] != "Registered":
                fix = f"Run `az provider register --namespace {namespace}`."
                raise NoLogin(f"The subscription has not registered {namespace}.", fix)
        kind = next(it for it in service["resourceTypes"] if it["resourceType"] == "virtualMachines")
        return [title.replace(" ", "").lower() for title in kind["locations"]]

    async def fetch_offers(self, access: Access) -> Sequence[Offer]:
        return [
            it
            if requests.has_premium_disks(it.instance_type or "")
            else replace(it, disk_tiers=("low", "medium"))
            for it in await super().fetch_offers(access)
        ]

    def bucket_identities(self, plan: ClusterPlan) -> Collection[str]:
        return ["azure"] if _identity(plan)[0] else []

    def stop_obstacle(self, plan: ClusterPlan) -> str | None:
        return "A spot machine on Azure cannot be stopped." if plan.choice.resources.use_spot else None
