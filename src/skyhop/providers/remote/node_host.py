"""A host that runs nodes, each a process or a container with its own share of it."""

from __future__ import annotations

import asyncio
import json
import os
import secrets
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

from skyhop.providers.base import Host
from skyhop.providers.remote import containers, nodes
from skyhop.providers.remote.connections import CommandResult, SshClient, SshConnections
from skyhop.providers.remote.hardware import Hardware
from skyhop.providers.remote.nodes import HostedNode, NodeName, NodeSpec
from skyhop.providers.remote.target import SshDestination
from skyhop.providers.remote.watcher import HostWatcher, Nodes
from skyhop.spec.errors import NoCapacity, ProviderError, Unreachable
from skyhop.spec.exhaustion import raise_if_exhausted

_START_LIMIT_S = 60
_REMOVE_LIMIT_S = 600  # a home can hold millions of files


class KnownNodes:
    """The uid of each node that may be on a host, for when the host cannot be asked. Written ahead."""

    def __init__(self, path: Path, *, is_read_only: bool) -> None:
        self._path = path
        self._is_read_only = is_read_only
        try:
            self.uids = {NodeName.parse(name): str(uid) for name, uid in json.loads(path.read_text()).items()}
        except (FileNotFoundError, NotADirectoryError, ValueError):
            self.uids = {}  # the host's next answer fills it again
        except OSError as error:  # an empty ledger would say that the nodes of a silent host are gone
            raise_if_exhausted(error)
            raise Unreachable(f"Cannot read {path}: {error.strerror}.") from None
        self._saved = self.uids

    def update(self, uids: dict[NodeName, str]) -> None:
        self.uids = uids
        if uids != self._saved and not self._is_read_only:
            self._save(uids)
            self._saved = uids

    def _save(self, uids: dict[NodeName, str]) -> None:
        if not uids:
            self._path.unlink(missing_ok=True)
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._path.with_suffix(".part")
        draft.write_text(json.dumps({str(name): uid for name, uid in uids.items()}))
        os.replace(draft, self._path)


class NodeHost:
    def __init__(
        self,
        server: Host,
        connections: SshConnections,
        hardware: Hardware,
        target: Callable[[], SshDestination],
        key: str,
    ) -> None:
        self.hardware = hardware
        self.target = target  # asked at each reconnection, because agents and passwords change
        self.ledger = KnownNodes(server.state_dir / "nodes" / f"{key}.json", is_read_only=server.is_guest)
        self.waiting: Nodes = {}  # not on the host yet, because its container engine is not ready
        self.unconfirmed: set[NodeName] = set()  # written ahead in the ledger, and not yet seen on the host
        self._server = server
        self._connections = connections
        self._remote: SshClient | None = None
        self._watcher = HostWatcher(
            self._reconnect, nodes.watch_script(hardware), self._changed, lambda: bool(self.ledger.uids)
        )

    @property
    def remote(self) -> SshClient:
        return self._remote or self._reconnect()

    @property
    def last_seen(self) -> Nodes:
        return self._watcher.nodes

    async def look(self, *, fresh: bool = False) -> Nodes:
        """The nodes of every installation."""
        return await self._watcher.look(fresh=fresh)

    async def start(self, node: NodeSpec, *, again: bool) -> None:
        """Make the node unless it exists. With `again`, also start it if it has ended."""
        try:
            seen = (await self.look(fresh=again)).get(node.name)
        except ProviderError:
            seen = (await self.look(fresh=True)).get(node.name)
        if seen and (seen.is_live or not again) and node.name in await self.look(fresh=True):
            return
        uid = secrets.token_hex(8)
        try:
            if node.container:
                await self._wait_for_engine(node, node.container.engine, uid)
            self._write_ahead(node.name, uid)
            script = nodes.start_script(self.hardware, node, uid, again=again)
            result = await self.remote.run(script, timeout_s=_START_LIMIT_S)
            await self.look(fresh=True)
        finally:
            if self.waiting.pop(node.name, None):
                self._server.wake(node.name.cluster_id)
        if result.code == nodes.NO_ROOM:
            what = result.stdout.decode(errors="replace").strip()
            raise NoCapacity(
                f"Other clusters have taken the {what} that it needs on {self.remote.target.host}. "
                "Stop one of them, or wait."
            )
        if result.code:
            raise NoCapacity(f"Cannot make a node on {self.remote.target.host}: {_said(result)}")

    async def stop(self, name: NodeName) -> None:
        await self._change("stop", nodes.stop_script(self.hardware, name))

    async def remove(self, prefix: Sequence[object], ranks: Collection[int] | None = None) -> None:
        """The nodes whose names start so."""

        def is_meant(name: NodeName) -> bool:
            return name[: len(prefix)] == tuple(prefix) and (ranks is None or name.rank in ranks)

        if not any(map(is_meant, self.ledger.uids)):
            try:
                if not any(map(is_meant, await self.look())):
                    return
            except ProviderError:
                return  # none was ever sent there
        await self._change("remove", nodes.remove_script(self.hardware, prefix, ranks))
        self.ledger.update({name: uid for name, uid in self.ledger.uids.items() if not is_meant(name)})

    async def clear(self) -> None:
        """Remove all that this installation has on the host."""
        await self._change("remove", nodes.remove_script(self.hardware, [self._server.installation]))

    async def report(self, name: NodeName) -> AsyncIterator[bytes]:
        script = f"exec 2>/dev/null; {nodes.report_script(self.hardware, name)}"
        channel = await self.remote.exec(["sh", "-c", script])
        try:
            while data := await asyncio.wait_for(channel.read(), _START_LIMIT_S):
                yield data
            await channel.wait()
        except TimeoutError:
            raise Unreachable(f"{self.remote.target.host} stalled while it sent a report.") from None
        finally:
            await channel.close()

    async def close(self) -> None:
        await self._watcher.close()
        if self._remote:
            self._remote.renew()

    async def _change(self, verb: str, script: str) -> None:
        result = await self.remote.run(script, timeout_s=_REMOVE_LIMIT_S)
        await self.look(fresh=True)
        if result.code:
            raise Unreachable(f"Cannot {verb} the node on {self.remote.target.host}: {_said(result)}")

    async def _wait_for_engine(self, node: NodeSpec, engine: str, uid: str) -> None:
        def waiting(reason: str) -> None:
            self.waiting[node.name] = HostedNode(uid, "pending", node.claim, reason)
            self._server.wake(node.name.cluster_id)

        await containers.wait_for_engine(self.remote, engine, waiting)

    def _write_ahead(self, name: NodeName, uid: str) -> None:
        if name not in self.ledger.uids:
            self.unconfirmed.add(name)
        try:
            self.ledger.update({name: uid} | self.ledger.uids)
        except OSError as error:
            raise_if_exhausted(error)
            raise NoCapacity(f"Cannot write in {self._server.state_dir}: {error.strerror}.") from None

    def _reconnect(self) -> SshClient:
        before, self._remote = self._remote, self._connections.remote(self.target())
        if before and before is not self._remote:
            before.renew()
        return self._remote

    def _changed(self, before: Nodes) -> None:
        now = self._watcher.nodes
        self.unconfirmed = (self.unconfirmed & self.ledger.uids.keys()) - now.keys()
        ours = {
            name: seen.uid for name, seen in now.items() if name.installation == self._server.installation
        }
        with suppress(OSError):  # it is still right in memory
            self.ledger.update(self.ledger.uids | ours)
        for name in self.ledger.uids:
            if name not in before or before[name] != now.get(name):
                self._server.wake(name.cluster_id)


def _said(result: CommandResult) -> str:
    lines = result.stderr.decode(errors="replace").strip().splitlines()
    return lines[-1][:400] if lines else f"exit code {result.code}."
