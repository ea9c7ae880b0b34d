"""Whose turn it is to launch. No I/O, and nothing that the jobs' rows could not rebuild.

Jobs that ask for the same thing share a lane, and only the first of a lane looks for room. So they start in
order, ten thousand of them cost the back end one pending node, and a lane that is stuck holds up no other.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field

from skyhop.store.managed import ManagedJob, Turn

SortKey = tuple[int, int]  # the negated priority, and the job's id


@dataclass
class _Lane:
    waiting: list[SortKey] = field(default_factory=list)  # a heap, which may hold jobs that have left
    turn_holders: set[int] = field(default_factory=set)


@dataclass
class _Backend:
    limit: int = 1
    lanes: dict[str, _Lane] = field(default_factory=dict)
    launching: set[int] = field(default_factory=set)


@dataclass(frozen=True, slots=True)
class _Ticket:
    """A job's place and state in the scheduler."""

    backend: str
    lane: str
    sort_key: SortKey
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
        first = self._first_waiting(ticket.lane, self._backends[ticket.backend].lanes[ticket.lane])
        return first is not None and first < ticket.sort_key

    def turn_holders(self, backend: str | None = None) -> list[int]:
        backends = (each for name, each in self._backends.items() if backend in (None, name))
        return [job for each in backends for lane in each.lanes.values() for job in lane.turn_holders]

    def restore(self, jobs: list[ManagedJob]) -> None:
        """Enters all the jobs before it gives any turn, so that they start in order after a restart."""
        for job in jobs:
            self._enter(job)
        for name in list(self._backends):
            self._give_turns(name)

    def report(self, job: ManagedJob, *, had_turn: bool = False) -> None:
        """Takes the job's state after a pass. `had_turn` is what that pass was told."""
        old, lane = self._tickets.get(job.id), job.lanes[job.lane_index]
        if old is None:
            has_changed = job.turn is not None
        else:
            # A turn that was given during the pass is kept, although the job still says that it waits.
            has_new_turn = job.turn == "waiting" and self.has_turn(job.id) and not had_turn
            has_changed = old.lane != lane or (old.turn != job.turn and not has_new_turn)
        if has_changed:
            self._enter(job)
            self._give_turns(job.backend)

    def forget(self, job_id: int) -> None:
        if old := self._remove(job_id):
            self._give_turns(old.backend)

    def _remove(self, job_id: int) -> _Ticket | None:
        if old := self._tickets.pop(job_id, None):
            backend = self._backends[old.backend]
            backend.launching.discard(job_id)
            if old.lane in backend.lanes:
                backend.lanes[old.lane].turn_holders.discard(job_id)
        return old

    def _enter(self, job: ManagedJob) -> None:
        backend = self._backends.setdefault(job.backend, _Backend())
        if not self._remove(job.id) and job.turn is not None:
            backend.limit = job.launch_limit
        if job.turn is not None:
            ticket = _Ticket(job.backend, job.lanes[job.lane_index], (-job.priority, job.id), job.turn)
            self._set_ticket(job.id, ticket)

    def _set_ticket(self, job_id: int, ticket: _Ticket) -> None:
        backend = self._backends[ticket.backend]
        lane = backend.lanes.setdefault(ticket.lane, _Lane())
        self._tickets[job_id] = ticket
        if ticket.turn in ("seeking", "launching"):
            backend.launching.add(job_id)
        if ticket.turn in ("seeking", "stalled"):
            lane.turn_holders.add(job_id)
        elif ticket.turn == "waiting":
            heapq.heappush(lane.waiting, ticket.sort_key)
            for holder in lane.turn_holders:
                if ticket.sort_key < self._tickets[holder].sort_key:
                    self._wake(holder)

    def _give_turns(self, name: str) -> None:
        """Wakes the first job of each lane in which none has the turn, up to the back end's limit."""
        backend = self._backends[name]
        free = []
        for key, lane in [(key, lane) for key, lane in backend.lanes.items() if not lane.turn_holders]:
            if first := self._first_waiting(key, lane):
                free.append((first, key))
            else:
                del backend.lanes[key]
        for first, key in heapq.nsmallest(max(0, backend.limit - len(backend.launching)), free):
            self._set_ticket(first[1], _Ticket(name, key, first, "seeking"))
            self._wake(first[1])

    def _first_waiting(self, key: str, lane: _Lane) -> SortKey | None:
        while lane.waiting:
            ticket = self._tickets.get(lane.waiting[0][1])
            if ticket and (ticket.turn, ticket.lane) == ("waiting", key):
                return lane.waiting[0]
            heapq.heappop(lane.waiting)
        return None
