"""Lets a pass read only the jobs of a long queue that can need a decision.

While all of a cluster's nodes run, two kinds of job need no decision: those that wait on a node whose journal
has not named them, and those that are far from their turn to be delivered. A pass leaves both unread. In any
other state it reads every open job, as it does for a short queue.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from sqlalchemy import Connection

from skyhop.control.clusters.assignment import NodeLoad
from skyhop.control.clusters.phase import ClusterPhase, phase
from skyhop.control.clusters.step import ClusterStep, ObservedCluster
from skyhop.providers.base import Phase
from skyhop.store import rows
from skyhop.store.records import Cluster, Job, Request
from skyhop.wire.statuses import JobStatus

# How many of each kind a pass reads all the same: the first that wait on nodes, and the next to be delivered.
WINDOW = 8
_MAX_IDS = 500  # in one query


@dataclass(frozen=True)
class QueueSnapshot:
    jobs: Sequence[Job]
    requests: Sequence[Request]
    through: int  # no job up to this id was left out, unless it is parked
    asked: frozenset[int] | None = None  # None: all were read
    unread: NodeLoad = field(default_factory=NodeLoad)  # of the parked jobs that were left out


class QueueWindow:
    """Which of a cluster's jobs a pass reads. Only `update` changes it, and a full read rebuilds it."""

    def __init__(self) -> None:
        self.parked: dict[int, Job] = {}  # queued on a node, and left unread until its journal names them
        self.is_long = False  # False also has the next pass read everything
        self.has_unread = False  # there may be open jobs that it has yet to hear of
        self._load = NodeLoad()
        self._active: set[int] = set()
        self._mark = 0  # every open job up to this id is parked or active, and no later one is on a node

    def is_finished(self, job_id: int) -> bool:
        """Whether the job is known to have finished."""
        return job_id <= self._mark and job_id not in self._active and job_id not in self.parked

    def read(self, db: Connection, cluster: Cluster, observed: ObservedCluster) -> QueueSnapshot:
        may_skip = self.is_long and _may_skip_jobs(cluster, observed)
        if may_skip and (part := self._read_part(db, cluster, observed)):
            return part
        jobs, requests = rows.open_jobs(db, cluster.id), rows.open_requests(db, cluster.id)
        return QueueSnapshot(jobs, requests, cluster.jobs_made)

    def update(self, snapshot: QueueSnapshot, step: ClusterStep) -> bool:
        """Takes in a pass that has been stored. Returns whether there are new jobs for another to read."""
        if snapshot.asked is None:
            self.parked, self._load = {}, NodeLoad()
        jobs, before = step.open_jobs, self._mark
        # In order, so this stops at the first that has no node yet.
        later = [job for job in jobs if before < job.id <= snapshot.through]
        last_given = max((job.id for job in later if job.node_uids), default=before)
        self._mark = next((job.id - 1 for job in later if job.id > last_given), max(before, snapshot.through))
        known = {job.id: job for job in jobs if job.id <= self._mark}
        waiting = {job_id: job for job_id, job in known.items() if _is_still_queued(step, job)}
        for job_id in (snapshot.asked or frozenset()) - waiting.keys():
            if left := self.parked.pop(job_id, None):
                self._load.add(left, -1)
        for job in waiting.values():
            if job.id not in self.parked:
                self.parked[job.id] = job
                self._load.add(job)
        self._active = known.keys() - waiting.keys()
        self.has_unread = snapshot.through < step.cluster.jobs_made
        self.is_long = len(self.parked) > WINDOW or step.cluster.jobs_made - self._mark > WINDOW
        return self.has_unread and (self._mark > before or not self.is_long)

    def _read_part(self, db: Connection, cluster: Cluster, observed: ObservedCluster) -> QueueSnapshot | None:
        # Besides a pass, only `cancel` changes a job that is on a node, and its request says which.
        requests = rows.other_open_requests(db, cluster.id)
        coming = rows.next_open_ids(db, cluster.id, self._mark, max(1, WINDOW))
        through = coming[-1] if len(coming) == max(1, WINDOW) else cluster.jobs_made
        ids = frozenset().union(
            self._active,
            islice(self.parked, WINDOW),
            coming,
            *(view.parts for view in observed.views.values()),
            *(request.job_ids for request in requests),
        )
        if len(ids) > _MAX_IDS or not (jobs := rows.some_open_jobs(db, cluster.id, ids)):
            return None
        unread = self._load.plus((self.parked[job_id] for job_id in ids if job_id in self.parked), -1)
        return QueueSnapshot(jobs, requests + rows.open_submissions(db, jobs), through, ids, unread)


def _may_skip_jobs(cluster: Cluster, observed: ObservedCluster) -> bool:
    # The jobs of a cluster that has an owner are changed without a request, and are few.
    if cluster.owner or cluster.plan is None or phase(cluster) != ClusterPhase.READY:
        return False
    if observed.abilities.ports and cluster.plan.choice.resources.ports != cluster.opened_ports:
        return False  # if they cannot be opened, the launch that asked for them must be among the refused
    for rank in range(cluster.spec.num_nodes):
        node, view = (observed.nodes or {}).get(rank), observed.views.get(rank)
        if not (node and view and node.phase == Phase.RUNNING) or view.retiring:
            return False
        if not node.uid == view.uid == cluster.node_uids.get(rank):
            return False
    return True


def _is_still_queued(step: ClusterStep, job: Job) -> bool:
    if job.status != JobStatus.PENDING or not (job.delivered and job.node_uids) or job.verdict is not None:
        return False
    views = ((uid, step.view(rank)) for rank, uid in job.node_uids.items())
    return all(view.uid == uid and job.id not in view.parts for uid, view in views)
