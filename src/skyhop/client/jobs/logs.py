"""Reading a managed job's output, across its attempts and across broken connections."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from typing import IO, Any, Literal, overload

import msgspec

from skyhop.client.console import printable
from skyhop.client.jobs.managed import find, wait_for, why
from skyhop.client.logs import resumed_frames, text_of, write_frames
from skyhop.client.requests import get
from skyhop.client.transport import url
from skyhop.spec.errors import JobNotFoundError
from skyhop.wire.frames import Frame
from skyhop.wire.jobs import JobLogsCall, JobOutcome
from skyhop.wire.statuses import JobExitCode

_EVENTS_INTERVAL_S = 1


@overload
def tail_logs(
    name: str | None = ...,
    job_id: int | None = ...,
    follow: bool = ...,
    controller: bool = ...,
    refresh: bool = ...,
    tail: int | None = ...,
    output_stream: IO[Any] | None = ...,
    task: str | int | None = ...,
    *,
    preload_content: Literal[True] = ...,
) -> int: ...
@overload
def tail_logs(
    name: str | None = ...,
    job_id: int | None = ...,
    follow: bool = ...,
    controller: bool = ...,
    refresh: bool = ...,
    tail: int | None = ...,
    output_stream: None = ...,
    task: str | int | None = ...,
    *,
    preload_content: Literal[False],
) -> Iterator[str]: ...
def tail_logs(
    name: str | None = None,
    job_id: int | None = None,
    follow: bool = True,
    controller: bool = False,
    refresh: bool = False,
    tail: int | None = None,
    output_stream: IO[Any] | None = None,
    task: str | int | None = None,
    *,
    preload_content: bool = True,
) -> int | Iterator[str]:
    """Write a job's output (the latest job's by default) and return its `JobExitCode`.

    With `controller`, its events instead. Without `preload_content`, it returns the text piece by piece.
    """
    call = JobLogsCall(follow, max(0, tail or 0), task)
    if not preload_content:
        return text_of(_frames(find(name, job_id), call, controller=controller))
    try:
        return exit_code(
            copy_log(find(name, job_id), call, output_stream or sys.stdout, controller=controller)
        )
    except JobNotFoundError as error:
        print(error, file=sys.stderr)
        return JobExitCode.NOT_FOUND


def download_logs(
    name: str | None = None,
    job_id: int | None = None,
    refresh: bool = False,
    controller: bool = False,
    local_dir: str = "~/sky_logs",
) -> dict[int, str]:
    """Save the job's `run.log`, or its events as `controller.log`. Returns the folder, by job id."""
    [job] = wait_for([find(name, job_id)], None, 0)
    folder = os.path.join(os.path.expanduser(local_dir), "managed_jobs", f"{job.job_id}-{job.name}")
    os.makedirs(folder, exist_ok=True)
    with open(os.path.join(folder, "controller.log" if controller else "run.log"), "wb") as file:
        copy_log(job.job_id, JobLogsCall(), file, controller=controller)
    return {job.job_id: folder}


def copy_log(job_id: int, call: JobLogsCall, output: IO[Any], *, controller: bool = False) -> JobOutcome:
    """Writes the job's output or its events, and returns the job as it then is."""
    pieces = _frames(job_id, call, controller=controller)
    return msgspec.json.decode(write_frames(pieces, output, end_line=True), type=JobOutcome)


def exit_code(job: JobOutcome) -> JobExitCode:
    """An unfinished job, which only a reader that does not follow can meet, counts as a success."""
    return job.status.exit_code() if job.status.is_terminal() else JobExitCode.SUCCEEDED


def _frames(job_id: int, call: JobLogsCall, *, controller: bool) -> Iterator[tuple[Frame, bytes]]:
    return _events(job_id, call) if controller else _output(job_id, call)


def _output(job_id: int, call: JobLogsCall) -> Iterator[tuple[Frame, bytes]]:
    """The frames of all attempts' logs. SOURCE is passed on only where the output moves to another log."""
    source = written_source = ""
    starts: dict[str, int] = {}
    notes: set[bytes] = set()  # a resumed stream may repeat one

    def request() -> tuple[str, str, bytes]:
        starts.clear()
        return "POST", url("jobs", job_id, "logs"), msgspec.json.encode(call)

    for kind, offset, body in resumed_frames(request):
        if kind == Frame.SOURCE:
            source = body.decode()
            starts[source] = offset
        elif kind == Frame.READY:
            call.offsets, call.tail = call.offsets | starts, 0
        elif kind == Frame.DATA:
            if source != written_source:
                yield Frame.SOURCE, b""
            call.offsets[source], written_source = offset, source
            yield kind, body
        elif kind == Frame.NOTE:
            if body not in notes:
                notes.add(body)
                yield kind, body
        elif body:
            yield kind, body


def _events(job_id: int, call: JobLogsCall) -> Iterator[tuple[Frame, bytes]]:
    after, timeout_s = -1, 0
    while True:
        [job] = wait_for([job_id], None, timeout_s)
        events = [
            event for event in get(why(job_id=job_id)).events if event.id > after and event.kind != "span"
        ]
        for event in events[-call.tail :] if after < 0 else events:
            stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event.at))
            yield Frame.DATA, f"{stamp}  {printable(event.message)}\n".encode()
        if job.status.is_terminal() or not call.follow:
            yield Frame.END, msgspec.json.encode(job)
            return
        after, timeout_s = events[-1].id if events else after, _EVENTS_INTERVAL_S
