"""Each back end's section of the config."""

from __future__ import annotations

from typing import Any

from skyhop.spec.problems import Place
from skyhop.spec.quantities import parse_minutes
from skyhop.spec.shapes import (
    ANY_MAP,
    FLAG,
    LABELS,
    NO_INSTALL,
    TEXT,
    TEXTS,
    WORD,
    Built,
    Choice,
    Either,
    Fields,
    Grammar,
    ListOf,
    MapOf,
    Nullable,
    Number,
    Shape,
    Text,
    Whole,
    later,
    no_meaning,
)


def _metadata(metadata: dict[str, Any], at: Place) -> dict[str, Any]:
    for key in ("name", "namespace"):
        if key in metadata:
            (at / key).key.error(
                "This cannot be set here, because it would apply to every object. Remove it."
            )
    return metadata


def _count_or_time(number: float, at: Place) -> float | str:
    """YAML reads 4:00:00 in base 60, and Slurm would take the result for minutes."""
    written = at.node and at.node.written
    return written if written and ":" in written else number


_COUNT_OR_TIME = Built(Number(), _count_or_time)
_TEXT_OR_TEXTS = Either(TEXT, TEXTS)
_ALL_OR_NAMES = Either(Choice("all"), TEXTS)
_NAME_BY_CLUSTER = Either(WORD, ListOf(MapOf(WORD, most=1)))
_NAMESPACE = Text(r"[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?", "Use lower-case letters, digits and dashes.")
_IDENTITY = Choice("LOCAL_CREDENTIALS", "SERVICE_ACCOUNT", "NO_UPLOAD")
_CAPABILITIES = ListOf(Choice("compute", "storage"))
_PRICING = Fields({"cpu": Number(0), "memory": Number(0), "accelerators": MapOf(Number(0))})
_DOCKER_MODE = Choice("ALL", "BUILD")

_POD: dict[str, Shape] = {
    "pod_config": ANY_MAP,
    "custom_metadata": Built(ANY_MAP, _metadata),
    "provision_timeout": Number(),
}
_THROUGH_API = "nodes are always reached through the Kubernetes API"
_KUBERNETES_CONTEXT: dict[str, Shape] = {
    **_POD,
    "namespace": _NAMESPACE,
    "allowed_nodes": Fields({"label_selector": LABELS, "names": TEXTS, "ips": TEXTS}),
    "ports": Choice("loadbalancer", "ingress", "podip"),
    "autoscaler": Choice("gke", "karpenter", "coreweave", "nebius", "generic"),
    "remote_identity": Either(WORD, MapOf(WORD)),
    "kueue": Fields({"local_queue_name": WORD, "admission_timeout": Number()}),
    "quota": Fields({"queue": WORD}, lenient=True),
    "set_pod_resource_limits": Either(FLAG, Number(1)),
    "networking": no_meaning(Choice("portforward", "nodeport"), _THROUGH_API),
    "networking_mode": no_meaning(WORD, _THROUGH_API),
    "default_image": WORD,
    "default_gpu_image": WORD,
    "system_namespace": _NAMESPACE,
    "fuse": Fields(
        {"enabled": FLAG, "image": WORD, "kubelet_dir": Text(r"(?:/[\w.-]+)+", "Give a full path.")}
    ),
    "priority_class": WORD,
    "ingress": Fields({"class_name": WORD, "annotations": LABELS, "host": WORD, "service": WORD}),
    "dws": Fields({"enabled": FLAG, "max_run_duration": Grammar(parse_minutes)}),
    "rdma": later(Fields({"mode": Choice("sriov"), "resource": TEXT, "networks": TEXT})),
    "pricing": later(_PRICING),
    "post_provision_runcmd": later(TEXTS),
    "enable_docker": later(
        Either(FLAG, _DOCKER_MODE, Fields({"mode": _DOCKER_MODE, "cache_volume": TEXT}, required=["mode"]))
    ),
    "auto_mounts": later(
        ListOf(
            Fields(
                {
                    "volume_name": WORD,
                    "mount_paths": ListOf(Text(r"~|~?/.*", "Start it with / or ~/."), least=1),
                    "scope": Choice("personal", "workspace", "global"),
                },
                required=["volume_name", "mount_paths"],
            )
        )
    ),
    "high_availability": no_meaning(
        Fields({"storage_class_name": TEXT}),
        "give the class to `skyhop api deploy --infra k8s --storage-class`",
    ),
    "apt_mirrors": no_meaning(TEXTS, NO_INSTALL),
    "max_inline_command_length": no_meaning(Whole(), "skyhop sends scripts as files"),
}
_KUBERNETES = Fields(
    {
        "allowed_contexts": _ALL_OR_NAMES,
        "context_configs": MapOf(Fields(_KUBERNETES_CONTEXT)),
        **_KUBERNETES_CONTEXT,
    }
)

_NO_PODS = "skyhop runs no Kubernetes on SSH hosts"
_SSH_POOL: dict[str, Shape] = {
    "provision_timeout": no_meaning(Number(), "a pool either has room or fails over at once"),
    "pod_config": no_meaning(ANY_MAP, _NO_PODS),
    "custom_metadata": no_meaning(ANY_MAP, _NO_PODS),
    "max_inline_command_length": no_meaning(Whole(), "skyhop sends scripts as files"),
}
_SSH = Fields(
    {
        "allowed_node_pools": TEXTS,
        "context_configs": MapOf(Fields(_SSH_POOL)),
        "remote_identity": no_meaning(_IDENTITY, _NO_PODS),
        **_SSH_POOL,
    }
)

_SLURM_PARTITION: dict[str, Shape] = {
    "sbatch_options": MapOf(Nullable(Either(Text(r"[^\n]*", "Keep it to one line."), FLAG, _COUNT_OR_TIME))),
    "quota": Fields({"queue": WORD, "account": WORD}, lenient=True),
    "pricing": later(_PRICING),
}
_SLURM_CLUSTER: dict[str, Shape] = {
    **_SLURM_PARTITION,
    "submit_as_user": later(FLAG),
    "username_map": later(MapOf(Text(r"[a-z_][a-z0-9_.-]*", "Give a Unix user name."), key=WORD)),
    "gpu_partition_map": MapOf(_TEXT_OR_TEXTS),
    "cpu_partition": TEXT,
    "container_mounts": MapOf(
        Either(TEXT, Fields({"host_path": TEXT, "mode": Choice("ro", "rw")}, required=["host_path"]))
    ),
    "prometheus": later(Fields({"url": TEXT, "via": TEXT, "filter": LABELS})),
}
_SLURM = Fields(
    {
        "allowed_clusters": _ALL_OR_NAMES,
        "provision_timeout": Whole(),
        "remote_identity": later(_IDENTITY),
        "cluster_configs": MapOf(
            Fields(
                {
                    "workdir": TEXT,
                    "tmpdir": TEXT,
                    "prometheus_url": later(TEXT),
                    "partition_configs": MapOf(Fields(_SLURM_PARTITION)),
                    **_SLURM_CLUSTER,
                }
            )
        ),
        **_SLURM_CLUSTER,
    }
)

_NETWORK: dict[str, Shape] = {
    "use_internal_ips": FLAG,
    "ssh_source_ranges": ListOf(
        Text(r"\d{1,3}(?:\.\d{1,3}){3}/\d\d?", "Write it as 203.0.113.0/24."), least=1
    ),
    "ssh_proxy_command": Nullable(Either(TEXT, MapOf(Nullable(TEXT)))),
}
_VM: dict[str, Shape] = {
    **_NETWORK,
    "labels": LABELS,
    "vpc_name": Nullable(TEXT),
    "capabilities": _CAPABILITIES,
    "remote_identity": _NAME_BY_CLUSTER,
}
_RESERVED_VM: dict[str, Shape] = {
    **_VM,
    "subnet_names": Nullable(_TEXT_OR_TEXTS),
    "specific_reservations": TEXTS,
    "prioritize_reservations": FLAG,
}
_OLD_LABELS = {"instance_tags": "It is now called 'labels'."}
_AWS = Fields(
    {
        **_RESERVED_VM,
        "vpc_names": Nullable(_TEXT_OR_TEXTS),
        "security_group_name": _NAME_BY_CLUSTER,
        "disk_encrypted": FLAG,
        "ssh_user": TEXT,
        "use_ssm": later(FLAG),
        "specific_reservations": later(TEXTS),
        "prioritize_reservations": later(FLAG),
        "post_provision_runcmd": ListOf(_TEXT_OR_TEXTS),
        "enforce_tags": ListOf(Choice("instance", "volume")),
    },
    advice=_OLD_LABELS,
)
_GCP = Fields(
    {
        **_RESERVED_VM,
        "remote_identity": _IDENTITY,
        "project_id": WORD,
        "force_enable_external_ips": FLAG,
        "enable_gvnic": FLAG,
        "managed_instance_group": later(
            Fields({"run_duration": Whole(), "provision_timeout": Whole()}, required=["run_duration"])
        ),
        "enable_gpu_direct": later(FLAG),
        "placement_policy": later(TEXT),
        "specific_reservations": later(TEXTS),
        "prioritize_reservations": later(FLAG),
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
        "remote_identity": no_meaning(_IDENTITY, "skyhop copies no credentials to OCI's nodes"),
    },
    lenient=True,
)
_LAMBDA = Fields({**_NETWORK, "labels": LABELS})
_NEBIUS_REGION = Fields(
    {
        **dict.fromkeys(("project_id", "subnet_id", "fabric"), TEXT),
        "disk_encrypted": FLAG,
        "filesystems": ListOf(
            Fields(
                {"filesystem_id": TEXT, "mount_path": TEXT, "attach_mode": Choice("READ_WRITE", "READ_ONLY")}
            )
        ),
    }
)
_NEBIUS = Fields(
    {
        **_NETWORK,
        **dict.fromkeys(("use_static_ip_address", "disk_encrypted", "use_personal_pricing"), FLAG),
        "tenant_id": TEXT,
        "domain": TEXT,
        "security_group_name": _NAME_BY_CLUSTER,
        "remote_identity": _IDENTITY,
        "region_configs": MapOf(_NEBIUS_REGION),
    },
    lenient=True,
)
_VAST = Fields({"datacenter_only": FLAG, "create_instance_kwargs": ANY_MAP, "remote_identity": _IDENTITY})

BACKENDS: dict[str, Shape] = {
    "kubernetes": _KUBERNETES,
    "ssh": _SSH,
    "slurm": _SLURM,
    "aws": _AWS,
    "gcp": _GCP,
    "azure": _AZURE,
    "oci": _OCI,
    "lambda": _LAMBDA,
    "nebius": later(_NEBIUS),
    "vast": later(_VAST),
    "docker": Fields({"run_options": _TEXT_OR_TEXTS}),
}
