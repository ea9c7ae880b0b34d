"""The admin policy: what it is told and what it answers. `review.py` asks it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from skyhop.spec.config import merge, without_server_keys

if TYPE_CHECKING:
    from skyhop.placement.plan import Access
    from skyhop.spec.types import TaskSpec

TIME_LIMIT_S = 30
MAX_ANSWER_BYTES = 16 << 20
TOO_LARGE = f"answered with more than {MAX_ANSWER_BYTES >> 20} MiB, so the request is rejected."


class PolicyAnswer(Struct, omit_defaults=True):
    """What comes back from a policy, whether it runs in a worker process or at a URL."""

    mutated: str = ""  # an encoded `MutatedUserRequest`
    refusal: str = ""  # ends the sentence "The admin policy NAME ..."
    assigned: list[tuple[str, ...]] = []  # config paths that it set, even to the value that they had
    outdated: bool = False  # its source has changed since this worker imported it, and nothing was run


@dataclass(frozen=True)
class Occasion:
    """What a policy is told about the call, besides the task and the config."""

    request_name: str  # a value of `AdminPolicyRequestName`, such as launch or serve.up
    user: str
    cluster_name: str | None = None
    idle_minutes_to_autostop: int | None = None
    down: bool = False
    dryrun: bool = False


def with_task_config(task: TaskSpec, access: Access) -> Access:
    """Puts the task's `config` under the overrides from `--config`."""
    return replace(access, overrides=merge(without_server_keys(task.config)[0], access.overrides))
