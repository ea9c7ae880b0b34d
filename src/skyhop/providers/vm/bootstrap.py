"""Turns a running machine into a node over SSH, and follows that node to its end."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path

from skyhop.providers.base import Phase, WillNotStart
from skyhop.providers.remote import containers
from skyhop.providers.remote.connections import CommandResult, SshClient, SshConnections
from skyhop.providers.remote.nodes import HostedNode
from skyhop.providers.remote.target import SshDestination
from skyhop.providers.remote.watcher import HostWatcher
from skyhop.providers.vm.api import Disk
from skyhop.providers.vm.intent_log import IntentLog
from skyhop.providers.vm.render import REBOOTING, NodeTemplate
from skyhop.providers.vm.settings import setting
from skyhop.spec.errors import AccessDenied, InvalidRequest, ProviderError, Unreachable
from skyhop.spec.exhaustion import as_exhausted

_LOGIN_PATIENCE_S = 600
_FURNISH_LIMIT_S = 900  # it may install Docker
_STEP_LIMIT_S = 60
_MAX_PAUSE_S = 3


def login_patience_s(node: NodeTemplate) -> float:
    return float(setting(node.plan.access, "provision", "ssh_timeout", default=_LOGIN_PATIENCE_S))


class Bootstrapper:
    """It lives for one start of one machine at one address."""

    def __init__(
        self,
        node: NodeTemplate,
        target: SshDestination,
        connections: SshConnections,
        notes: IntentLog,
        attach: Callable[[], Awaitable[Sequence[Disk]]],
        changed: Callable[[], None],
    ) -> None:
        self.remote = connections.remote(target)
        self.phase, self.reason = Phase.PENDING, "Waiting for the machine to take SSH"
        self.failure: ProviderError | None = None
        self.doubt: ProviderError | None = None  # why it is not known whether the machine has a node
        self.has_looked = asyncio.Event()
        self._node = node
        self._connections = connections
        self._notes = notes
        self._attach = attach
        self._changed = changed
        self._news = asyncio.Event()
        self._watcher = HostWatcher(
            self._connect, node.watch_script(), lambda _: self._news.set(), lambda: True
        )
        self._task = asyncio.create_task(self._tend())
        self._task.add_done_callback(lambda _: self.has_looked.set())

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        await self._watcher.close()
        await self._connections.forget(self.remote.target)

    def _connect(self) -> SshClient:
        # Until its user data has run, a machine shows another host key and refuses the login.
        self.remote.forget_refusal()
        return self.remote

    def _show(self, phase: Phase, reason: str = "") -> None:
        if (phase, reason) != (self.phase, self.reason):
            self.phase, self.reason = phase, reason
            self._changed()

    def _set_doubt(self, doubt: ProviderError | None) -> None:
        before, self.doubt = self.doubt, doubt
        if str(before) != str(doubt):
            self._changed()

    async def _tend(self) -> None:
        try:
            await self._raise_unless_there()
            await self._follow()
        except ProviderError as error:
            self.failure = error
            self._notes.update(self._node.mark, ended=str(error))
            self._show(Phase.EXITED, str(error))
        await self._watcher.close()  # which tells the machine that it may power off

    async def _raise_unless_there(self) -> None:
        mark, patience_s = self._node.mark, login_patience_s(self._node)
        pause_s, deadline = 0.05, time.monotonic() + patience_s
        while not self._notes[mark].raised:
            try:
                seen, uid = await self._look(fresh=True), self._notes[mark].uid
                self._set_doubt(None)
                # With no uid in the note, it is the first start or the note was lost.
                if seen and (seen.is_live or uid in ("", seen.uid)):
                    self._notes.update(mark, uid=seen.uid, raised=True)
                else:
                    self.has_looked.set()
                    await self._raise(uid or self._notes[mark].instance_id)
            except (Unreachable, AccessDenied) as error:
                if as_exhausted(error):  # the machine has not had its chance
                    deadline = time.monotonic() + patience_s
                # Without a note, this may be a node that has run for weeks.
                self.doubt = None if self._notes[mark].asked_at else error
                self.has_looked.set()
                if time.monotonic() > deadline and not self.doubt:
                    raise WillNotStart(
                        f"The machine runs, but could not be set up over SSH in {patience_s:g} s. {error} "
                        "Its image must run user data, and its network must let this server in.",
                        scope="zone",
                    ) from None
                await asyncio.sleep(pause_s := min(_MAX_PAUSE_S, pause_s * 1.5))

    async def _look(self, *, fresh: bool) -> HostedNode | None:
        return (await self._watcher.look(fresh=fresh)).get(self._node.name)

    async def _raise(self, uid: str) -> None:
        node, remote = self._node, self.remote
        disks = await self._attach() if node.plan.volumes else ()
        furnished = await remote.run(node.furnish_script(disks), timeout_s=_FURNISH_LIMIT_S)
        if furnished.code == REBOOTING:
            self._show(Phase.PENDING, "Rebooting the machine, to turn ECC off")
            raise Unreachable("It has not come back from its reboot.")
        _check(furnished, "set up")
        if node.container:
            remote.renew()  # only a new login is in the docker group
            await containers.wait_for_engine(remote, "docker", lambda text: self._show(Phase.PENDING, text))
        _check(await remote.run(node.start_script(uid), timeout_s=_STEP_LIMIT_S), "made a node")

    async def _follow(self) -> None:
        while True:
            self._news.clear()
            try:
                seen = await self._look(fresh=False)
                self._set_doubt(None)
                if seen is None or not seen.is_live:
                    await self._end(seen)
                    return
                self._show(Phase(seen.state), seen.text)
            except ProviderError as error:
                # Our own shortage must not count as the machine's silence, after which its job is moved.
                self._set_doubt(as_exhausted(error))
                if not self.doubt:
                    self._show(Phase.SILENT, str(error))
            self.has_looked.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    self._news.wait(), _MAX_PAUSE_S if self.phase is Phase.SILENT or self.doubt else None
                )

    async def _end(self, seen: HostedNode | None) -> None:
        node = self._node
        if seen and seen.state == "failed":
            self.failure = containers.failure(seen.text, node.image or "", self.remote.target.host)
            reason = str(self.failure)
        elif seen and seen.state == "rebooted":
            reason = "its machine was rebooted"
        else:
            reason = f"its {'container' if node.image else 'supervisor'} ended"
        await copy_report(node, self.remote, self._notes.report(node.mark))
        self._notes.update(node.mark, ended=reason)
        self._show(Phase.EXITED, reason)


def _check(result: CommandResult, what: str) -> None:
    if result.code:
        said = result.stderr.decode(errors="replace").strip().splitlines() or [f"exit code {result.code}."]
        raise InvalidRequest(f"The machine cannot be {what}: {said[-1][:400]}")


async def copy_report(node: NodeTemplate, remote: SshClient, path: Path) -> None:
    channel = await remote.exec(["sh", "-c", node.report_script()])
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".part").open("wb") as draft:
            while data := await asyncio.wait_for(channel.read(), _STEP_LIMIT_S):
                draft.write(data)
        await channel.wait()
        path.with_suffix(".part").replace(path)
    except TimeoutError:
        raise Unreachable(f"{remote.target.host} stalled while it sent a report.") from None
    except OSError as error:
        raise Unreachable(f"Cannot write in {path.parent}: {error.strerror}.") from None
    finally:
        await channel.close()
