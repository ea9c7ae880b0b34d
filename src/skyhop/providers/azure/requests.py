"""The resources that Azure is sent, each with its `id`. Pure."""

from __future__ import annotations

import base64
import re

from skyhop.providers.azure.api import ADDRESSES, FIREWALLS, INTERFACES, MACHINES, PLACEMENTS
from skyhop.providers.vm import Order, ssh_sources, uses_internal_ips
from skyhop.providers.vm.rest import Json
from skyhop.spec.errors import InvalidRequest
from skyhop.spec.resources import DEFAULT_DISK_GB

TAG = "skyhop"


def image_reference(named: str) -> Json:
    if named.lower().startswith("/communitygalleries/"):
        return {"communityGalleryImageId": named}
    if named.lower().startswith("/sharedgalleries/"):
        return {"sharedGalleryImageId": named}
    if named.lower().startswith("/subscriptions/"):
        return {"id": named}
    if len(parts := named.split(":")) == 4 and all(parts):
        return dict(zip(("publisher", "offer", "sku", "version"), parts, strict=True))
    raise InvalidRequest(
        f"{named!r} is not an Azure image. Write PUBLISHER:OFFER:SKU:VERSION, or the id of an image.",
        scope="provider",
    )


def has_premium_disks(size: str) -> bool:
    return bool(re.match(r"Standard_([DG]S|[A-Z]+[\d-]+[a-z]*s)", size))


def _id(order: Order, kind: str, name: str) -> str:
    return f"{order.layout.pinned['group']}/providers/{kind}/{name}"


def _resource(order: Order, kind: str, properties: Json, **more: Json) -> Json:
    region = order.plan.choice.offer.region
    name = order.plan.backend_name if order.mark.rank is None else order.name
    tags = {**order.labels, TAG: str(order.mark)}
    return {"id": _id(order, kind, name), "location": region, "tags": tags, "properties": properties, **more}


def shared(order: Order) -> list[Json]:
    """A cluster's firewall and placement group. Azure's default rules admit peers, and nobody else."""
    plan = order.plan
    sources = {"sourceAddressPrefixes": list(ssh_sources(plan))}
    rules: dict[str, Json] = {"ssh": {**sources, "destinationPortRanges": ["22"]}}
    if ports := list(plan.choice.resources.ports):
        rules["ports"] = {"sourceAddressPrefix": "*", "destinationPortRanges": ports}
    usual = {"direction": "Inbound", "access": "Allow", "protocol": "Tcp"}
    usual |= {"sourcePortRange": "*", "destinationAddressPrefix": "*"}
    listed = [
        {"name": name, "properties": {**usual, **rule, "priority": 1000 + index}}
        for index, (name, rule) in enumerate(rules.items())
    ]
    firewall = _resource(order, FIREWALLS, {"securityRules": listed})
    placement = _resource(order, PLACEMENTS, {"proximityPlacementGroupType": "Standard"})
    return [firewall, placement] if plan.num_nodes > 1 else [firewall]


def networking(order: Order) -> list[Json]:
    """The address and the interface that a machine needs first, in that order."""
    address = _resource(order, ADDRESSES, {"publicIPAllocationMethod": "Static"}, sku={"name": "Standard"})
    is_public = not uses_internal_ips(order.plan)
    link: Json = {"subnet": {"id": order.layout.pinned["subnet"]}}
    if is_public:
        link["publicIPAddress"] = {"id": address["id"], "properties": {"deleteOption": "Delete"}}
    properties = {
        "ipConfigurations": [{"name": "primary", "properties": link}],
        "networkSecurityGroup": {"id": _id(order, FIREWALLS, order.plan.backend_name)},
    }
    interface = _resource(order, INTERFACES, properties)
    return [address, interface] if is_public else [interface]


def machine(order: Order) -> Json:
    plan, layout = order.plan, order.layout
    resources, size = plan.choice.resources, plan.choice.offer.instance_type or ""
    ssd = "Premium_LRS" if has_premium_disks(size) else "StandardSSD_LRS"
    disk = {
        "createOption": "FromImage",
        "deleteOption": "Delete",
        "diskSizeGB": resources.disk_size or DEFAULT_DISK_GB,
        "managedDisk": {"storageAccountType": "Standard_LRS" if resources.disk_tier == "low" else ssd},
    }
    key = {"path": f"/home/{layout.user}/.ssh/authorized_keys", "keyData": order.public_key}
    interface = {"id": _id(order, INTERFACES, order.name), "properties": {"deleteOption": "Delete"}}
    properties: Json = {
        "hardwareProfile": {"vmSize": size},
        "storageProfile": {"imageReference": layout.pinned["image"], "osDisk": disk},
        "networkProfile": {"networkInterfaces": [interface]},
        "osProfile": {
            "computerName": order.name,
            "adminUsername": layout.user,
            "customData": base64.b64encode(order.user_data.encode()).decode(),
            "linuxConfiguration": {"disablePasswordAuthentication": True, "ssh": {"publicKeys": [key]}},
        },
    }
    if resources.use_spot:
        properties |= {"priority": "Spot", "evictionPolicy": "Delete", "billingProfile": {"maxPrice": -1}}
    if plan.num_nodes > 1:  # one data centre, also in a region that has no zones
        properties["proximityPlacementGroup"] = {"id": _id(order, PLACEMENTS, plan.backend_name)}
    body = _resource(order, MACHINES, properties)
    if identity := layout.pinned["identity"]:
        body["identity"] = {"type": "UserAssigned", "userAssignedIdentities": {identity: {}}}
    if zone := plan.choice.offer.zone:
        body["zones"] = [zone]
    return body
