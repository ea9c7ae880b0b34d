"""Which clients and servers work together: those at most one release apart. Fixes (x.y.Z) do not count."""

from __future__ import annotations

import re

HEADER = "x-skyhop-version"


def mismatch(*, client: str | None, server: str | None) -> str | None:
    """Why the two cannot work together, or None. A peer with no version, such as curl, is let through."""
    if abs(ahead := releases_ahead(client=client, server=server)) <= 1:
        return None
    return (
        f"The client is skyhop {client!s:.40} and the server is skyhop {server!s:.40}: more than one release "
        f"apart. Upgrade the {'server' if ahead > 0 else 'client'}."
    )


def releases_ahead(*, client: str | None, server: str | None) -> int:
    """By how many releases the client is newer. Across major versions, 2 stands for any more than 1."""
    ours, theirs = _release(client), _release(server)
    if ours is None or theirs is None:
        return 0
    if ours[0] == theirs[0]:
        return ours[1] - theirs[1]
    older, newer = sorted((ours, theirs))
    return (1 if newer == (older[0] + 1, 0) else 2) * (1 if ours > theirs else -1)


def _release(version: str | None) -> tuple[int, int] | None:
    found = re.match(r"(\d{1,9})\.(\d{1,9})", version or "", re.ASCII)
    return (int(found[1]), int(found[2])) if found else None
