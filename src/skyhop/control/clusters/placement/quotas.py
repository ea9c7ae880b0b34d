"""GPU quotas. A cluster counts from the transaction that gives it a place, so launches cannot race."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from skyhop.placement.rank import Refusal
from skyhop.spec.config import get_nested
from skyhop.spec.errors import QuotaExceeded, SkyhopError
from skyhop.spec.exhaustion import raise_if_exhausted
from skyhop.store import rows
from skyhop.store.records import Cluster
from skyhop.wire.statuses import ClusterStatus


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
        room = min((quota - taken for _, quota, taken in usage if quota is not None), default=math.inf)
        fitting = tuple(
            asked
            for asked in spec.resources
            if not asked.accelerator or math.ceil(asked.accelerator.count) * spec.num_nodes <= room
        )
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
    if cluster.plan is None and outcome and outcome.error is None:
        for error in _violations(db, cluster, outcome.value.plan):
            return replace(observed, outcomes={**observed.outcomes, placing: replace(outcome, error=error)})
    return observed


def check_plan(db: Connection, cluster: Cluster, plan: ClusterPlan) -> None:
    for error in _violations(db, cluster, plan):
        raise error


def check_start(db: Connection, cluster: Cluster) -> None:
    if cluster.plan and cluster.status == ClusterStatus.STOPPED:
        for error in _violations(db, cluster, cluster.plan):
            raise QuotaExceeded(error.message, hint=error.hint)


def _limits(cluster: Cluster) -> tuple[int | None, int | None]:
    access = cluster.spec.access
    config = team_config.current() if access.confined else access.config
    return of_user(config, cluster.user), of_workspace(config, access.workspace)


def _usage(db: Connection, cluster: Cluster) -> list[tuple[str, int | None, int]]:
    """Whose each quota is, its size, and what other clusters hold of it."""
    access, user = cluster.spec.access, cluster.user
    own, shared = _limits(cluster)
    if own is None and shared is None:
        return []
    others = [each for each in rows.find_clusters(db) if each.id != cluster.id]
    in_workspace = (each for each in others if each.spec.access.workspace == access.workspace)
    return [
        (f"user {user}", own, used(each for each in others if each.user == user)),
        (f"workspace {access.workspace}", shared, used(in_workspace)),
    ]


def _violations(db: Connection, cluster: Cluster, plan: ClusterPlan) -> Iterator[Unschedulable]:
    if not (asked := _gpus(plan)):
        return
    quotas = _usage(db, cluster)
    needs = f"Cluster {cluster.name} needs {asked} {'GPU' if asked == 1 else 'GPUs'}"
    for whose, quota, _ in quotas:
        if quota is not None and asked > quota:
            yield Unschedulable(
                f"{needs}, but the quota of {whose} is {quota}.", "invalid", hint="Ask an admin for more."
            )
    for whose, quota, taken in quotas:
        if quota is not None and taken + asked > quota:
            yield Unschedulable(
                f"{needs}, but {whose} has {taken} in use of a quota of {quota}. It can start once some "
                "are free.",
                "later",
            )


def _gpus(plan: ClusterPlan) -> int:
    return plan.choice.accelerator_count * plan.num_nodes
