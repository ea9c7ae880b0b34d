"""Lists what an installation has in a namespace, and deletes a cluster's objects in the right order."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Sequence

from skyhop.common.backoff import Backoff
from skyhop.common.tasks import gather_all
from skyhop.providers.base import Belonging, Belongings, Owned
from skyhop.providers.kubernetes import ownership
from skyhop.providers.kubernetes.client.api import KubeApi
from skyhop.providers.kubernetes.client.objects import (
    CLAIM,
    INGRESS,
    JOB,
    MIDDLEWARE,
    POD,
    SECRET,
    SERVICE,
    Json,
    ResourceKind,
    dig,
    epoch_s,
    is_finished,
    labels_of,
    name_of,
)
from skyhop.providers.kubernetes.connections import KubeConnection
from skyhop.providers.kubernetes.pod.diagnosis import is_silent
from skyhop.providers.kubernetes.settings import KubeSettings

WAIT_S = 5.0
_FORCE_DELETE_AFTER_S = (
    120  # for a pod whose node is not known to be lost, and may only be slow to unmount a volume
)
_BACKOFF = Backoff(0.05, 0.5, factor=4)
_KUEUE_FINALIZER = "kueue.x-k8s.io/managed"
_NETWORK_KINDS = (INGRESS, MIDDLEWARE, SERVICE)
_DELETED_FIRST = (JOB, *_NETWORK_KINDS)


def supporting_kinds(*, secrets: bool, jobs: bool) -> tuple[ResourceKind, ...]:
    """The kinds, other than pods, that a cluster may have."""
    # Listing Secrets draws a security team's eye, so it is done only where one may have been made.
    return (*_NETWORK_KINDS, CLAIM, *([SECRET] if secrets else []), *([JOB] if jobs else []))


async def find(
    api: KubeApi, namespace: str, labels: dict[str, str], kinds: Sequence[ResourceKind]
) -> list[tuple[ResourceKind, Json]]:
    """The objects with these labels. A kind other than pods that cannot be listed is taken to have none."""
    query = ownership.selector(labels)
    lists = await gather_all(
        api.items(kind.path(namespace), query, tolerate=() if kind is POD else (403, 404), metadata_only=True)
        for kind in kinds
    )
    return [(kind, item) for kind, items in zip(kinds, lists, strict=True) for item in items]


class ClusterRemoval:
    def __init__(self, connection: KubeConnection, namespace: str, installation: str, owned: Owned) -> None:
        self._api, self._tracker = connection.api, connection.tracker(namespace)
        self._namespace, self._owned = namespace, owned
        self._labels = ownership.owner_labels(installation, owned)

    async def run(self, kinds: Sequence[ResourceKind], ranks: Collection[int] | None) -> bool:
        """Deletes the pods of `ranks`, or all, and the objects of `kinds`. True once they are gone."""
        if (is_gone := await self._delete_all(kinds, ranks)) and ranks is None:
            self._tracker.forget(self._owned)
        return is_gone

    async def _delete_all(self, kinds: Sequence[ResourceKind], ranks: Collection[int] | None) -> bool:
        pods, others = await self._list(kinds, ranks)
        if not pods and not others:
            return True
        # Services and ingresses go first, so that nothing is sent to a pod that is shutting down. So does
        # the Job, which would replace the pod.
        await gather_all(self._delete(kind, item) for kind, item in others if kind in _DELETED_FIRST)
        await gather_all(self._delete_pod(pod) for pod in pods)
        await gather_all(self._delete(kind, item) for kind, item in others if kind not in _DELETED_FIRST)
        await self._tracker.wait_until_ended(self._owned, {pod["metadata"]["uid"] for pod in pods}, WAIT_S)
        kinds = [kind for kind in kinds if any(kind is found for found, _ in others)]
        for attempt in range(5):  # a claim's finalizer comes off just after its last pod
            pods, others = await self._list(kinds, ranks)
            if not all(map(is_finished, pods)) or not (pods or others):
                break
            await gather_all(self._delete_pod(pod) for pod in pods)
            if 0 < attempt < 4:
                await asyncio.sleep(_BACKOFF.delay_s(attempt))
        return not pods and not others

    async def _list(
        self, kinds: Sequence[ResourceKind], ranks: Collection[int] | None
    ) -> tuple[list[Json], list[tuple[ResourceKind, Json]]]:
        async def pods() -> list[tuple[ResourceKind, Json]]:
            return [(POD, pod) for pod in await self._tracker.list_pods(self._owned)]

        listed, others = await gather_all([pods(), find(self._api, self._namespace, self._labels, kinds)])
        return [pod for _, pod in listed if ranks is None or ownership.rank_of(pod) in ranks], others

    async def _delete(self, kind: ResourceKind, item: Json) -> None:
        if not dig(item, "metadata", "deletionTimestamp"):
            await self._api.delete(kind, item)

    async def _delete_pod(self, pod: Json) -> None:
        deadline = dig(pod, "metadata", "deletionTimestamp")  # the end of its grace period
        if not deadline:
            await self._api.delete(POD, pod)
            return
        overdue_s = self._api.now() - epoch_s(deadline)
        # Either nothing of it runs any more, or no kubelet will ever say so.
        if is_finished(pod) or overdue_s > (0 if is_silent(pod) else _FORCE_DELETE_AFTER_S):
            await self._api.delete(POD, pod, force=True)
        finalizers = pod["metadata"].get("finalizers") or []
        if overdue_s > 0 and _KUEUE_FINALIZER in finalizers:  # Kueue keeps a group that it expects back
            rest = {
                "uid": pod["metadata"]["uid"],
                "finalizers": [f for f in finalizers if f != _KUEUE_FINALIZER],
            }
            path = POD.path(self._namespace, name_of(pod))
            await self._api.request("PATCH", path, {"metadata": rest}, tolerate=(403, 404, 409, 422))


_SUPPORTING_KINDS = supporting_kinds(secrets=True, jobs=True)


async def list_belongings(
    connection: KubeConnection, settings: KubeSettings, installation: str
) -> Belongings:
    context = connection.api.context
    namespace = settings.namespace or context.namespace
    labels = ownership.owner_labels(installation)
    found = []
    for kind, item in await find(connection.api, namespace, labels, (POD, *_SUPPORTING_KINDS)):
        name = f"{namespace}/{name_of(item)}"
        details = {"namespace": namespace, "uid": item["metadata"]["uid"]}
        if owned := ownership.owner_of(item):
            found.append(
                Belonging(kind.name, name, context.name, owned.cluster_id, owned.generation, None, details)
            )
        elif kind is CLAIM and ownership.VOLUME in labels_of(item):
            found.append(Belonging(kind.name, name, context.name, volume=name_of(item), details=details))
    return Belongings(found)


async def remove_belonging(connection: KubeConnection, belonging: Belonging, installation: str) -> bool:
    """Deletes a volume's claim, or all of a cluster's objects together, since their order matters."""
    api, namespace = connection.api, belonging.details["namespace"]
    if belonging.cluster_id is not None and belonging.generation is not None:
        owned = Owned(belonging.cluster_id, belonging.generation)
        return await ClusterRemoval(connection, namespace, installation, owned).run(_SUPPORTING_KINDS, None)
    claims = await find(api, namespace, ownership.owner_labels(installation), [CLAIM])
    left = [item for _, item in claims if item["metadata"]["uid"] == belonging.details["uid"]]
    for item in left:
        await api.delete(CLAIM, item)
    return not left
