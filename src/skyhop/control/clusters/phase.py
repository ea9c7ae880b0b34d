"""A cluster's phase: the one word for where it is in its life, derived from its row. Pure.

It is never stored, so it cannot disagree with the row. Users see `ClusterStatus`, which has SkyPilot's
coarser names: INIT alone covers most of them.
"""

from __future__ import annotations

from enum import StrEnum

from skyhop.store.records import Cluster
from skyhop.wire.statuses import ClusterStatus


class ClusterPhase(StrEnum):
    PENDING = "Pending"  # it has no place: one is being chosen, or it waits to try again
    PROVISIONING = "Provisioning"  # its nodes are being created, and it fails over if they do not come up
    READY = "Ready"
    UNKNOWN = "Unknown"  # the back end does not answer, or has lost touch with a node
    DEGRADED = "Degraded"  # a node is dead, and stays so until `launch` or `start`
    REPAIRING = "Repairing"  # after `launch` or `start`: dead nodes are being cleared away
    RESTARTING = "Restarting"  # it has been up, and its stopped or lost nodes are being started or made again
    AUTOSTOPPING = "Autostopping"  # its nodes are ending by their idle timer
    STOPPING = "Stopping"
    STOPPED = "Stopped"
    TERMINATING = "Terminating"
    TERMINATED = "Terminated"  # the back end shows nothing of it

    @property
    def is_launching(self) -> bool:
        """Whether it has yet to come up."""
        return self in (ClusterPhase.PENDING, ClusterPhase.PROVISIONING)

    @property
    def is_ending(self) -> bool:
        return self in (ClusterPhase.TERMINATING, ClusterPhase.TERMINATED)

    @property
    def is_running(self) -> bool:
        """Whether it has come up and nothing else is asked of it, however its nodes are doing."""
        return self == ClusterPhase.DEGRADED or self in _PHASE_BY_STATUS.values()

    @property
    def is_lost(self) -> bool:
        """Whether it will not become ready unless somebody asks, so that its owner should replace it."""
        is_stopping = self in (ClusterPhase.AUTOSTOPPING, ClusterPhase.STOPPING, ClusterPhase.STOPPED)
        return self == ClusterPhase.DEGRADED or is_stopping or self.is_ending


_PHASE_BY_STATUS = {
    ClusterStatus.UP: ClusterPhase.READY,
    ClusterStatus.UNKNOWN: ClusterPhase.UNKNOWN,
    ClusterStatus.AUTOSTOPPING: ClusterPhase.AUTOSTOPPING,
}


def phase(cluster: Cluster) -> ClusterPhase:
    if cluster.goal == "down":
        return ClusterPhase.TERMINATING if cluster.ended_at is None else ClusterPhase.TERMINATED
    if cluster.goal == "stopped":
        return ClusterPhase.STOPPED if cluster.status == ClusterStatus.STOPPED else ClusterPhase.STOPPING
    if cluster.bringing_up is None:
        return _PHASE_BY_STATUS.get(cluster.status, ClusterPhase.DEGRADED)
    if cluster.plan is None:
        return ClusterPhase.PENDING
    if not cluster.established:
        return ClusterPhase.PROVISIONING
    return ClusterPhase.REPAIRING if cluster.bringing_up == "clear" else ClusterPhase.RESTARTING
