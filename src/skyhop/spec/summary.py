"""A parsed task file as `skyhop validate` shows it: every key present, and no secret."""

from __future__ import annotations

from typing import Any

from skyhop.spec.infra import display_name, format_infra
from skyhop.spec.resources import DEFAULT_DISK_GB
from skyhop.spec.resources_dump import dump_resource
from skyhop.spec.task_dump import dump_header, dump_task
from skyhop.spec.types import DagSpec, ResourceSpec, TaskSpec

_UNSET_TASK: dict[str, Any] = {
    "name": None,
    "num_nodes": 1,
    "resources": [],
    "resources_ordered": False,
    "workdir": None,
    **{key: {} for key in ("envs", "secrets", "file_mounts", "volumes", "config", "inputs", "outputs")},
    "managed_secrets": [],
    **dict.fromkeys(("setup", "run", "service", "pool", "event_callback")),
    "api_server_access": True,
}
_UNSET_RESOURCE: dict[str, Any] = {
    **dict.fromkeys(
        ("infra", "cloud", "region", "zone", "accelerators", "accelerator_args", "cpus", "memory")
    ),
    "disk_size": DEFAULT_DISK_GB,
    **dict.fromkeys(("disk_tier", "network_tier", "local_disk", "instance_type", "image_id")),
    "use_spot": False,
    "ports": [],
    "labels": {},
    **dict.fromkeys(("max_hourly_cost", "autostop", "job_recovery", "priority", "priority_class")),
}


def summarise(dag: DagSpec) -> dict[str, Any]:
    return {**dump_header(dag), "tasks": [_task(task) for task in dag.tasks]}


def _task(task: TaskSpec) -> dict[str, Any]:
    resources = {
        "resources": [_resource(each) for each in task.resources],
        "resources_ordered": task.resources_ordered,
    }
    return _UNSET_TASK | dump_task(task, hide_secrets=True) | resources


def _resource(spec: ResourceSpec) -> dict[str, Any]:
    place = (spec.cloud, spec.region, spec.zone)
    names = {
        "infra": format_infra(*place) if any(place) else None,
        "cloud": spec.cloud and display_name(spec.cloud),
        "region": spec.region,
        "zone": spec.zone,
    }
    return _UNSET_RESOURCE | dump_resource(spec) | names
