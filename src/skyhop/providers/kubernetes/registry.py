"""A task's login to a private image registry, kept in a Secret that goes with the cluster."""

from __future__ import annotations

import base64

import msgspec

from skyhop.placement.plan import ClusterPlan, RegistryLogin
from skyhop.providers.kubernetes import ownership
from skyhop.providers.kubernetes.objects import SECRET, Json
from skyhop.providers.kubernetes.resolved_config import KubernetesResolvedConfig
from skyhop.providers.kubernetes.settings import Settings

SECRET_TYPE = "kubernetes.io/dockerconfigjson"
_KEY = ".dockerconfigjson"
_HUB = "docker.io"  # what an image with no host is pulled from


def secret_name(plan: ClusterPlan) -> str:
    return f"{plan.backend_name}-registry"


def _server(login: RegistryLogin) -> str:
    server = login.server.rpartition("://")[2].strip("/")
    return _HUB if not server or f".{server.partition('/')[0]}".endswith(f".{_HUB}") else server


def qualified(image: str, login: RegistryLogin | None) -> str:
    """An image that names no registry is in the one that the task logs in to."""
    first, slash, _ = image.partition("/")
    has_host = slash and ("." in first or ":" in first or first == "localhost")
    return image if login is None or has_host or _server(login) == _HUB else f"{_server(login)}/{image}"


def render(plan: ClusterPlan, pins: KubernetesResolvedConfig, settings: Settings) -> list[Json]:
    """The content is left out, since a dry run prints this. `fill_secret` adds it."""
    meta = ownership.cluster_metadata(plan, secret_name(plan), pins.namespace, settings)
    secret = SECRET.new(meta, type=SECRET_TYPE, stringData={_KEY: "<the task's registry login>"})
    return [secret] if plan.registry_login else []


def fill_secret(secret: Json, login: RegistryLogin) -> Json:
    auth = base64.b64encode(f"{login.username}:{login.password}".encode()).decode()
    config = {"auths": {_server(login).partition("/")[0]: {"auth": auth}}}
    return secret | {"stringData": {_KEY: msgspec.json.encode(config).decode()}}
