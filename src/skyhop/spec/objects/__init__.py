"""The mutable objects of the SDK, as SkyPilot's scripts and admin policies know them."""

from skyhop.spec.objects.dag import Dag, DagExecution, dag_from_spec, to_spec
from skyhop.spec.objects.resources import AutostopWaitFor, Resources
from skyhop.spec.objects.storage import FileMountType, Storage, StorageMode, StoreType, Volume
from skyhop.spec.objects.task import Task, from_spec

__all__ = [
    "AutostopWaitFor",
    "Dag",
    "DagExecution",
    "FileMountType",
    "Resources",
    "Storage",
    "StorageMode",
    "StoreType",
    "Task",
    "Volume",
    "dag_from_spec",
    "from_spec",
    "to_spec",
]
