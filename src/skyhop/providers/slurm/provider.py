"""The `slurm` provider. A region is a Slurm cluster, a zone a partition, and a cluster one allocation."""

from __future__ import annotations

import asyncio
import os
import secrets
import time
from collections.abc import AsyncIterator, Collection, Sequence
from functools import partial
from typing import Any, NoReturn
from weakref import WeakValueDictionary

from skyhop.node.channel import Channel, Stream
from skyhop.node.shell import quote
from skyhop.placement.offers import Offer
from skyhop.placement.plan import Access, ClusterPlan, Volume, role
from skyhop.providers.base import Host, NodeState, Owned, Phase, Prepared, VolumeState
from skyhop.providers.slurm import cluster_info, containers, folder, login_node, preparation, sbatch, states
from skyhop.providers.slurm.cluster_info import ClusterInfo
from skyhop.providers.slurm.folder import AllocationFolder
from skyhop.providers.slurm.login_node import LoginNode, LoginNodes, said
from skyhop.providers.slurm.resolved_config import SlurmResolvedConfig
from skyhop.providers.slurm.settings import SlurmSettings
from skyhop.providers.slurm.states import Allocation
from skyhop.providers.slurm.steps import SrunStep, StepPort
from skyhop.providers.slurm.tracker import AllocationTracker
from skyhop.spec.errors import NotSupportedError, ProviderError, Unreachable
from skyhop.spec.types import ResourceSpec, VolumeSpec
from skyhop.wire.backends import CheckResult, Finding
from skyhop.wire.gpus import RegionInventory

_SURVEY_STANDS_S = 300
_BULK_TIMEOUT_S = 600


class SlurmProvider:
    name = "slurm"
    explicit_only = False
    honours = frozenset({"image_id", "apart_from"})
    volume_types = frozenset({containers.HOST_PATH})
    max_input_bytes = 256 << 20

    def __init__(self, host: Host) -> None:
        self._host = host
        self._logins = LoginNodes(host.state_dir)
        self._trackers: dict[tuple[str, str | None], AllocationTracker] = {}
        self._surveys: dict[LoginNode, tuple[float, asyncio.Task[ClusterInfo]]] = {}
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def check(self, access: Access) -> CheckResult:
        self._logins.forget_refusals()
        try:
            regions = login_node.allowed(access, None)
            is_filtered = not regions and login_node.known(access)
        except ProviderError as error:
            return CheckResult(
                self.name, "disabled", findings=(Finding(str(error), f"Correct {login_node.CONFIG}."),)
            )
        if not regions:
            finding = Finding("No Slurm cluster is set up.", login_node.HOW_TO_SET_UP)
            if is_filtered:
                fix = f"List one of {', '.join(login_node.known(access))} there."
                finding = Finding("slurm.allowed_clusters names no cluster that is set up.", fix)
            return CheckResult(self.name, "disabled", findings=(finding,))
        found = await asyncio.gather(*(self._examine(access, region) for region in regions))
        findings = tuple(finding for each in found for finding in each)
        blocked = {finding.region for finding in findings if finding.blocking}
        usable = tuple(region for region in regions if region not in blocked)
        return CheckResult(self.name, "enabled" if usable else "disabled", usable, findings)

    def regions(self, access: Access, named: str | None) -> Sequence[str | None]:
        return login_node.allowed(access, named)

    async def offers(self, access: Access, region: str | None) -> Sequence[Offer]:
        assert region is not None
        return cluster_info.offers(await self._survey(access, region), region, SlurmSettings(access, region))

    async def accelerators(self, access: Access, region: str | None) -> RegionInventory:
        assert region is not None
        found = await self._survey(access, region, fresh=True)
        return cluster_info.inventory(found, region, SlurmSettings(access, region))

    async def prepare(self, plan: ClusterPlan) -> Prepared:
        region = _region(plan)
        found, settings = await self._survey(plan.access, region), SlurmSettings(plan.access, region)
        login = self._logins.get(plan.access, region)
        workdir = await preparation.workdir(login, found, settings)
        excluded = await preparation.nodes_of(login, plan.apart_from, found) if plan.apart_from else ()
        return preparation.prepare(plan, found, settings, workdir, excluded)

    def render(self, plan: ClusterPlan) -> Sequence[dict[str, Any]]:
        place = _allocation(plan).folder
        command = ["sbatch", *sbatch.arguments(plan, place.path), "batch.sh"]
        return [{"command": command, "folder": place.path, "files": sbatch.outline(plan, place)}]

    async def validate(self, plan: ClusterPlan) -> None:
        words = b" ".join(map(quote, sbatch.arguments(plan, _allocation(plan).folder.path)))
        result = await self._tracker(plan, is_new=True).login.run(
            b"sbatch --test-only %s --wrap=true\n" % words
        )
        if result.code:
            raise states.refusal(_region(plan), said(result.stderr))

    async def ensure(self, plan: ClusterPlan, ranks: Collection[int]) -> None:
        """All nodes come at once, whichever are asked for."""
        if not ranks:
            return
        tracker, allocation = self._tracker(plan, is_new=True), _allocation(plan)
        place = allocation.folder
        script = place.submit(
            sbatch.files(plan, place), sbatch.arguments(plan, place.path), secrets.token_hex(4)
        )
        async with self._turn(place):
            try:
                result = await tracker.login.run(script)
            except BaseException:
                tracker.forget(allocation)  # what is known of it may no longer be true
                raise
            sight = await tracker.sight(allocation, fresh=True)
        if result.code == folder.REFUSED:
            raise states.refusal(_region(plan), said(result.stderr))
        if "claimed" not in sight.news.items:
            raise Unreachable(f"The submission of the job to {_region(plan)} was cut off. Launch again.")

    async def observe(self, plan: ClusterPlan, *, fresh: bool = False) -> dict[int, NodeState]:
        return await self._tracker(plan).observe(_allocation(plan), fresh=fresh)

    async def list(self, plan: ClusterPlan) -> Collection[Owned]:
        tracker, base = self._tracker(plan), SlurmResolvedConfig.of(plan).base
        result = await tracker.login.run(folder.listing(base))
        await tracker.look(ask_queue=True)
        paths = (job.folder.rpartition("/") for job in tracker.jobs if not job.has_ended)
        names = {*os.fsdecode(result.stdout).split("\n"), *(name for at, _, name in paths if at == base)}
        return {owned for name in names if (owned := folder.owner_of(name))}

    async def delete(self, plan: ClusterPlan, owned: Owned, ranks: Collection[int] | None = None) -> bool:
        """An allocation cannot lose one node, so with `ranks` too, all go."""
        tracker, allocation = self._tracker(plan), _allocation(plan, owned)
        place, login = allocation.folder, tracker.login
        async with self._turn(place):
            sight = await tracker.sight(allocation, fresh=True)
            # Slurm hands out an id again in time, so one that is old must first be found in the queue.
            is_sure = sight.job_id and not sight.is_gone and (sight.job or sight.age_s < _SURVEY_STANDS_S)
            if sight.news.is_claimed and "cancelled" not in sight.news.items:
                await login.run(place.cancel([sight.job_id] if is_sure else []))
            await tracker.look(ask_queue=True)
            if left := [job for job in tracker.jobs if job.folder == place.path and not job.has_ended]:
                if ids := [job.id for job in left if job.state != "COMPLETING"]:
                    await login.run(place.cancel(ids))
                return False
            result = await login.run(place.remove(), timeout_s=_BULK_TIMEOUT_S)
            if result.code:
                raise Unreachable(f"Cannot remove {place.path} on {login.region}: {said(result.stderr)}.")
            tracker.forget(allocation)
        self._host.wake(owned.cluster_id)
        return True

    async def exec(self, plan: ClusterPlan, rank: int, argv: Sequence[str], *, tty: bool = False) -> Channel:
        return await self._step(plan, rank, argv, tty=tty, inside=True)

    async def forward(self, plan: ClusterPlan, rank: int, port: int) -> Stream:
        # Containers share the node's network, and their images may lack the tools.
        return await StepPort.over(
            await self._step(plan, rank, StepPort.command(port), tty=False, inside=False), port
        )

    async def last_report(self, plan: ClusterPlan, rank: int) -> AsyncIterator[bytes]:
        tracker, allocation = self._tracker(plan), _allocation(plan)
        script = allocation.folder.last_report((await tracker.sight(allocation)).news.start, rank)
        channel = await tracker.login.exec(["sh", "-c", os.fsdecode(script)])
        try:
            while chunk := await asyncio.wait_for(channel.read(), _BULK_TIMEOUT_S):
                yield chunk
        except TimeoutError:
            raise Unreachable(f"{allocation.folder.path} could not be read in {_BULK_TIMEOUT_S} s.") from None
        finally:
            await channel.close()

    def home(self, plan: ClusterPlan, rank: int) -> str:
        return _allocation(plan).folder.home(rank)

    def is_contained(self, resources: ResourceSpec) -> bool:
        return bool(resources.image_id)

    async def restart_obstacle(self, plan: ClusterPlan) -> str | None:
        return None  # any user may ask for --requeue, whatever the site's default

    async def stage_inputs(self, plan: ClusterPlan, archive: bytes) -> None:
        script = _allocation(plan).folder.stage(len(archive))
        result = await self._tracker(plan, is_new=True).login.run(
            script, stdin=archive, timeout_s=_BULK_TIMEOUT_S
        )
        if result.code:
            raise states.refusal(_region(plan), f"cannot create the job's inputs: {said(result.stderr)}")

    def volume_links(self, plan: ClusterPlan) -> dict[str, str]:
        return containers.links(plan)

    async def prepare_volume(self, spec: VolumeSpec, access: Access) -> Volume:
        _refuse_named_volumes()

    async def ensure_volume(self, volume: Volume) -> None:
        _refuse_named_volumes()

    async def observe_volume(self, volume: Volume) -> VolumeState:
        _refuse_named_volumes()

    async def delete_volume(self, volume: Volume) -> bool:
        _refuse_named_volumes()

    async def close(self) -> None:
        for _, task in self._surveys.values():
            task.cancel()
        for tracker in self._trackers.values():
            await tracker.close()
        await self._logins.close()

    def _tracker(self, plan: ClusterPlan, *, is_new: bool = False) -> AllocationTracker:
        """Launches from different shells share one. It logs in as the latest did, whose agent lives."""
        login = self._logins.get(plan.access, _region(plan), SlurmResolvedConfig.of(plan).exports)
        key = login.region, plan.access.env.get("HOME")
        if key not in self._trackers:
            self._trackers[key] = AllocationTracker(login, self._host.wake)
        elif is_new or self._trackers[key].is_failing:
            self._trackers[key].login = login
        return self._trackers[key]

    def _turn(self, place: AllocationFolder) -> asyncio.Lock:
        return self._turns.setdefault(place.path, asyncio.Lock())

    async def _survey(self, access: Access, region: str, *, fresh: bool = False) -> ClusterInfo:
        """Shared by all who launch at about the same time. A failure is not kept."""
        login = self._logins.get(access, region)
        taken_at, task = self._surveys.get(login, (0.0, None))
        is_stale = fresh or time.monotonic() - taken_at > _SURVEY_STANDS_S
        if task is None or (task.done() and (task.exception() or is_stale)):
            task = asyncio.create_task(cluster_info.take(login))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._surveys[login] = time.monotonic(), task
        return await asyncio.shield(task)

    async def _examine(self, access: Access, region: str) -> Sequence[Finding]:
        settings = SlurmSettings(access, region)
        try:
            found, login = await self._survey(access, region, fresh=True), self._logins.get(access, region)
            preparation.refuse_old(found, region)
            workdir = await preparation.workdir(login, found, settings)
            writable = await login.run(folder.probe(workdir))
        except ProviderError as error:
            problem, _, fix = str(error).rpartition(". ")
            return [Finding(f"{problem}." if problem else fix, fix if problem else "", region=region)]
        return preparation.findings(found, region, settings, None if writable.code == 0 else workdir)

    async def _step(
        self, plan: ClusterPlan, rank: int, argv: Sequence[str], *, tty: bool, inside: bool
    ) -> SrunStep:
        tracker, allocation, pins = self._tracker(plan), _allocation(plan), SlurmResolvedConfig.of(plan)
        node = (await tracker.observe(allocation)).get(rank)
        if node is None or node.phase != Phase.RUNNING:
            raise Unreachable(f"Node {role(rank)} is not running" + (f": {node.reason}." if node else "."))
        sight, place = await tracker.sight(allocation), allocation.folder
        host = (sight.news.of_start(f"{rank}.up") or "").partition(" ")[0]
        srun = [
            *("srun", f"--jobid={sight.job_id}", f"--nodelist={host}", "--nodes=1", "--ntasks=1"),
            *("--overlap", "--whole", "--mem=0", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--quiet"),
            *("--job-name=skyhop-exec", "--chdir=/"),
            # Before 22.05, a step that wanted the GPUs would wait for the supervisor's to give them up.
            *(() if pins.steps_share_gpus else ("--gres=none",)),
            *(containers.step_flags(plan, pins.runtime) if inside else ()),
        ]
        if inside:
            argv = [
                "sh",
                "-c",
                sbatch.enter(),
                "sh",
                place.path,
                place.node(sight.news.start, rank),
                place.home(rank),
                *argv,
            ]
        return await SrunStep.start(tracker.login, srun, argv, partial(tracker.stir, allocation), tty=tty)


def _region(plan: ClusterPlan) -> str:
    assert plan.choice.offer.region is not None
    return plan.choice.offer.region


def _allocation(plan: ClusterPlan, owned: Owned | None = None) -> Allocation:
    pins = SlurmResolvedConfig.of(plan)
    place = AllocationFolder(pins.base, owned or Owned(plan.cluster_id, plan.generation))
    return Allocation(place, plan.num_nodes, plan.unattended, pins.timeout_s)


def _refuse_named_volumes() -> NoReturn:
    raise NotSupportedError("Slurm keeps no named volumes. Give a host_path in the task's `volumes`.")
