"""The parts of a pod that skyhop reads after `pod_config` is merged. The API server judges the rest."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from skyhop.providers.kubernetes.objects import Json
from skyhop.spec.errors import InvalidRequest

_Map = dict[str, Any]


class _Mount(Struct, rename="camel"):
    mount_path: str


class _Sizes(Struct):
    requests: _Map | None = None
    limits: _Map | None = None


class _Container(Struct, rename="camel"):
    env: list[_Map] | None = None
    resources: _Sizes | None = None
    security_context: _Map | None = None
    volume_mounts: list[_Mount] | None = None


class _Selector(Struct, rename="camel"):
    node_selector_terms: list[_Map] | None = None


class _NodeAffinity(Struct, rename="camel"):
    required_during_scheduling_ignored_during_execution: _Selector | None = None


class _Affinity(Struct, rename="camel"):
    node_affinity: _NodeAffinity | None = None


class _Spec(Struct, rename="camel"):
    containers: Annotated[list[_Container], Meta(min_length=1)]
    affinity: _Affinity | None = None
    image_pull_secrets: list[_Map] | None = None
    init_containers: list[_Map] | None = None
    security_context: _Map | None = None


class _Pod(Struct):
    spec: _Spec


def check_shape(pod: Json) -> None:
    try:
        msgspec.convert(pod, _Pod)
    except msgspec.ValidationError as error:
        raise InvalidRequest(
            f"kubernetes.pod_config does not give a valid pod: {error}. Fix it there."
        ) from None
