"""Pools: workers that are set up once, and take managed jobs one after another."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import TYPE_CHECKING

from skyhop.client.caller import caller
from skyhop.client.clusters import parse_update_mode
from skyhop.client.console import warn
from skyhop.client.launching import as_spec, upload_task_files
from skyhop.client.requests import RequestId, run_now
from skyhop.client.transport import Transport, url
from skyhop.spec.errors import InvalidTaskError
from skyhop.spec.task_dump import dump_task
from skyhop.spec.types import DagSpec
from skyhop.wire.jobs import PoolApplyCall, PoolDownCall, PoolRecord
from skyhop.wire.requests import RequestRecord

if TYPE_CHECKING:
    from skyhop.spec.objects import Dag, Task


def pool_apply(
    task: Task | Dag | DagSpec | None,
    pool_name: str,
    mode: str | Enum = "rolling",
    workers: int | None = None,
) -> RequestId[None]:
    """Make or update a pool, without waiting for its workers. With no task, only `workers` changes.

    New workers take jobs as each is ready with the `mode` `rolling`, or once all are with `blue_green`.
    """
    call = PoolApplyCall(caller(), pool_name, workers=workers, mode=parse_update_mode(mode))
    if task is not None:
        first, *others = as_spec(task).tasks
        if others:
            raise InvalidTaskError("A pool is made from one task, and this file has several.")
        call.task, call.uploads = dump_task(first), upload_task_files(first, mounts=True)

    def apply() -> None:
        for warning in Transport().call("POST", url("pools", "apply"), call, reply=RequestRecord).result:
            warn(warning)

    return run_now(apply, call.caller.request_id)


def pool_status(pool_names: str | Sequence[str] | None = None) -> RequestId[list[PoolRecord]]:
    """List pools with their workers. Names may be globs."""
    return run_now(lambda: _status(pool_names))


def pool_down(
    pool_names: str | Sequence[str] | None = None, all: bool = False, purge: bool = False
) -> RequestId[None]:
    """Cancel the pools' jobs and remove their workers. `purge` forgets workers that cannot be removed."""
    if all == bool(pool_names):
        raise InvalidTaskError("Name the pools, or ask for all of them.")

    def down() -> None:
        asked = [pool_names] if isinstance(pool_names, str) else pool_names
        call = PoolDownCall(list(asked or (pool.name for pool in _status(None))), purge)
        Transport().call("POST", url("pools", "down"), call, reply=type(None))

    return run_now(down)


def _status(names: str | Sequence[str] | None) -> list[PoolRecord]:
    return Transport().call("GET", url("pools", name=names), reply=list[PoolRecord])
