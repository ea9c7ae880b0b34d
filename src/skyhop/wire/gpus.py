"""What the server reports about accelerators."""

from __future__ import annotations

from skyhop.wire.record import Record


class NodeInventory(Record):
    name: str
    accelerator: str | None  # None: it has none, or nothing names them
    total: int
    free: int | None  # None: the user may not see what is in use. 0 on a node that takes no work
    address: str | None = None  # external, else internal
    cordoned: bool = False
    ready: bool = True
    multi_host_tpu: bool = False  # part of a slice that tasks cannot use


class RegionInventory(Record):
    provider: str
    region: str | None
    nodes: tuple[NodeInventory, ...] = ()
    notes: tuple[str, ...] = ()
