"""A volume file, as an object."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from skyhop.spec.infra import parse_infra
from skyhop.spec.limits import copy_data
from skyhop.spec.types import VolumeSpec
from skyhop.spec.volume import dump_volume, parse_volume


class Volume:
    """Describes a volume for `volumes.apply`. It is checked when it is read from data, and when applied."""

    def __init__(
        self,
        name: str | None = None,
        type: str | None = None,
        infra: str | None = None,
        size: str | int | None = None,
        labels: Mapping[str, str] | None = None,
        use_existing: bool | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = name
        self.type = type
        self.infra = infra
        self.size = size
        self.labels = dict(labels or {})
        self.use_existing = use_existing
        self.config: dict[str, Any] = copy_data(config or {})

    @classmethod
    def from_yaml_config(cls, config: Mapping[str, Any]) -> Volume:
        return cls(**dump_volume(parse_volume(config)))

    def to_yaml_config(self) -> dict[str, Any]:
        keys = ("name", "type", "infra", "size", "labels", "use_existing", "config")
        return {key: copy_data(getattr(self, key)) for key in keys}

    def validate(self) -> None:
        volume_to_spec(self)

    @property
    def cloud(self) -> str | None:
        return parse_infra(self.infra or "")[0]

    @property
    def region(self) -> str | None:
        return parse_infra(self.infra or "")[1]

    @property
    def zone(self) -> str | None:
        return parse_infra(self.infra or "")[2]

    def __repr__(self) -> str:
        return f"Volume(name={self.name!r}, type={self.type!r}, size={self.size!r})"


def volume_to_spec(volume: Volume) -> VolumeSpec:
    return parse_volume(volume.to_yaml_config())
