"""A job's task file as it is kept to be shown: with no secret, so that it may outlive the job."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

import yaml

from skyhop.spec.infra import display_name, format_infra
from skyhop.spec.redaction import (
    HIDDEN,
    MIN_SECRET_CHARS,
    hide_credentials,
    hide_in_script,
    hide_values,
    is_secret,
)
from skyhop.spec.resources import DEFAULT_DISK_GB, dump_resource
from skyhop.spec.stores import redact_url
from skyhop.spec.task_dump import dump_header, dump_task
from skyhop.spec.types import DagSpec, ResourceSpec, TaskSpec

_NOT_SOUGHT = ("true", "false", "none", "null")
_SCRIPTS = ("setup", "run", "event_callback")
_FIRST_KEYS = ("name", "resources", "num_nodes", "workdir", "file_mounts", "volumes", "envs", "secrets")
_LAST_KEYS = ("setup", "run")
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


def without_secrets(dag: DagSpec) -> list[dict[str, Any]]:
    secrets = _sought(value for task in dag.tasks for value in task.secrets.values())
    tasks = [_in_order(dump_task(task, hide_secrets=True)) for task in dag.tasks]
    documents = [dump_header(dag), *tasks] if len(tasks) > 1 or dag.execution == "parallel" else tasks
    return redact_documents(documents, secrets)


def redact_documents(documents: list[dict[str, Any]], secrets: Iterable[str] = ()) -> list[dict[str, Any]]:
    """Also for files that an earlier release kept, with less hidden. People put keys under `envs` too."""
    envs = (pair for document in documents for pair in document.get("envs", {}).items())
    values = {*secrets, *_sought(value for name, value in envs if _hidden_variable(name, value) == HIDDEN)}
    return [
        {key: _hidden_field(key, hide_values(field, values)) for key, field in document.items()}
        for document in documents
    ]


def to_yaml_text(documents: list[dict[str, Any]]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


def _in_order(data: dict[str, Any]) -> dict[str, Any]:
    order = (*_FIRST_KEYS, *(key for key in data if key not in _LAST_KEYS), *_LAST_KEYS)
    return {key: data[key] for key in order if key in data}


def _sought(values: Iterable[str]) -> set[str]:
    """With the form that each takes in a URL."""
    kept = (each.strip() for each in values)
    kept = (each for each in kept if len(each) >= MIN_SECRET_CHARS and each.lower() not in _NOT_SOUGHT)
    return {form for each in kept for form in (each, quote(each, safe="", errors="replace"))}


def _hidden_field(key: str, field: Any) -> Any:
    if key == "envs":
        return {name: _hidden_variable(name, value) for name, value in field.items()}
    if key == "file_mounts":
        return {path: _hidden_mount(mount) for path, mount in field.items()}
    if key == "managed_secrets":  # names alone
        return field
    if key == "config" and "hooks" in field:
        field = field | {"hooks": [hook | {"run": hide_in_script(hook["run"])} for hook in field["hooks"]]}
    return hide_in_script(field) if key in _SCRIPTS else hide_credentials(field)


def _hidden_variable(name: str, value: str) -> str:
    if is_secret(name, value):
        return HIDDEN
    # With its name, which tells a commit's hash from a key.
    return hide_in_script(f"{name}={value}").partition("=")[2] or (value and HIDDEN)


def _hidden_mount(mount: Any) -> Any:
    if isinstance(mount, dict) and isinstance(mount.get("source"), str):
        mount = mount | {"source": redact_url(mount["source"])}
    return hide_credentials(redact_url(mount) if isinstance(mount, str) else mount)


class _Dumper(yaml.SafeDumper):
    """Writes scripts as blocks, the way that people do."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, "|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)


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
