"""A task's `service` or `pool` section, as an object."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from skyhop.spec.limits import copy_data
from skyhop.spec.service import SERVICE


class SkyServiceSpec:
    """Takes the keys of a `service` section, or `{"pool": {...}}`, and checks them at once."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config: dict[str, Any] = SERVICE.check(config, "service")

    @classmethod
    def from_yaml_config(cls, config: Mapping[str, Any]) -> SkyServiceSpec:
        return cls(config)

    def to_yaml_config(self) -> dict[str, Any]:
        config: dict[str, Any] = copy_data(self._config)
        return config

    @property
    def pool(self) -> bool:
        return "pool" in self._config

    @property
    def min_replicas(self) -> int:
        return self._size("min")

    @property
    def max_replicas(self) -> int:
        return self._size("max")

    def _size(self, end: str) -> int:
        if pool := self._config.get("pool"):
            return int(pool.get(f"{end}_workers", pool.get("workers")))
        return int(self._config["replica_policy"][f"{end}_replicas"])

    @property
    def target_qps_per_replica(self) -> float | dict[str, float] | None:
        policy: dict[str, Any] = self._config.get("replica_policy", {})
        return policy.get("target_qps_per_replica")

    @property
    def readiness_path(self) -> str:
        return str(self._config.get("readiness_probe", {}).get("path", "/"))

    @property
    def load_balancing_policy(self) -> str | None:
        return self._config.get("load_balancing_policy")

    @property
    def ports(self) -> str | None:
        return str(self._config["ports"]) if "ports" in self._config else None

    def __repr__(self) -> str:
        return f"SkyServiceSpec(pool={self.pool}, replicas={self.min_replicas}-{self.max_replicas})"
