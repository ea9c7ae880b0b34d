"""The optional ability of a provider whose machines the user lists."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from skyhop.placement.plan import Access
from skyhop.wire.hosts import HostResult


@runtime_checkable
class HasPools(Protocol):
    """A pool is a region."""

    async def add_pools(
        self, access: Access, file: str, folder: str, pool: str | None
    ) -> Sequence[HostResult]:
        """Start using one of the file's pools, or all. Its relative paths start from `folder`."""

    def pools_in_use(self, pool: str | None) -> Sequence[str]:
        """All of them, or the named one. Raises if that is not in use."""

    async def remove_pool(self, access: Access, pool: str) -> Sequence[HostResult]:
        """Stop using it, and remove whatever this installation has left on its hosts."""
