"""The inputs of one decision about a managed job, and the sheet on which it writes its results."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from skyhop.control.jobs.changes import Change
from skyhop.control.runtime.result import Result
from skyhop.store.managed import Attempt, ManagedJob, TaskRun
from skyhop.store.records import Cluster, Job
from skyhop.wire.jobs import ManagedJobStatus
from skyhop.wire.requests import Event, EventKind


@dataclass(frozen=True)
class ObservedJob:
    now: float
    rows: Mapping[Attempt, tuple[Cluster, Job]] = field(default_factory=dict)
    has_turn: bool = False
    outranked: bool = False  # a job that should go first waits in the same lane
    room_appeared: bool = False
    behind: Collection[str] = ()  # clusters whose rows may be out of date
    callback_done: tuple[int, str] | None = None  # its serial, and what it had to say


@dataclass
class JobStep(Result):
    job: ManagedJob
    given: ObservedJob
    changes: list[Change] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)

    def tell(self, kind: EventKind, task: TaskRun, message: str) -> None:
        self.events.append(Event(self.now, kind, f"{task.name}: " * (len(self.job.tasks) > 1) + message))

    def show(self, task: TaskRun, status: ManagedJobStatus, reason: str = "") -> None:
        job = self.job
        if status != task.status:
            self.tell("phase", task, f"{status}. {reason}" if reason and status.is_terminal() else status)
            index = next(index for index, each in enumerate(job.tasks) if each is task)
            if index in job.has_callback and status != ManagedJobStatus.WINDING_DOWN:
                job.callbacks_made += 1
                job.callbacks += ((job.callbacks_made, index, status),)
        task.status, task.reason = status, reason
