"""Everything about rented machines that is not a cloud's own API. These names are public, for plugins."""

from skyhop.providers.vm.api import Disk, Instance, Item, Layout, Mark, Order, Region, Throttled
from skyhop.providers.vm.provider import StoppableVMProvider, VMProvider
from skyhop.providers.vm.rest import Reply, Rest
from skyhop.providers.vm.settings import (
    container_image,
    machine_image,
    setting,
    ssh_sources,
    uses_internal_ips,
)

__all__ = [
    "Disk",
    "Instance",
    "Item",
    "Layout",
    "Mark",
    "Order",
    "Region",
    "Reply",
    "Rest",
    "StoppableVMProvider",
    "Throttled",
    "VMProvider",
    "container_image",
    "machine_image",
    "setting",
    "ssh_sources",
    "uses_internal_ips",
]
