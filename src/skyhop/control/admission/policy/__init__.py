"""The admin policy, applied to the final task and config of every launch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from skyhop.spec.config import merge, without_server_keys

if TYPE_CHECKING:
    from skyhop.placement.plan import Access
    from skyhop.spec.types import TaskSpec


@dataclass(frozen=True)
class Occasion:
    request_name: str  # launch, exec, jobs.launch or jobs.pool_apply
    user: str
    cluster_name: str | None = None
    idle_minutes_to_autostop: int | None = None
    down: bool = False
    dryrun: bool = False


async def apply(task: TaskSpec, access: Access, occasion: Occasion) -> tuple[TaskSpec, Access, list[str]]:
    """`access.overrides` comes in as `--config` alone, and goes out with the task's `config` under it.

    Where a policy changes the config, all of it goes out as `access.config`, with nothing left to beat it.
    """
    if access.confined:
        from skyhop.control.admission import allowlist

        allowlist.check_task(task, access)
    if access.config.get("admin_policy"):
        from skyhop.control.admission.policy.review import review  # a server with no policy pays nothing

        return await review(task, access, occasion)
    return task, layered(task, access), []


def layered(task: TaskSpec, access: Access) -> Access:
    return replace(access, overrides=merge(without_server_keys(task.config)[0], access.overrides))
