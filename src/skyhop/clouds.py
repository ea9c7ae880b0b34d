"""Back ends as objects, for `Resources(cloud=AWS())` and `isinstance(r.cloud, Kubernetes)`."""

from __future__ import annotations

from skyhop.spec.infra import display_name


class Cloud:
    """The name of a back end. It says nothing of whether that back end is set up."""

    def __init__(self, name: str | None = None) -> None:
        self._name = name or type(self).__name__.lower()

    def canonical_name(self) -> str:
        return self._name

    def is_same_cloud(self, other: object) -> bool:
        return self == other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cloud) and self._name == other._name

    def __hash__(self) -> int:
        return hash(self._name)

    def __repr__(self) -> str:
        return display_name(self._name)


class AWS(Cloud): ...


class Azure(Cloud): ...


class Cudo(Cloud): ...


class DO(Cloud): ...


class Fluidstack(Cloud): ...


class GCP(Cloud): ...


class Hyperbolic(Cloud): ...


class IBM(Cloud): ...


class Kubernetes(Cloud): ...


class Lambda(Cloud): ...


class Local(Cloud): ...


class Mithril(Cloud): ...


class Nebius(Cloud): ...


class OCI(Cloud): ...


class Paperspace(Cloud): ...


class PrimeIntellect(Cloud): ...


class RunPod(Cloud): ...


class SCP(Cloud): ...


class Seeweb(Cloud): ...


class Shadeform(Cloud): ...


class Slurm(Cloud): ...


class SSH(Cloud): ...


class Vast(Cloud): ...


class Verda(Cloud): ...


class Vsphere(Cloud): ...


class Yotta(Cloud): ...


K8s = Kubernetes
