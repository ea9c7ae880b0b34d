"""Finds what an installation has in a namespace, and removes a cluster's share of it."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Sequence

from skyhop.providers.base import Owned
from skyhop.providers.belongings import Belonging, Belongings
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
from skyhop.providers.kubernetes.connections import KubeConnection, together
from skyhop.providers.kubernetes.pod.diagnosis import is_silent
from skyhop.providers.kubernetes.pod.tracker import PodTracker
from skyhop.providers.kubernetes.settings import KubeSettings

WAIT_S = 5.0
_OVERSTAY_S = 120  # for a pod whose node is not known to be lost, and may only be slow to unmount a volume
_KUEUE_FINALIZER = "kueue.x-k8s.io/managed"
_FRONT = (INGRESS, MIDDLEWARE, SERVICE)
_FIRST = (JOB, *_FRONT)


def side_kinds(*, secrets: bool, jobs: bool) -> tuple[ResourceKind, ...]:
    # Listing Secrets draws a security team's eye, so it is done only where one may have been made.
    return (*_FRONT, CLAIM, *[SECRET] * secrets, *[JOB] * jobs)


async def find(
    api: KubeApi, namespace: str, labels: dict[str, str], kinds: Sequence[ResourceKind]
) -> list[tuple[ResourceKind, Json]]:
    """A kind other than pods that the user may not list, or the server lacks, is taken to have none."""
    query = ownership.selector(labels)
    lists = await together(
        api.items(kind.path(namespace), query, tolerate=() if kind is POD else (403, 404), brief=True)
        for kind in kinds
    )
    return [(kind, item) for kind, items in zip(kinds, lists, strict=True) for item in items]


class ClusterRemoval:
    def __init__(
        self, api: KubeApi, tracker: PodTracker, namespace: str, installation: str, owned: Owned
    ) -> None:
        self._api, self._tracker, self._namespace, self._owned = api, tracker, namespace, owned
        self._labels = ownership.owner_labels(installation, owned)

    async def run(self, kinds: Sequence[ResourceKind], ranks: Collection[int] | None) -> bool:
        pods, others = await self._look(kinds, ranks)
        if not pods and not others:
            return True
        # The way in goes first, so that nothing is sent to a pod that is shutting down, and so does
        # what would replace the pod.
        await together(self._delete(kind, item) for kind, item in others if kind in _FIRST)
        await together(self._delete_pod(pod) for pod in pods)
        await together(self._delete(kind, item) for kind, item in others if kind not in _FIRST)
        await self._tracker.until_ended(self._owned, {pod["metadata"]["uid"] for pod in pods}, WAIT_S)
        kinds = [kind for kind in kinds if any(kind is found for found, _ in others)]
        for pause in (0, 0.05, 0.2, 0.5, 0):  # a claim's finalizer comes off just after its last pod
            pods, others = await self._look(kinds, ranks)
            if not all(map(is_finished, pods)) or not (pods or others):
                break
            await together(self._delete_pod(pod) for pod in pods)
            await asyncio.sleep(pause)
        return not pods and not others

    async def _look(
        self, kinds: Sequence[ResourceKind], ranks: Collection[int] | None
    ) -> tuple[list[Json], list[tuple[ResourceKind, Json]]]:
        async def pods() -> list[tuple[ResourceKind, Json]]:
            return [(POD, pod) for pod in await self._tracker.list_pods(self._owned)]

        listed, others = await together([pods(), find(self._api, self._namespace, self._labels, kinds)])
        return [pod for _, pod in listed if ranks is None or ownership.rank_of(pod) in ranks], others

    async def _delete(self, kind: ResourceKind, item: Json) -> None:
        if not dig(item, "metadata", "deletionTimestamp"):
            await self._api.delete(kind, item)

    async def _delete_pod(self, pod: Json) -> None:
        deadline = dig(pod, "metadata", "deletionTimestamp")  # the end of its grace period
        if not deadline:
            await self._api.delete(POD, pod)
            return
        overstay_s = self._api.now() - epoch_s(deadline)
        # Either nothing of it runs any more, or no kubelet will ever say so.
        if is_finished(pod) or overstay_s > (0 if is_silent(pod) else _OVERSTAY_S):
            await self._api.delete(POD, pod, force=True)
        finalizers = pod["metadata"].get("finalizers") or []
        if (
            overstay_s > 0 and _KUEUE_FINALIZER in finalizers
        ):  # Kueue holds on to a group that it expects back
            rest = {
                "uid": pod["metadata"]["uid"],
                "finalizers": [f for f in finalizers if f != _KUEUE_FINALIZER],
            }
            path = POD.path(self._namespace, name_of(pod))
            await self._api.request("PATCH", path, {"metadata": rest}, tolerate=(403, 404, 409, 422))


_SIDE_KINDS = side_kinds(secrets=True, jobs=True)


async def list_belongings(
    connection: KubeConnection, settings: KubeSettings, installation: str
) -> Belongings:
    context = connection.api.context
    namespace = settings.namespace or context.namespace
    labels = ownership.owner_labels(installation)
    found = []
    for kind, item in await find(connection.api, namespace, labels, (POD, *_SIDE_KINDS)):
        name, details = (
            f"{namespace}/{name_of(item)}",
            {"namespace": namespace, "uid": item["metadata"]["uid"]},
        )
        if owned := ownership.owner_of(item):
            found.append(
                Belonging(kind.name, name, context.name, owned.cluster_id, owned.generation, None, details)
            )
        elif kind is CLAIM and ownership.VOLUME in labels_of(item):
            found.append(Belonging(kind.name, name, context.name, volume=name_of(item), details=details))
    return Belongings(found)


async def remove_belonging(connection: KubeConnection, thing: Belonging, installation: str) -> bool:
    """A cluster's objects go together, since their order matters."""
    api, namespace = connection.api, thing.details["namespace"]
    if thing.cluster_id is not None and thing.generation is not None:
        owned, tracker = Owned(thing.cluster_id, thing.generation), connection.tracker(namespace)
        if gone := await ClusterRemoval(api, tracker, namespace, installation, owned).run(_SIDE_KINDS, None):
            tracker.forget(owned)
        return gone
    claims = await find(api, namespace, ownership.owner_labels(installation), [CLAIM])
    left = [item for _, item in claims if item["metadata"]["uid"] == thing.details["uid"]]
    for item in left:
        await api.delete(CLAIM, item)
    return not left
