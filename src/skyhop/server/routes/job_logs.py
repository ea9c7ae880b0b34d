"""A managed job's output: the logs of all its attempts in one stream. `wire/frames.py` describes it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from skyhop.control.jobs import describe
from skyhop.control.jobs.cancel import chosen_tasks
from skyhop.server.calls import HEARTBEAT_S, body, context
from skyhop.server.context import Context
from skyhop.server.guard import allow
from skyhop.server.routes.jobs import catch_up, find, find_visible
from skyhop.store import managed_rows
from skyhop.store.logs import Log
from skyhop.store.managed import Attempt
from skyhop.wire.frames import Frame, frame
from skyhop.wire.jobs import JobLogsCall, JobOutcome

router = APIRouter(prefix="/api/v1/jobs")

_NOTICE_AFTER_S = 0.5


@dataclass(frozen=True)
class _Source:
    key: str
    attempt: Attempt
    log: Log
    banner: str
    is_live: bool


@router.post("/{job_id}/logs")
@allow("viewer", call=JobLogsCall, reply="application/octet-stream")
async def stream(request: Request, job_id: int) -> Response:
    call, ctx = await body(request, JobLogsCall), context(request)
    await catch_up(ctx)
    chosen_tasks(await find_visible(request, job_id), call.task)
    return StreamingResponse(_Reader(ctx, job_id, call).frames(), media_type="application/octet-stream")


class _Reader:
    def __init__(self, ctx: Context, job_id: int, call: JobLogsCall) -> None:
        self._ctx = ctx
        self._job_id = job_id
        self._call = call
        self._offsets = dict(call.offsets)
        self._current = ""

    async def frames(self) -> AsyncIterator[bytes]:
        deps, told, is_first = self._ctx.deps, "", True
        subject = managed_rows.subject(self._job_id)
        while True:
            with deps.signals.watch(subject) as job_changed, ExitStack() as stack:
                sources, outcome = await self._look()
                live = [source.attempt for source in sources if source.is_live]
                subjects = (deps.logs.subject(each.cluster_id, str(each.job_id)) for each in live)
                changed = stack.enter_context(deps.signals.watch(subject, *subjects))
                for attempt in live:
                    stack.enter_context(deps.logs.following(attempt.cluster_id))
                    await self._ctx.clusters.read_logs_now(attempt.cluster_id, wait=not self._call.follow)
                if is_first:
                    yield await self._skip_to_tail(sources) + frame(Frame.READY, 0)
                    is_first = False
                while True:
                    for piece in self._new_output(sources):
                        yield piece
                        await asyncio.sleep(0)  # sending to a reader that has left never waits
                    if outcome.status.is_terminal() or not self._call.follow:
                        yield frame(Frame.END, 0, msgspec.json.encode(outcome))
                        return
                    if job_changed.take():
                        break
                    reason = next((each.log.trouble for each in sources if each.log.trouble), outcome.reason)
                    if not await changed.wait(_NOTICE_AFTER_S if reason != told else HEARTBEAT_S):
                        yield frame(Frame.NOTICE, 0, reason.encode() if reason != told else b"")
                        told = reason

    async def _look(self) -> tuple[list[_Source], JobOutcome]:
        deps = self._ctx.deps
        job = await find(self._ctx, self._job_id)
        sources = []
        for task in chosen_tasks(job, self._call.task):
            for number, attempt in enumerate(task.history):
                key = deps.logs.subject(attempt.cluster_id, str(attempt.job_id))
                banner = f"Attempt {number + 1} of {task.name} starts." if number else ""
                log = deps.logs.get(attempt.cluster_id, str(attempt.job_id))
                sources.append(_Source(key, attempt, log, banner, attempt in (task.attempt, task.leaving)))
        return sources, describe.outcome(job, self._call.task)

    async def _skip_to_tail(self, sources: list[_Source]) -> bytes:
        """Tells the client where each log starts, so that it can resume there."""
        left, told = self._call.tail, b""
        for source in reversed(sources) if left else ():
            start, left = await source.log.tail(left) if left > 0 else (source.log.size, 0)
            self._offsets[source.key], self._current = start, source.key
            told += frame(Frame.SOURCE, start, source.key.encode())
        return told

    def _new_output(self, sources: list[_Source]) -> Iterator[bytes]:
        shared = sum(source.is_live for source in sources) > 1 and self._call.follow
        for source in sources:
            offset, end = self._offsets.get(source.key, 0), source.log.size
            while offset < end:
                offset = source.log.seek(offset)
                data = source.log.read(offset)
                if shared and source.is_live and offset + len(data) >= end:
                    # The rest of the line may come after another task's, so it waits for its end.
                    data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
                if not data:
                    break
                if self._current != source.key:
                    self._current = source.key
                    yield frame(Frame.SOURCE, offset, source.key.encode())
                if source.banner and offset == source.log.start:
                    yield frame(Frame.NOTE, 0, source.banner.encode())
                self._offsets[source.key] = offset = offset + len(data)
                yield frame(Frame.DATA, offset, data)
