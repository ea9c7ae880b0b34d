"""From a client's call to stored jobs."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection

from skyhop.control.admission import policy
from skyhop.control.admission.launch import check_uploads
from skyhop.control.admission.preflight import forecast
from skyhop.control.buckets.admission import admit_buckets
from skyhop.control.clusters.placement.abilities import FIXED_AT_CREATION
from skyhop.control.clusters.placement.choose import NEEDS_SERVER
from skyhop.control.clusters.submission import Submission, check_runnable, destination
from skyhop.control.clusters.variables import overridden
from skyhop.control.jobs.apply import variables
from skyhop.control.pools import workers
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.control.volumes import mounts
from skyhop.node import inputs
from skyhop.placement.plan import Access
from skyhop.placement.rank import describe, place
from skyhop.spec.config import get_nested
from skyhop.spec.errors import InvalidTaskError
from skyhop.spec.infra import format_infra
from skyhop.spec.mounts import REMOTE_WORKDIR
from skyhop.spec.names import MAX_NAME_CHARS, TASK_NAME
from skyhop.spec.task import parse_dag
from skyhop.spec.task_display import without_secrets
from skyhop.spec.types import Autostop, DagSpec, JobRecovery, ResourceSpec, TaskSpec
from skyhop.store import managed_rows, rows
from skyhop.store.managed import AdmittedTask, ManagedJob, TaskRun
from skyhop.store.owner import OwnerRef
from skyhop.wire.jobs import JobsLaunchCall

K = TypeVar("K")
V = TypeVar("V")

DEFAULT_LAUNCH_LIMIT = 32
DEFAULT_LOST_AFTER_S = 300
_FORECAST_LIFE_S = 5
_MAX_REMEMBERED = 256
_FIXED_BY_POOL = ("image_id", "ports", "labels", "instance_type", *FIXED_AT_CREATION)


@dataclass(frozen=True)
class Admitted:
    job: ManagedJob  # a pattern: each of `num_jobs` gets its own id and rank
    orders: Sequence[AdmittedTask]
    recovery: str
    warnings: Sequence[str]
    task_file: str


class Submitter:
    def __init__(self, deps: Dependencies) -> None:
        self._deps = deps
        self._packed_sizes: dict[str, int] = {}
        self._forecasts: dict[tuple[str, int, bool], tuple[float, list[str], str]] = {}

    async def admit(self, call: JobsLaunchCall, access: Access, user: str) -> Admitted:
        dag = _named(parse_dag(call.documents).dag, call.name)
        if call.pool is not None and dag.execution == "parallel":
            raise InvalidTaskError("A job group needs nodes of its own, and cannot run on a pool.")
        await check_uploads(self._deps, call.uploads)
        orders, warnings = [], []
        for task in dag.tasks:
            task, its_access, notes = await policy.apply(task, access, policy.Occasion("jobs.launch", user))
            warnings += notes + _check(task, on_pool=call.pool is not None)
            task, volumes = (task, ()) if call.pool else await mounts.resolve(self._deps, task)
            if not call.pool:
                task, notes = await admit_buckets(self._deps, task, call.uploads, its_access, user)
                warnings += notes
            orders.append(AdmittedTask(task, its_access, call.uploads, volumes))
        payloads = [
            Submission(o.task, o.access, o.uploads, is_launch=not call.pool).payload(with_setup=True)
            for o in orders
        ]
        job = _job(dag, orders, call, user, self._deps.clock())
        for order in orders:
            warnings += overridden(order.task, variables(job, 0, order.task), "skyhop sets it for each job")
        shown = rows.encode(without_secrets(replace(dag, tasks=tuple(order.task for order in orders))))
        if obstacle := _obstacle(dag, orders[0].task, call):
            if not call.pool:
                warnings += (await self._forecast(job, orders[0]))[0]
            return Admitted(job, orders, f"{NEEDS_SERVER} {obstacle}", list(dict.fromkeys(warnings)), shown)
        # Twice, because the recorded scripts quote what is already quoted.
        size = inputs.OVERHEAD_BYTES + 2 * len(msgspec.json.encode([payloads[0], orders[0].task.hooks]))
        size += sum([await self._packed_size(copy.tree) for copy in payloads[0].copies])
        orders = [replace(orders[0], input_bytes=size)]
        notes, recovery = await self._forecast(job, orders[0])
        return Admitted(job, orders, recovery, warnings + notes, shown)

    async def _packed_size(self, tree: str) -> int:
        if tree not in self._packed_sizes:
            size = await inputs.raw_size(self._deps.files, tree)
            if size <= inputs.MAX_RAW_BYTES:
                size = len((await inputs.pack(self._deps.files, tree)).data)
            else:
                size = 1 << 62
            _remember(self._packed_sizes, tree, size)
        return self._packed_sizes[tree]

    async def _forecast(self, job: ManagedJob, order: AdmittedTask) -> tuple[list[str], str]:
        """Warnings, and who would recover the job if it were placed now. A sweep asks the back end once."""
        # A lane ignores labels, but a warning does not.
        has_labels = any(asked.labels for asked in order.task.resources)
        key, now = (job.lanes[0], (order.input_bytes or 0) >> 12, has_labels), self._deps.clock()
        if key not in self._forecasts or self._forecasts[key][0] < now:
            chosen, notes = await forecast(self._deps, order, job.name, job.user, owner=OwnerRef.job(job.id))
            recovery = "It has no place yet. Once it has, `skyhop why` says who recovers it."
            if chosen:
                notes = [note for note in chosen.warnings if not note.startswith(NEEDS_SERVER)]
                recovery = next((note for note in chosen.warnings if note.startswith(NEEDS_SERVER)), "") or (
                    f"If its node is lost, {place(chosen.plan.choice.offer)} restarts it, "
                    "even while the server is off."
                )
            _remember(self._forecasts, key, (now + _FORECAST_LIFE_S, notes, recovery))
        return self._forecasts[key][1:]


def store(db: Connection, admitted: Admitted) -> list[ManagedJob]:
    pattern, spec = admitted.job, rows.encode(admitted.orders)
    if pattern.pool is not None:
        for order in admitted.orders:
            workers.check_fit(db, pattern.pool, order.task)
    jobs = [replace(pattern, rank=rank, recovered_by=admitted.recovery) for rank in range(pattern.num_jobs)]
    for job in jobs:
        managed_rows.add_job(db, job, spec, admitted.task_file)
    return jobs


def _remember(cache: dict[K, V], key: K, value: V) -> None:
    if len(cache) >= _MAX_REMEMBERED:
        del cache[next(iter(cache))]
    cache[key] = value


def _named(dag: DagSpec, given: str | None) -> DagSpec:
    """A name that the call gives is a lone task's name too."""
    name = given or dag.name or dag.tasks[0].name or "sky-job"
    if not re.fullmatch(TASK_NAME, name) or len(name) > MAX_NAME_CHARS:
        raise InvalidTaskError(
            f"{name!r} is not a valid job name. Use letters and digits, joined by . _ or -."
        )
    if len(dag.tasks) == 1 and dag.execution != "parallel":
        return replace(dag, name=name, tasks=(replace(dag.tasks[0], name=name),))
    tasks = tuple(replace(task, name=task.name or f"{name}-{index}") for index, task in enumerate(dag.tasks))
    return replace(dag, name=name, tasks=tasks)


def _check(task: TaskSpec, *, on_pool: bool) -> list[str]:
    warnings = check_runnable(task, used=("event_callback", "job_recovery"))
    if isinstance(task.resources[0].autostop, Autostop):
        warnings.append("`autostop` is ignored: a managed job's cluster goes when the job ends.")
    for field in ("setup", "file_mounts", "volumes", "hooks") if on_pool else ():
        if getattr(task, field):
            warnings.append(f"`{field}` is ignored: a pool's workers have the pool's own.")
    for field in _FIXED_BY_POOL if on_pool else ():
        if any(getattr(asked, field) for asked in task.resources):
            warnings.append(f"resources.{field} is ignored: a pool's workers have the pool's own.")
    if on_pool and task.resources[0].priority_class:
        warnings.append(
            "`priority_class` is ignored: a pool's jobs are ordered by a `priority` that is a number."
        )
    return warnings


def _obstacle(dag: DagSpec, task: TaskSpec, call: JobsLaunchCall) -> str | None:
    """Why no back end could restart this job by itself."""
    if call.pool is not None:
        return "It runs on a pool."
    if len(dag.tasks) > 1 or dag.execution == "parallel":
        return "It has several tasks."
    if task.num_nodes > 1:
        return "It has several nodes."
    if task.buckets:
        return "It has buckets, which only the server can give to a new node."
    places = [destination(path) for path in task.file_mounts] + ([REMOTE_WORKDIR] if task.workdir else [])
    if any(f"{place}/".startswith(f"{destination(path)}/") for place in places for path in task.volumes):
        return "It copies files onto a volume, where only the server can spare what the job has changed."
    return None if task.run or task.setup else "It has nothing to run."


def _job(
    dag: DagSpec, orders: Sequence[AdmittedTask], call: JobsLaunchCall, user: str, now: float
) -> ManagedJob:
    is_group, config = dag.execution == "parallel", orders[0].access.config
    lanes = tuple(str(OwnerRef.pool(call.pool)) if call.pool else _lane([order], user) for order in orders)
    places = {format_infra(asked.cloud, asked.region) for order in orders for asked in order.task.resources}
    return ManagedJob(
        id=0,
        name=dag.name or "",
        user=user,
        submitted_at=now,
        tasks=tuple(_run(dag, order.task) for order in orders),
        lanes=(_lane(orders, user),) if is_group else lanes,
        backend=str(OwnerRef.pool(call.pool)) if call.pool else " ".join(sorted(places)),
        launch_limit=get_nested(config, ("jobs", "max_concurrent_launches"), DEFAULT_LAUNCH_LIMIT),
        lost_after_s=lost_after_s(orders[0].access),
        is_group=is_group,
        names_peers=is_group and dag.inter_connection is not False,
        priority=max(asked.priority or 0 for order in orders for asked in order.task.resources),
        pool=call.pool,
        num_jobs=call.num_jobs,
        workspace=orders[0].access.workspace,
        max_duration_s=call.max_duration_s,
        has_callback=tuple(index for index, order in enumerate(orders) if order.task.event_callback),
    )


def lost_after_s(access: Access) -> float:
    key = ("jobs", "lost_after_seconds")
    return float(get_nested(access.overrides, key, get_nested(access.config, key, DEFAULT_LOST_AFTER_S)))


def _run(dag: DagSpec, task: TaskSpec) -> TaskRun:
    name, delays = task.name or "", dag.termination_delay_s
    return TaskRun(
        name,
        requested=f"{task.num_nodes}x[{', '.join(dict.fromkeys(map(_summary, task.resources)))}]",
        recovery=task.resources[0].job_recovery or JobRecovery(),
        is_primary=not dag.primary_tasks or name in dag.primary_tasks,
        linger_s=delays.get(name, delays.get("default", 0)),
    )


def _summary(asked: ResourceSpec) -> str:
    cpus = f"CPU:{asked.cpus.value:g}{'+' * asked.cpus.at_least}" if asked.cpus else "CPU"
    return (describe(asked.accelerator) if asked.accelerator else cpus) + "[Spot]" * asked.use_spot


def _lane(orders: Sequence[AdmittedTask], user: str) -> str:
    """Alike in all that decides whether there is room for them, and whether they could start there."""
    alike = [
        (
            order.task.num_nodes,
            [replace(asked, priority=None, labels={}, job_recovery=None) for asked in order.task.resources],
            order.access.env.get("KUBECONFIG"),
            order.access.config,
            (order.access.workspace, order.access.confined and user),  # each may have a quota
            order.access.overrides,
            [mount.spec.name for mount in order.volumes if mount.volume],
        )
        for order in orders
    ]
    return hashlib.sha256(msgspec.json.encode(alike, order="sorted")).hexdigest()[:16]
