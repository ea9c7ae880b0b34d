"""From a client's call to the submission that the server will act on."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from skyhop.control.admission import policy
from skyhop.control.buckets.admission import admit_buckets
from skyhop.control.clusters.submission import Submission, check_runnable, resolve_autostop
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.control.volumes import mounts
from skyhop.placement.plan import Access
from skyhop.spec.errors import InvalidTaskError
from skyhop.spec.names import check_cluster_name
from skyhop.spec.task import parse_task
from skyhop.spec.types import Autostop
from skyhop.wire.clusters import LaunchCall
from skyhop.wire.files import Uploaded


async def admit(
    deps: Dependencies, call: LaunchCall, access: Access, *, user: str, is_launch: bool, dryrun: bool = False
) -> tuple[Submission, list[str]]:
    """Also returns warnings. The task is parsed again, because a client may send anything."""
    check_cluster_name(call.cluster_name)
    [task] = parse_task(call.task, substitute=False).dag.tasks
    occasion = policy.Occasion(
        "launch" if is_launch else "exec",
        user,
        call.cluster_name,
        call.idle_minutes_to_autostop,
        call.down,
        dryrun,
    )
    # The flags go into the task first, so that a policy has the last word.
    if is_launch or call.down:
        flagged = resolve_autostop(task, call.idle_minutes_to_autostop, call.wait_for, down=call.down)
        task = replace(task, resources=tuple(replace(each, autostop=flagged) for each in task.resources))
    task, access, warnings = await policy.apply(task, access, occasion)
    warnings += check_runnable(task)
    task, volumes = await mounts.resolve(deps, task) if is_launch else (task, ())
    if not dryrun:
        await check_uploads(deps, call.uploads)
    if is_launch:
        task, notes = await admit_buckets(deps, task, call.uploads, access, user, dryrun=dryrun)
        warnings += notes
    autostop = resolve_autostop(task, None, None, down=False)
    if call.wait_for and not isinstance(autostop, Autostop):
        warnings.append("--wait-for is ignored: this sets no autostop. Give idle minutes too, with -i.")
    submission = Submission(
        task,
        access,
        call.uploads,
        volumes,
        is_launch=is_launch,
        autostop=autostop if is_launch or call.down else None,
        retry_until_up=call.retry_until_up,
        no_setup=call.no_setup,
        fast=call.fast,
        command=call.caller.command_to_show(),
    )
    return submission, warnings


async def check_uploads(deps: Dependencies, uploads: Mapping[str, Uploaded]) -> None:
    for source, upload in uploads.items():
        if upload.login is None and not await deps.files.has_tree(upload.tree):
            raise InvalidTaskError(f"The upload of {source} is not on the server. Run the command again.")
