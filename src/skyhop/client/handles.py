"""A cluster's handle, as scripts use it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import structs

from skyhop.client.transport import Transport, url
from skyhop.spec.errors import ClusterDoesNotExist
from skyhop.wire.clusters import ClusterRecord, Handle

if TYPE_CHECKING:
    from skyhop.spec.objects import Resources


class ClusterHandle(Handle):
    @classmethod
    def of(cls, handle: Handle) -> ClusterHandle:
        return cls(*structs.astuple(handle))

    @property
    def launched_resources(self) -> Resources:
        """Where the cluster runs, and what each node has. It asks the server."""
        from skyhop.spec.objects import Resources

        path = url("clusters", name=self.cluster_name, all_users=True, gone=True)
        for record in Transport().call("GET", path, reply=list[ClusterRecord]):
            if record.handle and record.handle.cluster_name_on_cloud == self.cluster_name_on_cloud:
                return Resources(
                    record.cloud and record.cloud.lower(),
                    region=record.region,
                    zone=record.zone,
                    cpus=record.cpus or None,
                    memory=record.memory or None,
                    accelerators=record.accelerators,
                    labels=record.labels or None,
                )
        raise ClusterDoesNotExist(f"Cluster {self.cluster_name} is gone.")

    def internal_ips(self) -> list[str]:
        return list(self.node_ips)

    def external_ips(self) -> list[str]:
        return list(self.node_ips)
