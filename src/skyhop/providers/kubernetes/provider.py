"""The `kubernetes` provider. A region is a context, and a node a pod."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Collection, Sequence
from functools import partial
from typing import Any

from skyhop.common.tasks import gather_all
from skyhop.node.channel import Channel, Stream
from skyhop.placement.offers import Offer
from skyhop.placement.plan import Access, ClusterPlan, Volume
from skyhop.providers.base import (
    Belonging,
    Belongings,
    Host,
    MounterAbsence,
    MounterExchange,
    NodeState,
    Owned,
    Prepared,
    VolumeState,
)
from skyhop.providers.kubernetes import (
    check,
    fuse,
    gpus,
    kube_nodes,
    ownership,
    ports,
    preparation,
    rbac,
    removal,
    volumes,
)
from skyhop.providers.kubernetes.client import kinds, kubeconfig, streams
from skyhop.providers.kubernetes.client.api import KubeApi
from skyhop.providers.kubernetes.client.objects import Json, dig, name_of
from skyhop.providers.kubernetes.connections import KubeConnection, KubeConnections
from skyhop.providers.kubernetes.pod import batch_job, diagnosis, identity, manifest, mounts
from skyhop.providers.kubernetes.preparation import render_pods, render_shared
from skyhop.providers.kubernetes.resolved_config import KubePlan, KubernetesResolvedConfig
from skyhop.providers.kubernetes.settings import (
    KubeSettings,
    allowed_contexts,
    default_contexts,
    settings_for,
)
from skyhop.spec.errors import AccessDenied, InvalidRequest, NoCapacity, ProviderError
from skyhop.spec.ports import host_and_port
from skyhop.spec.types import VolumeSpec
from skyhop.wire.backends import CheckResult
from skyhop.wire.gpus import RegionInventory

_RIGHTS_TTL_S = 60


def _kinds_of(kube: KubePlan) -> removal.Kinds:
    plan = kube.plan
    has_secret = plan.unattended or bool(plan.registry_login) or identity.uploads_kubeconfig(kube.settings)
    return removal.supporting_kinds(secrets=has_secret, jobs=plan.unattended)


class KubernetesProvider:
    name = "kubernetes"
    explicit_only = False
    honours = frozenset({"image_id", "labels", "ports", "disk_size", "priority_class", "registry_login"})
    volume_types = volumes.TYPES
    max_input_bytes = batch_job.MAX_INPUT_BYTES

    def __init__(self, host: Host) -> None:
        self._connections = KubeConnections(host)
        self._may_restart: dict[tuple[KubeConnection, str], float] = {}  # until when that is taken as known

    async def close(self) -> None:
        await self._connections.close()

    def _context(self, access: Access, region: str | None) -> str:
        """The context to make something new in, which the config must allow."""
        name = region or next(iter(default_contexts(access)), None)
        if name is None:
            problems = " ".join(kubeconfig.load(access.env).problems)
            message = problems or "No Kubernetes context is current or allowed."
            raise AccessDenied(message, hint="Run `skyhop check kubernetes`.", scope="provider")
        allowed = allowed_contexts(access)
        if allowed is not None and name not in allowed:
            kubeconfig.resolve(access.env, name)  # that it does not exist would be the better message
            raise AccessDenied(
                f"Context {name!r} is not in kubernetes.allowed_contexts ({', '.join(allowed)}).",
                hint="Add it there.",
            )
        return name

    def _open(self, access: Access, region: str | None) -> tuple[KubeConnection, KubeSettings]:
        name = self._context(access, region)
        return self._connections.for_context(access, name), settings_for(access, name)

    def _connect(self, plan: ClusterPlan) -> tuple[KubeConnection, KubePlan]:
        kube = KubePlan(plan)
        return self._connections.for_resolved(plan.access, kube.resolved), kube

    async def check(self, access: Access) -> CheckResult:
        return await check.check(self._connections, access)

    def regions(self, access: Access, named: str | None) -> Sequence[str | None]:
        # With no context, `offers` is still asked once, and says why there is none.
        return [named] if named else default_contexts(access) or [None]

    async def offers(self, access: Access, region: str | None) -> Sequence[Offer]:
        connection, settings = self._open(access, region)
        return kube_nodes.offers_of(await connection.nodes.get(), connection.api.name, settings, access.env)

    async def prepare(self, plan: ClusterPlan) -> Prepared:
        if plan.pinned:
            connection, kube = self._connect(plan)
            place = KubernetesResolvedConfig(kube.resolved.context, kube.namespace, kube.resolved.identity)
        else:
            connection, settings = self._open(plan.access, plan.choice.offer.region)
            context = connection.api.context
            namespace = settings.namespace or context.namespace
            place = KubernetesResolvedConfig(context.name, namespace, context.identity())
        return await preparation.prepare(connection, plan, place)

    def render(self, plan: ClusterPlan) -> Sequence[dict[str, Any]]:
        kube = KubePlan(plan)
        nodes = render_pods(kube, range(plan.num_nodes))
        if plan.unattended:
            nodes = [batch_job.render_secret(kube), batch_job.render_job(kube, nodes[0])]
        return [*render_shared(kube), *nodes]

    async def restart_obstacle(self, plan: ClusterPlan) -> str | None:
        connection, kube = self._connect(plan)
        key, now = (connection, kube.namespace), time.monotonic()
        self._may_restart = {each: until for each, until in self._may_restart.items() if until > now}
        if key in self._may_restart and not kube.settings.queue:
            return None
        if not (obstacle := await batch_job.explain_unusable(connection.api, kube)):
            self._may_restart[key] = time.monotonic() + _RIGHTS_TTL_S
        return obstacle

    async def last_exit_code(self, plan: ClusterPlan) -> int | None:
        connection, kube = self._connect(plan)
        return await batch_job.last_exit_code(connection.api, kube)

    async def stage_inputs(self, plan: ClusterPlan, archive: bytes) -> None:
        connection, kube = self._connect(plan)
        await connection.api.create(batch_job.render_secret(kube, archive))

    async def validate(self, plan: ClusterPlan) -> None:
        connection, kube = self._connect(plan)
        shared = render_shared(kube)
        sample_pods = render_pods(kube, range(min(plan.num_nodes, 2)))  # workers differ only in name
        if identity.creates_account(kube.settings):  # admission would miss the account and role of a dry run
            shared = [item for item in shared if item["kind"] != "RoleBinding"]
            for pod in sample_pods:
                if pod["spec"]["serviceAccountName"] == identity.ACCOUNT:
                    del pod["spec"]["serviceAccountName"]
        await gather_all(_create(connection.api, plan, item, dry_run=True) for item in shared + sample_pods)

    async def ensure(self, plan: ClusterPlan, ranks: Collection[int]) -> None:
        connection, kube = self._connect(plan)
        api, tracker, owned = connection.api, connection.tracker(kube.namespace), kube.owned
        if plan.mounts_buckets:
            await fuse.ensure(api, fuse.shared_settings(plan.access, kube.resolved.context))
        for item in render_shared(kube):
            await _create(api, plan, item)
        nodes = render_pods(kube, ranks)
        if plan.unattended and nodes:
            # A Job only retries a pod that quota or admission refuses, and tells nobody.
            await api.create(nodes[0], dry_run=True)
            nodes = [batch_job.render_job(kube, pod) for pod in nodes]
        tracker.forget_absence(owned)
        try:
            await gather_all(map(api.create, nodes))
        finally:
            tracker.forget_absence(owned)

    async def observe(self, plan: ClusterPlan, *, fresh: bool = False) -> dict[int, NodeState]:
        connection, kube = self._connect(plan)
        tracker, timeouts = connection.tracker(kube.namespace), partial(manifest.pending_timeouts, kube)
        return await tracker.observe(kube.owned, plan.num_nodes, timeouts, fresh=fresh)

    async def list(self, plan: ClusterPlan) -> Collection[Owned]:
        connection, kube = self._connect(plan)
        labels, of_kinds = ownership.owner_labels(connection.installation), (kinds.POD, *_kinds_of(kube))
        found = await removal.find(connection.api, kube.namespace, labels, of_kinds)
        return {owner for _, item in found if (owner := ownership.owner_of(item))}

    async def delete(self, plan: ClusterPlan, owned: Owned, ranks: Collection[int] | None = None) -> bool:
        connection, kube = self._connect(plan)
        others = _kinds_of(kube) if owned == kube.owned else removal.supporting_kinds()
        return await removal.delete_cluster(connection, kube.namespace, owned, others, ranks)

    async def belongings(self, access: Access, region: str | None) -> Belongings:
        return await removal.list_belongings(*self._open(access, region))

    async def remove(self, access: Access, belonging: Belonging) -> bool:
        return await removal.remove_belonging(self._open(access, belonging.region)[0], belonging)

    async def exec(self, plan: ClusterPlan, rank: int, argv: Sequence[str], *, tty: bool = False) -> Channel:
        return await streams.execute(*await self._locate_pod(plan, rank), manifest.MAIN, argv, tty=tty)

    async def forward(self, plan: ClusterPlan, rank: int, port: int) -> Stream:
        return await streams.forward(*await self._locate_pod(plan, rank), port)

    async def _locate_pod(self, plan: ClusterPlan, rank: int) -> tuple[KubeApi, str, str]:
        """The API, the namespace and the name of a node's pod."""
        connection, kube = self._connect(plan)
        tracker = connection.tracker(kube.namespace)
        of_job = await tracker.latest_pod_name(kube.owned) if plan.unattended else None
        return connection.api, kube.namespace, of_job or plan.node_name(rank)

    async def last_report(self, plan: ClusterPlan, rank: int) -> AsyncIterator[bytes]:
        """The container's log or, where that is lost or may not be read, its termination message."""
        connection, kube = self._connect(plan)
        listed = await connection.tracker(kube.namespace).list_pods(kube.owned)
        pod = next((pod for pod in reversed(listed) if ownership.rank_of(pod) == rank), None)
        if pod is None:
            return
        path, begun = f"{kinds.POD.path(kube.namespace, name_of(pod))}/log", False
        try:
            async with connection.api.stream(
                path, {"container": manifest.MAIN}, quiet_s=30, tolerate=(400, 403, 404)
            ) as log:
                async for chunk in log:
                    if not begun and chunk.startswith(b"unable to retrieve container logs"):
                        break
                    begun = True
                    yield chunk
        except ProviderError:
            if begun:
                raise
        if not begun and (message := dig(diagnosis.main_status(pod), "state", "terminated", "message")):
            yield message.encode()

    def supplies_mount_points(self, plan: ClusterPlan) -> bool:
        context = plan.pinned.get("context") or plan.choice.offer.region or ""
        return manifest.supplies_mount_points(plan, settings_for(plan.access, context))

    def mounter_exchange(self, plan: ClusterPlan) -> MounterExchange:
        return fuse.exchange(plan, supplied=self.supplies_mount_points(plan))

    async def mounter_absence(self, plan: ClusterPlan, rank: int) -> MounterAbsence:
        connection, kube = self._connect(plan)
        node = (await self.observe(plan)).get(rank)
        settings = fuse.shared_settings(plan.access, kube.resolved.context)
        return await fuse.absence(connection.api, settings, node.machine if node else "")

    def bucket_identities(self, plan: ClusterPlan) -> Collection[str]:
        """GKE knows a pod by its address. Other clouds' identities show in the pod's variables."""
        kube = KubePlan(plan)
        has_account = manifest.render_pod(kube, 0)["spec"].get("serviceAccountName")
        return ("gcs",) if kube.resolved.context.startswith("gke_") and has_account else ()

    def volume_links(self, plan: ClusterPlan) -> dict[str, str]:
        return mounts.volume_links(plan)

    async def open_ports(self, plan: ClusterPlan) -> None:
        connection, kube = self._connect(plan)
        await ports.apply(connection.api, kube)

    async def endpoints(self, plan: ClusterPlan) -> dict[int, str]:
        if not plan.choice.resources.ports:
            return {}
        connection, kube = self._connect(plan)
        if kube.settings.ports == "ingress":
            return await ports.ingress_endpoints(connection.api, kube)
        if kube.settings.ports != "podip":
            return await ports.balancer_endpoints(connection.api, kube)
        head = (await self.observe(plan)).get(0)
        if head is None or not head.ip:
            raise NoCapacity(
                f"The pod {plan.node_name(0)} has no IP yet. {head.reason if head else ''}".strip()
            )
        return {port: host_and_port(head.ip, port) for port in kube.ports}

    async def prepare_volume(self, spec: VolumeSpec, access: Access) -> Volume:
        connection, settings = self._open(access, spec.region)
        namespace = spec.config.get("namespace") or settings.namespace or connection.api.context.namespace
        return await volumes.prepare(connection, spec, access, namespace)

    def _volume_connection(self, volume: Volume) -> KubeConnection:
        return self._connections.for_resolved(volume.access, volumes.resolved_config_of(volume))

    async def ensure_volume(self, volume: Volume) -> None:
        await volumes.ensure(self._volume_connection(volume), volume)

    async def observe_volume(self, volume: Volume) -> VolumeState:
        return await volumes.observe(self._volume_connection(volume).api, volume)

    async def delete_volume(self, volume: Volume) -> bool:
        return await volumes.delete(self._volume_connection(volume), volume)

    async def accelerators(self, access: Access, region: str | None) -> RegionInventory:
        connection, settings = self._open(access, region)
        return await gpus.inventory(connection.api, settings, access.env)

    def label_accelerators(
        self, access: Access, region: str | None, cleanup: bool = False
    ) -> AsyncIterator[str]:
        return gpus.label(*self._open(access, region), access.env, cleanup=cleanup)

    def manifest(self, kind: str, access: Access, options: dict[str, Any]) -> Sequence[dict[str, Any]]:
        if kind == "fuse":
            context = options.get("context") or next(iter(default_contexts(access)), "")
            return fuse.render(settings_for(access, str(context)))
        if kind != "rbac":
            raise InvalidRequest(f"Kubernetes has no manifest {kind!r}. There are 'rbac' and 'fuse'.")
        namespace = options.get("namespace")
        if not namespace:
            name = self._context(access, options.get("context"))
            namespace = settings_for(access, name).namespace or kubeconfig.resolve(access.env, name).namespace
        return rbac.render_minimal(str(namespace), options)


async def _create(api: KubeApi, plan: ClusterPlan, item: Json, *, dry_run: bool = False) -> None:
    if plan.registry_login and item.get("type") == identity.REGISTRY_SECRET_TYPE:
        item = identity.fill_registry_secret(item, plan.registry_login)
    elif kinds.of(item) is kinds.SECRET:
        item = identity.fill_kubeconfig_secret(item, api.context)
    if dig(item, "spec", "clusterIP") == "None":  # the cluster works without it, so a quota may forbid it
        await api.create(item, dry_run=dry_run, tolerate=(403,))
        return
    try:
        await ports.create(api, item, dry_run=dry_run)
    except AccessDenied:
        account = kinds.SERVICE_ACCOUNT.path(item["metadata"]["namespace"], identity.ACCOUNT)
        if name_of(item) != identity.ACCOUNT or not await api.get(account, tolerate=(403, 404)):
            raise  # otherwise an administrator has set the account up
