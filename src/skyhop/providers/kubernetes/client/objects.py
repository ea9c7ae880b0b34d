"""Reading and writing the parts that all Kubernetes objects share."""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import quote

Json = dict[str, Any]


class ResourceKind(NamedTuple):
    name: str
    plural: str
    api_version: str = "v1"

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def path(self, namespace: str | None = None, name: str | None = None) -> str:
        parts = ["/apis" if self.group else "/api", self.api_version]
        if namespace is not None:
            parts += ["namespaces", quote(namespace, safe="")]
        parts.append(self.plural)
        if name is not None:
            parts.append(quote(name, safe=""))
        return "/".join(parts)

    def new(self, metadata: Json, **fields: Any) -> Json:
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": metadata, **fields}


_RBAC = "rbac.authorization.k8s.io/v1"
ACCESS_REVIEW = ResourceKind("SelfSubjectAccessReview", "selfsubjectaccessreviews", "authorization.k8s.io/v1")
CLAIM = ResourceKind("PersistentVolumeClaim", "persistentvolumeclaims")
CLUSTER_ROLE = ResourceKind("ClusterRole", "clusterroles", _RBAC)
CLUSTER_ROLE_BINDING = ResourceKind("ClusterRoleBinding", "clusterrolebindings", _RBAC)
CONFIG_MAP = ResourceKind("ConfigMap", "configmaps")
DAEMON_SET = ResourceKind("DaemonSet", "daemonsets", "apps/v1")
DEPLOYMENT = ResourceKind("Deployment", "deployments", "apps/v1")
EVENT = ResourceKind("Event", "events")
INGRESS = ResourceKind("Ingress", "ingresses", "networking.k8s.io/v1")
INGRESS_CLASS = ResourceKind("IngressClass", "ingressclasses", "networking.k8s.io/v1")
JOB = ResourceKind("Job", "jobs", "batch/v1")
MIDDLEWARE = ResourceKind("Middleware", "middlewares", "traefik.io/v1alpha1")
NAMESPACE = ResourceKind("Namespace", "namespaces")
NODE = ResourceKind("Node", "nodes")
POD = ResourceKind("Pod", "pods")
ROLE = ResourceKind("Role", "roles", _RBAC)
ROLE_BINDING = ResourceKind("RoleBinding", "rolebindings", _RBAC)
RUNTIME_CLASS = ResourceKind("RuntimeClass", "runtimeclasses", "node.k8s.io/v1")
SECRET = ResourceKind("Secret", "secrets")
SERVICE = ResourceKind("Service", "services")
SERVICE_ACCOUNT = ResourceKind("ServiceAccount", "serviceaccounts")
STORAGE_CLASS = ResourceKind("StorageClass", "storageclasses", "storage.k8s.io/v1")

_KINDS = {kind.name: kind for kind in list(globals().values()) if isinstance(kind, ResourceKind)}


def kind_of(item: Json) -> ResourceKind:
    return _KINDS[item["kind"]]


def dig(data: Any, *keys: str) -> Any:
    """The value under `keys`, or None."""
    for key in keys:
        if not isinstance(data, Mapping):
            return None
        data = data.get(key)
    return data


def name_of(item: Json) -> str:
    return str(item["metadata"]["name"])


def labels_of(item: Json) -> dict[str, str]:
    return dig(item, "metadata", "labels") or {}


def condition(item: Json, type_: str) -> Json:
    """The status condition of that type. Empty when there is none."""
    return next((c for c in dig(item, "status", "conditions") or () if c.get("type") == type_), {})


def is_finished(pod: Json) -> bool:
    return dig(pod, "status", "phase") in ("Succeeded", "Failed")


def epoch_s(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


GIB = 1024**3
_SCALES = {
    "n": 1e-9, "u": 1e-6, "m": 1e-3, "": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15, "E": 1e18,
    "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40, "Pi": 2**50, "Ei": 2**60,
}  # fmt: skip
_QUANTITY = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)([numk]|[KMGTPE]i|[MGTPE])?")


def quantity(text: object) -> float:
    """Parses a quantity: `500m` is 0.5 and `1Ki` is 1024. Anything else counts as 0."""
    match = _QUANTITY.fullmatch(str(text))
    return float(match[1]) * _SCALES[match[2] or ""] if match else 0.0


def cpu_quantity(cpus: float) -> str:
    millis = max(1, round(cpus * 1000))
    return f"{millis}m" if millis % 1000 else str(millis // 1000)


def memory_quantity(gb: float) -> str:
    mebibytes = max(1, round(gb * 1024))
    return f"{mebibytes}Mi" if mebibytes % 1024 else f"{mebibytes // 1024}Gi"


def literal(text: str) -> str:
    """Escapes `$`, so that the kubelet expands no `$(NAME)` or `$$` in a command or a variable."""
    return text.replace("$", "$$")
