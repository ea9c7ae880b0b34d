"""Creating and removing the clusters of a pool's workers or a service's replicas, in a transaction."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from sqlalchemy import Connection

from skyhop.control.clusters import owned
from skyhop.control.clusters.commands import take_down
from skyhop.control.replicaset.health import count_refusal
from skyhop.control.runtime.result import Result
from skyhop.spec.errors import SkyhopError
from skyhop.store import rows
from skyhop.store.managed import AdmittedTask, Member, ReplicaSet
from skyhop.store.records import Cluster, Job
from skyhop.wire.reasons import Reason

# In one transaction. A large set takes several passes, and holds nobody else up.
_MAX_CREATED_AT_ONCE = 20

_T = TypeVar("_T")


def identity(admitted: AdmittedTask) -> object:
    """What must be equal for a member to survive an update. The shell that the command ran in is no part."""
    return admitted.task, admitted.uploads, admitted.access.config, admitted.access.overrides


def load(db: Connection, members: Iterable[Member]) -> dict[int, tuple[Cluster, Job]]:
    """Each member's rows, by its number."""
    return {each.number: found for each in members if (found := owned.load(db, each.attempt))}


def create(step: Result, row: ReplicaSet, wanted: Sequence[_T], create_one: Callable[[_T], None]) -> None:
    """Calls `create_one` for each wanted member, until one is refused."""
    try:
        for each in wanted[:_MAX_CREATED_AT_ONCE]:
            create_one(each)
    except SkyhopError as error:
        count_refusal(row, Reason.from_error(error), step.now)
        step.requeue_now()


def remove(db: Connection, cluster: Cluster, now: float, *, purge: bool) -> None:
    take_down(cluster, now)
    cluster.purged |= purge
    rows.save_cluster(db, cluster)
