"""Submitting managed jobs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec

from skyhop.client.caller import caller
from skyhop.client.console import inform, warn
from skyhop.client.launching import as_spec, upload_task_files
from skyhop.client.requests import RequestId, run_now
from skyhop.client.transport import Transport, url
from skyhop.spec.errors import InvalidTaskError, NotSupportedError
from skyhop.spec.task_dump import dump_dag
from skyhop.spec.types import DagSpec
from skyhop.wire.jobs import MAX_NUM_JOBS, JobsLaunchCall, JobsSubmitted
from skyhop.wire.requests import RequestRecord

if TYPE_CHECKING:
    from skyhop.spec.objects import Dag, Task

_said: set[str] = set()


def launch(
    task: Task | Dag | DagSpec,
    name: str | None = None,
    pool: str | None = None,
    num_jobs: int | None = None,
    job_group: int | str | None = None,
    *,
    max_duration: float | None = None,
) -> RequestId[tuple[list[int], None]]:
    """Submit a task, a pipeline or a job group. Its files are captured now, and the client may then go.

    The result is the jobs' ids, and None where SkyPilot has its controller's handle. A job that has run for
    `max_duration` seconds, over all its attempts, fails.
    """
    if job_group is not None:
        raise NotSupportedError(
            "A job cannot join a group that is running. Put its task in the group's file."
        )
    if num_jobs is not None and not 1 <= num_jobs <= MAX_NUM_JOBS:
        raise InvalidTaskError(f"The number of jobs must be from 1 to {MAX_NUM_JOBS}, not {num_jobs}.")
    dag = as_spec(task)
    sent = {
        key: tree for each in dag.tasks for key, tree in upload_task_files(each, mounts=pool is None).items()
    }
    call = JobsLaunchCall(caller(), dump_dag(dag), sent, name, pool, num_jobs or 1, max_duration)

    def submit() -> tuple[list[int], None]:
        request = Transport().call("POST", url("jobs", "launch"), call, reply=RequestRecord)
        result = msgspec.convert(request.result, JobsSubmitted)
        for warning in result.warnings:
            warn(warning)
        if result.recovery and result.recovery not in _said:
            _said.add(result.recovery)
            inform(result.recovery)
        return result.job_ids, None

    return run_now(submit, call.caller.request_id)
