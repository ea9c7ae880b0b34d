"""The accelerators that the back ends have."""

from skyhop.client.accelerators import label, ls
from skyhop.wire.accelerators import AcceleratorRecord, Inventory, PlaceRecord
from skyhop.wire.gpus import NodeInventory

__all__ = ["AcceleratorRecord", "Inventory", "NodeInventory", "PlaceRecord", "label", "ls"]
