"""The base of the pool and service controllers, which creates and removes their members' clusters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from sqlalchemy import Connection

from skyhop.control.clusters import owned
from skyhop.control.clusters.commands import take_down
from skyhop.control.clusters.controller import ClusterController
from skyhop.control.replicaset.decide import ObservedMember, count_refusal
from skyhop.control.runtime.controller import Controller
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.control.runtime.result import Result
from skyhop.spec.errors import SkyhopError
from skyhop.store import rows
from skyhop.store.managed import Member, ReplicaSet
from skyhop.store.records import Cluster
from skyhop.wire.reasons import Reason

# In one transaction. A large set takes several passes, and holds nobody else up.
_MAX_CREATED_AT_ONCE = 20

_T = TypeVar("_T")


class ReplicaSetController(Controller[str]):
    def __init__(self, deps: Dependencies, clusters: ClusterController) -> None:
        super().__init__(deps)
        clusters.on_change.append(self._wake_owner)

    def _wake_owner(self, cluster: Cluster) -> None:
        if (owner := cluster.owner_ref) and owner.kind == self.kind:
            self.wake(owner.name)


def observe_members(db: Connection, members: Iterable[Member]) -> dict[int, ObservedMember]:
    return {
        each.number: ObservedMember(*found) for each in members if (found := owned.load(db, each.attempt))
    }


def create_members(step: Result, row: ReplicaSet, wanted: Sequence[_T], create: Callable[[_T], None]) -> None:
    """Calls `create` for each wanted member, until one is refused."""
    try:
        for each in wanted[:_MAX_CREATED_AT_ONCE]:
            create(each)
    except SkyhopError as error:
        count_refusal(row, Reason.from_error(error), step.now)
        step.requeue_now()


def remove_member(db: Connection, cluster: Cluster, now: float, *, purge: bool) -> None:
    take_down(cluster, now)
    cluster.purged |= purge
    rows.save_cluster(db, cluster)
