"""Each value of the merged config, with the layer that it came from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct, structs

from skyhop.spec.config import PATCH_KEYS, ConfigLayer, get_nested, merge, split_server_keys
from skyhop.spec.config_keys import CONFIG
from skyhop.spec.redaction import hide_credentials
from skyhop.spec.validators import Fields, MapOf, Validator, WithWarning, Wrapper

_ADMINISTRATORS = ("server", "user")  # whoever starts a local server is its administrator

Path = tuple[str, ...]


class Setting(Struct, frozen=True):
    name: str  # dotted
    value: Any  # with credentials hidden
    source: str
    status: str  # effective or ignored


def settings(layers: Sequence[ConfigLayer]) -> list[Setting]:
    """The values of `layers`, lowest first, once merged. Keys that their layer may not set come last."""
    allowed: list[ConfigLayer] = []
    refused = []
    for layer in layers:
        shared, server_only, _ = split_server_keys(layer.data)
        permitted = merge(layer.data if layer.kind in _ADMINISTRATORS else shared)
        for path, value in _leaves(hide_credentials(server_only)):
            taken = any(below.kind == "server" and _has_key(below.data, path) for below in allowed)
            if taken or layer.kind not in _ADMINISTRATORS:
                get_nested(permitted, path[:-1], {}).pop(path[-1], None)
                refused.append(Setting(".".join(path), value, layer.source, "ignored"))
        allowed.append(structs.replace(layer, data=permitted))
    merged = hide_credentials(merge(*(layer.data for layer in allowed)))
    return [
        Setting(
            ".".join(path),
            value,
            _source(path, value, allowed),
            "ignored" if _is_ignored(path) else "effective",
        )
        for path, value in _leaves(merged)
    ] + refused


def _leaves(data: Mapping[str, Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, value in sorted(data.items()):
        if isinstance(value, dict) and value:
            yield from _leaves(value, (*path, key))
        else:
            yield (*path, key), value


def _source(path: Path, value: object, layers: list[ConfigLayer]) -> str:
    setters = [layer for layer in layers if _has_key(layer.data, path)]
    if isinstance(value, list) and PATCH_KEYS & set(path):
        # Most lists of a pod merge, so several layers may have a part in one.
        last = hide_credentials(get_nested(setters[-1].data, path), path[-1])
        if last != value:
            return ", ".join(layer.source for layer in setters)
    return setters[-1].source


def _has_key(data: Mapping[str, Any], path: Path) -> bool:
    parent = get_nested(data, path[:-1])
    return isinstance(parent, dict) and path[-1] in parent


def _is_ignored(path: Path) -> bool:
    validator: Validator | None = CONFIG
    for key in path:
        while isinstance(validator, Wrapper):
            validator = validator.inner
        if isinstance(validator, Fields):
            validator = validator.validators.get(key)
        else:
            validator = validator.value if isinstance(validator, MapOf) else None
        if isinstance(validator, WithWarning):
            return True
    return False
