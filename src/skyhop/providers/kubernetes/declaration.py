"""What skyhop knows of Kubernetes without importing the provider."""

from __future__ import annotations

from typing import Any

from skyhop.spec.declarations import ALL_OR_NAMES, PRICING, Declaration
from skyhop.spec.diagnostics import Location
from skyhop.spec.quantities import parse_minutes
from skyhop.spec.validators import (
    ANY_MAP,
    BOOL,
    LABELS,
    NO_INSTALL,
    NON_EMPTY,
    TEXT,
    TEXTS,
    Converted,
    Either,
    Fields,
    Integer,
    ListOf,
    MapOf,
    Number,
    OneOf,
    ParsedBy,
    Text,
    Validator,
    ignored,
    unimplemented,
)


def _metadata(metadata: dict[str, Any], at: Location) -> dict[str, Any]:
    for key in ("name", "namespace"):
        if key in metadata:
            (at / key).key.error(
                "This cannot be set here, because it would apply to every object. Remove it."
            )
    return metadata


_NAMESPACE = Text(r"[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?", "Use lower-case letters, digits and dashes.")
_DOCKER_MODE = OneOf("ALL", "BUILD")
_THROUGH_API = "nodes are always reached through the Kubernetes API"
_CONTEXT: dict[str, Validator] = {
    "pod_config": ANY_MAP,
    "custom_metadata": Converted(ANY_MAP, _metadata),
    "provision_timeout": Number(),
    "namespace": _NAMESPACE,
    "allowed_nodes": Fields({"label_selector": LABELS, "names": TEXTS, "ips": TEXTS}),
    "ports": OneOf("loadbalancer", "ingress", "podip"),
    "autoscaler": OneOf("gke", "karpenter", "coreweave", "nebius", "generic"),
    "remote_identity": Either(NON_EMPTY, MapOf(NON_EMPTY)),
    "kueue": Fields({"local_queue_name": NON_EMPTY, "admission_timeout": Number()}),
    "quota": Fields({"queue": NON_EMPTY}, lenient=True),
    "set_pod_resource_limits": Either(BOOL, Number(1)),
    "networking": ignored(OneOf("portforward", "nodeport"), _THROUGH_API),
    "networking_mode": ignored(NON_EMPTY, _THROUGH_API),
    "default_image": NON_EMPTY,
    "default_gpu_image": NON_EMPTY,
    "system_namespace": _NAMESPACE,
    "fuse": Fields(
        {"enabled": BOOL, "image": NON_EMPTY, "kubelet_dir": Text(r"(?:/[\w.-]+)+", "Give a full path.")}
    ),
    "priority_class": NON_EMPTY,
    "ingress": Fields(
        {"class_name": NON_EMPTY, "annotations": LABELS, "host": NON_EMPTY, "service": NON_EMPTY}
    ),
    "dws": Fields({"enabled": BOOL, "max_run_duration": ParsedBy(parse_minutes)}),
    "rdma": unimplemented(Fields({"mode": OneOf("sriov"), "resource": TEXT, "networks": TEXT})),
    "pricing": unimplemented(PRICING),
    "post_provision_runcmd": unimplemented(TEXTS),
    "enable_docker": unimplemented(
        Either(BOOL, _DOCKER_MODE, Fields({"mode": _DOCKER_MODE, "cache_volume": TEXT}, required=["mode"]))
    ),
    "auto_mounts": unimplemented(
        ListOf(
            Fields(
                {
                    "volume_name": NON_EMPTY,
                    "mount_paths": ListOf(Text(r"~|~?/.*", "Start it with / or ~/."), least=1),
                    "scope": OneOf("personal", "workspace", "global"),
                },
                required=["volume_name", "mount_paths"],
            )
        )
    ),
    "high_availability": ignored(
        Fields({"storage_class_name": TEXT}),
        "give the class to `skyhop api deploy --infra k8s --storage-class`",
    ),
    "apt_mirrors": ignored(TEXTS, NO_INSTALL),
    "max_inline_command_length": ignored(Integer(), "skyhop sends scripts as files"),
}

DECLARATION = Declaration(
    name="kubernetes",
    title="Kubernetes",
    aliases=["k8s"],
    provider="skyhop.providers.kubernetes:KubernetesProvider",
    failover_order=10,
    rented=False,
    variables=[
        "CUSTOM_GPU_RESOURCE_KEY",
        "SKYPILOT_IN_CLUSTER_CONTEXT_NAME",
        "SKYPILOT_IN_CLUSTER_NAMESPACE",
    ],
    path_variables=["KUBECONFIG"],
    config=Fields({"allowed_contexts": ALL_OR_NAMES, "context_configs": MapOf(Fields(_CONTEXT)), **_CONTEXT}),
    server_keys=["system_namespace", "fuse", "context_configs.*.system_namespace", "context_configs.*.fuse"],
    # control/admission/allowlist.py judges `pod_config` and `custom_metadata` field by field.
    team_keys=[
        "{provision_timeout,max_inline_command_length,default_image,default_gpu_image}",
        "{dws,apt_mirrors,high_availability,kueue.admission_timeout}",
    ],
    region_has_slashes=True,
    volume_types=["k8s-pvc", "k8s-hostpath"],
)
