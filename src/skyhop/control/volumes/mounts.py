"""The volumes that a task mounts."""

from sqlalchemy import Connection

from skyhop.control.world import World
from skyhop.placement.plan import VolumeMount
from skyhop.spec.errors import NotSupportedError
from skyhop.spec.types import TaskSpec
from skyhop.store.records import Cluster


async def resolve(world: World, task: TaskSpec) -> tuple[TaskSpec, tuple[VolumeMount, ...]]:
    """The task, pinned to where its volumes are, and the mounts."""
    if task.volumes:
        raise NotSupportedError("skyhop does not mount volumes yet. Remove `volumes` from the task.")
    return task, ()


def claim(db: Connection, cluster: Cluster) -> None:
    """In the transaction that adds `cluster`: refuses a volume that is going, or that cannot be shared."""
