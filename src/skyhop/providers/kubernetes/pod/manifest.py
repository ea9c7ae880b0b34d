"""Builds a node's pod from a plan. Pure."""

from __future__ import annotations

import math
import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from skyhop.node.boot import GRACE_VARIABLE, NODE_GRACE_S, boot
from skyhop.placement.plan import ClusterPlan
from skyhop.providers.kubernetes import accelerators, fuse, ownership
from skyhop.providers.kubernetes.client.objects import (
    POD,
    SERVICE,
    Json,
    cpu_quantity,
    dig,
    literal,
    memory_quantity,
)
from skyhop.providers.kubernetes.kube_nodes import SPOT_LABELS
from skyhop.providers.kubernetes.pod import batch_job, early_ready, identity, mounts
from skyhop.providers.kubernetes.pod.diagnosis import SCALE_UP_PATIENCE_S, PendingTimeouts
from skyhop.providers.kubernetes.resolved_config import KubernetesResolvedConfig
from skyhop.providers.kubernetes.settings import DEFAULT_IMAGE, KubeSettings
from skyhop.spec.errors import InvalidRequest
from skyhop.spec.pod_config import merge_pod_config

MAIN = "skyhop"
GRACE_S = NODE_GRACE_S
_TERMINATION_LOG = "/dev/termination-log"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_DAY_S = 86400.0
# Only a pod can know the cluster's DNS domain, and BusyBox's nslookup does not use the search list.
_ADD_DOMAIN = (
    "for d in $(grep ^search /etc/resolv.conf); do case $d in svc.*) NAME=$NAME${d#svc}; break;; esac; done; "
    'exec "$@"'
)
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# GKE mounts the driver here, and counts on the image to look for it as CUDA's images do.
_DEFAULT_IMAGE_GPU_ENV = {
    "PATH": f"/opt/conda/bin:/usr/local/nvidia/bin:{_USUAL_PATH}",
    "LD_LIBRARY_PATH": "/usr/local/nvidia/lib64",
    "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
}


def render_pod(plan: ClusterPlan, pins: KubernetesResolvedConfig, settings: KubeSettings, rank: int) -> Json:
    return _build(plan, pins, settings, rank)[0]


def ignored_settings(plan: ClusterPlan, pins: KubernetesResolvedConfig, settings: KubeSettings) -> list[str]:
    warnings = [
        f"kubernetes.pod_config sets {field}, which is ignored: skyhop needs its own value."
        for field in _build(plan, pins, settings, 0)[1]
    ]
    if settings.dws.enabled and settings.dws.max_run_duration and not settings.queue:
        warnings.append("kubernetes.dws.max_run_duration is ignored: only a Kueue queue can ask for it.")
    return warnings


def supplies_mount_points(plan: ClusterPlan, settings: KubeSettings) -> bool:
    bare = {"spec": {"containers": [{"name": MAIN}]}}
    return plan.supply_mount_points or mounts.is_restricted(_patched(bare, settings)["spec"])


def render_headless_service(
    plan: ClusterPlan, pins: KubernetesResolvedConfig, settings: KubeSettings
) -> Json:
    """Gives each pod a DNS name, which goes when its supervisor ends: that is how workers see the head go.

    Not with publishNotReadyAddresses, under which the name of a pod that has finished can stay for good.
    """
    owner = ownership.owner_labels(plan.installation, ownership.owned_by(plan))
    meta = ownership.cluster_metadata(plan, ownership.service_name(plan), pins.namespace, settings)
    return SERVICE.new(meta, spec={"clusterIP": "None", "selector": owner})


def limits_for(plan: ClusterPlan, settings: KubeSettings) -> PendingTimeouts:
    waits = [min(60.0, 10 + 0.2 * (plan.num_nodes - 1))]
    for mount in plan.volumes:
        if mount.spec.type != mounts.HOST_PATH_TYPE:  # storage may have to be made first
            waits.append(600 if mount.spec.config.get("access_mode") == "ReadWriteMany" else 60)
    if settings.autoscaler:  # Karpenter does not say that it has begun, so it gets the whole time at once
        waits.append(SCALE_UP_PATIENCE_S if settings.autoscaler == "karpenter" else 60)
    waits += [1200] * settings.dws.enabled + [_DAY_S] * bool(settings.queue)

    def chosen(seconds: float | None, default: float) -> float:
        return default if seconds is None else math.inf if seconds < 0 else seconds

    hopeful = bool(settings.autoscaler or settings.queue or settings.dws.enabled)
    return PendingTimeouts(
        chosen(settings.provision_timeout, max(waits)),
        chosen(settings.kueue.admission_timeout, _DAY_S),
        hopeful or settings.provision_timeout is not None,
        has_queue=hopeful,
    )


def pull_policy(image: str) -> str:
    last = image.rpartition("/")[2]
    moving = "@" not in last and last.partition(":")[2] in ("", "latest")
    return "Always" if moving else "IfNotPresent"


def _image(plan: ClusterPlan, pins: KubernetesResolvedConfig, settings: KubeSettings) -> str:
    named = plan.choice.resources.image_id
    if isinstance(named, dict):
        named = named.get(pins.context) or named.get("docker")
    if not named or named.startswith("skypilot:"):  # a tag for one of SkyPilot's own default images
        return (settings.default_gpu_image if pins.demand else None) or settings.default_image
    return identity.qualify_image(named.removeprefix("docker:"), plan.registry_login)


def _patched(pod: Json, settings: KubeSettings) -> Json:
    merged = merge_pod_config(pod, settings.pod_config)
    check_shape(merged)
    return merged


def _build(
    plan: ClusterPlan, pins: KubernetesResolvedConfig, settings: KubeSettings, rank: int
) -> tuple[Json, list[str]]:
    """Also gives the fields of `pod_config` that had to be overruled."""
    own = ownership.cluster_metadata(plan, plan.node_name(rank), pins.namespace, settings)
    base = POD.new(
        merge_pod_config(own, _pod_metadata(plan, settings)), spec=_spec(plan, pins, settings, rank)
    )
    pod = _patched(base, settings)
    overruled = _restore(pod, base, plan, rank)
    spec, main = pod["spec"], pod["spec"]["containers"][0]
    _tell_grace(spec)
    main.setdefault("imagePullPolicy", pull_policy(str(main.get("image"))))
    if main.get("image") == DEFAULT_IMAGE and pins.demand and pins.demand.resource == accelerators.NVIDIA:
        named = {variable.get("name") for variable in main["env"]}
        main["env"] += [{"name": k, "value": v} for k, v in _DEFAULT_IMAGE_GPU_ENV.items() if k not in named]
    if plan.registry_login:  # after the merge, which would replace it
        spec["imagePullSecrets"] = [
            *(spec.get("imagePullSecrets") or ()),
            {"name": identity.registry_secret_name(plan)},
        ]
    if not spec.get("runtimeClassName"):
        spec.pop("runtimeClassName", None)
    if spec.get("hostNetwork"):
        spec.setdefault("dnsPolicy", "ClusterFirstWithHostNet")
    spec.setdefault("automountServiceAccountToken", bool(spec.get("serviceAccountName")))
    user = mounts.security(spec, "runAsUser")
    if user and any(
        mount.spec.type != mounts.HOST_PATH_TYPE for mount in plan.volumes
    ):  # a new disk is root's
        group = {
            "fsGroup": mounts.security(spec, "runAsGroup") or user,
            "fsGroupChangePolicy": "OnRootMismatch",
        }
        spec["securityContext"] = group | (spec.get("securityContext") or {})
    _require_nodes(spec, _accelerator_terms(pins))
    _require_nodes(spec, _allowed_terms(pins, settings))
    if supplied := plan.supply_mount_points or mounts.is_restricted(spec):
        mounts.supply(spec, [point for point in plan.mount_points if not point.is_bucket])
    if plan.mounts_buckets:
        fuse.attach(spec, plan, settings, supplied=supplied)
    return pod, overruled


def _tell_grace(spec: Json) -> None:
    """Tells the supervisor the pod's grace period, which `pod_config` may have changed."""
    main, grace_s = spec["containers"][0], spec.get("terminationGracePeriodSeconds")
    if isinstance(grace_s, int):
        told = {"name": GRACE_VARIABLE, "value": f"{grace_s:d}"}
        main["env"] = [told if each.get("name") == GRACE_VARIABLE else each for each in main["env"]]


def _restore(pod: Json, base: Json, plan: ClusterPlan, rank: int) -> list[str]:
    main, own_main = pod["spec"]["containers"][0], base["spec"]["containers"][0]
    for holder, own, key in (
        (pod, base, "metadata"),
        (pod["spec"], base["spec"], "volumes"),
        (main, own_main, "env"),
        (main, own_main, "volumeMounts"),
    ):
        holder[key] = holder.get(key) or own[key]
    overruled = []
    for holder, own, where, keys in (
        (pod, base, "", ("apiVersion", "kind")),
        (pod["metadata"], base["metadata"], "metadata.", ("name", "namespace")),
        (pod["spec"], base["spec"], "spec.", ("restartPolicy",)),
        (main, own_main, "the main container's ", ("command", "args", "terminationMessagePath")),
    ):
        overruled += [where + key for key in keys if holder.get(key) != own[key]]
        holder.update({key: own[key] for key in keys})
    owner = ownership.owner_labels(plan.installation, ownership.owned_by(plan))
    pod["metadata"]["labels"] = (pod["metadata"].get("labels") or {}) | owner | {ownership.RANK: str(rank)}
    return overruled


def _pod_metadata(plan: ClusterPlan, settings: KubeSettings) -> Json:
    labels = dict(plan.choice.resources.labels)
    annotations = {"kubectl.kubernetes.io/default-container": MAIN}
    if settings.autoscaler:  # a pod that is moved loses its work
        annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] = "false"
        annotations["karpenter.sh/do-not-disrupt"] = "true"
    if settings.queue:
        labels["kueue.x-k8s.io/queue-name"] = settings.queue
        labels["kueue.x-k8s.io/pod-group-name"] = plan.backend_name
        annotations["kueue.x-k8s.io/pod-group-total-count"] = str(plan.num_nodes)
        annotations["kueue.x-k8s.io/retriable-in-group"] = "false"
        if settings.dws.enabled and settings.dws.max_run_duration:
            annotations["provreq.kueue.x-k8s.io/maxRunDurationSeconds"] = _seconds(
                settings.dws.max_run_duration
            )
    chosen = settings.custom_metadata.get("annotations") or {}
    return {"labels": labels, "annotations": {k: v for k, v in annotations.items() if k not in chosen}}


def _seconds(duration: int | str) -> str:
    match = re.fullmatch(r"(\d+)([smhdw]?)", str(duration).lower())
    if not match:
        raise InvalidRequest(
            f"kubernetes.dws.max_run_duration is {duration!r}. Write minutes, or 90m, 2h or 1d."
        )
    return str(int(match[1]) * {"s": 1, "": 60, "m": 60, "h": 3600, "d": 86400, "w": 604800}[match[2]])


def _spec(plan: ClusterPlan, pins: KubernetesResolvedConfig, settings: KubeSettings, rank: int) -> Json:
    volumes, volume_mounts = mounts.storage(plan)
    spec: Json = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": GRACE_S,
        "enableServiceLinks": False,
        "containers": [_container(plan, pins, settings, rank) | {"volumeMounts": volume_mounts}],
        "volumes": volumes,
    }
    if plan.num_nodes > 1:
        spec |= {"hostname": plan.node_name(rank), "subdomain": ownership.service_name(plan)}
        peers = {"matchLabels": ownership.owner_labels(plan.installation, ownership.owned_by(plan))}
        apart = {
            "weight": 100,
            "podAffinityTerm": {"labelSelector": peers, "topologyKey": "kubernetes.io/hostname"},
        }
        spec["affinity"] = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [apart]}}
    selector, tolerated = {}, []
    if pins.demand:
        tolerated.append(pins.demand.resource)
        if pins.demand.topology:
            selector[accelerators.TOPOLOGY_LABEL] = pins.demand.topology
    if plan.choice.resources.use_spot and (
        spot := SPOT_LABELS.get(plan.choice.offer.details.get("spot", ""))
    ):
        selector[spot[0]] = spot[1]
        tolerated.append(spot[0])
    if settings.dws.enabled and not settings.queue:
        selector["cloud.google.com/gke-flex-start"] = "true"
    optional = {
        "nodeSelector": selector,
        "tolerations": [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in tolerated],
        "runtimeClassName": pins.runtime_class,
        "priorityClassName": plan.choice.resources.priority_class or settings.priority_class,
    }
    spec |= {key: value for key, value in optional.items() if value}
    return merge_pod_config(spec, identity.pod_patch(plan, settings))


def _container(plan: ClusterPlan, pins: KubernetesResolvedConfig, settings: KubeSettings, rank: int) -> Json:
    choice = plan.choice
    head = f"{plan.node_name(0)}.{ownership.service_name(plan)}.{pins.namespace}.svc"
    start = boot(
        mounts.NODE_ROOT,
        cpus=choice.cpus,
        devices=[str(index) for index in range(choice.accelerator_count)],
        leader=head if rank and pins.headless else None,
        result_file=_TERMINATION_LOG,
        inputs=batch_job.INPUTS_PATH if plan.unattended else None,
    )
    env = dict(start.env)
    if not pins.demand:  # CUDA's images ask for every GPU of the node, and NVIDIA's runtime would grant it
        env["NVIDIA_VISIBLE_DEVICES"] = "void"
    argv = start.argv
    for name in (name for name, value in env.items() if value == head):
        argv = ("sh", "-c", _ADD_DOMAIN.replace("NAME", name), "skyhop", *argv)
    command = [literal(word) for word in argv]
    variables: list[Json] = [{"name": name, "value": literal(value)} for name, value in env.items()]
    return {
        "name": MAIN,
        "image": _image(plan, pins, settings),
        "command": command[:1],
        "args": command[1:],
        "env": [*variables, early_ready.address_variable()],
        "resources": _resources(plan, pins, settings),
        "terminationMessagePath": _TERMINATION_LOG,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _resources(plan: ClusterPlan, pins: KubernetesResolvedConfig, settings: KubeSettings) -> Json:
    choice = plan.choice

    def sized(factor: float) -> dict[str, str]:
        amounts = {
            "cpu": cpu_quantity(choice.cpus * factor),
            "memory": memory_quantity(choice.memory_gb * factor),
        }
        if choice.resources.disk_size:
            amounts["ephemeral-storage"] = memory_quantity(choice.resources.disk_size * factor)
        return amounts

    requests = sized(1)
    limits = sized(float(settings.set_pod_resource_limits)) if settings.set_pod_resource_limits else {}
    if pins.demand:
        devices = {pins.demand.resource: str(choice.accelerator_count * pins.demand.chips)}
        requests, limits = requests | devices, limits | devices
    return {"requests": requests} | ({"limits": limits} if limits else {})


def _has_label(key: str, values: list[str]) -> Json:
    return {"matchExpressions": [{"key": key, "operator": "In", "values": values}]}


def _accelerator_terms(pins: KubernetesResolvedConfig) -> list[Json]:
    return [_has_label(key, values) for key, values in pins.demand.labels.items()] if pins.demand else []


def _allowed_terms(pins: KubernetesResolvedConfig, settings: KubeSettings) -> list[Json]:
    allowed = settings.allowed_nodes
    names = sorted({*allowed.names, *pins.allowed_nodes})
    by_name = [
        {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]} for name in names
    ]
    return [*(_has_label(key, [value]) for key, value in allowed.label_selector.items()), *by_name]


def _require_nodes(spec: Json, terms: list[Json]) -> None:
    """Narrows the pod to nodes that meet one of `terms`. Appending them would widen it: they are ORed."""
    if not terms:
        return
    before = dig(spec, "affinity", "nodeAffinity", _REQUIRED, "nodeSelectorTerms") or [{}]
    both = [merge_pod_config(old, new) for old in before for new in terms]
    spec["affinity"] = merge_pod_config(spec.get("affinity") or {}, {"nodeAffinity": {_REQUIRED: {}}})
    spec["affinity"]["nodeAffinity"][_REQUIRED]["nodeSelectorTerms"] = both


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
