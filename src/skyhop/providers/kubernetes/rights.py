"""The rights that each feature needs: the one table behind `check`, `k8s rbac` and pods' own accounts."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from skyhop.providers.kubernetes.api import Api
from skyhop.providers.kubernetes.objects import ACCESS_REVIEW, Json, dig


class Right(NamedTuple):
    resource: str
    verbs: tuple[str, ...]
    group: str = ""
    cluster_wide: bool = False


class Feature(NamedTuple):
    loss: str  # ends "Without that, ..."
    rights: tuple[Right, ...]
    option: str | None = None  # the part of `k8s rbac` that grants it; None for what is always granted


_NETWORKING, _RBAC = "networking.k8s.io", "rbac.authorization.k8s.io"
_KEEP = ("create", "delete", "get", "list", "patch")

# A websocket is opened with GET, and newer servers ask for `create` as well.
LAUNCH = Feature(
    "nothing can be launched",
    (Right("pods", ("create", "delete", "list", "watch")), Right("pods/exec", ("create", "get"))),
)
RESTARTS = Feature(
    "managed jobs recover only while the server runs",
    (Right("jobs", ("create", "delete", "list"), "batch"), Right("secrets", ("create", "delete", "list"))),
    "jobs",
)
FEATURES = (
    LAUNCH,
    RESTARTS,
    Feature(
        "results of jobs that end while the server is off may be cut short", (Right("pods/log", ("get",)),)
    ),
    Feature("some waits are not explained", (Right("events", ("list", "watch")),)),
    Feature("ports cannot be forwarded", (Right("pods/portforward", ("create", "get")),)),
    Feature(
        "nodes have no DNS names, and workers autostop by their own timers",
        (Right("services", ("create", "delete", "list")),),
    ),
    Feature(
        "volumes cannot be used",
        (Right("persistentvolumeclaims", ("create", "delete", "get", "list")),),
        "volumes",
    ),
    Feature("`ports` cannot be opened", (Right("services", _KEEP),), "ports"),
    Feature(
        "`ports` cannot be opened in ingress mode",
        (
            Right("services", _KEEP),
            Right("ingresses", _KEEP, _NETWORKING),
            Right("middlewares", ("create", "delete", "list", "patch"), "traefik.io"),
            Right("ingressclasses", ("list",), _NETWORKING, cluster_wide=True),
        ),
        "ingress",
    ),
    Feature(
        "accelerators and free room cannot be listed, and GPU labels are guessed",
        (
            Right("nodes", ("list",), cluster_wide=True),
            Right("pods", ("list",), cluster_wide=True),
            Right("runtimeclasses", ("get",), "node.k8s.io", cluster_wide=True),
        ),
        "nodes",
    ),
    Feature(
        "pods can be given no account, kubeconfig or registry login",
        (
            Right("serviceaccounts", ("create",)),
            Right("roles", ("create",), _RBAC),
            Right("rolebindings", ("create",), _RBAC),
            Right("secrets", ("create", "delete", "list")),
        ),
        "identity",
    ),
)
OPTIONS = tuple(feature.option for feature in FEATURES if feature.option)


def rules(options: Iterable[str] = (), *, cluster_wide: bool = False) -> list[Json]:
    chosen = {None, *options}
    verbs: dict[tuple[str, str], set[str]] = {}
    for feature in FEATURES:
        for right in feature.rights:
            if feature.option in chosen and right.cluster_wide == cluster_wide:
                verbs.setdefault((right.group, right.resource), set()).update(right.verbs)
    return [
        {"apiGroups": [group], "resources": [resource], "verbs": sorted(granted)}
        for (group, resource), granted in verbs.items()
    ]


async def may(api: Api, namespace: str, right: Right, verb: str) -> bool:
    resource, _, subresource = right.resource.partition("/")
    attributes = {"group": right.group, "resource": resource, "subresource": subresource, "verb": verb}
    if not right.cluster_wide:
        attributes["namespace"] = namespace
    review = ACCESS_REVIEW.new({}, spec={"resourceAttributes": attributes})
    answer = await api.request("POST", ACCESS_REVIEW.path(), review, tolerate=(403, 404))
    return answer is None or bool(dig(answer, "status", "allowed"))  # some gateways will not say: then try
