"""What a decision about a managed job asks of its clusters' rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from skyhop.store.managed import Attempt


@dataclass(frozen=True)
class Start:
    """Make an attempt at this task."""

    index: int


@dataclass(frozen=True)
class End:
    """Take the attempt's cluster down or, on a pool's worker, cancel its job."""

    attempt: Attempt


@dataclass(frozen=True)
class Hurry:
    """Cut short the cluster's pause between tries, because room has appeared."""

    attempt: Attempt


@dataclass(frozen=True)
class Introduce:
    """Tell a member of a group where its peers are."""

    attempt: Attempt
    addresses: Mapping[str, str]


Change = Start | End | Hurry | Introduce
