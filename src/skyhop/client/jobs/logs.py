"""Reading a managed job's output, across its attempts and across broken connections."""

from __future__ import annotations

import codecs
import os
import sys
import time
from collections.abc import Iterator
from typing import IO, Any, Literal, overload

import msgspec

from skyhop.client.console import StatusLine, printable
from skyhop.client.jobs.managed import find, wait_for, why
from skyhop.client.logs import read_frames, writer
from skyhop.client.requests import get
from skyhop.client.retries import ConnectionLost, Retries
from skyhop.client.transport import Transport, url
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
        pieces = _frames(find(name, job_id), call, controller=controller)
        return codecs.iterdecode((body for kind, body in pieces if kind == Frame.DATA), "utf-8", "replace")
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
    """Returns the job as it stood at the end."""
    write, mid_line = writer(output), False
    with StatusLine(sys.stderr) as line:
        for kind, body in _frames(job_id, call, controller=controller):
            line.show(body.decode() if kind == Frame.NOTICE and not mid_line else "")
            if kind == Frame.DATA:
                write(body)
                mid_line = not body.endswith(b"\n")
            elif kind != Frame.NOTICE and mid_line:
                write(b"\n")
                mid_line = False
            if kind == Frame.NOTE:
                line.keep(printable(body.decode()))
            elif kind == Frame.END:
                return msgspec.json.decode(body, type=JobOutcome)
    raise AssertionError("frames end with END")


def exit_code(job: JobOutcome) -> JobExitCode:
    """An unfinished job, which only a reader that does not follow can meet, counts as a success."""
    return job.status.exit_code() if job.status.is_terminal() else JobExitCode.SUCCEEDED


def _frames(job_id: int, call: JobLogsCall, *, controller: bool) -> Iterator[tuple[Frame, bytes]]:
    return _events(job_id, call) if controller else _output(job_id, call)


def _output(job_id: int, call: JobLogsCall) -> Iterator[tuple[Frame, bytes]]:
    """SOURCE is passed on only where the output moves to another log."""
    transport, retries, source, written = Transport(), Retries(), "", ""
    noted: set[bytes] = set()
    while True:
        starts: dict[str, int] = {}
        try:
            with transport.open(
                "POST", url("jobs", job_id, "logs"), msgspec.json.encode(call), retries=retries
            ) as stream:
                for kind, offset, body in read_frames(stream):
                    if kind == Frame.SOURCE:
                        source = body.decode()
                        starts[source] = offset
                    elif kind == Frame.READY:
                        call.offsets, call.tail = call.offsets | starts, 0
                    elif kind == Frame.DATA:
                        if source != written:
                            yield Frame.SOURCE, b""
                        call.offsets[source], written = offset, source
                    if kind in (Frame.DATA, Frame.NOTICE):
                        retries.progressed()
                    if body and kind not in (Frame.SOURCE, Frame.READY) and body not in noted:
                        noted.update([body] if kind == Frame.NOTE else [])
                        yield kind, body
                    if kind == Frame.END:
                        return
        except ConnectionLost as error:
            retries.pause(error)


def _events(job_id: int, call: JobLogsCall) -> Iterator[tuple[Frame, bytes]]:
    after, patience_s = -1, 0
    while True:
        [job] = wait_for([job_id], None, patience_s)
        events = [
            event for event in get(why(job_id=job_id)).events if event.id > after and event.kind != "span"
        ]
        for event in events[-call.tail :] if after < 0 else events:
            stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event.at))
            yield Frame.DATA, f"{stamp}  {printable(event.message)}\n".encode()
        if job.status.is_terminal() or not call.follow:
            yield Frame.END, msgspec.json.encode(job)
            return
        after, patience_s = events[-1].id if events else after, _EVENTS_INTERVAL_S
