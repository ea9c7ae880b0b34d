"""The objects of a deployed server. Pure."""

from __future__ import annotations

import hashlib
import json

from skyhop.providers.kubernetes import rbac
from skyhop.providers.kubernetes.client import kinds
from skyhop.providers.kubernetes.client.objects import HOSTNAME_LABEL, Json
from skyhop.providers.kubernetes.hosting.values import Release, Values

MODE = "skyhop/database"
CONTAINER = "server"
PORT = 46580
KEY, TOKEN = "encryption-key", "admin-token"
RANDOM = "<random>"

_RELAY_PORT = 46581
_SERVE_PORTS = range(30001, 30021)
_USER = 10001
_KEPT = {"helm.sh/resource-policy": "keep"}


def render(release: Release, values: Values, key: str = RANDOM, token: str = RANDOM) -> list[Json]:
    """The objects, in the order in which they are created."""
    return [
        kinds.NAMESPACE.new(_meta(release, values.task_namespace, None, _KEPT)),
        kinds.SECRET.new(_release_meta(release, "-keys", _KEPT), stringData={KEY: key, TOKEN: token}),
        _claim(release, values),
        kinds.SERVICE_ACCOUNT.new(_release_meta(release)),
        *_grants(release, values),
        kinds.CONFIG_MAP.new(_release_meta(release), data={"server.yaml": _config_text(values)}),
        _service(release, "", values.service_type, [{"name": "api", "port": PORT}]),
        _service(release, "-serve", "ClusterIP", [{"name": f"p{n}", "port": n} for n in _SERVE_PORTS]),
        _deployment(release, values),
    ]


def render_restore_pod(release: Release, values: Values) -> Json:
    """A pod with the server's volume, key and database, in which nothing runs yet."""
    spec = _pod_spec(release, values)
    container = {name: value for name, value in spec["containers"][0].items() if not name.endswith("Probe")}
    spec |= {"containers": [container | {"command": ["sleep", "86400"]}], "restartPolicy": "Never"}
    return kinds.POD.new({"name": f"{release.name}-restore", "namespace": release.namespace}, spec=spec)


def labels(release: Release) -> dict[str, str]:
    return {"app.kubernetes.io/name": "skyhop", "app.kubernetes.io/instance": release.name}


def grant_name(release: Release) -> str:
    """The name of its roles and bindings, which is distinct among all the cluster's servers."""
    return f"skyhop:{release.namespace}:{release.name}"


def rules_by_option() -> dict[str, dict[str, list[Json]]]:
    """The RBAC rules of each option. `base` is always granted. The chart has a copy, in rights.json."""
    table: dict[str, dict[str, list[Json]]] = {}
    for feature in rbac.FEATURES:
        rules = table.setdefault(feature.option or "base", {"namespace": [], "cluster": []})
        for right in feature.rights:
            rule = {"apiGroups": [right.group], "resources": [right.resource], "verbs": list(right.verbs)}
            rules["cluster" if right.cluster_wide else "namespace"].append(rule)
    return table


def _meta(release: Release, name: str, namespace: str | None, annotations: Json | None = None) -> Json:
    meta = {"name": name, "namespace": namespace, "labels": labels(release), "annotations": annotations}
    return {key: value.copy() if isinstance(value, dict) else value for key, value in meta.items() if value}


def _release_meta(release: Release, suffix: str = "", annotations: Json | None = None) -> Json:
    return _meta(release, release.name + suffix, release.namespace, annotations)


def _claim(release: Release, values: Values) -> Json:
    spec = {
        "accessModes": ["ReadWriteMany" if values.replicas > 1 else "ReadWriteOnce"],
        "resources": {"requests": {"storage": values.storage_size}},
        **({"storageClassName": values.storage_class} if values.storage_class else {}),
    }
    return kinds.CLAIM.new(
        _meta(release, values.claim, release.namespace, _KEPT | {MODE: values.mode}), spec=spec
    )


def _grants(release: Release, values: Values) -> list[Json]:
    table, options = rules_by_option(), dict.fromkeys(("base", *values.rights))
    subject = {"kind": "ServiceAccount", "name": release.name, "namespace": release.namespace}
    objects = []
    for scope, namespace in (("namespace", values.task_namespace), ("cluster", None)):
        if rules := [rule for option in options for rule in table[option][scope]]:
            objects += rbac.render_grant(_meta(release, grant_name(release), namespace), rules, [subject])
    return objects


def _config_text(values: Values) -> str:
    """The server's config, byte for byte as Helm's `toRawJson` writes it."""
    return json.dumps(values.config, sort_keys=True, separators=(",", ":"), ensure_ascii=False, default=str)


def _service(release: Release, suffix: str, kind: str, ports: list[Json]) -> Json:
    return kinds.SERVICE.new(
        _release_meta(release, suffix), spec={"type": kind, "selector": labels(release), "ports": ports}
    )


def _deployment(release: Release, values: Values) -> Json:
    rolling = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}
    digest = hashlib.sha256(_config_text(values).encode()).hexdigest()
    spec = {
        "replicas": values.replicas,
        "strategy": rolling if values.replicas > 1 else {"type": "Recreate"},
        "selector": {"matchLabels": labels(release)},
        "template": {
            "metadata": {"labels": labels(release), "annotations": {"skyhop/config": digest}},
            "spec": _pod_spec(release, values),
        },
    }
    return kinds.DEPLOYMENT.new(_release_meta(release, annotations={MODE: values.mode}), spec=spec)


def _pod_spec(release: Release, values: Values) -> Json:
    apart = {"maxSkew": 1, "topologyKey": HOSTNAME_LABEL, "whenUnsatisfiable": "ScheduleAnyway"}
    return {
        "serviceAccountName": release.name,
        "enableServiceLinks": False,
        "shareProcessNamespace": True,  # so that the pod's first process reaps orphans
        "terminationGracePeriodSeconds": 10,
        **({"imagePullSecrets": [{"name": values.image_pull_secret}]} if values.image_pull_secret else {}),
        "securityContext": {
            "runAsNonRoot": True,
            **dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), _USER),
            "fsGroupChangePolicy": "OnRootMismatch",  # or private keys would become the group's at each start
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "topologySpreadConstraints": [apart | {"labelSelector": {"matchLabels": labels(release)}}],
        "containers": [_container(release, values)],
        "volumes": [
            {"name": "state", "persistentVolumeClaim": {"claimName": values.claim}},
            {"name": "config", "configMap": {"name": release.name}},
            {"name": "tmp", "emptyDir": {}},
        ],
    }


def _container(release: Release, values: Values) -> Json:
    return {
        "name": CONTAINER,
        "image": values.image,
        "command": f"skyhop api start --deploy --foreground --host 0.0.0.0 --port {PORT}".split(),
        "env": _env(release, values),
        **({"envFrom": [{"secretRef": {"name": values.env_secret}}]} if values.env_secret else {}),
        "ports": [{"name": "api", "containerPort": PORT}],
        "startupProbe": _probe("live", period_s=1, failures=300),
        "livenessProbe": _probe("live", period_s=10, failures=6),
        "readinessProbe": _probe("ready", period_s=2, failures=3),
        "resources": {"requests": {"cpu": values.cpu, "memory": values.memory}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            {"name": "state", "mountPath": "/state"},
            {"name": "config", "mountPath": "/etc/skyhop", "readOnly": True},
            {"name": "tmp", "mountPath": "/tmp"},
        ],
    }


def _env(release: Release, values: Values) -> list[Json]:
    def secret(name: str, key: str) -> Json:
        return {"secretKeyRef": {"name": name, "key": key}}

    env: dict[str, str | Json] = {
        "HOME": "/state",
        "SKYHOP_HOME": "/state/skyhop",
        "SKYHOP_RUN_DIR": "/tmp/run",
        "SKYHOP_SERVER_CONFIG": "/etc/skyhop/server.yaml",
        "SKYHOP_LOG_FORMAT": "json",
        "SKYPILOT_IN_CLUSTER_NAMESPACE": values.task_namespace,
        "SKYHOP_SERVE_LISTEN": "0.0.0.0",
        "SKYHOP_SERVE_ADVERTISE": f"{release.name}-serve.{release.namespace}.svc",
        "SKYHOP_ENCRYPTION_KEY": secret(f"{release.name}-keys", KEY),
        "SKYHOP_ADMIN_TOKEN": secret(f"{release.name}-keys", TOKEN),
    }
    if values.db_secret:
        env |= {
            "SKYHOP_DB_URL": secret(values.db_secret, "url"),
            "POD_IP": {"fieldRef": {"fieldPath": "status.podIP"}},
            "SKYHOP_REPLICA_ADDRESS": f"[$(POD_IP)]:{_RELAY_PORT}",
            "SKYHOP_REPLICA_PORTS": f"{_SERVE_PORTS[0]}-{_SERVE_PORTS[-1]}",
        }
    return [
        {"name": name, "value" if isinstance(value, str) else "valueFrom": value}
        for name, value in env.items()
    ]


def _probe(route: str, *, period_s: int, failures: int) -> Json:
    return {
        "httpGet": {"path": f"/api/v1/{route}", "port": "api"},
        "periodSeconds": period_s,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }
