"""Volumes as users see them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection

from skyhop.control.volumes import usage
from skyhop.placement.plan import VolumeMount
from skyhop.providers.base import VolumeState
from skyhop.spec.errors import SkyhopError
from skyhop.spec.infra import display_name
from skyhop.spec.redaction import hide_in_script, hide_in_stored_command
from skyhop.spec.types import VolumeSpec
from skyhop.store import rows, volumes
from skyhop.store.records import Cluster
from skyhop.store.volumes import NamedVolume
from skyhop.wire.reasons import Reason, ReasonCode
from skyhop.wire.volumes import VolumeRecord, VolumeStatus


def listing(db: Connection, fresh: Mapping[str, VolumeState | SkyhopError]) -> list[VolumeRecord]:
    """Named volumes, then the ephemeral ones of clusters."""
    clusters = [cluster for cluster in rows.find_clusters(db) if cluster.spec.volumes]
    holders: dict[str, list[Cluster]] = {}
    for cluster in clusters:
        for name in usage.names_mounted(cluster):
            holders.setdefault(name, []).append(cluster)
    named = [
        _named(row, holders.get(row.name, []), usage.workloads(db, row.name), fresh.get(row.name))
        for row in volumes.find(db)
    ]
    return named + [
        _ephemeral(cluster, mount)
        for cluster in clusters
        for mount in cluster.spec.volumes
        if mount.volume is None and not usage.is_folder(mount.spec)
    ]


def _named(
    row: NamedVolume, holders: Sequence[Cluster], jobs: list[str], fresh: VolumeState | SkyhopError | None
) -> VolumeRecord:
    spec, clusters = row.volume.spec, {cluster.name for cluster in holders}
    pods = [pod for cluster in holders for pod in _nodes(cluster)]
    if isinstance(fresh, VolumeState):
        clusters, pods = clusters | set(fresh.used_by_clusters), list(fresh.used_by_pods)
    reason = Reason.of(row)
    if row.goal == "gone":
        reason = Reason(ReasonCode.VOLUME_DELETING, "It is being deleted.")
    elif not row.made and not reason:
        reason = Reason(ReasonCode.VOLUME_CREATING, "It is being made.")
    usable = VolumeStatus.IN_USE if clusters or pods or jobs else VolumeStatus.READY
    shown = Reason.from_error(fresh) if isinstance(fresh, SkyhopError) else reason
    return VolumeRecord(
        name=row.name,
        status=VolumeStatus.NOT_READY if reason else usable,
        **_spec_fields(spec, row.size_gb or spec.size_gb),
        region=spec.region,
        name_on_cloud=row.volume.name_on_backend,
        user_name=row.user,
        workspace=row.volume.access.workspace,
        launched_at=int(row.created_at),
        last_attached_at=None if row.attached_at is None else int(row.attached_at),
        last_use=hide_in_stored_command(row.last_use) or None,
        usedby_pods=pods,
        usedby_clusters=sorted(clusters),
        usedby_jobs=jobs,
        usedby_fetch_failed=isinstance(fresh, SkyhopError),
        error_message=str(shown) or None,
        reason=shown.message,
        reason_code=shown.code,
        hint=shown.hint,
        creation_yaml=row.creation_yaml and hide_in_script(row.creation_yaml),
    )


def _ephemeral(cluster: Cluster, mount: VolumeMount) -> VolumeRecord:
    return VolumeRecord(
        name=f"{cluster.name}:{mount.path}",
        status=VolumeStatus.IN_USE,
        **_spec_fields(mount.spec, mount.spec.size_gb),
        region=cluster.plan.choice.offer.region if cluster.plan else None,
        name_on_cloud="",
        user_name=cluster.user,
        workspace=cluster.spec.access.workspace,
        launched_at=int(cluster.created_at),
        last_attached_at=int(cluster.created_at),
        usedby_pods=_nodes(cluster),
        usedby_clusters=[cluster.name],
        usedby_jobs=[],
        is_ephemeral=True,
    )


def _spec_fields(spec: VolumeSpec, size_gb: int | None) -> dict[str, Any]:
    return {
        "type": spec.type,
        "cloud": display_name(spec.cloud or ""),
        "zone": spec.zone,
        "size": str(size_gb) if size_gb else None,
        "config": spec.config | ({"use_existing": True} if spec.use_existing else {}),
    }


def _nodes(cluster: Cluster) -> list[str]:
    return [cluster.plan.node_name(rank) for rank in sorted(cluster.node_uids)] if cluster.plan else []
