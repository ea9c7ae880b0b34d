"""One rank of a cluster: its instance in the cloud, and the node on it."""

from __future__ import annotations

import asyncio
import secrets
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from skyhop.providers.base import Host, NodeState, Phase, WillNotStart
from skyhop.providers.remote.connections import SshClient, SshConnections
from skyhop.providers.vm.api import Disk, Instance, Mark, Throttled
from skyhop.providers.vm.bootstrap import Bootstrapper, copy_report, login_patience_s
from skyhop.providers.vm.instance_cache import InstanceCache, patiently
from skyhop.providers.vm.intent_log import IntentLog, MachineIntent
from skyhop.providers.vm.render import NodeTemplate
from skyhop.spec.errors import ProviderError, Unreachable
from skyhop.spec.exhaustion import raise_if_exhausted

_PENDING_LIMIT_S = 1800  # bare metal, or a cloud that pulls a large image
_STOP_LIMIT_S = 900
_WATCHED_S = 60  # a machine that goes off this soon after it was heard did not do so by itself

Listing = dict[Mark, list[Instance]]


@dataclass(frozen=True)
class MachineContext:
    """What all of a provider's machines share."""

    host: Host
    cloud: str  # its name, for people
    settle_s: float
    notes: IntentLog
    connections: SshConnections

    def is_settling(self, note: MachineIntent) -> bool:
        """The cloud may not yet show what was last asked of it."""
        return 0 <= time.time() - note.asked_at < self.settle_s


class RentedMachine:
    def __init__(self, yard: MachineContext, site: InstanceCache, node: NodeTemplate) -> None:
        self.site = site
        self.node = node
        self.instance: Instance | None = None  # as last observed
        self.is_changing = False  # the cloud is expected to say something new of it soon
        self._yard = yard
        self._tender: Bootstrapper | None = None
        self._heard_at = 0.0  # by the wall clock, which a sleeping laptop does not stop
        self._terminated: set[str] = set()
        self._turn = asyncio.Lock()  # for calls that change the instance

    @property
    def remote(self) -> SshClient | None:
        """If the node runs."""
        return self._tender.remote if self._tender and self._tender.phase is Phase.RUNNING else None

    @property
    def _note(self) -> MachineIntent:
        return self._yard.notes[self.node.mark]

    def _update(self, **changes: object) -> None:
        self._yard.notes.update(self.node.mark, **changes)

    def find(self, listing: Listing) -> Instance | None:
        """Its instance, even if the cloud has yet to list it."""
        mark, note = self.node.mark, self._note
        if listed := listing.get(mark):
            return min(listed, key=lambda it: (it.id != note.instance_id, it.state == "terminating"))
        if not note.instance_id or note.ended or not self._yard.is_settling(note):
            return None
        if note.raised:
            return self.instance if self.remote else None
        return Instance(note.instance_id, mark, "pending")

    async def create(self) -> None:
        """Unless there is one. A create that may have taken effect is waited for, and never just repeated."""
        async with self._turn:
            if self.find(await self.site.look()) or await self._turns_up():
                return
            notes, mark, note = self._yard.notes, self.node.mark, self._note
            token = (not note.instance_id and note.token) or str(uuid.uuid4())
            await self.close()
            notes.drop(mark)
            notes.write_ahead(mark, MachineIntent(token, asked_at=time.time()))
            try:
                made = await patiently(partial(self.site.region.create, self.node.order(token)))
            except (Unreachable, asyncio.CancelledError) as error:
                self._update(asked_at=0 if isinstance(error, Throttled) else time.time())
                if not isinstance(error, Unreachable) or not await self._turns_up():
                    raise
            except ProviderError:
                notes.drop(mark)
                raise
            else:
                self._update(instance_id=made, asked_at=time.time())

    async def _turns_up(self) -> bool:
        note = self._note
        if note.instance_id or not self._yard.is_settling(note):
            return False
        async for listing in self.site.looks(note.asked_at + self._yard.settle_s - time.time()):
            if found := self.find(listing):
                self._update(instance_id=found.id, listed=True)
                return True
        return False

    async def stop(self) -> None:
        async with self._turn:
            if (found := self.find(await self.site.look())) and found.state != "terminating":
                await patiently(partial(self.site.region.stop, found.id))
                self._update(ended=self._note.ended or "it was stopped", may_have_report=False)
                await self.close()

    async def start(self) -> None:
        async with self._turn:
            found = self.find(await self.site.look(fresh=True))
            if found is None or not (self._note.ended or self._is_off(found)):
                return
            await self.close()
            # One that still runs may be about to power itself off.
            await self._cycle(found)
            notes, mark = self._yard.notes, self.node.mark
            notes.report(mark).unlink(missing_ok=True)
            uid = secrets.token_hex(8)
            notes.write_ahead(
                mark, MachineIntent(instance_id=found.id, asked_at=time.time(), listed=True, uid=uid)
            )
            with suppress(ProviderError):
                await self.site.look(fresh=True)

    async def _cycle(self, found: Instance) -> None:
        if found.state in ("pending", "running"):
            await patiently(partial(self.site.region.stop, found.id))
        if found.state != "stopped":
            async for listing in self.site.looks(_STOP_LIMIT_S):
                if (now := self.find(listing)) is None or now.state in ("stopped", "terminating"):
                    break
        await patiently(partial(self.site.region.start, found.id))

    async def fetch_report(self) -> None:
        """From a machine that powered itself off unwatched, which is started for as long as that takes."""
        async with self._turn:
            path, region = self._yard.notes.report(self.node.mark), self.site.region
            if path.exists() or not self._note.may_have_report:
                return
            if (found := self.find(await self.site.look(fresh=True))) is None:
                return
            if found.state in ("stopping", "stopped"):
                await self._cycle(found)
            try:
                await self._copy_report_once_up()
            finally:
                await patiently(partial(region.stop, found.id))
            self._update(may_have_report=False)

    async def _copy_report_once_up(self) -> None:
        problem = "It did not start."
        async for listing in self.site.looks(login_patience_s(self.node)):
            if (now := self.find(listing)) is None:
                return None
            if now.failure:
                raise now.failure
            if now.state == "running" and (target := self.node.target(now)):
                remote = self._yard.connections.remote(target)
                try:
                    return await copy_report(self.node, remote, self._yard.notes.report(self.node.mark))
                except ProviderError as error:
                    problem = str(error)
                finally:
                    await self._yard.connections.forget(target)
        raise Unreachable(f"Cannot read what its jobs did before the machine went off. {problem}")

    async def observe(self, listing: Listing) -> NodeState | None:
        self.instance = found = self.find(listing)
        if listed := listing.get(self.node.mark):
            assert found
            self._update(instance_id=found.id, listed=True)
            await self._end_unwanted(found, listed)
        if found is None:
            self.is_changing = False
            await self.close()
            return None
        self._note_if_off(found)
        await self._tend(found)
        state = self._state(found)
        is_silent = state.phase is Phase.SILENT
        is_starting = state.phase is Phase.PENDING and not state.failure and not self._tender
        self.is_changing = is_silent or is_starting or found.state == "terminating" or not listed
        return state

    async def _end_unwanted(self, kept: Instance, listed: Sequence[Instance]) -> None:
        """A twin, whose create landed long after it was given up, or what preemption left of a machine."""
        for each in listed:
            is_unwanted = each.preempted if each.state == "terminating" else each is not kept
            if is_unwanted and each.id not in self._terminated:
                with suppress(ProviderError):  # it stays listed, and is tried again
                    await self.site.region.terminate(each.id)
                    self._terminated.add(each.id)

    def _is_off(self, found: Instance) -> bool:
        is_stale = not self._note.raised and self._yard.is_settling(self._note)
        return found.state in ("stopping", "stopped") and not is_stale

    def _note_if_off(self, found: Instance) -> None:
        if found.state == "running" and self._tender and self._tender.phase is Phase.RUNNING:
            self._heard_at = time.time()
        if self._is_off(found) and not self._note.ended:
            was_watched = time.time() - self._heard_at < _WATCHED_S
            self._update(
                ended=self._fate(found, "its machine was powered off"),
                may_have_report=self._note.raised and not was_watched and not found.preempted,
            )

    def _fate(self, found: Instance, otherwise: str) -> str:
        what = f"it was preempted by {self._yard.cloud}" if found.preempted else otherwise
        return f"{what} ({found.reason.rstrip('.')})" if found.reason else what

    async def _tend(self, found: Instance) -> None:
        target = self.node.target(found) if found.state == "running" else None
        if self._tender and self._tender.remote.target != target and found.state != "terminating":
            await self.close()
        if target and not self._tender and not self._note.ended:
            wake = partial(self._yard.host.wake, self.node.mark.cluster_id)
            attach = partial(self._attach, found)
            self._tender = Bootstrapper(
                self.node, target, self._yard.connections, self._yard.notes, attach, wake
            )
        # Only the machine can tell whether a node that ran before still does.
        if self._tender and (self._note.raised or not self._note.asked_at):
            await self._tender.has_looked.wait()
        if self._tender and self._tender.doubt:
            raise_if_exhausted(self._tender.doubt)
            raise Unreachable(str(self._tender.doubt))

    async def _attach(self, found: Instance) -> Sequence[Disk]:
        return await patiently(partial(self.site.region.attach, self.node.order(), found))

    def _state(self, found: Instance) -> NodeState:
        note, tender, cloud = self._note, self._tender, self._yard.cloud
        state = partial(
            NodeState, note.uid or found.id, root=self.node.root, ip=found.private_ip or found.public_ip
        )
        failure = found.failure or (tender and tender.failure) or None
        if found.state == "terminating":
            return state(Phase.TERMINATING, reason=self._fate(found, "it was terminated"), failure=failure)
        if note.ended:
            off = partial(state, is_off=note.may_have_report, ended_at=found.ended_at)
            return off(Phase.EXITED, reason=note.ended, failure=failure)
        if tender:
            return state(tender.phase, reason=tender.reason, failure=failure)
        if note.raised or not note.asked_at:
            return state(Phase.SILENT, reason=self._fate(found, f"{cloud} does not show it as running"))
        reason = found.reason or f"Waiting for {cloud} to start the machine"
        if found.state == "running":
            reason = "Waiting for the machine to get an address"
        if time.time() - note.asked_at > _PENDING_LIMIT_S:
            failure = failure or WillNotStart(
                f"The machine has not started in 30 minutes. {reason}.", scope="zone"
            )
        return state(Phase.PENDING, reason=reason, failure=failure)

    async def close(self) -> None:
        tender, self._tender = self._tender, None
        if tender:
            await tender.close()
