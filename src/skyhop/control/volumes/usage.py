"""Who uses a volume, by the records."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from difflib import get_close_matches

from sqlalchemy import Connection

from skyhop.spec.errors import VolumeNotFoundError
from skyhop.spec.types import VolumeSpec
from skyhop.store import volumes
from skyhop.store.records import Cluster
from skyhop.store.volumes import NamedVolume

# Given a volume's name, describes the unfinished work that names it, such as "managed job 3 of user ada".
Users = Callable[[Connection, str], list[str]]


def require(db: Connection, name: str) -> NamedVolume:
    if row := volumes.get(db, name):
        return row
    close = get_close_matches(name, [each.name for each in volumes.find(db)], n=1)
    advice = f"Did you mean {close[0]}?" if close else "`skyhop volumes apply` makes or registers one."
    raise VolumeNotFoundError(f"There is no volume named {name}. {advice}")


def names_mounted(cluster: Cluster) -> set[str]:
    return {mount.spec.name for mount in cluster.spec.volumes if mount.volume}


def holders(clusters: Iterable[Cluster], name: str) -> list[Cluster]:
    """A cluster holds its volumes from the moment it is asked for until nothing of it is left."""
    return [cluster for cluster in clusters if cluster.ended_at is None and name in names_mounted(cluster)]


def who(cluster: Cluster) -> str:
    return f"cluster {cluster.name} of user {cluster.user}" + " (being removed)" * (cluster.goal == "down")


def is_folder(spec: VolumeSpec) -> bool:
    """A folder on each machine, which any number of users may share."""
    return "host_path" in spec.config


def is_exclusive(spec: VolumeSpec) -> bool:
    return not is_folder(spec) and spec.config.get("access_mode") in ("ReadWriteOnce", "ReadWriteOncePod")
