"""What must hold afterwards. Each function yields what does not."""

import os
import re
import time
import urllib.request
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

# What a server that has been busy may keep: pooled connections, and the allocator's arenas.
_SPARE_FILES, _SPARE_MIB = 8, 25
_ENDED = ("SUCCEEDED", "CANCELLED", "FAILED")


@dataclass(frozen=True)
class Footprint:
    files: int
    mib: float

    @classmethod
    def of(cls, sky):
        pid = sky.home.address().pid
        return cls(len(os.listdir(f"/proc/{pid}/fd")), resident_mib(pid, "RssAnon"))


def resident_mib(pid, field):
    with open(f"/proc/{pid}/status") as status:
        [kib] = (int(line.split()[1]) for line in status if line.startswith(f"{field}:"))
    return kib / 1024


def patiently(check, patience_s):
    """What `check` still finds wrong when the time is up."""
    deadline = time.monotonic() + patience_s
    while (wrong := list(check())) and time.monotonic() < deadline:
        time.sleep(1)
    return wrong


class Statuses(dict):
    """Each job's final status, by its name, as skyhop tells it."""

    def unended(self, work):
        listed = work.sky.json("jobs", "queue", "--all")
        managed = {str(job["job_id"]): (job["status"], job["reason"]) for job in listed}
        for job in (job for job in work.jobs if job.name not in self):
            status, details = managed.get(job.id, ("unknown", ""))
            if job.cluster:
                said = work.sky.run(*job.logs, "--status", code=None)
                status, details = said.out.strip().rpartition(" ")[2], said.err
            if status.startswith(_ENDED):
                self[job.name] = status
            else:
                yield f"{job.name} ({' '.join(job.logs)}) is {status or 'unknown'}. {details}"


def false_endings(work, statuses, settled_at):
    runs = _by(work.stage.witness.runs, lambda run: run.name)
    for job in (job for job in work.jobs if job.name in statuses):
        status, finished = statuses[job.name], {run.rank for run in runs[job.name] if run.finished}
        if status == "SUCCEEDED" and len(finished) != job.nodes:
            yield f"{job.name} is SUCCEEDED, but {len(finished)} of its {job.nodes} ranks ran to their end"
        if not job.cluster and status != "SUCCEEDED" and not (job.may_be_cancelled and status == "CANCELLED"):
            why = work.sky.run("jobs", "logs", job.id, "--controller", "--no-follow", "--tail", 4, code=None)
            yield f"{job.name}, a managed job, is {status}:\n{why.out}"
        if any(run.last_at > settled_at for run in runs[job.name]):
            yield f"{job.name} is {status}, but still runs"


def double_runs(work):
    runs, once_only = work.stage.witness.runs, {job.name for job in work.jobs if job.cluster}
    for attempt, count in Counter(run.attempt for run in runs).items():
        if count > 1:
            yield f"{attempt} started {count} times"
    for (name, rank), starts in _by(runs, lambda run: (run.name, run.rank)).items():
        if name in once_only and len(starts) > 1:
            yield f"rank {rank} of {name}, which is not managed, started {len(starts)} times"
        for earlier, later in pairwise(
            sorted((run for run in starts if run.lines), key=lambda run: run.first_at)
        ):
            if earlier.last_at > later.first_at:
                yield f"rank {rank} of {name} ran at {earlier.attempt} and at {later.attempt} at once"


def broken_logs(work, statuses):
    runs = _by(work.stage.witness.runs, lambda run: run.name)
    for job in (job for job in work.jobs if job.name in statuses):
        copies = {"log": work.sky.run(*job.logs, "--no-follow", code=None).out}
        if job.follower:
            code = job.follower.wait(120)
            # A follower may give up on a server that cannot start. What it has printed must still be right.
            copies["stream" if code != 1 else "broken stream"] = work.followed(job).read_text()
        last = {run.rank: run.id for run in runs[job.name] if run.finished}
        for kind, text in copies.items():
            printed = _by(re.findall(r"\) line (\d+) (\d+)$", text, re.MULTILINE), lambda line: line[0])
            whole = set(
                last.values() if statuses[job.name] == "SUCCEEDED" and kind != "broken stream" else ()
            )
            for run in printed.keys() | whole:
                numbers = [int(number) for _, number in printed[run]]
                expected = range(1, (job.lines if run in whole else len(numbers)) + 1)
                # Output that is lost with a disk is no silent gap if the log says so.
                owned_up = "[skyhop: " in text and numbers == sorted(set(numbers))
                if numbers != list(expected) and not owned_up:
                    why = work.sky.run("why", job.cluster or job.id, code=None).out
                    yield f"the {kind} of {job.name} has lines {numbers} of {job.lines}:\n{why[-1500:]}"


def dead_service(work):
    endpoint = work.sky.run("serve", "status", work.service, "--endpoint", code=None).out.strip()
    with suppress(OSError, ValueError), urllib.request.urlopen(endpoint, timeout=10) as reply:
        if reply.status == 200:
            return
    yield f"the service does not answer at {endpoint!r}"


def growth(sky, before):
    now = Footprint.of(sky)
    if now.files > before.files + _SPARE_FILES:
        yield f"open files went from {before.files} to {now.files}"
    if now.mib > before.mib + _SPARE_MIB:
        yield f"memory went from {before.mib:.0f} to {now.mib:.0f} MiB"


def _by(items, key):
    groups = defaultdict(list)
    for item in list(items):
        groups[key(item)].append(item)
    return groups
