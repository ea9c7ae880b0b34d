"""Resolves what a plan's objects depend on, and renders them."""

from __future__ import annotations

from collections.abc import Collection

import msgspec
from msgspec.structs import replace

from skyhop.common.tasks import gather_all
from skyhop.placement.plan import ClusterPlan
from skyhop.providers.base import Prepared
from skyhop.providers.kubernetes import accelerators, fuse, ports, rbac, volumes
from skyhop.providers.kubernetes.accelerators import AcceleratorRequest
from skyhop.providers.kubernetes.client import kinds
from skyhop.providers.kubernetes.client.api import KubeApi
from skyhop.providers.kubernetes.client.objects import Json, dig
from skyhop.providers.kubernetes.connections import KubeConnection
from skyhop.providers.kubernetes.pod import identity, manifest
from skyhop.providers.kubernetes.resolved_config import KubePlan, KubernetesResolvedConfig
from skyhop.spec.errors import NoCapacity, ProviderError


def render_shared(kube: KubePlan) -> list[Json]:
    """What has to exist before the pods."""
    headless = [manifest.render_headless_service(kube)] if kube.resolved.headless else []
    return [
        *identity.render(kube),
        *identity.render_registry_secret(kube),
        *volumes.render_ephemeral(kube),
        *headless,
        *ports.render(kube),
    ]


def render_pods(kube: KubePlan, ranks: Collection[int]) -> list[Json]:
    return [manifest.render_pod(kube, rank) for rank in sorted(ranks)]


async def prepare(connection: KubeConnection, plan: ClusterPlan, place: KubernetesResolvedConfig) -> Prepared:
    """Resolves a plan's config. The usual launch, of one node with no GPU or volume, needs no request."""
    api, kube = connection.api, KubePlan(replace(plan, pinned=place.stored()))
    if plan.mounts_buckets:
        fuse.check_enabled(kube.settings)
    connection.tracker(place.namespace)  # the watch opens meanwhile
    kube.resolved.accelerator = _accelerator_request(plan, kube.settings.autoscaler)
    steps = (_resolve_runtime_class, _resolve_headless, ports.resolve_controller, volumes.check_mounts)
    found = await gather_all([_resolve_allowed_nodes(connection, kube), *(step(api, kube) for step in steps)])
    render_shared(kube)  # for what it refuses
    warnings = [*filter(None, found), *manifest.ignored_settings(kube)]
    warnings += identity.warnings(api.context, kube.settings) + ports.warnings(kube)
    return Prepared(replace(plan, pinned=kube.resolved.stored()), tuple(warnings))


def _accelerator_request(plan: ClusterPlan, autoscaler: str | None) -> AcceleratorRequest | None:
    name, count = plan.choice.accelerator, plan.choice.accelerator_count
    if not count:
        return None
    details = plan.choice.offer.details.get("demand")
    listed = msgspec.convert(details, AcceleratorRequest) if details else None
    if listed and (not autoscaler or listed.topology):
        return listed
    guessed = accelerators.guess_request(name, count, autoscaler, plan.access.env)
    if listed is None:
        return guessed
    # Either a node that is there or a new one will do.
    return replace(
        listed, labels=accelerators.merge_labels([*listed.labels.items(), *guessed.labels.items()])
    )


async def _resolve_runtime_class(api: KubeApi, kube: KubePlan) -> str | None:
    """Like the other steps, it fills in `kube.resolved`, and may return a warning."""
    request, others = kube.resolved.accelerator, (accelerators.AMD, accelerators.TPU, accelerators.NEURON)
    is_configured = "runtimeClassName" in (dig(kube.settings.pod_config, "spec") or {})
    if not request or request.resource in others or is_configured:
        return None
    try:
        if await api.get(kinds.RUNTIME_CLASS.path(None, "nvidia")):
            kube.resolved.runtime_class = "nvidia"
    except ProviderError:
        return (
            f"Could not look for the RuntimeClass `nvidia` in context {api.name!r}. If the task sees no GPU, "
            "set spec.runtimeClassName in kubernetes.pod_config; '' there silences this."
        )
    return None


async def _resolve_headless(api: KubeApi, kube: KubePlan) -> str | None:
    if kube.plan.num_nodes > 1:
        kube.resolved.headless = not await rbac.missing_rights(api, kube.namespace, rbac.DNS_NAMES.rights)
        if not kube.resolved.headless:
            return (
                f"You may not manage Services in namespace {kube.namespace!r}, so the nodes get no DNS names "
                "and, while the server is off, workers autostop by their own timers."
            )
    return None


async def _resolve_allowed_nodes(connection: KubeConnection, kube: KubePlan) -> None:
    allowed = kube.settings.allowed_nodes
    if not allowed.ips:
        return
    nodes = await connection.nodes.get() or ()
    kube.resolved.allowed_nodes = [node.name for node in nodes if set(allowed.ips) & set(node.addresses)]
    if not (kube.resolved.allowed_nodes or allowed.names or allowed.label_selector):
        raise NoCapacity(
            f"No node that you may list in context {connection.api.name!r} has an address in "
            "kubernetes.allowed_nodes.ips.",
            hint="Correct them, or allow nodes by name or label.",
        )
