"""The accelerators that the back ends have."""

from skyhop.client.gpus import label, ls
from skyhop.wire.gpus import AcceleratorRecord, Inventory, NodeInventory, PlaceRecord

__all__ = ["AcceleratorRecord", "Inventory", "NodeInventory", "PlaceRecord", "label", "ls"]
