"""What a back end has, and what a request would get from it."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from skyhop.spec.types import ResourceSpec


class Offer(Struct, frozen=True, omit_defaults=True):
    """One kind of machine in one place, out of which a node can be cut.

    Sizes are the most that one node can get; None means that the back end cannot tell.
    """

    provider: str
    region: str | None = None
    zone: str | None = None
    cpus: float | None = None
    memory_gb: float | None = None
    accelerator: str | None = None  # canonical name
    accelerator_count: int = 0
    any_accelerator: bool = False  # machines are unseen or made on demand, so rule no accelerator out
    spot: bool = False  # can provide spot machines too
    details: dict[str, Any] = {}  # the provider's own, handed back to it in the plan


class Choice(Struct, frozen=True, omit_defaults=True):
    """An offer, cut to the size of one of the task's alternatives. Sizes are per node."""

    offer: Offer
    resources: ResourceSpec
    cpus: float
    memory_gb: float
    accelerator: str | None = None
    accelerator_count: int = 0  # a fraction is rounded up: jobs share the device, clusters do not
