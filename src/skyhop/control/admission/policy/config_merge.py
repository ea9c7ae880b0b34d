"""Merges config for the admin policy: the one that it is shown, and the one that holds afterwards. Pure.

A value for one context beats the general one, and that must not be a way round a value that a policy set.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from skyhop.spec.config import get_nested, merge
from skyhop.spec.limits import copy_data

Config = Mapping[str, Any]
Path = tuple[str, ...]

# Each maps the name of a place to values that beat those beside the map itself.
_NARROWER = ("context_configs", "cluster_configs", "partition_configs", "region_configs")
_ABSENT = object()


def flatten(config: Config, overrides: Config) -> dict[str, Any]:
    """One config that means what the two do: an override beats a context's value below it."""
    flat = merge(config)
    for path in leaves(overrides):
        for place, inner in _narrower_values(config, path):
            _put(flat, place, inner, _at(overrides, path))
    return merge(flat, overrides)


def differences(before: Config, after: Config, path: Path = ()) -> Iterator[Path]:
    """The leaves that were added, changed or removed."""
    for key in {**before, **after}:
        old, new = before.get(key, _ABSENT), after.get(key, _ABSENT)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from differences(old, new, (*path, key))
        elif old != new:
            whole = old if new is _ABSENT else new
            yield from leaves({key: whole}, path)


def leaves(config: Config, path: Path = ()) -> Iterator[Path]:
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, (*path, key))
        else:
            yield (*path, key)


def copy_paths(target: Config, source: Config, paths: Collection[Path]) -> dict[str, Any]:
    """`target`, with each of `paths` as it is in `source`: the same value, or none."""
    result = merge(target)
    for path in paths:
        _replace(result, path, _at(source, path))
    return result


def enforce(config: Config, decided: Collection[Path], servers: Config) -> dict[str, Any]:
    """Makes the values at `decided` hold in each context, unless the policy or the server set its own."""
    result = merge(config)
    for path in decided:
        for place, inner in _narrower_values(config, path):
            whole = (*place, *inner)
            is_servers = _at(servers, whole) is not _ABSENT and _at(servers, whole) == _at(config, whole)
            if whole not in decided and not is_servers:
                _put(result, place, inner, _at(config, path))
    return result


def _narrower_values(config: Config, path: Path) -> Iterator[tuple[Path, Path]]:
    """Each context, cluster or region that overrides the value at `path`, and the value's path inside it."""
    for depth in range(1, len(path)):
        inner = path[depth:]
        for place in _places(config, path[:depth]):
            if _affects(_at(config, place), inner):
                yield place, inner


def _places(config: Config, section: Path) -> Iterator[Path]:
    for key in _NARROWER:
        named = _at(config, (*section, key))
        for name in named if isinstance(named, dict) else ():
            yield (*section, key, name)
            yield from _places(config, (*section, key, name))


def _affects(value: Any, path: Path) -> bool:
    """Whether `value` sets `path`. A null or a scalar on the way counts, since it clears all below it."""
    for key in path:
        if not isinstance(value, dict):
            return True
        if key not in value:
            return False
        value = value[key]
    return True


def _at(value: Any, path: Path) -> Any:
    for key in path:
        value = value.get(key, _ABSENT) if isinstance(value, Mapping) else _ABSENT
    return value


def _put(config: dict[str, Any], place: Path, inner: Path, value: Any) -> None:
    """Merges `value` in as a higher layer would, so that a pod's lists keep their other entries."""
    if value is _ABSENT:
        _replace(config, (*place, *inner), value)
        return
    for key in reversed(inner):
        value = {key: value}
    _replace(config, place, merge(get_nested(config, place, {}), value))


def _replace(config: dict[str, Any], path: Path, value: Any) -> None:
    if value is _ABSENT:
        if isinstance(parent := _at(config, path[:-1]), dict):
            parent.pop(path[-1], None)
            if not parent and len(path) > 1:  # an empty map may mean something else than none
                _replace(config, path[:-1], value)
        return
    for key in path[:-1]:
        if not isinstance(config.get(key), dict):
            config[key] = {}
        config = config[key]
    config[path[-1]] = copy_data(value)
