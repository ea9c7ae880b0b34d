"""The state of an allocation's nodes, from its news and from squeue. Pure.

News is quick but stops when a node dies, and squeue is sure but rarely asked. Each speaks where it is newer.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from skyhop.node.shell import parse_uint
from skyhop.placement.plan import role
from skyhop.providers.base import NodeState, Phase
from skyhop.providers.slurm.folder import AllocationFolder
from skyhop.providers.slurm.poll import QueueEntry, SlurmJob, StatusFiles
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


# How long a job whose submission got no answer may take to show in the queue.
LATE_SUBMISSION_S = 90
_QUEUED = frozenset({"PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"})
_TERMINATED = "143"
_PAUSED = frozenset({"SUSPENDED", "STOPPED"})
_SIGNALLED = frozenset({"PREEMPTION", "TIME LIMIT", "CANCELLED", "JOB REQUEUE"})
_LEAVING = frozenset({"COMPLETING", "STAGE_OUT"})


@dataclass(frozen=True)
class Allocation:
    """What the plan says of it."""

    folder: AllocationFolder
    num_nodes: int
    unattended: bool = False
    timeout_s: int = -1


@dataclass(frozen=True)
class ObservedAllocation:
    news: StatusFiles
    listing: QueueEntry | None
    now: int

    @property
    def _is_listing_current(self) -> bool:
        before, news = self.listing and self.listing.before, self.news
        return bool(before and before.is_claimed and (before.nonce, before.start) == (news.nonce, news.start))

    @property
    def job(self) -> SlurmJob | None:
        return self.listing.job if self.listing and self._is_listing_current else None

    @property
    def job_id(self) -> str:
        return self.news.job_id or (self.job.id if self.job else "")

    @property
    def is_unlisted(self) -> bool:
        return self._is_listing_current and self.job is None

    @property
    def is_gone(self) -> bool:
        """Slurm has ended the job, or has forgotten it."""
        if self.job:
            return self.job.has_ended
        return bool(self.is_unlisted and self.listing and self.listing.before.job_id)

    @property
    def age_s(self) -> int:
        # With no time, the claim is half made: by a submission in progress, or by one that was cut off.
        return self.now - (self.news.claimed_at or self.now)


def nodes(allocation: Allocation, sight: ObservedAllocation) -> dict[int, NodeState]:
    if "claimed" not in sight.news.items:
        return {}
    return {rank: _node(allocation, sight, rank) for rank in range(allocation.num_nodes)}


def _node(allocation: Allocation, sight: ObservedAllocation, rank: int) -> NodeState:
    news, job = sight.news, sight.job
    is_queued = job is not None and job.state in _QUEUED
    if news.start < 0 or (is_queued and allocation.unattended and news.of_start("0.ended") != "0"):
        return _waiting(allocation, sight, f"{news.nonce}.{news.start + 1}.{rank}")
    uid, root = f"{news.nonce}.{news.start}.{rank}", f"{allocation.folder.node(news.start, rank)}/root"
    up, ended = news.of_start(f"{rank}.up"), news.of_start(f"{rank}.ended")
    machine, _, address = (up or "").partition(" ")
    over = news.of_start("over")
    # Slurm's signal ends the batch script at once, while jobs and hooks still have their grace period.
    has_grace = bool(up) and ended is None and over in _SIGNALLED
    is_over = (over is not None and not has_grace) or sight.is_gone or is_queued
    # After an unexpected end, the batch script is about to tell the cause.
    if is_over or ended == "0":
        reason, cause = _end(sight, rank)
        is_oom = is_out_of_memory(cause)
        failure = None if up else NoCapacity(f"{reason}.", scope="zone")
        return NodeState(uid, Phase.EXITED, root, address, reason, out_of_memory=is_oom, failure=failure)
    is_leaving = has_grace or news.of_start("ending") is not None or "cancelled" in news.items
    grace_s = parse_uint(news.of_start(f"{rank}.grace") or "")
    if up and (ended is not None or is_leaving or (job and job.state in _LEAVING)):
        # A node that is called dead ends its cluster, which would leave the cause and the logs unread.
        return NodeState(
            uid, Phase.SILENT, root, address, f"Slurm job {sight.job_id} is ending", grace_s=grace_s
        )
    if up and job and job.state in _PAUSED:
        return NodeState(uid, Phase.SILENT, root, address, f"Slurm has suspended job {job.id}")
    if up:
        return NodeState(uid, Phase.RUNNING, root, address, machine=machine, grace_s=grace_s)
    where = (news.of_start("begun") or "").partition(" ")[2]
    return NodeState(uid, Phase.PENDING, reason=f"Slurm job {sight.job_id} is starting on {where}")


def _waiting(allocation: Allocation, sight: ObservedAllocation, uid: str) -> NodeState:
    job, job_id = sight.job, sight.job_id
    failure: ProviderError | None = None
    if sight.is_gone:
        reason = ending(job_id, job.state) if job else None
        reason = reason or (
            f"Slurm job {job_id} ended before its script began. It was cancelled, or the compute nodes "
            f"cannot write to {allocation.folder.base}: set `workdir` to a folder that they share"
        )
        return NodeState(uid, Phase.EXITED, reason=reason, failure=NoCapacity(f"{reason}.", scope="zone"))
    if not job_id:
        if sight.is_unlisted and sight.age_s > LATE_SUBMISSION_S:
            failure = Unreachable("sbatch gave no answer, and no job has come of it. Check `squeue` there.")
        return NodeState(uid, Phase.PENDING, reason="Waiting for sbatch's answer", failure=failure)
    if job and job.state not in _QUEUED:
        return NodeState(uid, Phase.PENDING, reason=f"Slurm job {job_id} is {job.state.lower()}")
    reason = waiting(job_id, job.reason) if job else ""
    failure = hopeless(job_id, job.reason) if job else None
    if job and not failure and sight.news.start < 0 and 0 <= allocation.timeout_s <= sight.age_s:
        failure = NoCapacity(
            f"{reason}. It did not start in {allocation.timeout_s} s; raise slurm.provision_timeout, or set "
            "it to -1 to wait for as long as it takes.",
            scope="zone",
        )
    return NodeState(uid, Phase.PENDING, reason=reason, failure=failure)


def _end(sight: ObservedAllocation, rank: int) -> tuple[str, str]:
    """The reason for the user, and Slurm's cause."""
    news, job, job_id = sight.news, sight.job, sight.job_id
    if news.of_start(f"{rank}.ended") == "0":
        return "its supervisor ended", ""
    cause = news.of_start("over") or ""
    if not cause and job:
        cause = "JOB REQUEUE" if job.state in _QUEUED else job.state
    first, _, code = (news.of_start("failed") or "").partition(" ")
    is_unexplained = not cause or cause.startswith(("FAILED", "COMPLETED"))
    if is_unexplained and parse_uint(first) is not None and news.of_start(f"{first}.up"):
        what = "was told to stop, as on preemption" if code == _TERMINATED else f"ended with code {code}"
        return f"Slurm job {job_id} ended because the supervisor of {role(int(first))} {what}", cause
    lost = f"Slurm job {job_id} ended without a word, as when a node fails"
    return ending(job_id, cause) or lost, cause
