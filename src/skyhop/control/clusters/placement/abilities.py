"""What a back end cannot do for a task, and which of its fields it ignores."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable

from skyhop.providers.base import HasVolumes, Provider, Rents, Stoppable, is_confined
from skyhop.spec.errors import NotSupportedError
from skyhop.spec.infra import display_name
from skyhop.spec.types import ResourceSpec

# A cluster keeps what it was made with, and still takes a task that asks for something else.
FIXED_AT_CREATION = ("use_spot", "disk_size", "disk_tier", "network_tier", "local_disk")
_OPTIONAL_FIELDS = (
    "image_id",
    "labels",
    "ports",
    "disk_size",
    "disk_tier",
    "network_tier",
    "local_disk",
    "instance_type",
    "accelerator_args",
    "priority",
    "priority_class",
)


def ignored(provider: Provider, asked: ResourceSpec) -> list[str]:
    honours = provider.honours | ({"instance_type"} if isinstance(provider, Rents) else set())
    fields = [name for name in _OPTIONAL_FIELDS if getattr(asked, name) and name not in honours]
    return [f"resources.{name} is ignored on {display_name(provider.name)}." for name in fields]


def changed_fields(asked: ResourceSpec, made_with: ResourceSpec) -> list[str]:
    """The fields that a task sets, and that a cluster was made with otherwise."""
    fixed = [
        name
        for name in FIXED_AT_CREATION
        if getattr(asked, name) not in (None, False, getattr(made_with, name))
    ]
    return fixed if asked.labels.items() <= made_with.labels.items() else ["labels", *fixed]


def check_abilities(
    provider: Provider,
    asked: ResourceSpec,
    *,
    must_stop: bool,
    paths: Iterable[str] = (),
    volumes: bool = False,
) -> None:
    """Raises if the back end cannot do what is asked, before anything is created."""
    name = display_name(provider.name)
    if must_stop and not isinstance(provider, Stoppable):
        raise NotSupportedError(
            f"{name} cannot stop a cluster, since its nodes keep no disk.",
            hint="Use `skyhop down`, or autostop with --down (`down: true` in a task file).",
        )
    if volumes and not isinstance(provider, HasVolumes):
        raise NotSupportedError(
            f"{name} has no volumes.", hint="Remove `volumes` from the task, or pick another --infra."
        )
    if is_confined(provider, asked):
        for path in paths:
            raise NotSupportedError(
                f"On {name}, the mount destination {path} would be the machine's real {path}.",
                hint=f"Use ~/{posixpath.normpath(path).lstrip('/')} instead.",
            )
