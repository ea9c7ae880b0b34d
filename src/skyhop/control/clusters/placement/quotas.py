"""GPU quotas. A cluster counts from the transaction that gives it a place, so launches cannot race."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs
from sqlalchemy import Connection

from skyhop.control import team_config
from skyhop.control.clusters.actions import ChoosePlace
from skyhop.control.clusters.placement.choose import Placement, Unschedulable, choose
from skyhop.control.clusters.step import ObservedCluster
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.placement.plan import ClusterPlan
from skyhop.placement.rank import Refusal, device_count
from skyhop.spec.config import get_nested
from skyhop.spec.errors import QuotaExceeded, SkyhopError
from skyhop.spec.exhaustion import raise_if_exhausted
from skyhop.store import rows
from skyhop.store.records import Cluster
from skyhop.wire.reasons import ReasonCode
from skyhop.wire.statuses import ClusterStatus


class OverQuota(Unschedulable):
    reason_code = ReasonCode.QUOTA_EXCEEDED


def of_user(config: Mapping[str, Any], name: str) -> int | None:
    written: dict[str, int] = get_nested(config, ("rbac", "gpu_quotas"), {})
    quotas = {user.lower(): quota for user, quota in written.items()}
    return quotas.get(name.lower(), quotas.get("*"))


def of_workspace(config: Mapping[str, Any], name: str) -> int | None:
    quota: int | None = get_nested(config, ("workspaces", name, "gpu_quota"))
    return quota


def used(clusters: Iterable[Cluster]) -> int:
    return sum(_gpus(each.plan) for each in clusters if each.plan and each.status != ClusterStatus.STOPPED)


async def choose_within(
    deps: Dependencies, cluster: Cluster, shortages: Sequence[Refusal], *, thorough: bool = False
) -> Placement:
    """Places the cluster, preferring the alternatives that the quotas have room for.

    `enforce` still has the last word.
    """
    spec = cluster.spec
    if len(spec.resources) > 1 and _limits(cluster) != (None, None):
        usage = await deps.db.run(lambda db: _usage(db, cluster))
        room = min((quota - taken for _, quota, taken in usage), default=math.inf)
        fitting = tuple(it for it in spec.resources if device_count(it) * spec.num_nodes <= max(0, room))
        if 0 < len(fitting) < len(spec.resources):
            narrowed = structs.replace(cluster, spec=structs.replace(spec, resources=fitting))
            try:
                return await choose(deps.providers, narrowed, shortages, thorough=thorough)
            except SkyhopError as error:  # then it waits for room for a larger one
                raise_if_exhausted(error)
    return await choose(deps.providers, cluster, shortages, thorough=thorough)


def enforce(db: Connection, cluster: Cluster, observed: ObservedCluster) -> ObservedCluster:
    """Turns a place that was just found, and would exceed a quota, into a failure to find one."""
    placing = ChoosePlace(cluster.generation)
    outcome = observed.outcomes.get(placing)
    if cluster.plan or outcome is None or outcome.error:
        return observed
    if error := violation(db, cluster, outcome.value.plan):
        return replace(observed, outcomes={**observed.outcomes, placing: replace(outcome, error=error)})
    return observed


def check_start(db: Connection, cluster: Cluster) -> None:
    is_stopped = cluster.status == ClusterStatus.STOPPED
    if cluster.plan and is_stopped and (error := violation(db, cluster, cluster.plan)):
        raise QuotaExceeded(error.message, hint=error.hint)


def violation(db: Connection, cluster: Cluster, plan: ClusterPlan) -> OverQuota | None:
    if not (asked := _gpus(plan)):
        return None
    quotas = _usage(db, cluster)
    needs = f"Cluster {cluster.name} needs {asked} {'GPU' if asked == 1 else 'GPUs'}, but"
    for who, quota, _ in quotas:
        if asked > quota:
            message = f"{needs} the quota of {who} is {quota}."
            return OverQuota(message, "invalid", hint="Ask an admin for more.")
    for who, quota, taken in quotas:
        if taken + asked > quota:
            message = f"{needs} {who} has {taken} in use of a quota of {quota}."
            return OverQuota(f"{message} It can start once some are free.", "later")
    return None


def _limits(cluster: Cluster) -> tuple[int | None, int | None]:
    access = cluster.spec.access
    config = team_config.current() if access.confined else access.config
    return of_user(config, cluster.user), of_workspace(config, access.workspace)


def _usage(db: Connection, cluster: Cluster) -> list[tuple[str, int, int]]:
    """Whose each quota is, its size, and what other clusters hold of it."""
    workspace, (own, shared) = cluster.spec.access.workspace, _limits(cluster)
    if own is None and shared is None:
        return []
    others = [each for each in rows.find_clusters(db) if each.id != cluster.id]
    scopes = [
        (f"user {cluster.user}", own, [each for each in others if each.user == cluster.user]),
        (f"workspace {workspace}", shared, [it for it in others if it.spec.access.workspace == workspace]),
    ]
    return [(who, quota, used(clusters)) for who, quota, clusters in scopes if quota is not None]


def _gpus(plan: ClusterPlan) -> int:
    return plan.choice.accelerator_count * plan.num_nodes
