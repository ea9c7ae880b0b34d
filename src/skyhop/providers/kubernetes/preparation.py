"""Looks up what a plan's objects depend on, and renders them."""

from __future__ import annotations

from collections.abc import Collection

import msgspec

from skyhop.placement.plan import ClusterPlan
from skyhop.providers.base import Prepared
from skyhop.providers.kubernetes import accelerators, ports, rbac, volumes
from skyhop.providers.kubernetes.accelerators import AcceleratorRequest
from skyhop.providers.kubernetes.client.objects import RUNTIME_CLASS, Json, dig
from skyhop.providers.kubernetes.connections import KubeConnection, together
from skyhop.providers.kubernetes.pod import identity, manifest
from skyhop.providers.kubernetes.resolved_config import KubernetesResolvedConfig
from skyhop.providers.kubernetes.settings import KubeSettings
from skyhop.spec.errors import InvalidRequest, NoCapacity, ProviderError


def render_shared(plan: ClusterPlan, pins: KubernetesResolvedConfig, settings: KubeSettings) -> list[Json]:
    """What has to exist before the pods."""
    headless = [manifest.render_headless_service(plan, pins, settings)] if pins.headless else []
    return [
        *identity.render(plan, pins, settings),
        *identity.render_registry_secret(plan, pins, settings),
        *volumes.render_ephemeral(plan, pins, settings),
        *headless,
        *ports.render(plan, pins, settings),
    ]


def render_pods(
    plan: ClusterPlan, pins: KubernetesResolvedConfig, settings: KubeSettings, ranks: Collection[int]
) -> list[Json]:
    return [manifest.render_pod(plan, pins, settings, rank) for rank in sorted(ranks)]


class Preparation:
    """The usual launch, of one node with no GPU, volume or port, needs no request here."""

    def __init__(
        self,
        connection: KubeConnection,
        plan: ClusterPlan,
        place: KubernetesResolvedConfig,
        settings: KubeSettings,
    ) -> None:
        self._connection, self._api = connection, connection.api
        self._plan, self._settings = plan, settings
        self._pins = msgspec.structs.replace(place, demand=self._demand())
        self._warnings: list[str] = []

    async def run(self) -> Prepared:
        await together(
            [
                self._runtime_class(),
                self._headless(),
                self._allowed_nodes(),
                self._controller(),
                volumes.check_mounts(self._api, self._plan, self._pins),
            ]
        )
        pins, settings = self._pins, self._settings
        plan = msgspec.structs.replace(self._plan, pinned=pins.stored())
        render_shared(plan, pins, settings)  # for what it refuses
        warnings = (
            *self._warnings,
            *manifest.ignored_settings(plan, pins, settings),
            *identity.warnings(self._api.context, settings),
            *ports.warnings(pins, settings),
        )
        return Prepared(plan, warnings)

    def _pin(self, **found: object) -> None:
        self._pins = msgspec.structs.replace(self._pins, **found)

    def _demand(self) -> AcceleratorRequest | None:
        choice, autoscaler = self._plan.choice, self._settings.autoscaler
        if not choice.accelerator_count:
            return None
        details = choice.offer.details.get("demand")
        seen = msgspec.convert(details, AcceleratorRequest) if details else None
        if seen and (not autoscaler or seen.topology):
            return seen
        try:
            guessed = accelerators.guess_request(
                choice.accelerator, choice.accelerator_count, autoscaler, self._plan.access.env
            )
        except ValueError as error:
            raise InvalidRequest(f"Kubernetes runs TPU slices of one host only. {error}") from None
        if seen is None:
            return guessed
        # Either a node that is there or a new one will do.
        labels = accelerators.gather_labels([*seen.labels.items(), *guessed.labels.items()])
        return msgspec.structs.replace(seen, labels=labels)

    async def _runtime_class(self) -> None:
        demand = self._pins.demand
        if not demand or demand.resource in (accelerators.AMD, accelerators.TPU, accelerators.NEURON):
            return
        if "runtimeClassName" in (dig(self._settings.pod_config, "spec") or {}):
            return
        try:
            if await self._api.get(RUNTIME_CLASS.path(None, "nvidia")):
                self._pin(runtime_class="nvidia")
        except ProviderError:
            self._warnings.append(
                f"Could not look for the RuntimeClass `nvidia` in context {self._api.name!r}. If the task "
                "sees no GPU, set spec.runtimeClassName in kubernetes.pod_config; '' there silences this."
            )

    async def _headless(self) -> None:
        if self._plan.num_nodes == 1:
            return
        right = rbac.Right("services", ("create", "delete", "list"))
        if all(
            await together(rbac.may(self._api, self._pins.namespace, right, verb) for verb in right.verbs)
        ):
            self._pin(headless=True)
        else:
            self._warnings.append(
                f"You may not manage Services in namespace {self._pins.namespace!r}, so the nodes get no DNS "
                "names and, while the server is off, workers autostop by their own timers."
            )

    async def _allowed_nodes(self) -> None:
        allowed = self._settings.allowed_nodes
        if not allowed.ips:
            return
        machines = await self._connection.machines.get() or ()
        self._pin(allowed_nodes=[m.name for m in machines if not set(allowed.ips).isdisjoint(m.addresses)])
        if not (self._pins.allowed_nodes or allowed.names or allowed.label_selector):
            raise NoCapacity(
                f"No node that you may list in context {self._api.name!r} has an address in "
                "kubernetes.allowed_nodes.ips. Correct them, or allow nodes by name or label."
            )

    async def _controller(self) -> None:
        if self._plan.choice.resources.ports and self._settings.ports == "ingress":
            self._pin(controller=await ports.find_controller(self._api, self._settings))
