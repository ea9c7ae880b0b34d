"""Writes a decision's changes to the clusters' rows, in the decision's own transaction."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime

from msgspec.structs import replace
from sqlalchemy import Connection

from skyhop.control.clusters.commands import ClusterCommands, take_down
from skyhop.control.clusters.jobs.assignment import with_variables
from skyhop.control.clusters.placement.offer_discovery import route_of
from skyhop.control.clusters.submission import Submission
from skyhop.control.jobs import attempts, pool_workers
from skyhop.control.jobs.changes import AnnouncePeers, Change, EndAttempt, RetryNow, StartAttempt
from skyhop.control.jobs.step import JobStep
from skyhop.providers.registry import Providers
from skyhop.spec.errors import SkyhopError, VolumeInUseError
from skyhop.spec.types import Autostop, TaskSpec
from skyhop.store import managed_rows, rows
from skyhop.store.managed import AdmittedTask, Attempt, ManagedJob, TaskRun
from skyhop.store.owner import OwnerRef
from skyhop.store.records import Cluster, Job
from skyhop.wire.files import source_key
from skyhop.wire.jobs import ManagedJobStatus
from skyhop.wire.statuses import JobStatus

# With the server off, a job's nodes still go as soon as it has ended.
_AUTODOWN = Autostop(0, down=True, wait_for="jobs")
_VOLUME_RETRY_S = 5


@dataclass
class Applier:
    db: Connection
    providers: Providers
    sheet: JobStep

    def apply(self, change: Change) -> None:
        if isinstance(change, StartAttempt):
            self._start(change.index)
            return
        if (cluster := rows.cluster(self.db, change.attempt.cluster_id)) is None:
            return
        match change:
            case EndAttempt(attempt) if self.sheet.job.pool is not None:
                self._cancel(attempt)
            case EndAttempt():
                take_down(cluster, self.sheet.now, self.sheet.job.grace_s)
            case RetryNow():
                cluster.retry_at = 0
            case AnnouncePeers(addresses=addresses):
                cluster.peer_addresses = dict(addresses)
                cluster.settings_serial += 1
        rows.save_cluster(self.db, cluster)

    def _cancel(self, attempt: Attempt) -> None:
        job = rows.job(self.db, attempt.cluster_id, attempt.job_id)
        if job is None or job.finished:
            return
        if job.verdict is None:
            job.verdict, job.cause, job.reason = JobStatus.CANCELLED, "cancelled", "Its managed job ended it."
            job.grace_s = 0
        job.grace_s = max(job.grace_s, self.sheet.job.grace_s)
        rows.save_job(self.db, attempt.cluster_id, job)

    def _start(self, index: int) -> None:
        sheet, job = self.sheet, self.sheet.job
        task, order = job.tasks[index], managed_rows.orders(self.db, job.id)[index]
        key = f"{self.providers.installation}/{managed_rows.subject(job.id)}/{index}/{task.tries}"
        intake = ClusterCommands(self.db, self.providers, key, job.user, sheet.now)
        order = replace(order, task=with_variables(order.task, variables(job, index, order.task)))
        try:
            made = (
                self._on_worker(intake, task, order)
                if job.pool
                else self._on_new_cluster(intake, task, order)
            )
        except VolumeInUseError as error:
            task.retry_at = sheet.now + _VOLUME_RETRY_S
            attempts.show_waiting(sheet, task, str(error))
        except SkyhopError as error:
            attempts.conclude(sheet, task, ManagedJobStatus.FAILED_PRECHECKS, str(error))
        else:
            if made is None:
                job.turn = "stalled"
                return
            cluster, queued = made
            task.attempt, task.tries = Attempt(cluster.id, cluster.name, queued.id, sheet.now), task.tries + 1
        sheet.requeue_now()

    def _on_new_cluster(
        self, intake: ClusterCommands, task: TaskRun, order: AdmittedTask
    ) -> tuple[Cluster, Job]:
        job = self.sheet.job
        submission = Submission(
            order.task,
            order.access,
            order.uploads,
            order.volumes,
            autostop=_AUTODOWN,
            owner=OwnerRef.job(job.id),
        )
        came_from = task.infra if task.history else None
        stays = task.recovery.strategy == "FAILOVER"
        wanted = replace(
            submission.wanted(),
            # The only machine of its kind may be the one that was lost, and may come back.
            wait_policy="always" if task.history else "room",
            input_bytes=order.input_bytes,
            first_place=came_from if stays else None,
            last_place=None if stays else came_from,
            has_peers=job.is_group,
            names_peers=job.names_peers,
        )
        if len(job.tasks) > 1 and not job.is_group:
            index = next(number for number, each in enumerate(job.tasks) if each is task)
            steps = [each.task for each in managed_rows.orders(self.db, job.id)]
            wanted = replace(wanted, route=route_of(steps, index, job.tasks[index - 1].infra))
        cluster, queued, _ = intake.enqueue(
            pool_workers.free_name(self.db, task.name, job.id), submission, wanted
        )
        return cluster, queued

    def _on_worker(
        self, intake: ClusterCommands, task: TaskRun, order: AdmittedTask
    ) -> tuple[Cluster, Job] | None:
        assert self.sheet.job.pool is not None
        workdir = order.uploads[source_key(order.task.workdir)].tree if order.task.workdir else None
        found = pool_workers.find_room(self.db, self.sheet.job.pool, order.task, workdir)
        if isinstance(found, str):
            attempts.show_waiting(self.sheet, task, found)
            return None
        worker, share = found
        cluster, queued, _ = intake.enqueue(
            worker.name, Submission(order.task, order.access, order.uploads, is_launch=False)
        )
        queued.share, queued.workdir = share, workdir
        rows.save_job(self.db, cluster.id, queued)
        return cluster, queued


def variables(job: ManagedJob, index: int, spec: TaskSpec) -> dict[str, str]:
    """The same for every attempt, because checkpoint paths are made from them.

    A job that is submitted alone may bring its own rank and count, to repeat one job of a sweep.
    """
    sweep = {"SKYPILOT_JOB_RANK": str(job.rank), "SKYPILOT_NUM_JOBS": str(job.num_jobs)}
    given = spec.envs.keys() | spec.secrets.keys() if job.num_jobs == 1 else set()
    stamp = datetime.fromtimestamp(job.submitted_at, UTC).strftime("%Y-%m-%d-%H-%M-%S-%f")
    names = [f"{job.name}_{task.name}" if len(job.tasks) > 1 else task.name for task in job.tasks]
    task_ids = [f"sky-managed-{stamp}_{name}_{job.id}-{number}" for number, name in enumerate(names)]
    group = {"SKYPILOT_JOBGROUP_NAME": job.name, "SKYPILOT_ROOT_JOB_ID": str(job.id)} if job.is_group else {}
    return {
        "SKYPILOT_TASK_ID": task_ids[index],
        "SKYPILOT_TASK_IDS": "\n".join(task_ids),
        "SKYPILOT_MANAGED_JOB_ID": str(job.id),
        **{name: value for name, value in sweep.items() if name not in given},
        **group,
    }
