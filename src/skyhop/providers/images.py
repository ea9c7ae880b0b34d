"""The names of container images, and logins to their registries."""

from __future__ import annotations

import base64
import json

from skyhop.placement.plan import RegistryLogin

HUB = "docker.io"  # what an image with no host is pulled from


def names_registry(image: str) -> bool:
    first, slash, _ = image.partition("/")
    return bool(slash) and ("." in first or ":" in first or first == "localhost")


def is_floating(image: str) -> bool:
    """Whether its tag is expected to move, so that it is pulled even if the host has it."""
    last = image.rpartition("/")[2]
    return "@" not in last and last.partition(":")[2] in ("", "latest")


def registry_of(login: RegistryLogin | None) -> str:
    """The login's registry, with any path that it has. `HUB` for each of Docker Hub's names."""
    server = login.server.rpartition("://")[2].strip("/") if login else ""
    return HUB if not server or f".{server.partition('/')[0]}".endswith(f".{HUB}") else server


def qualify(image: str, login: RegistryLogin | None) -> str:
    """Puts the login's registry in front of an image that names none."""
    registry = registry_of(login)
    return image if names_registry(image) or registry == HUB else f"{registry}/{image}"


def docker_config(login: RegistryLogin, *, hub_key: str = HUB) -> str:
    """The content of a config.json with this login. Engines differ in what they call Docker Hub there."""
    host = registry_of(login).partition("/")[0]
    auth = base64.b64encode(f"{login.username}:{login.password}".encode()).decode()
    return json.dumps({"auths": {hub_key if host == HUB else host: {"auth": auth}}})
