"""Config is a plain, validated dict. This module merges and reads it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from skyhop.spec.pod_config import combine_patches, copy_data

_PATCHES = frozenset({"pod_config", "custom_metadata"})


def merge(*configs: Mapping[str, Any]) -> dict[str, Any]:
    """Lays each config over the ones before it. The result shares nothing with them.

    Maps merge and everything else is replaced, except that `pod_config` and `custom_metadata` merge as
    Kubernetes objects do. Sections of a config, such as one context's, merge the same way.
    """
    merged: dict[str, Any] = {}
    for config in configs:
        _merge_into(merged, config, "")
    return merged


def _merge_into(target: dict[str, Any], config: Mapping[str, Any], path: str) -> None:
    for key, new in config.items():
        old = target.get(key)
        if not (isinstance(old, dict) and isinstance(new, Mapping)):
            target[key] = copy_data(new)
        elif key in _PATCHES:
            target[key] = combine_patches(old, new, f"{path}{key}")
        else:
            _merge_into(old, new, f"{path}{key}.")


def get_nested(data: Mapping[str, Any], keys: Sequence[str], default: Any = None) -> Any:
    """The value under `keys`, or `default` where there is none or it is null."""
    value: Any = data
    for key in keys:
        if not isinstance(value, Mapping):
            return default
        value = value.get(key)
    return default if value is None else value
