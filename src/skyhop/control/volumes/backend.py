"""Finds the provider of a volume."""

from __future__ import annotations

from skyhop.providers.base import HasVolumes
from skyhop.providers.registry import Providers
from skyhop.spec.errors import NotSupportedError
from skyhop.spec.infra import display_name
from skyhop.spec.types import VolumeSpec


def provider_of(providers: Providers, spec: VolumeSpec) -> HasVolumes:
    provider = providers[spec.cloud] if spec.cloud in providers.names else None
    if not isinstance(provider, HasVolumes) or spec.type not in provider.volume_types:
        raise NotSupportedError(
            f"skyhop cannot keep {spec.type} volumes on {display_name(spec.cloud or 'any back end')}. "
            "Choose another type."
        )
    return provider
