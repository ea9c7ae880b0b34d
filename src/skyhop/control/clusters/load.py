"""What each node of a cluster has been given, running or not. Pure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from skyhop.node.boot import job_slots
from skyhop.placement.plan import ClusterPlan
from skyhop.store.records import Job


class Load:
    def __init__(self) -> None:
        self._milli: Counter[int] = Counter()
        self._jobs: Counter[int] = Counter()

    def add(self, job: Job, times: int = 1) -> None:
        for rank in job.ranks:
            self._milli[rank] += times * job.milli_devices
            self._jobs[rank] += times

    def plus(self, jobs: Iterable[Job], times: int = 1) -> Load:
        total = Load()
        total._milli, total._jobs = self._milli.copy(), self._jobs.copy()
        for job in jobs:
            total.add(job, times)
        return total

    def has_room(self, plan: ClusterPlan, rank: int, job: Job) -> bool:
        devices_fit = self._milli[rank] + job.milli_devices <= plan.choice.accelerator_count * 1000
        return devices_fit and self._jobs[rank] < job_slots(plan.choice.cpus)

    def order(self, plan: ClusterPlan, rank: int, job: Job) -> tuple[int, int, int]:
        """The lowest rank with room, so that small jobs run on the head; else the least loaded."""
        return (0, 0, rank) if self.has_room(plan, rank, job) else (self._milli[rank], self._jobs[rank], rank)
