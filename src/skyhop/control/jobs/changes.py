"""What a decision about a managed job asks of its clusters' rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from skyhop.store.managed import Attempt


@dataclass(frozen=True)
class StartAttempt:
    """Make an attempt at this task."""

    index: int


@dataclass(frozen=True)
class EndAttempt:
    """Take the attempt's cluster down or, on a pool's worker, cancel its job."""

    attempt: Attempt


@dataclass(frozen=True)
class RetryNow:
    """Cut short the cluster's pause between tries, because room has appeared."""

    attempt: Attempt


@dataclass(frozen=True)
class AnnouncePeers:
    """Tell a member of a group where its peers are."""

    attempt: Attempt
    addresses: Mapping[str, str]


Change = StartAttempt | EndAttempt | RetryNow | AnnouncePeers
