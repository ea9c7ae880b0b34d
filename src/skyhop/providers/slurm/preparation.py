"""Settles where an allocation's files go, and refuses what cannot work in its partition."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Mapping
from dataclasses import replace as replace_fields

from msgspec.structs import replace

from skyhop.placement.plan import ClusterPlan
from skyhop.providers.base import Prepared
from skyhop.providers.slurm import containers, sbatch
from skyhop.providers.slurm.cluster_info import ClusterInfo, login_shell_env
from skyhop.providers.slurm.login_node import LoginNode, said
from skyhop.providers.slurm.resolved_config import SlurmResolvedConfig
from skyhop.providers.slurm.settings import SlurmSettings, expand, variables
from skyhop.spec.errors import InvalidRequest, NoCapacity, Unreachable
from skyhop.wire.backends import Finding

OLDEST = (20, 11)  # the first with `srun --overlap`
_SHARES_GPUS = (22, 5)
# A job with somewhere else to go does not wait long.
_FAILOVER_TIMEOUT_S = 120
_QUEUEING_TIMEOUT_S = 86400
_NODES_BY_FOLDER = b"""
jobs=$(squeue --noheader --me --states=RUNNING,CONFIGURING --format='%N %Z') || exit 1
echo "$jobs" | while read -r nodes folder; do
    case $folder in */.skyhop-slurm-*) echo "${folder##*/}" $(scontrol show hostnames "$nodes") ;; esac
done
"""


async def workdir(login: LoginNode, survey: ClusterInfo, settings: SlurmSettings) -> str:
    written = settings.value("workdir") or "~"
    key = f"slurm.cluster_configs.{login.region}.workdir"
    env: Mapping[str, str] = survey.env
    if not all(env.get(name) for name in variables(written)):
        env = {**await login_shell_env(login), **env}
    for name in variables(written):
        if not env.get(name):
            raise InvalidRequest(
                f"{key} uses ${name}, which is not set on {login.region}. Write the path out."
            )
    path = expand(written, env)
    # Slurm reads % and \ in the path of a job's output as patterns.
    if not path.startswith("/") or re.search(r"[%\\\x00-\x1f]", path):
        raise InvalidRequest(
            f"{path!r} cannot hold skyhop's files. Set {key} to a full path without % or \\."
        )
    return "/" + posixpath.normpath(path).strip("/")


async def nodes_of(login: LoginNode, cluster_ids: Collection[str], survey: ClusterInfo) -> tuple[str, ...]:
    result = await replace_fields(login, exports=tuple(survey.exports.items())).run(_NODES_BY_FOLDER)
    if result.code:
        raise Unreachable(f"squeue failed on {login.region}: {said(result.stderr)}.")
    rows = (line.split() for line in result.stdout.decode(errors="replace").splitlines() if line.strip())
    return tuple(
        sorted({node for row in rows if row[0].rpartition("-")[0] in cluster_ids for node in row[1:]})
    )


def refuse_old(survey: ClusterInfo, region: str) -> None:
    if (0, 0) < survey.version < OLDEST:
        raise InvalidRequest(
            f"{region} runs Slurm {survey.version[0]}.{survey.version[1]:02}. skyhop needs 20.11 or later."
        )


def prepare(
    plan: ClusterPlan,
    survey: ClusterInfo,
    settings: SlurmSettings,
    workdir: str,
    excluded: tuple[str, ...] = (),
) -> Prepared:
    offer, asked = plan.choice.offer, plan.choice.resources
    region, zone = offer.region or "", offer.zone or ""
    refuse_old(survey, region)
    preferred = None if asked.zone else _preferred(plan, settings)
    if preferred and zone not in preferred[1]:
        sent = f"slurm.{preferred[0]} sends this task to {', '.join(preferred[1])}"
        if survey.partitions.keys().isdisjoint(preferred[1]):
            known = ", ".join(survey.partitions)
            raise InvalidRequest(f"{sent}, which {region} lacks. Use one of {known}.", scope="region")
        raise InvalidRequest(f"{sent}.", scope="zone")
    if zone not in survey.partitions:
        raise NoCapacity(f"{region} has no partition {zone} any more.", scope="zone")
    _refuse_too_many_nodes(plan, survey, excluded)
    name = re.sub(r"[^\w.-]", "_", survey.name) or "cluster"
    base = f"{workdir.rstrip('/')}/.skyhop-slurm-{plan.installation}/{name}"
    containers.refuse_unusable(plan, survey.runtime, base)
    timeout_s = settings.value("provision_timeout")
    if timeout_s is None:
        choices = len(preferred[1]) if preferred else len(survey.partitions)
        timeout_s = _QUEUEING_TIMEOUT_S if asked.zone or choices == 1 else _FAILOVER_TIMEOUT_S
    pins = SlurmResolvedConfig(
        base,
        exports=dict(survey.exports),
        max_time=survey.partitions[zone].max_time,
        counts_memory=survey.counts_memory,
        steps_share_gpus=survey.version >= _SHARES_GPUS,
        runtime=survey.runtime if asked.image_id else "",
        timeout_s=timeout_s,
        excluded=excluded,
    )
    warnings = sbatch.warnings(plan)
    if asked.memory and not survey.counts_memory:
        warnings.append(f"resources.memory is not reserved: {region} does not schedule by memory.")
    return Prepared(replace(plan, pinned=pins.stored()), warnings)


def _preferred(plan: ClusterPlan, settings: SlurmSettings) -> tuple[str, list[str]] | None:
    """The config key that limits the partitions of this task, and those partitions."""
    if not plan.choice.accelerator:
        partition = settings.value("cpu_partition")
        return ("cpu_partition", [partition]) if partition else None
    partitions = settings.gpu_partitions().get(plan.choice.accelerator.lower())
    return ("gpu_partition_map", partitions) if partitions else None


def _refuse_too_many_nodes(plan: ClusterPlan, survey: ClusterInfo, excluded: Collection[str]) -> None:
    """Slurm would take such a job, and keep it pending for ever."""
    choice = plan.choice
    kind = choice.offer.details.get("gres_type", "")
    able = sum(
        node.partition == choice.offer.zone
        and node.name not in excluded
        and node.cpus >= choice.cpus
        and node.gpus.get(kind, 0) >= choice.accelerator_count
        for node in survey.nodes
    )
    if able < plan.num_nodes and excluded:
        raise NoCapacity("every node that could take it runs another replica on the same port.", scope="zone")
    if able < plan.num_nodes:
        raise NoCapacity(
            f"the task needs {plan.num_nodes} such nodes, and the partition has {able}. Lower num_nodes.",
            scope="zone",
        )


def findings(
    survey: ClusterInfo, region: str, settings: SlurmSettings, unwritable: str | None
) -> list[Finding]:
    found = []
    if unwritable:
        fix = f"Set slurm.cluster_configs.{region}.workdir to a folder of yours that all nodes share."
        found.append(Finding(f"{unwritable} cannot be written.", fix, region=region))
    if not survey.nodes:
        found.append(Finding("No partition is open to you.", "Ask the site's administrators.", region=region))
    named = {"cpu_partition": [settings.value("cpu_partition")]}
    named["gpu_partition_map"] = [name for each in settings.gpu_partitions().values() for name in each]
    for key, partitions in named.items():
        for name in dict.fromkeys(partitions):
            if name and name not in survey.partitions:
                fix = f"Use one of {', '.join(survey.partitions)}."
                found.append(Finding(f"slurm.{key} names {name}, which is no partition.", fix, False, region))
    if not survey.runtime:
        fix = "Install in `setup`, or ask the site for one of them."
        found.append(Finding("image_id cannot be used: there is no pyxis or Apptainer.", fix, False, region))
    return found
