"""Looks up what a plan's objects depend on, and renders them."""

from __future__ import annotations

from collections.abc import Collection

import msgspec

from skyhop.common.tasks import gather_all
from skyhop.placement.plan import ClusterPlan
from skyhop.providers.base import Prepared
from skyhop.providers.kubernetes import accelerators, ports, rbac, volumes
from skyhop.providers.kubernetes.accelerators import AcceleratorRequest
from skyhop.providers.kubernetes.client.objects import RUNTIME_CLASS, Json, dig
from skyhop.providers.kubernetes.connections import KubeConnection
from skyhop.providers.kubernetes.pod import identity, manifest
from skyhop.providers.kubernetes.resolved_config import KubePlan, KubernetesResolvedConfig
from skyhop.providers.kubernetes.settings import KubeSettings
from skyhop.spec.errors import InvalidRequest, NoCapacity, ProviderError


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


class Preparation:
    """Resolves a plan's config.

    The usual launch, of one node with no GPU, volume or port, needs no request here.
    """

    def __init__(
        self,
        connection: KubeConnection,
        plan: ClusterPlan,
        place: KubernetesResolvedConfig,
        settings: KubeSettings,
    ) -> None:
        self._connection, self._api = connection, connection.api
        self._plan, self._settings = plan, settings
        self._resolved = msgspec.structs.replace(place, accelerator=self._accelerator_request())
        self._warnings: list[str] = []

    async def run(self) -> Prepared:
        await gather_all(
            [
                self._resolve_runtime_class(),
                self._resolve_headless(),
                self._resolve_allowed_nodes(),
                self._resolve_controller(),
                volumes.check_mounts(self._api, self._kube_plan()),
            ]
        )
        kube = self._kube_plan()
        render_shared(kube)  # for what it refuses
        self._warnings += manifest.ignored_settings(kube)
        self._warnings += identity.warnings(self._api.context, self._settings) + ports.warnings(kube)
        return Prepared(kube.plan, tuple(self._warnings))

    def _kube_plan(self) -> KubePlan:
        return KubePlan(msgspec.structs.replace(self._plan, pinned=self._resolved.stored()))

    def _set(self, **found: object) -> None:
        self._resolved = msgspec.structs.replace(self._resolved, **found)

    def _accelerator_request(self) -> AcceleratorRequest | None:
        choice, autoscaler = self._plan.choice, self._settings.autoscaler
        if not choice.accelerator_count:
            return None
        details = choice.offer.details.get("demand")
        listed = msgspec.convert(details, AcceleratorRequest) if details else None
        if listed and (not autoscaler or listed.topology):
            return listed
        try:
            guessed = accelerators.guess_request(
                choice.accelerator, choice.accelerator_count, autoscaler, self._plan.access.env
            )
        except ValueError as error:
            raise InvalidRequest(f"Kubernetes runs TPU slices of one host only. {error}") from None
        if listed is None:
            return guessed
        # Either a node that is there or a new one will do.
        labels = accelerators.merge_labels([*listed.labels.items(), *guessed.labels.items()])
        return msgspec.structs.replace(listed, labels=labels)

    async def _resolve_runtime_class(self) -> None:
        accelerator = self._resolved.accelerator
        if not accelerator or accelerator.resource in (
            accelerators.AMD,
            accelerators.TPU,
            accelerators.NEURON,
        ):
            return
        if "runtimeClassName" in (dig(self._settings.pod_config, "spec") or {}):
            return
        try:
            if await self._api.get(RUNTIME_CLASS.path(None, "nvidia")):
                self._set(runtime_class="nvidia")
        except ProviderError:
            self._warnings.append(
                f"Could not look for the RuntimeClass `nvidia` in context {self._api.name!r}. If the task "
                "sees no GPU, set spec.runtimeClassName in kubernetes.pod_config; '' there silences this."
            )

    async def _resolve_headless(self) -> None:
        if self._plan.num_nodes == 1:
            return
        right = rbac.Right("services", ("create", "delete", "list"))
        if await rbac.has_rights(self._api, self._resolved.namespace, [right]):
            self._set(headless=True)
        else:
            self._warnings.append(
                f"You may not manage Services in namespace {self._resolved.namespace!r}, so the nodes get no "
                "DNS names and, while the server is off, workers autostop by their own timers."
            )

    async def _resolve_allowed_nodes(self) -> None:
        allowed = self._settings.allowed_nodes
        if not allowed.ips:
            return
        nodes = await self._connection.nodes.get() or ()
        self._set(allowed_nodes=[m.name for m in nodes if not set(allowed.ips).isdisjoint(m.addresses)])
        if not (self._resolved.allowed_nodes or allowed.names or allowed.label_selector):
            raise NoCapacity(
                f"No node that you may list in context {self._api.name!r} has an address in "
                "kubernetes.allowed_nodes.ips.",
                hint="Correct them, or allow nodes by name or label.",
            )

    async def _resolve_controller(self) -> None:
        if self._plan.choice.resources.ports and self._settings.ports == "ingress":
            self._set(controller=await ports.find_controller(self._api, self._settings))
