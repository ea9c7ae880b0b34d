"""A task's `resources`, written back in the task file's words."""

from __future__ import annotations

from typing import Any

from skyhop.spec import quantities
from skyhop.spec.infra import format_infra, parse_infra
from skyhop.spec.types import Autostop, JobRecovery, ResourceSpec


def dump_resource(spec: ResourceSpec) -> dict[str, Any]:
    """One alternative in the task file's words, without what is unset."""
    accelerator = spec.accelerator
    fields = {
        **_dump_place(spec),
        "instance_type": spec.instance_type,
        "cpus": spec.cpus and quantities.format_amount(spec.cpus),
        "memory": spec.memory and quantities.format_amount(spec.memory),
        "accelerators": accelerator and {quantities.accelerator_label(accelerator): accelerator.count},
        "accelerator_args": dict(spec.accelerator_args) or None,
        "use_spot": spec.use_spot or None,
        "job_recovery": spec.job_recovery and _dump_job_recovery(spec.job_recovery),
        "disk_size": spec.disk_size,
        "image_id": dict(spec.image_id) if isinstance(spec.image_id, dict) else spec.image_id,
        "disk_tier": spec.disk_tier,
        "network_tier": spec.network_tier,
        "local_disk": spec.local_disk,
        "max_hourly_cost": spec.max_hourly_cost,
        "ports": list(spec.ports) or None,
        "labels": dict(spec.labels) or None,
        "autostop": spec.autostop and (spec.autostop != "off" and _dump_autostop(spec.autostop)),
        "priority": spec.priority,
        "priority_class": spec.priority_class,
    }
    return {key: value for key, value in fields.items() if value is not None}


def _dump_place(spec: ResourceSpec) -> dict[str, str | None]:
    place = (spec.cloud, spec.region, spec.zone)
    infra = format_infra(*place)
    try:
        if any(place) and parse_infra(infra) == place:
            return {"infra": infra}
    except ValueError:
        pass  # a region with slashes, say, which only the separate keys can carry
    return {"cloud": spec.cloud, "region": spec.region, "zone": spec.zone}


def _dump_autostop(autostop: Autostop) -> dict[str, Any]:
    wait_for = {} if autostop.wait_for == "jobs_and_ssh" else {"wait_for": autostop.wait_for}
    return {"idle_minutes": autostop.idle_minutes, "down": autostop.down, **wait_for}


def _dump_job_recovery(recovery: JobRecovery) -> dict[str, Any]:
    fields = {
        "strategy": "none" if recovery.strategy == "NONE" else recovery.strategy,
        "max_restarts_on_errors": recovery.max_restarts_on_errors,
        "recover_on_exit_codes": list(recovery.recover_on_exit_codes),
    }
    return {key: value for key, value in fields.items() if value}
