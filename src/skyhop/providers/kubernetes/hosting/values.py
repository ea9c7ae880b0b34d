"""The settings of a deployed server. They are the Helm chart's values, under the same names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from skyhop.providers.kubernetes import rbac
from skyhop.providers.kubernetes.client.objects import quantity
from skyhop.spec.config import file_layer
from skyhop.spec.errors import InvalidRequest
from skyhop.wire.deployment import Order

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_MAX_NAME_CHARS = 53  # as for a Helm release


class Release(NamedTuple):
    name: str
    namespace: str


class Values(msgspec.Struct, frozen=True, rename="camel"):
    image: str = ""
    image_pull_secret: str = ""
    db_secret: str = ""
    replicas: int = 1
    claim: str = ""
    storage_class: str = ""
    storage_size: str = "20Gi"
    task_namespace: str = ""
    rights: tuple[str, ...] = ("jobs", "volumes", "ports", "nodes")
    service_type: str = "ClusterIP"
    env_secret: str = ""
    cpu: str = "500m"
    memory: str = "512Mi"
    config: dict[str, Any] = {}

    @property
    def mode(self) -> str:
        return "PostgreSQL" if self.db_secret else "SQLite"


def release(order: Order) -> Release:
    _check_name("--name", order.name, rf"(?=[a-z]){_LABEL}", _MAX_NAME_CHARS)
    _check_name("--namespace", order.namespace, _LABEL, _MAX_NAME_CHARS)
    return Release(order.name, order.namespace)


def merge_values(release: Release, order: Order, installed: Mapping[str, Any]) -> Values:
    """What the order gives, over what is installed, over the defaults."""
    given = {**installed, **order.values}
    if order.config_file:
        given["config"] = file_layer(order.config_file, "server").data
    given["claim"] = given.get("claim") or f"{release.name}-state"
    given["taskNamespace"] = given.get("taskNamespace") or f"{release.namespace}-tasks"
    values = msgspec.convert(given, Values)
    _check(release, values)
    return values


def _check(release: Release, values: Values) -> None:
    if not re.fullmatch(r"\S+", values.image):
        raise InvalidRequest("Give --image: one that you built from skyhop's Dockerfile, and pushed.")
    if values.replicas > 1 and not values.db_secret:
        raise InvalidRequest(
            "More than one replica needs PostgreSQL.", hint="Give --db-secret, or --replicas 1."
        )
    if values.task_namespace == release.namespace:
        raise InvalidRequest(
            "Tasks cannot run in the server's namespace, where they could mount its volume and its key.",
            hint="Give another --task-namespace.",
        )
    if "db" in values.config:
        raise InvalidRequest(
            "The server's config is no place for `db`, a secret.", hint="Give --db-secret instead."
        )
    if unknown := [option for option in values.rights if option not in rbac.OPTIONS]:
        raise InvalidRequest(
            f"--rights has no {unknown[0]!r}.", hint=f"Choose from {', '.join(rbac.OPTIONS)}."
        )
    _check_name("--task-namespace", values.task_namespace, _LABEL, 63)
    names = {
        "--claim": values.claim,
        "--storage-class": values.storage_class,
        "--db-secret": values.db_secret,
        "--env-secret": values.env_secret,
        "--image-pull-secret": values.image_pull_secret,
    }
    for flag, name in names.items():
        _check_name(flag, name, rf"|{_LABEL}(\.{_LABEL})*", 253)
    amounts = {"--storage-size": values.storage_size, "--memory": values.memory}
    for flag, amount in amounts.items():
        if quantity(amount) < 1 << 20:
            raise InvalidRequest(f"{flag} is {amount!r}.", hint="Give a size with its unit, such as 2Gi.")
    if quantity(values.cpu) <= 0:
        raise InvalidRequest(f"--cpus is {values.cpu!r}.", hint="Give a number, such as 0.5.")


def _check_name(flag: str, name: str, pattern: str, most: int) -> None:
    # The value is not quoted, because a URL with its password is an easy mistake here.
    if len(name) > most or not re.fullmatch(pattern, name):
        raise InvalidRequest(f"{flag} takes a Kubernetes name: up to {most} of a-z, 0-9 and '-'.")
