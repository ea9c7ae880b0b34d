"""What `prepare` looks up and a plan keeps. It is stored, so fields are only ever added, with defaults."""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec import Struct

from skyhop.placement.plan import ClusterPlan
from skyhop.providers.kubernetes.accelerators import AcceleratorRequest


class IngressController(Struct, frozen=True):
    """An ingress controller."""

    class_name: str
    flavour: str  # "nginx", "traefik" or "other"


class KubernetesResolvedConfig(Struct, frozen=True, omit_defaults=True):
    context: str
    namespace: str
    identity: list[str] = []  # see `Context.identity`
    demand: AcceleratorRequest | None = None
    runtime_class: str | None = None
    allowed_nodes: list[str] = []  # those that the config allows by address
    headless: bool = False
    controller: IngressController | None = None

    def stored(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))


def pins_of(plan: ClusterPlan) -> KubernetesResolvedConfig:
    return msgspec.convert(plan.pinned, KubernetesResolvedConfig)
