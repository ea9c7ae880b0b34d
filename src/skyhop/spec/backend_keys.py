"""Each back end's section of the config."""

from __future__ import annotations

from typing import Any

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
    Nullable,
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


def _count_or_time(number: float, at: Location) -> float | str:
    """YAML reads 4:00:00 in base 60, and Slurm would take the result for minutes."""
    written = at.node and at.node.written
    return written if written and ":" in written else number


_COUNT_OR_TIME = Converted(Number(), _count_or_time)
_TEXT_OR_TEXTS = Either(TEXT, TEXTS)
_ALL_OR_NAMES = Either(OneOf("all"), TEXTS)
_NAME_BY_CLUSTER = Either(NON_EMPTY, ListOf(MapOf(NON_EMPTY, most=1)))
_NAMESPACE = Text(r"[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?", "Use lower-case letters, digits and dashes.")
_IDENTITY = OneOf("LOCAL_CREDENTIALS", "SERVICE_ACCOUNT", "NO_UPLOAD")
_CAPABILITIES = ListOf(OneOf("compute", "storage"))
_PRICING = Fields({"cpu": Number(0), "memory": Number(0), "accelerators": MapOf(Number(0))})
_DOCKER_MODE = OneOf("ALL", "BUILD")

_POD: dict[str, Validator] = {
    "pod_config": ANY_MAP,
    "custom_metadata": Converted(ANY_MAP, _metadata),
    "provision_timeout": Number(),
}
_THROUGH_API = "nodes are always reached through the Kubernetes API"
_KUBERNETES_CONTEXT: dict[str, Validator] = {
    **_POD,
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
    "pricing": unimplemented(_PRICING),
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
_KUBERNETES = Fields(
    {
        "allowed_contexts": _ALL_OR_NAMES,
        "context_configs": MapOf(Fields(_KUBERNETES_CONTEXT)),
        **_KUBERNETES_CONTEXT,
    }
)

_NO_PODS = "skyhop runs no Kubernetes on SSH hosts"
_SSH_POOL: dict[str, Validator] = {
    "provision_timeout": ignored(Number(), "a pool either has room or fails over at once"),
    "pod_config": ignored(ANY_MAP, _NO_PODS),
    "custom_metadata": ignored(ANY_MAP, _NO_PODS),
    "max_inline_command_length": ignored(Integer(), "skyhop sends scripts as files"),
}
_SSH = Fields(
    {
        "allowed_node_pools": TEXTS,
        "context_configs": MapOf(Fields(_SSH_POOL)),
        "remote_identity": ignored(_IDENTITY, _NO_PODS),
        **_SSH_POOL,
    }
)

_SLURM_PARTITION: dict[str, Validator] = {
    "sbatch_options": MapOf(Nullable(Either(Text(r"[^\n]*", "Keep it to one line."), BOOL, _COUNT_OR_TIME))),
    "quota": Fields({"queue": NON_EMPTY, "account": NON_EMPTY}, lenient=True),
    "pricing": unimplemented(_PRICING),
}
_SLURM_CLUSTER: dict[str, Validator] = {
    **_SLURM_PARTITION,
    "submit_as_user": unimplemented(BOOL),
    "username_map": unimplemented(
        MapOf(Text(r"[a-z_][a-z0-9_.-]*", "Give a Unix user name."), key=NON_EMPTY)
    ),
    "gpu_partition_map": MapOf(_TEXT_OR_TEXTS),
    "cpu_partition": TEXT,
    "container_mounts": MapOf(
        Either(TEXT, Fields({"host_path": TEXT, "mode": OneOf("ro", "rw")}, required=["host_path"]))
    ),
    "prometheus": unimplemented(Fields({"url": TEXT, "via": TEXT, "filter": LABELS})),
}
_SLURM = Fields(
    {
        "allowed_clusters": _ALL_OR_NAMES,
        "provision_timeout": Integer(),
        "remote_identity": unimplemented(_IDENTITY),
        "cluster_configs": MapOf(
            Fields(
                {
                    "workdir": TEXT,
                    "tmpdir": TEXT,
                    "prometheus_url": unimplemented(TEXT),
                    "partition_configs": MapOf(Fields(_SLURM_PARTITION)),
                    **_SLURM_CLUSTER,
                }
            )
        ),
        **_SLURM_CLUSTER,
    }
)

_NETWORK: dict[str, Validator] = {
    "use_internal_ips": BOOL,
    "ssh_source_ranges": ListOf(
        Text(r"\d{1,3}(?:\.\d{1,3}){3}/\d\d?", "Write it as 203.0.113.0/24."), least=1
    ),
    "ssh_proxy_command": Nullable(Either(TEXT, MapOf(Nullable(TEXT)))),
}
_VM: dict[str, Validator] = {
    **_NETWORK,
    "labels": LABELS,
    "vpc_name": Nullable(TEXT),
    "capabilities": _CAPABILITIES,
    "remote_identity": _NAME_BY_CLUSTER,
}
_RESERVED_VM: dict[str, Validator] = {
    **_VM,
    "subnet_names": Nullable(_TEXT_OR_TEXTS),
    "specific_reservations": TEXTS,
    "prioritize_reservations": BOOL,
}
_OLD_LABELS = {"instance_tags": "It is now called 'labels'."}
_AWS = Fields(
    {
        **_RESERVED_VM,
        "vpc_names": Nullable(_TEXT_OR_TEXTS),
        "security_group_name": _NAME_BY_CLUSTER,
        "disk_encrypted": BOOL,
        "ssh_user": TEXT,
        "use_ssm": unimplemented(BOOL),
        "specific_reservations": unimplemented(TEXTS),
        "prioritize_reservations": unimplemented(BOOL),
        "post_provision_runcmd": ListOf(_TEXT_OR_TEXTS),
        "enforce_tags": ListOf(OneOf("instance", "volume")),
    },
    advice=_OLD_LABELS,
)
_GCP = Fields(
    {
        **_RESERVED_VM,
        "remote_identity": _IDENTITY,
        "project_id": NON_EMPTY,
        "force_enable_external_ips": BOOL,
        "enable_gvnic": BOOL,
        "managed_instance_group": unimplemented(
            Fields({"run_duration": Integer(), "provision_timeout": Integer()}, required=["run_duration"])
        ),
        "enable_gpu_direct": unimplemented(BOOL),
        "placement_policy": unimplemented(TEXT),
        "specific_reservations": unimplemented(TEXTS),
        "prioritize_reservations": unimplemented(BOOL),
    },
    advice=_OLD_LABELS,
)
_AZURE = Fields({**_VM, "storage_account": TEXT, "resource_group_vm": TEXT})
_OCI_REGION = ("compartment_ocid", "image_tag_general", "image_tag_gpu", "vcn_ocid", "vcn_subnet")
_OCI = Fields(
    {
        **_NETWORK,
        "labels": LABELS,
        "region_configs": MapOf(Fields(dict.fromkeys((*_OCI_REGION, "oci_config_profile"), TEXT))),
        "remote_identity": ignored(_IDENTITY, "skyhop copies no credentials to OCI's nodes"),
    },
    lenient=True,
)
_LAMBDA = Fields({**_NETWORK, "labels": LABELS})
_NEBIUS_REGION = Fields(
    {
        **dict.fromkeys(("project_id", "subnet_id", "fabric"), TEXT),
        "disk_encrypted": BOOL,
        "filesystems": ListOf(
            Fields(
                {"filesystem_id": TEXT, "mount_path": TEXT, "attach_mode": OneOf("READ_WRITE", "READ_ONLY")}
            )
        ),
    }
)
_NEBIUS = Fields(
    {
        **_NETWORK,
        **dict.fromkeys(("use_static_ip_address", "disk_encrypted", "use_personal_pricing"), BOOL),
        "tenant_id": TEXT,
        "domain": TEXT,
        "security_group_name": _NAME_BY_CLUSTER,
        "remote_identity": _IDENTITY,
        "region_configs": MapOf(_NEBIUS_REGION),
    },
    lenient=True,
)
_VAST = Fields({"datacenter_only": BOOL, "create_instance_kwargs": ANY_MAP, "remote_identity": _IDENTITY})

BACKENDS: dict[str, Validator] = {
    "kubernetes": _KUBERNETES,
    "ssh": _SSH,
    "slurm": _SLURM,
    "aws": _AWS,
    "gcp": _GCP,
    "azure": _AZURE,
    "oci": _OCI,
    "lambda": _LAMBDA,
    "nebius": unimplemented(_NEBIUS),
    "vast": unimplemented(_VAST),
    "docker": Fields({"run_options": _TEXT_OR_TEXTS}),
}
