"""What one pass over a managed job observes, and its result: the new row, changes to clusters, and events."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from skyhop.control.runtime.result import Result
from skyhop.store.managed import Attempt, ManagedJob, TaskRun
from skyhop.store.records import Cluster, Job
from skyhop.wire.jobs import ManagedJobStatus
from skyhop.wire.reasons import NO_REASON, Reason
from skyhop.wire.requests import Event, EventKind


@dataclass(frozen=True)
class ObservedJob:
    now: float
    rows: Mapping[Attempt, tuple[Cluster, Job]] = field(default_factory=dict)
    has_turn: bool = False
    outranked: bool = False  # a job that should go first waits in the same lane
    room_appeared: bool = False
    behind: Collection[str] = ()  # clusters whose rows may be out of date
    callback_done: tuple[int, str] | None = None  # its serial, and a line for the job's events


@dataclass(frozen=True)
class StartAttempt:
    index: int  # of the task


@dataclass(frozen=True)
class EndAttempt:
    """Take the attempt's cluster down or, on a pool's worker, cancel its job."""

    attempt: Attempt


@dataclass(frozen=True)
class RetryNow:
    """Cut short the cluster's back-off, because room has appeared."""

    attempt: Attempt


@dataclass(frozen=True)
class AnnouncePeers:
    """Tell a member of a group where its peers are."""

    attempt: Attempt
    addresses: Mapping[str, str]


Change = StartAttempt | EndAttempt | RetryNow | AnnouncePeers


@dataclass
class JobStep(Result):
    job: ManagedJob
    observed: ObservedJob
    changes: list[Change] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)

    def add_event(self, kind: EventKind, task: TaskRun, message: str) -> None:
        self.events.append(
            Event(self.now, kind, f"{task.name}: {message}" if len(self.job.tasks) > 1 else message)
        )

    def set_status(self, task: TaskRun, status: ManagedJobStatus, reason: Reason = NO_REASON) -> None:
        """A change of status also adds an event, and queues the task's `event_callback`."""
        job = self.job
        if status != task.status:
            self.add_event(
                "phase", task, f"{status}. {reason}" if reason and status.is_terminal() else status
            )
            index = job.index_of(task)
            if index in job.has_callback and status != ManagedJobStatus.WINDING_DOWN:
                job.callbacks_made += 1
                job.callbacks += ((job.callbacks_made, index, status),)
        task.status = status
        task.set_reason(reason)
