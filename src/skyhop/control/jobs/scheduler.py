"""Whose turn it is to launch. No I/O, and nothing that the jobs' rows could not rebuild.

Jobs that ask for the same thing share a lane, and only the first of a lane looks for room. So they start in
order, ten thousand of them cost the back end one pending node, and a lane that is stuck holds up no other.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field

from skyhop.store.managed import ManagedJob, Turn

Order = tuple[int, int]


@dataclass
class _Lane:
    waiting: list[Order] = field(default_factory=list)  # a heap, which may hold jobs that have left
    seekers: set[int] = field(default_factory=set)


@dataclass
class _Backend:
    limit: int = 1
    lanes: dict[str, _Lane] = field(default_factory=dict)
    launching: set[int] = field(default_factory=set)


@dataclass(frozen=True, slots=True)
class _Ticket:
    backend: str
    lane: str
    order: Order
    turn: Turn


class Scheduler:
    def __init__(self, wake: Callable[[int], None]) -> None:
        self._wake = wake
        self._backends: dict[str, _Backend] = {}
        self._tickets: dict[int, _Ticket] = {}

    def has_turn(self, job_id: int) -> bool:
        return job_id in self._tickets and self._tickets[job_id].turn in ("seeking", "stalled")

    def is_outranked(self, job_id: int) -> bool:
        if not self.has_turn(job_id):
            return False
        ticket = self._tickets[job_id]
        first = self._first(ticket.lane, self._backends[ticket.backend].lanes[ticket.lane])
        return first is not None and first < ticket.order

    def seekers(self, backend: str | None = None) -> list[int]:
        backends = (each for name, each in self._backends.items() if backend in (None, name))
        return [job for each in backends for lane in each.lanes.values() for job in lane.seekers]

    def restore(self, jobs: list[ManagedJob]) -> None:
        """All at once, so that no job is given a turn before its betters are known."""
        for job in jobs:
            self._file(job)
        for name in list(self._backends):
            self._deal(name)

    def report(self, job: ManagedJob, *, had_turn: bool = False) -> None:
        """`had_turn` is what the job was told before it decided: a turn that came since is kept."""
        old, lane = self._tickets.get(job.id), job.lanes[job.lane_index]
        is_unused = (
            old and old.lane == lane and job.turn == "waiting" and self.has_turn(job.id) and not had_turn
        )
        if not is_unused and (old and (old.lane, old.turn)) != (job.turn and (lane, job.turn)):
            self._file(job)
            self._deal(job.backend)

    def forget(self, job_id: int) -> None:
        if old := self._take_back(job_id):
            self._deal(old.backend)

    def _take_back(self, job_id: int) -> _Ticket | None:
        if old := self._tickets.pop(job_id, None):
            backend = self._backends[old.backend]
            backend.launching.discard(job_id)
            if old.lane in backend.lanes:
                backend.lanes[old.lane].seekers.discard(job_id)
        return old

    def _file(self, job: ManagedJob) -> None:
        backend = self._backends.setdefault(job.backend, _Backend())
        if not self._take_back(job.id) and job.turn is not None:
            backend.limit = job.launch_limit
        if job.turn is not None:
            self._issue(
                job.id, _Ticket(job.backend, job.lanes[job.lane_index], (-job.priority, job.id), job.turn)
            )

    def _issue(self, job_id: int, ticket: _Ticket) -> None:
        backend = self._backends[ticket.backend]
        lane = backend.lanes.setdefault(ticket.lane, _Lane())
        self._tickets[job_id] = ticket
        if ticket.turn in ("seeking", "launching"):
            backend.launching.add(job_id)
        if ticket.turn in ("seeking", "stalled"):
            lane.seekers.add(job_id)
        elif ticket.turn == "waiting":
            heapq.heappush(lane.waiting, ticket.order)
            for seeker in lane.seekers:
                if ticket.order < self._tickets[seeker].order:
                    self._wake(seeker)

    def _deal(self, name: str) -> None:
        backend = self._backends[name]
        free = []
        for key, lane in list(backend.lanes.items()):
            if not lane.seekers:
                if (first := self._first(key, lane)) is None:
                    del backend.lanes[key]
                else:
                    free.append((first, key))
        for order, key in heapq.nsmallest(max(0, backend.limit - len(backend.launching)), free):
            self._issue(order[1], _Ticket(name, key, order, "seeking"))
            self._wake(order[1])

    def _first(self, key: str, lane: _Lane) -> Order | None:
        while lane.waiting:
            ticket = self._tickets.get(lane.waiting[0][1])
            if ticket and (ticket.turn, ticket.lane) == ("waiting", key):
                return lane.waiting[0]
            heapq.heappop(lane.waiting)
        return None
