"""Managed jobs, which recover from lost nodes and clean up after themselves, and pools of warm workers."""

from skyhop.client.jobs.logs import download_logs, tail_logs
from skyhop.client.jobs.managed import cancel, launch, queue, queue_v2, wait, why
from skyhop.client.jobs.pools import pool_apply, pool_down, pool_status
from skyhop.wire.jobs import ManagedJobStatus

__all__ = [
    "ManagedJobStatus",
    "cancel",
    "download_logs",
    "launch",
    "pool_apply",
    "pool_down",
    "pool_status",
    "queue",
    "queue_v2",
    "tail_logs",
    "wait",
    "why",
]
