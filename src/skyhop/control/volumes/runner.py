"""The volume reconciler."""

from skyhop.control.clusters.runner import ClusterRunner
from skyhop.control.world import World


class VolumeRunner:
    def __init__(self, world: World, clusters: ClusterRunner) -> None:
        self._world = world

    async def start(self) -> None: ...

    async def close(self) -> None: ...
