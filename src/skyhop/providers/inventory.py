"""Optional abilities of a provider that serve commands other than launching."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from typing import Any, Protocol, runtime_checkable

from skyhop.placement.plan import Access
from skyhop.wire.gpus import RegionInventory


@runtime_checkable
class ListsAccelerators(Protocol):
    async def accelerators(self, access: Access, region: str | None) -> RegionInventory:
        """Every machine of one of `Provider.regions`, as it is now."""


@runtime_checkable
class LabelsAccelerators(Protocol):
    def label_accelerators(
        self, access: Access, region: str | None, cleanup: bool = False
    ) -> AsyncIterator[str]:
        """Name the accelerators that lack a name, with lines of progress. Raises at the end if any failed.

        With `cleanup`, only remove what an interrupted run left behind.
        """


@runtime_checkable
class PrintsManifests(Protocol):
    def manifest(self, kind: str, access: Access, options: dict[str, Any]) -> Sequence[dict[str, Any]]:
        """Objects for an administrator to apply, made without touching the network.

        Kubernetes has the kind "rbac". Its text options are `context`, `namespace`, `name`, and the subjects
        `service_account`, `user` and `group`. Its switches, which each grant more, are `volumes`, `ports`,
        `ingress`, `nodes`, `jobs` and `identity`.
        """
