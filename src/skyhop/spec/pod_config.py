"""Merges a `pod_config` or `custom_metadata` into a Kubernetes object, or into another such patch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from skyhop.spec.errors import InvalidSkyPilotConfigError
from skyhop.spec.limits import copy_data

MAIN_CONTAINER = "ray-node"  # what SkyPilot's users call the container that runs the task

_ITEM_KEYS = {
    "claims": "name",
    "containers": "name",
    "env": "name",
    "ephemeralContainers": "name",
    "hostAliases": "ip",
    "initContainers": "name",
    "ports": "containerPort",
    "resourceClaims": "name",
    "topologySpreadConstraints": "topologyKey",
    "volumeDevices": "devicePath",
    "volumeMounts": "mountPath",
    "volumes": "name",
}
_REPLACED = frozenset({"args", "command", "imagePullSecrets"})


def merge_pod_config(
    base: Mapping[str, Any], patch: Mapping[str, Any], where: str = "", *, first_is_main: bool = True
) -> dict[str, Any]:
    """Returns the object `base` with `patch` laid over it. The result shares nothing with either.

    A container with no name, or named `ray-node`, patches the first container, which keeps its own name.
    Without `first_is_main`, as when `base` is itself a patch, a first container of another name is a sidecar.
    A null replaces what was there, and stays in the result: Kubernetes reads it as absent.
    """
    merged: dict[str, Any] = copy_data(base)
    _patch_map(merged, patch, where, first_is_main=first_is_main)
    return merged


def _kind(value: object) -> str:
    if isinstance(value, Mapping):
        return "a map"
    return "a list" if isinstance(value, list | tuple) else "a single value"


def _patch_map(target: dict[str, Any], patch: Mapping[str, Any], path: str, *, first_is_main: bool) -> None:
    for key, new in patch.items():
        old = target.get(key)
        where = f"{path}.{key}" if path else str(key)
        if old is not None and new is not None and _kind(old) != _kind(new):
            raise InvalidSkyPilotConfigError(
                f"The pod config gives {_kind(new)} for {where}, where there is already {_kind(old)}. "
                f"Write {_kind(old)} there, or null to clear it."
            )
        if isinstance(old, dict) and new is not None:
            _patch_map(old, new, where, first_is_main=first_is_main)
        elif isinstance(old, list) and new is not None and key in _ITEM_KEYS:
            _patch_items(old, new, key, where, first_is_main=first_is_main)
        elif isinstance(old, list) and new is not None and key not in _REPLACED:
            old.extend(copy_data(new))
        else:
            target[key] = copy_data(new)


def _identity(item: object, field: str, where: str) -> str | int | None:
    if not isinstance(item, Mapping):
        raise InvalidSkyPilotConfigError(
            f"The pod config has {_kind(item)} in the list {where}. "
            f"Each entry must be a map, such as `- {_ITEM_KEYS[field]}: ...`."
        )
    value = item.get(_ITEM_KEYS[field])
    if value is None and field == "containers":
        return MAIN_CONTAINER
    return value if isinstance(value, str | int) else None


def _patch_items(target: list[Any], patch: list[Any], field: str, where: str, *, first_is_main: bool) -> None:
    known = {_identity(item, field, where): item for item in reversed(target)}
    if field == "containers" and first_is_main and target:
        known.setdefault(MAIN_CONTAINER, target[0])
    for item in patch:
        identity = _identity(item, field, where)
        if identity is not None and identity in known:
            rest = {key: value for key, value in item.items() if key != _ITEM_KEYS[field]}
            _patch_map(known[identity], rest, f"{where}[{identity}]", first_is_main=first_is_main)
        else:
            target.append(copy_data(item))
            known[identity] = target[-1]
