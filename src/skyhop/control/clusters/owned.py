"""Clusters that a managed job, a pool or a service owns: how they are named, created and read back."""

from __future__ import annotations

import math
from itertools import chain, count
from typing import Any

from msgspec.structs import replace
from sqlalchemy import Connection

from skyhop.control.clusters.commands import ClusterCommands
from skyhop.control.clusters.submission import Submission
from skyhop.store import rows
from skyhop.store.managed import Attempt
from skyhop.store.records import Cluster, Job
from skyhop.wire.reasons import Reason, ReasonCode


def create(
    commands: ClusterCommands, stem: str, number: int, submission: Submission, **placement: Any
) -> Attempt:
    """Stores a new cluster and its one job. It is named `STEM-NUMBER`, with a suffix if that is taken.

    It waits for room, unless `placement`, which holds fields of `ClusterSpec`, says otherwise.
    """
    spec = replace(submission.cluster_spec(), **{"wait_policy": "room"} | placement)
    base = f"{stem[:200]}-{number}" if stem[0].isalpha() else f"sky-{stem[:200]}-{number}"
    names = chain([base], (f"{base}-{suffix}" for suffix in count(1)))
    name = next(name for name in names if rows.live_cluster(commands.db, name) is None)
    cluster, job, _ = commands.enqueue(name, submission, spec)
    return Attempt(cluster.id, cluster.name, job.id, commands.now)


def load(db: Connection, attempt: Attempt) -> tuple[Cluster, Job] | None:
    """The attempt's rows, unless retention has removed them."""
    cluster = rows.cluster(db, attempt.cluster_id)
    job = rows.job(db, attempt.cluster_id, attempt.job_id) if cluster else None
    return (cluster, job) if cluster and job else None


def lost_at(cluster: Cluster, lost_after_s: float) -> float:
    """When the owner gives up on a cluster that is unreachable. Never, for one that answers."""
    return math.inf if cluster.silent_since is None else cluster.silent_since + lost_after_s


def unreachable_reason(cluster: Cluster, lost_after_s: float) -> Reason:
    message = f"Cluster {cluster.name} did not answer for {lost_after_s:g} s. {cluster.reason}"
    return Reason(ReasonCode.NODE_UNREACHABLE, message.strip())
