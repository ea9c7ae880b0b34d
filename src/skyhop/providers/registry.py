"""Providers by name, each imported and built on first use."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module, metadata
from pathlib import Path

from skyhop.providers.base import Host, Provider
from skyhop.providers.renting import Rents
from skyhop.spec.errors import NotSupportedError
from skyhop.spec.exhaustion import raise_if_exhausted
from skyhop.spec.infra import display_name

Factory = Callable[[Host], Provider]

# In failover order.
_BUILT_IN = {
    "kubernetes": "skyhop.providers.kubernetes:KubernetesProvider",
    "ssh": "skyhop.providers.ssh:SSHProvider",
    "slurm": "skyhop.providers.slurm:SlurmProvider",
    "aws": "skyhop.providers.aws:AWSProvider",
    "gcp": "skyhop.providers.gcp:GCPProvider",
    "azure": "skyhop.providers.azure:AzureProvider",
    "oci": "skyhop.providers.oci:OCIProvider",
    "lambda": "skyhop.providers.lambda_cloud:LambdaProvider",
    "runpod": "skyhop.providers.runpod:RunPodProvider",
    "local": "skyhop.providers.local:LocalProvider",
}

# Known without importing them, so that a launch on what the team owns never does.
_RENTED = frozenset({"aws", "azure", "gcp", "lambda", "oci", "runpod"})
# They run tasks as the server's own user, so a team may not use them.
ON_THE_SERVER = ("local",)


def installed() -> dict[str, Factory]:
    plugins = {point.name.lower(): point.value for point in metadata.entry_points(group="skyhop.providers")}
    targets = {**_BUILT_IN, **{name: target for name, target in plugins.items() if name not in _BUILT_IN}}
    return {name: partial(_build, target) for name, target in targets.items()}


def _build(target: str, host: Host) -> Provider:
    module, _, name = target.partition(":")
    try:
        factory: Factory = getattr(import_module(module), name)
        return factory(host)
    except Exception as error:
        raise_if_exhausted(error)
        # One broken plugin must not stop launches elsewhere. A built-in's fault is a bug, or passes.
        if target in _BUILT_IN.values() and not isinstance(error, ImportError | AttributeError):
            raise
        raise NotSupportedError(
            f"The provider {target} cannot be loaded: {type(error).__name__}: {error}. "
            "Correct or reinstall it, and run `skyhop api stop`."
        ) from None


class Providers:
    def __init__(
        self, factories: Mapping[str, Factory], installation: str, state_dir: Path, *, is_guest: bool = False
    ) -> None:
        self.names = tuple(factories)
        self.installation = installation
        self.wake: Callable[[str], None] = lambda _: None  # set by the reconciler
        self._factories = factories
        self.state_dir = state_dir
        self._is_guest = is_guest
        self._built: dict[str, Provider] = {}

    def __getitem__(self, name: str) -> Provider:
        if name not in self._built:
            if name not in self._factories:
                if name not in _BUILT_IN and name in installed():
                    raise NotSupportedError(
                        f"The plugin {name} was installed after the server started. Run `skyhop api stop`."
                    )
                raise NotSupportedError(
                    f"skyhop cannot run on {display_name(name)} yet. Pick one of {', '.join(self.names)} "
                    "with --infra."
                )
            host = Host(self.installation, self.state_dir / name, lambda key: self.wake(key), self._is_guest)
            self._built[name] = self._factories[name](host)
        return self._built[name]

    def is_rented(self, name: str) -> bool:
        if name in _RENTED or name in _BUILT_IN:
            return name in _RENTED
        try:
            return isinstance(self[name], Rents)
        except NotSupportedError:
            return False

    async def close(self) -> None:
        for provider in self._built.values():
            await provider.close()
