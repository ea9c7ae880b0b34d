"""What `prepare` looked up. It is stored with the plan, so later releases must be able to read it."""

from __future__ import annotations

from typing import Any

import msgspec

from skyhop.placement.plan import ClusterPlan


class SlurmResolvedConfig(msgspec.Struct, frozen=True, omit_defaults=True):
    base: str  # holds a folder for each of this installation's allocations on this Slurm cluster
    exports: dict[str, str] = {}
    max_time: str | None = None  # the partition's
    counts_memory: bool = True
    steps_share_gpus: bool = True  # from Slurm 22.05 on
    runtime: str = ""  # set for a container: "pyxis", or the path of apptainer
    timeout_s: int = -1
    excluded: tuple[str, ...] = ()  # the nodes of the clusters that it must keep apart from

    @classmethod
    def of(cls, plan: ClusterPlan) -> SlurmResolvedConfig:
        return msgspec.convert(plan.pinned, cls)

    def stored(self) -> dict[str, Any]:
        stored: dict[str, Any] = msgspec.to_builtins(self)
        return stored
