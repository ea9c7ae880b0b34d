"""Slurm's reasons and refusals, in words that say what to do."""

from __future__ import annotations

import re

from skyhop.spec.errors import (
    AccessDenied,
    InvalidRequest,
    NoCapacity,
    ProviderError,
    QuotaExceeded,
    Unreachable,
)

_WAITS = {
    "Resources": "the partition has no room for it yet",
    "Priority": "jobs of higher priority are ahead of it",
    "BeginTime": "its begin time has not come",
    "Dependency": "it depends on another job",
    "JobHeldUser": "you hold it; `scontrol release` lets it go",
    "JobHeldAdmin": "an administrator holds it",
    "Licenses": "a licence is in use",
    "PartitionDown": "the partition is down",
    "PartitionNodeLimit": "the partition allows no job of this many nodes, or has too few that are up",
    "Reservation": "its reservation has not begun",
    "ReqNodeNotAvail": "a node that it needs is down or reserved; before maintenance, a shorter `time` helps",
}
_LIMIT = re.compile(r"(QOS|Assoc|Max)\w*(Limit|GRES|Grp|Max|Min|Per)")
# No amount of waiting changes these.
_HOPELESS = re.compile(
    r"Partition(TimeLimit|Config|Inactive)|BadConstraints|DependencyNeverSatisfied|InvalidQOS|MaxMemPerLimit"
    r"|(QOS|Account)NotAllowed|QOSMin|(QOS|Assoc)Max\w*Per(Job|Node)|JobHoldMaxRequeue|launch.failed.requeued.held"
)
_ENDS = {
    "TIMEOUT": "it reached its time limit",
    "TIME LIMIT": "it reached its time limit",
    "PREEMPTED": "it was preempted",
    "PREEMPTION": "it was preempted",
    "NODE_FAIL": "a node failed",
    "NODE FAILURE": "a node failed",
    "BOOT_FAIL": "a node failed to boot",
    "JOB REQUEUE": "it was requeued",
    "CANCELLED": "it was cancelled",
    "DEADLINE": "it missed its deadline",
    "OUT_OF_MEMORY": "it ran out of memory",
    "OUT OF MEMORY": "it ran out of memory",
}
# What srun prints around any step that fails.
_CHATTER = re.compile(
    r"srun: (cluster configuration lacks support for cpu binding"
    r"|error: \S+ tasks? \S+ Exited with exit code \d+"
    r"|(launch/slurm: _step_signal: )?Terminating StepId=\S+)"
)
_FIX = "Check the task's resources, and slurm.sbatch_options and slurm.quota in the config."


def waiting(job: str, reason: str) -> str:
    if reason in ("", "None"):
        return f"Slurm job {job} is pending"
    meaning = _WAITS.get(reason.partition(",")[0])
    if meaning is None and _LIMIT.match(reason):
        meaning = "a limit of your account or QOS holds it back"
    return f"Slurm job {job} is pending ({reason})" + (f": {meaning}" if meaning else "")


def hopeless(job: str, reason: str) -> ProviderError | None:
    if not _HOPELESS.match(reason):
        return None
    return InvalidRequest(f"Slurm job {job} can never start ({reason}). {_FIX}", scope="zone")


def ending(job: str, cause: str) -> str | None:
    """`cause` is one of squeue's states, or what the batch script found in its output."""
    if cause.startswith("FAILED "):
        said = cause.removeprefix("FAILED ").strip()
        return f"Slurm job {job} failed: {' '.join(_CHATTER.sub('', said).split()) or said}"
    return f"Slurm job {job} ended because {_ENDS[cause]}" if cause in _ENDS else None


def is_out_of_memory(cause: str) -> bool:
    return cause.replace("_", " ") == "OUT OF MEMORY"


def refusal(region: str, complaint: str) -> ProviderError:
    """For what sbatch said when it certainly took no job."""
    complaint = re.sub(
        r"sbatch: (error: )?|Batch job submission failed: |allocation failure: ", "", complaint
    )
    text = f"Slurm on {region} refused the job: {complaint}."
    if re.search("Unable to contact|temporarily|try again", complaint, re.IGNORECASE):
        return Unreachable(f"Slurm on {region} does not answer: {complaint}. Check `sinfo` there.")
    if re.search("mkdir|cannot create|No space|quota exceeded|Read-only", complaint, re.IGNORECASE):
        return AccessDenied(
            f"Cannot write skyhop's folder on {region}: {complaint}. Set "
            f"slurm.cluster_configs.{region}.workdir to a folder of yours that all nodes share."
        )
    if re.search("accounting/QOS policy|MaxSubmit", complaint):
        return QuotaExceeded(f"{text} {_FIX}", scope="zone")
    if re.search("permi|Invalid account", complaint, re.IGNORECASE):
        return AccessDenied(f"{text} Set slurm.quota.account, or pick another partition.", scope="zone")
    if re.search("not available|drain", complaint):
        return NoCapacity(f"{text} {_FIX}", scope="zone")
    return InvalidRequest(f"{text} {_FIX}", scope="zone")
