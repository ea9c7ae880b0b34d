"""Streams the output of a job as it grows. `wire/frames.py` describes the stream."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass

import msgspec
from sqlalchemy import Connection

from skyhop.control.api.jobs import require_job
from skyhop.control.clusters import describe as describe_cluster
from skyhop.control.jobs import describe as describe_job
from skyhop.control.jobs.commands import chosen_tasks
from skyhop.control.manager import Manager
from skyhop.store import managed_rows, rows
from skyhop.store.logs import Log, LogStore
from skyhop.store.managed import ManagedJob
from skyhop.store.signals import Signal
from skyhop.wire.frames import Frame, frame
from skyhop.wire.jobs import JobLogsCall
from skyhop.wire.liveness import HEARTBEAT_S
from skyhop.wire.reasons import Reason
from skyhop.wire.statuses import JobStatus

# A wait that ends sooner than this is not worth a line.
_NOTICE_AFTER_S = 0.5


@dataclass(frozen=True)
class FollowedLog:
    cluster_id: str
    name: str
    is_live: bool = True
    banner: str = ""  # shown before its first line

    @property
    def key(self) -> str:
        return LogStore.subject(self.cluster_id, self.name)


@dataclass(frozen=True)
class _JobState:
    sources: Sequence[FollowedLog]
    record: object  # sent with the last frame
    is_finished: bool
    reason: str = ""  # why no output is coming
    has_more_detail: bool = False  # reading it `in_detail` may give a better reason


@asynccontextmanager
async def watch_logs(
    manager: Manager, subject: str, sources: Sequence[FollowedLog], *, wait: bool = False
) -> AsyncIterator[Signal]:
    """Has the live sources copied from their nodes without delay, and signals their growth.

    A change to the row `subject` is signalled too. With `wait`, what the nodes hold is copied first.
    """
    live = [source for source in sources if source.is_live]
    with manager.deps.signals.watch(subject, *(each.key for each in live)) as changed, ExitStack() as stack:
        for source in live:
            stack.enter_context(manager.deps.logs.following(source.cluster_id))
            await manager.clusters.read_logs_now(source.cluster_id, wait=wait)
        yield changed


class LogFollower(ABC):
    """Follows a list of logs that belong to one job, and reads that list again when the job changes."""

    def __init__(
        self, manager: Manager, subject: str, sources: Sequence[FollowedLog], *, follow: bool
    ) -> None:
        self._manager, self._subject, self._sources, self._follow = manager, subject, sources, follow
        self._logs: dict[str, Log] = {}  # retention spares a log for as long as it is held
        self._offsets: dict[str, int] = {}

    @abstractmethod
    def _read_job(self, db: Connection, in_detail: bool) -> _JobState: ...

    @abstractmethod
    async def _opening(self) -> bytes:
        """The frames that tell the client where to resume, should the stream break before any output."""

    @abstractmethod
    def _heartbeat(self) -> bytes: ...

    def _before_output(self, source: FollowedLog, offset: int) -> bytes:
        return b""

    def _position(self) -> int:
        """The offset in frames that are of no particular log."""
        return 0

    async def frames(self) -> AsyncIterator[bytes]:
        last_notice = ""
        with self._manager.deps.signals.watch(self._subject) as job_changed:
            async with AsyncExitStack() as watches:
                changed = await self._watch(watches)
                yield await self._opening()
                job = await self._load(in_detail=not self._follow)
                while True:
                    if job.sources != self._sources:
                        self._sources = job.sources
                        changed = await self._watch(watches)
                    # The job was read first: if it had finished, this is all the output that there is.
                    for piece in self._new_output():
                        yield piece
                        await asyncio.sleep(0)  # sending to a reader that has left never waits
                    if job.is_finished or not self._follow:
                        yield frame(Frame.END, self._position(), msgspec.json.encode(job.record))
                        return
                    if job_changed.take():
                        job = await self._load(in_detail=False)
                        continue
                    may_notify = job.has_more_detail or self._reason(job) != last_notice
                    if await changed.wait(_NOTICE_AFTER_S if may_notify else HEARTBEAT_S):
                        continue
                    if job.has_more_detail:
                        job = await self._load(in_detail=True)
                    if self._reason(job) == last_notice:
                        yield self._heartbeat()
                    else:
                        last_notice = self._reason(job)
                        yield frame(Frame.NOTICE, self._position(), last_notice.encode())

    async def _watch(self, watches: AsyncExitStack) -> Signal:
        logs = self._manager.deps.logs
        self._logs = {source.key: logs.get(source.cluster_id, source.name) for source in self._sources}
        await watches.aclose()
        watch = watch_logs(self._manager, self._subject, self._sources, wait=not self._follow)
        return await watches.enter_async_context(watch)

    async def _load(self, *, in_detail: bool) -> _JobState:
        return await self._manager.deps.db.run(lambda db: self._read_job(db, in_detail))

    def _reason(self, job: _JobState) -> str:
        return next((log.trouble for log in self._logs.values() if log.trouble), job.reason)

    def _new_output(self) -> Iterator[bytes]:
        is_interleaved = self._follow and sum(source.is_live for source in self._sources) > 1
        for source in self._sources:
            log = self._logs[key := source.key]
            offset, end = self._offsets.get(key, 0), log.size
            while offset < end:
                offset = log.seek(offset)
                data = log.read(offset)
                if is_interleaved and source.is_live and offset + len(data) >= end:
                    # The rest of the line may come after another task's, so it waits for its end.
                    data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
                if not data:
                    break
                self._offsets[key] = offset + len(data)
                yield self._before_output(source, offset) + frame(Frame.DATA, offset + len(data), data)
                offset += len(data)


class ClusterLogFollower(LogFollower):
    """One log of a cluster: a job's or a hook's."""

    def __init__(self, manager: Manager, source: FollowedLog, offset: int, *, follow: bool) -> None:
        super().__init__(manager, source.cluster_id, [source], follow=follow)
        self._source = source
        self._offsets[source.key] = offset

    def _read_job(self, db: Connection, in_detail: bool) -> _JobState:
        """Why a job waits takes the whole queue to tell, so that is left until it can be shown."""
        cluster_id, name = self._source.cluster_id, self._source.name
        cluster = rows.cluster(db, cluster_id)
        job = rows.job(db, cluster_id, int(name)) if name.isdigit() else None
        if cluster is None or job is None:
            return _JobState(self._sources, None, is_finished=True)
        is_queued = job.status == JobStatus.PENDING
        jobs = rows.open_jobs(db, cluster_id) if is_queued and in_detail else [job]
        record = next(each for each in describe_cluster.job_records(cluster, jobs) if each.job_id == job.id)
        reason = "" if record.status.is_terminal() else str(Reason.of(record))
        return _JobState(self._sources, record, job.finished, reason, is_queued and not in_detail)

    async def _opening(self) -> bytes:
        return self._heartbeat()

    def _heartbeat(self) -> bytes:
        return frame(Frame.DATA, self._position())

    def _position(self) -> int:
        return self._offsets[self._source.key]


class ManagedJobFollower(LogFollower):
    """The logs of all attempts of a managed job."""

    def __init__(self, manager: Manager, job: ManagedJob, call: JobLogsCall) -> None:
        self._job_id, self._call = job.id, call
        super().__init__(manager, managed_rows.subject(job.id), self._attempts(job), follow=call.follow)
        self._offsets.update(call.offsets)
        self._current_key = ""

    def _attempts(self, job: ManagedJob) -> list[FollowedLog]:
        return [
            FollowedLog(
                attempt.cluster_id,
                str(attempt.job_id),
                is_live=attempt in (task.attempt, task.leaving),
                banner=describe_job.restart_notice(task, number) if number > 1 else "",
            )
            for task in chosen_tasks(job, self._call.task)
            for number, attempt in enumerate(task.history, 1)
        ]

    def _read_job(self, db: Connection, in_detail: bool) -> _JobState:
        job = require_job(db, self._job_id)
        outcome = describe_job.outcome(job, self._call.task)
        return _JobState(self._attempts(job), outcome, outcome.status.is_terminal(), str(Reason.of(outcome)))

    async def _opening(self) -> bytes:
        lines, starts = self._call.tail, b""
        for key, log in reversed(self._logs.items()) if lines else ():
            start, lines = await log.tail(lines) if lines > 0 else (log.size, 0)
            self._offsets[key], self._current_key = start, key
            starts += frame(Frame.SOURCE, start, key.encode())
        return starts + frame(Frame.READY, 0)

    def _heartbeat(self) -> bytes:
        return frame(Frame.NOTICE, 0)

    def _before_output(self, source: FollowedLog, offset: int) -> bytes:
        frames = b""
        if source.key != self._current_key:
            self._current_key = source.key
            frames += frame(Frame.SOURCE, offset, source.key.encode())
        if source.banner and offset == self._logs[source.key].start:
            frames += frame(Frame.NOTE, 0, source.banner.encode())
        return frames
