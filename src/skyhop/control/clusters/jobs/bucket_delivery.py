"""Gets a job's buckets onto its nodes. Safe to repeat."""

from __future__ import annotations

import asyncio
import hashlib
import re
import ssl
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from skyhop.control.buckets import rclone, server_copy, web
from skyhop.control.buckets.objects import open_bucket
from skyhop.control.clusters.nodes.watcher import NodeWatcher
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.node import buckets
from skyhop.node.buckets import BucketSupport, Denied
from skyhop.node.shell import quote
from skyhop.node.sync.conflicts import SyncReport
from skyhop.placement.plan import ClusterPlan, role
from skyhop.providers.base import HasIdentity, MountsBuckets, is_confined
from skyhop.spec.buckets import BucketUse
from skyhop.spec.errors import AccessDenied, CommandError, InvalidRequest, NotSupportedError, Unreachable
from skyhop.store import rows
from skyhop.wire import files
from skyhop.wire.requests import Event

# Less than this is quicker through the server than it is to bring rclone.
RELAY_BYTES = 64 << 20
RELAY_OBJECTS = 5000
_MOUNTER_PATIENCE_S = 30
# rclone reports every 10 s.
_COPY_SILENCE_S = 120
_COPY_NOTES_BYTES = 1 << 20
_PROGRESS = re.compile(rb"NOTICE: +((?!0 B / 0 B)\S+ \S+ / \S+ \S+, \S+, \S+ \S+, ETA \S+)")
_USE_COPY = "Use mode: COPY, which needs no FUSE."


async def deliver(
    deps: Dependencies,
    plan: ClusterPlan,
    links: Mapping[int, NodeWatcher],
    uses: Sequence[BucketUse],
    reports: Mapping[int, list[SyncReport]],
    *,
    is_new_node: bool,
) -> None:
    """Adds what each node's copies did to its `reports`."""
    # All run to their end, because cancelling one would break its node's session.
    work = (
        _Node(deps, plan, rank, links[rank], reports[rank], is_new_node).furnish(uses)
        for rank in range(plan.num_nodes)
    )
    for result in await asyncio.gather(*work, return_exceptions=True):
        # As a step that failed on the node, which a managed job does not try again on another.
        if isinstance(result, AccessDenied | InvalidRequest | NotSupportedError):
            raise CommandError(str(result))
        if isinstance(result, BaseException):
            raise result


def logins(use: BucketUse, identities: frozenset[str]) -> list[bool]:
    """The ways to open a bucket, best first: True as the node itself, False with the user's keys or none."""
    bucket = use.bucket
    if bucket.dialect == "http" or use.credentials != "auto":
        return [use.credentials == "node"]
    # A node's role is for its cloud's own store. It is also the only hope of a closed bucket without keys.
    may_work = not bucket.endpoint and (bucket.dialect in identities or not (bucket.keys or use.seen))
    return [True, False] if may_work else [False]


@dataclass
class _Node:
    deps: Dependencies
    plan: ClusterPlan
    rank: int
    link: NodeWatcher
    reports: list[SyncReport]
    is_new: bool
    survey: BucketSupport = field(init=False)
    told: str = ""

    def __post_init__(self) -> None:
        self.provider = self.deps.providers[self.plan.choice.offer.provider]
        self.is_confined = is_confined(self.provider, self.plan.choice.resources)

    async def furnish(self, uses: Sequence[BucketUse]) -> None:
        mounts, copies = [use for use in uses if use.is_mount], [use for use in uses if not use.is_mount]
        needs_rclone = bool(copies) or not isinstance(self.provider, MountsBuckets)
        reply = await self.link.driver.run(buckets.probe_script(rclone.stem(self.plan.access) * needs_rclone))
        self.survey = BucketSupport.read(reply.output)
        if not self.survey.root:
            raise CommandError(
                f"The node could not be examined: {reply.output[-300:].decode(errors='replace')}"
            )
        slots = await self._start_mounter(mounts[0]) if mounts else {}
        # Copies first, since a mount may lie inside one, and the deepest last, so that it wins.
        for use in sorted(copies, key=lambda use: self.survey.place(use).count("/")):
            await self._copy(use)
        for use in mounts:
            await self._mount(use, slots)

    async def _start_mounter(self, first: BucketUse) -> Mapping[str, int]:
        node, provider, start = self.survey, self.provider, f"Cannot mount {first.bucket.url}"
        exchange = provider.mounter_exchange(self.plan) if isinstance(provider, MountsBuckets) else None
        if not node.has_hooks:
            raise NotSupportedError(
                f"{start}: an older skyhop started this cluster. Use a new one, or mode: COPY."
            )
        if exchange is None and not node.has_fuse:
            raise NotSupportedError(f"{start}: node {role(self.rank)} has no /dev/fuse. {_USE_COPY}")
        if exchange is None and not node.has_fusermount:
            raise NotSupportedError(
                f"{start}: node {role(self.rank)} has no fusermount3, from fuse3. {_USE_COPY}"
            )
        text = buckets.install(
            exchange=exchange.folder if exchange else None, rclone=None if exchange else await self._rclone()
        )
        began = self.deps.clock()
        while (reply := await self.link.driver.run(text + buckets.await_mounter(10))).code:
            said, patience_s = reply.output[-300:].decode(errors="replace").strip(), _MOUNTER_PATIENCE_S * 1.0
            reason = f"The node's mounter has not started. It needs a writable /tmp. {said}"
            if isinstance(provider, MountsBuckets):
                absence = await provider.mounter_absence(self.plan, self.rank)
                reason, patience_s = absence.reason, absence.timeout_s
            if self.deps.clock() - began >= patience_s:
                raise CommandError(f"{start}. {reason}")
            await self._tell(f"Waiting: {reason}")
        return exchange.slots if exchange else {}

    async def _mount(self, use: BucketUse, slots: Mapping[str, int]) -> None:
        async def attempt(as_node: bool) -> None:
            text = buckets.mount(use, self.survey, slots, as_node=as_node, may_sudo=not self.is_confined)
            reply = await self.link.driver.run(text)
            if reply.code:
                raise buckets.failure(use, reply.code, reply.output)

        await self._tell(f"Mounting {use.bucket.url} at {use.destination}")
        await self._with_any_login(use, attempt)

    async def _with_any_login(self, use: BucketUse, attempt: Callable[[bool], Awaitable[None]]) -> None:
        given = self.provider.bucket_identities(self.plan) if isinstance(self.provider, HasIdentity) else ()
        *preferred, last = logins(use, self.survey.identities | frozenset(given))
        for as_node in preferred:
            with suppress(Denied):
                return await attempt(as_node)
        return await attempt(last)

    async def _copy(self, use: BucketUse) -> None:
        if any(f"{self.survey.place(use)}/".startswith(f"{place}/") for place in self.survey.mounted):
            raise CommandError(
                f"Cannot copy {use.bucket.url} to {use.destination}: a bucket is mounted there. "
                "Choose another path, or a new cluster."
            )
        await self._tell(f"Copying {use.bucket.url} to {use.destination}")
        if self.survey.rclone is None and use.seen and await self._relay(use, RELAY_OBJECTS, RELAY_BYTES):
            return
        try:
            program = await self._rclone()
            await self._with_any_login(use, lambda as_node: self._run_copy(use, program, as_node=as_node))
        except CommandError as error:
            # A node may have no way to the store, or to rclone.
            if not use.seen or not (isinstance(error, Denied) or self.survey.rclone is None):
                raise
            await self._tell(f"{error}\nCopying it through the server instead")
            if not await self._relay(use, files.MAX_ENTRIES, files.MAX_TREE_BYTES):
                raise

    async def _relay(self, use: BucketUse, most: int, most_bytes: int) -> bool:
        """False if there is more than that."""
        if use.bucket.dialect == "http":
            size = await web.size_of(use.bucket)
            if (files.MAX_TREE_BYTES if size is None else size) > most_bytes:
                return False
            with tempfile.TemporaryFile(dir=self._folder()) as file:
                await web.download(use.bucket, file)
                file.seek(0)
                hashed = await asyncio.to_thread(hashlib.file_digest, file, "sha256")
                await self._sync(server_copy.SingleFileSource(file, 0o644, hashed.digest()), use.destination)
            return True
        async with open_bucket(use.bucket) as objects:
            found = await server_copy.listing(objects, use, most=most, most_bytes=most_bytes)
            if found is not None:
                async with aclosing(server_copy.BucketSource(objects, use, found)) as source:
                    await self._sync(source, use.destination)
        return found is not None

    async def _sync(self, source: server_copy.SingleFileSource | server_copy.BucketSource, path: str) -> None:
        await asyncio.to_thread(source.keep_listing, self._folder() / "listings")
        report = await self.link.driver.sync(
            source, source.tree, path, confine=self.is_confined, is_new_node=self.is_new
        )
        self.reports.append(report)

    async def _run_copy(self, use: BucketUse, program: str, *, as_node: bool) -> None:
        """On a channel of its own, so that other jobs' logs keep coming."""
        certificates = "" if self.survey.has_certificates else await asyncio.to_thread(_certificates)
        report = SyncReport(use.destination)
        channel, tail = await self.provider.exec(self.plan, self.rank, ["sh"]), b""
        try:
            await channel.write(
                buckets.copy(
                    use,
                    self.survey,
                    program,
                    as_node=as_node,
                    certificates=certificates,
                    backup_suffix=report.backup_suffix,
                    is_new_node=self.is_new and not self._touches_volume(use),
                )
            )
            while chunk := await asyncio.wait_for(channel.read(), _COPY_SILENCE_S):
                tail = (tail + chunk)[-_COPY_NOTES_BYTES:]
                if (figures := _PROGRESS.findall(chunk)) and b"100%" not in figures[-1]:
                    await self._tell(f"Copying {use.bucket.url}: {figures[-1].decode(errors='replace')}")
            code = await channel.wait()
        except TimeoutError:
            raise Unreachable(
                f"The node said nothing for {_COPY_SILENCE_S} s as it copied {use.bucket.url}."
            ) from None
        finally:
            await channel.close()
        if code:
            raise buckets.failure(use, code, tail)
        buckets.read_notes(tail, report)
        self.reports.append(report)

    def _touches_volume(self, use: BucketUse) -> bool:
        """A volume may hold the work of an earlier cluster."""
        place = PurePosixPath(self.survey.place(use))
        volumes = (PurePosixPath(self.survey.absolute(volume.path)) for volume in self.plan.volumes)
        return any(place.is_relative_to(volume) or volume.is_relative_to(place) for volume in volumes)

    async def _rclone(self) -> str:
        node = self.survey
        if node.rclone:
            return node.rclone
        await self._tell("Bringing rclone to the node")
        program = await rclone.fetch(self.plan.access, node.platform, self._folder())
        name = f"{rclone.stem(self.plan.access)}-{node.platform}"
        with program.open("rb") as file:
            source, path = server_copy.SingleFileSource(file, 0o755), f"{node.cache}/{name}"
            try:
                await self.link.driver.sync(source, source.tree, path, confine=False, is_new_node=True)
            except CommandError:
                path = f"{node.root}/buckets/{name}"
                await self.link.driver.sync(source, source.tree, path, confine=False, is_new_node=True)
        if (reply := await self.link.driver.run(quote(path) + b" version")).code:
            said = reply.output[-300:].decode(errors="replace").strip()
            raise CommandError(f"The rclone that was brought to the node does not run there: {said}")
        self.survey = replace(node, rclone=path)
        return path

    def _folder(self) -> Path:
        folder = self.deps.providers.state_dir.parent / "downloads"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder

    async def _tell(self, message: str) -> None:
        if message != self.told and self.rank == 0:
            self.told, key = message, self.plan.cluster_id
            event = Event(self.deps.clock(), "phase", message)
            await self.deps.db.run(lambda db: rows.add_events(db, key, [event]))
            self.deps.signals.notify(key)


def _certificates() -> str:
    """The authorities that the server trusts, for an image that has none."""
    trusted = ssl.create_default_context().get_ca_certs(binary_form=True)
    return "".join(map(ssl.DER_cert_to_PEM_cert, trusted))
