"""Admission of `launch` and `exec`: from a client's call to the submission that the server acts on."""

from __future__ import annotations

from msgspec.structs import replace

from skyhop.control.admission.chain import Admission, parse_one
from skyhop.control.admission.policy import Occasion
from skyhop.control.clusters.submission import Submission, resolve_autostop
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.placement.plan import Access
from skyhop.spec.types import WAIT_FOR_IGNORED, Autostop
from skyhop.wire.clusters import LaunchCall


async def admit(
    deps: Dependencies, call: LaunchCall, access: Access, *, user: str, is_launch: bool, dryrun: bool = False
) -> tuple[Submission, list[str]]:
    """Runs admission for a `launch` or an `exec`. Returns the submission, and warnings."""
    name, idle_minutes = call.cluster_name, call.idle_minutes_to_autostop
    task = parse_one(name, call.task)
    # The flags go into the task first, so that a policy has the last word.
    sets_autostop = is_launch or call.down
    if sets_autostop:
        flagged = resolve_autostop(task, idle_minutes, call.wait_for, down=call.down)
        task = replace(task, resources=tuple(replace(each, autostop=flagged) for each in task.resources))
    occasion = Occasion("launch" if is_launch else "exec", user, name, idle_minutes, call.down, dryrun)
    admission = Admission(deps, name, access, call.uploads, occasion, has_own_nodes=is_launch)
    [admitted] = await admission.admit([task])
    autostop = resolve_autostop(admitted.task, None, None, down=False)
    if call.wait_for and not isinstance(autostop, Autostop):
        admission.warnings.append(WAIT_FOR_IGNORED)
    submission = Submission.of(
        admitted,
        is_launch=is_launch,
        autostop=autostop if sets_autostop else None,
        retry_until_up=call.retry_until_up,
        no_setup=call.no_setup,
        fast=call.fast,
        command=call.caller.command_to_show(),
    )
    return submission, admission.warnings
