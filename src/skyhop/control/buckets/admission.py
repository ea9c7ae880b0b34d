"""From a task's `file_mounts` to the buckets that its nodes will get."""

from __future__ import annotations

from collections.abc import Mapping

from skyhop.control.runtime.dependencies import Dependencies
from skyhop.placement.plan import Access
from skyhop.spec.types import TaskSpec
from skyhop.wire.files import Uploaded, is_url


async def admit_buckets(
    deps: Dependencies,
    task: TaskSpec,
    uploads: Mapping[str, Uploaded],
    access: Access,
    user: str,
    *,
    dryrun: bool = False,
) -> tuple[TaskSpec, list[str]]:
    """The task with its `buckets`, and warnings. Named buckets are made here, unless it is a dry run."""
    if all(isinstance(source, str) and not is_url(source) for source in task.file_mounts.values()):
        return task, []
    from skyhop.control.buckets.binding import Binder

    return await Binder(deps, uploads, access, user, dryrun).bind(task)
