"""The inputs of one decision, and the sheet on which its parts write their results."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from skyhop.control.clusters.jobs.assignment import NodeLoad
from skyhop.control.runtime.effects import Effect, Outcome
from skyhop.control.runtime.result import Result
from skyhop.node.journal import JobOnNode
from skyhop.placement.plan import role
from skyhop.providers.base import NodeState, Phase
from skyhop.spec.errors import AccessDenied, CommandError, InvalidRequest, SkyhopError
from skyhop.store.records import Cluster, Job, Request
from skyhop.wire.requests import Event, EventKind
from skyhop.wire.statuses import ClusterStatus

# Those who wait are told of a failure that may pass once it has lasted this long, and they have waited a bit.
PATIENCE_S = 30
MIN_WAIT_S = 10


@dataclass(frozen=True)
class NodeView:
    """What the server has read from a node."""

    uid: str
    connected: bool = False  # and has read all that there is
    final: bool = False  # its last report has been read
    following: Collection[int] = ()  # the jobs that `parts` would show
    parts: Mapping[int, JobOnNode] = field(default_factory=dict)  # by job id
    copied: Collection[int] = ()  # jobs that ended there, and whose output is all stored
    retiring: str | None = None
    retired: bool = False  # and its hooks' output is stored
    unsaved: bool = False  # as it retired, some writes did not reach their bucket
    behind: bool = False  # it holds more output than a look copies
    advanced_at: float = 0  # when output of a job that has ended was last stored
    stalled: str = ""  # why the server cannot store its output


@dataclass(frozen=True)
class BackendAbilities:
    stop: bool = False
    ports: bool = False
    remembers_exit: bool = False  # of this plan's nodes
    supply_mount_points: bool = False  # and it does not already


@dataclass(frozen=True)
class Blocker:
    error: SkyhopError
    since: float

    def deadline(self, waiting_since: float) -> float:
        if isinstance(self.error, AccessDenied | InvalidRequest | CommandError):
            return self.since
        return max(self.since + PATIENCE_S, waiting_since + MIN_WAIT_S)


@dataclass(frozen=True)
class ObservedCluster:
    """`outcomes` and `running` were noted before `nodes`, so what a finished action made is there."""

    now: float
    since: float  # when this server began to look
    nodes: Mapping[int, NodeState] | None = None  # None: unknown, or there is no plan
    unknown: Blocker | None = None
    views: Mapping[int, NodeView] = field(default_factory=dict)
    outcomes: Mapping[Effect, Outcome] = field(default_factory=dict)
    running: Collection[Effect] = ()
    abilities: BackendAbilities = BackendAbilities()
    unread: NodeLoad = field(default_factory=NodeLoad)  # of the waiting jobs that the pass was spared


@dataclass
class ClusterStep(Result):
    cluster: Cluster
    jobs: Sequence[Job]  # the unsealed ones, oldest first, less what `backlog` leaves out
    requests: Sequence[Request]  # the unfinished ones
    observed: ObservedCluster
    actions: list[Effect] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    blocker: Blocker | None = None
    caught_up: bool = True  # the records reflect all that can be known

    def run(self, action: Effect) -> Outcome | None:
        """Have `action` run, or stay done. Its outcome, if it has one yet."""
        self.actions.append(action)
        return self.observed.outcomes.get(action)

    def run_blocking(self, action: Effect) -> bool:
        """As `run`, where a failure holds up everyone who waits."""
        outcome = self.run(action)
        if outcome and outcome.error:
            self.block(Blocker(outcome.error, outcome.failing_since))
        return outcome is not None and outcome.error is None

    def block(self, blocker: Blocker) -> None:
        self.blocker = self.blocker or blocker

    def wait_for_blocker(self, waiting_since: float) -> SkyhopError | None:
        """Has someone wait until the blocker's deadline, and returns its error once that has passed."""
        if self.blocker is None:
            return None
        deadline = self.blocker.deadline(waiting_since)
        self.requeue_at(deadline)
        return self.blocker.error if self.now >= deadline else None

    def is_running(self, *kinds: type[Effect]) -> bool:
        return any(isinstance(action, kinds) for action in self.observed.running)

    def emit(self, kind: EventKind, message: str, request_id: str | None = None) -> None:
        self.events.append(Event(self.now, kind, message, request_id))

    def set_status(self, status: ClusterStatus, reason: str = "") -> None:
        if reason and reason != self.cluster.reason:
            self.emit("wait", reason)
        self.cluster.status, self.cluster.reason = status, reason

    @property
    def ranks(self) -> range:
        return range(self.cluster.spec.num_nodes)

    @property
    def open_jobs(self) -> list[Job]:
        return [job for job in self.jobs if not job.finished]

    def jobs_of(self, request: Request) -> list[Job]:
        return [self._by_id[job_id] for job_id in request.job_ids if job_id in self._by_id]

    @cached_property
    def _by_id(self) -> dict[int, Job]:
        return {job.id: job for job in self.jobs}

    def node(self, rank: int) -> NodeState | None:
        """The node that the record knows by that rank, if it still exists."""
        found = (self.observed.nodes or {}).get(rank)
        return found if found and found.uid == self.cluster.node_uids.get(rank) else None

    def view(self, rank: int) -> NodeView:
        uid = self.cluster.node_uids.get(rank, "")
        found = self.observed.views.get(rank)
        return found if found and found.uid == uid else NodeView(uid)

    def is_dead(self, rank: int) -> bool:
        node = self.node(rank)
        return node is None or node.phase in (Phase.TERMINATING, Phase.EXITED)

    def fate(self, rank: int) -> str:
        """What became of a dead or dying node."""
        node, retiring = self.node(rank), self.view(rank).retiring
        if retiring in ("autostop", "autodown"):
            return f"node {role(rank)} autostopped"
        if node is None:
            return f"node {role(rank)} is gone"
        return f"node {role(rank)} ended: {node.reason.rstrip('.') or 'it was shut down'}"
