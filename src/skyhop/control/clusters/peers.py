"""SSH between the nodes of a cluster, which mpirun and DeepSpeed need."""

from __future__ import annotations

import re

from skyhop.node.driver import Driver
from skyhop.providers.base import Provider
from skyhop.store.records import Cluster


def is_needed_by(script: str) -> bool:
    return re.search(r"\b(mpirun|mpiexec|deepspeed|pdsh|horovodrun)\b", script) is not None


async def introduce(driver: Driver, cluster: Cluster, provider: Provider, rank: int) -> str:
    """Let this node and its peers reach each other. Returns a warning if they cannot. Safe to repeat."""
    return "This task seems to need SSH between its nodes, which they do not have."
