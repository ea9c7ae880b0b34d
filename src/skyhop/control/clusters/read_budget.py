"""How many bytes one look at a node asks for, and of which jobs. Pure.

A look is small, so that a server with many nodes can have one under way on each. Only a few looks in the
whole server may be large at a time. One that finds no turn is small instead, so a slow node delays no other.
"""

from __future__ import annotations

from collections.abc import Sequence

LARGE_LOOKS = 8
SMALL_BYTES = 64 << 10
LARGE_BYTES = 2 << 20
_LEAST_BYTES = 4096
_ENDED_JOBS = 16


def share_out(
    running: Sequence[str], ended: Sequence[str], behind: Sequence[str], extra: int
) -> dict[str, int]:
    """The bytes to read of each job, by its key. `behind` are those that had more than their last share.

    Running jobs are in every look, so a backlog never holds up live output. Jobs that ended are taken newest
    first, which is where a user waits. Those that are behind get `extra` twice: the running ones together,
    and the last of the others alone.
    """
    lagging, live = set(behind), set(running)
    quiet = [key for key in running if key not in lagging]
    quiet += [key for key in ended if key not in lagging][-_ENDED_JOBS:]
    shares = _evenly(SMALL_BYTES, quiet)
    if extra:
        shares |= _evenly(extra, [key for key in running if key in lagging])
        shares |= _evenly(extra, [key for key in behind if key not in live][-1:])
    return shares


def _evenly(budget: int, keys: Sequence[str]) -> dict[str, int]:
    return {key: max(_LEAST_BYTES, budget // len(keys)) for key in keys}
