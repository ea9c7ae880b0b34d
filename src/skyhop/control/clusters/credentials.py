"""Erases the credentials in a cluster's row once nothing needs them. Pure."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import msgspec
from msgspec.structs import replace

from skyhop.placement.plan import Access, ClusterPlan, RegistryLogin, VolumeMount
from skyhop.spec.redaction import HIDDEN, hide_credentials, is_secret
from skyhop.spec.types import Bucket, BucketUse
from skyhop.store.records import Cluster
from skyhop.wire.variables import is_secret_variable


def without_copy_keys(use: BucketUse) -> BucketUse:
    """What a cluster stores of a bucket. `start` mounts again but repeats no copy, so a copy has no keys."""
    if use.is_mount:
        return use
    path = "" if use.bucket.dialect == "http" else use.bucket.path  # a link's path may be signed
    return replace(use, bucket=replace(use.bucket, keys={}, path=path))


def erase_at_end(cluster: Cluster) -> None:
    """Erases all but what the sweep needs to look in the places where the cluster was."""
    access, volumes = _erased(cluster.spec.access), tuple(map(_erased_mount, cluster.spec.volumes))
    cluster.spec = replace(cluster.spec, access=access, volumes=volumes, registry_login=None)
    # A blank login still tells the sweep that there may be an object which held it.
    cluster.abandoned_plans = tuple(
        replace(plan, registry_login=RegistryLogin("", "", "") if plan.registry_login else None)
        for plan in cluster.abandoned_plans
    )
    cluster.hooks, cluster.hook_env, cluster.secret = (), {}, ""
    cluster.buckets = tuple(
        replace(use, bucket=Bucket(use.bucket.dialect, use.bucket.url)) for use in cluster.buckets
    )


def erase_after_sweep(cluster: Cluster) -> None:
    """Erases the credentials kept for the sweep, and any that an earlier release left in the row."""
    erase_at_end(cluster)
    cluster.abandoned_plans = tuple(map(_erased_plan, cluster.abandoned_plans))


def restore_credentials(plan: ClusterPlan, caller: Access) -> ClusterPlan:
    """The plan with the caller's credentials in place of its erased ones, or else without those."""
    parts = ("env", "config", "overrides")
    restored = {name: _restore(getattr(plan.access, name), getattr(caller, name)) for name in parts}
    return replace(plan, access=replace(plan.access, **restored))


def _erased_plan(plan: ClusterPlan) -> ClusterPlan:
    texts = {name: value for name, value in plan.pinned.items() if isinstance(value, str)}
    pinned = plan.pinned | {name: "" for name, value in texts.items() if is_secret(name, value)}
    volumes = tuple(map(_erased_mount, plan.volumes))
    return replace(plan, access=_erased(plan.access), volumes=volumes, pinned=pinned)


def _erased_mount(mount: VolumeMount) -> VolumeMount:
    return replace(mount, volume=mount.volume and replace(mount.volume, access=_erased(mount.volume.access)))


def _erased(access: Access) -> Access:
    return replace(_erased_from_json(msgspec.json.encode(replace(access, user=""))), user=access.user)


@lru_cache(maxsize=16)
def _erased_from_json(encoded: bytes) -> Access:
    """The access without its secrets. Cached: thousands of clusters share a config that is slow to search."""
    access = msgspec.json.decode(encoded, type=Access)
    # The other variables are paths and addresses, of which a proxy's may hold a login.
    env = {
        name: HIDDEN if is_secret_variable(name) or _has_login(name, value) else value
        for name, value in access.env.items()
    }
    config, overrides = hide_credentials(access.config), hide_credentials(access.overrides)
    return replace(access, env=env, config=config, overrides=overrides)


def _has_login(name: str, value: str) -> bool:
    return "@" in value and ("://" in value or name.upper().endswith("_PROXY"))


def _restore(erased: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    filled = {}
    for key, value in erased.items():
        if isinstance(value, dict):
            filled[key] = _restore(value, current.get(key) or {})
        elif not (isinstance(value, str) and HIDDEN in value):
            filled[key] = value
        elif key in current:
            filled[key] = current[key]
    return filled
