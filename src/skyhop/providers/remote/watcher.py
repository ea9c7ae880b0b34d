"""One process on a host that reports its nodes whenever they change."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass

from skyhop.common.backoff import Backoff
from skyhop.common.tasks import cancel_and_wait
from skyhop.node.channel import Channel
from skyhop.providers.remote.connections import SshClient
from skyhop.providers.remote.nodes import HostedNode, NodeName, read_line
from skyhop.spec.errors import ProviderError, Unreachable

_SILENCE_TIMEOUT_S = 60  # the host sends a listing every 20 s
_LIST_TIMEOUT_S = 45
_IDLE_S = 300
_BACKOFF = Backoff(0.25, 8)
_STARTING_S = 0.1
_MAX_LISTING_BYTES = 8 << 20

Nodes = dict[NodeName, HostedNode]


@dataclass(eq=False)
class HostWatcher:
    """Follows a host's nodes, from the first request for as long as `is_needed`, and some minutes more."""

    connect: Callable[[], SshClient]
    script: str
    on_change: Callable[[Nodes], None]  # given the nodes as they were before
    is_needed: Callable[[], bool]

    def __post_init__(self) -> None:
        self.nodes: Nodes = {}  # as last seen
        self.error: ProviderError | None = None  # why they may have changed since
        self._task: asyncio.Task[None] | None = None
        self._has_listed = False
        self._used_at = 0.0
        self._last_request = 0
        self._request_now = asyncio.Event()
        self._waiting: dict[int, asyncio.Future[None]] = {}

    async def list_nodes(self, *, fresh: bool = False) -> Nodes:
        """Every node on the host. With `fresh`, as of a moment after this call."""
        self._used_at = time.monotonic()
        if self._task is None or self._task.done():
            self._has_listed = False
            self._task = asyncio.create_task(self._keep_watching())
        if fresh or not self._has_listed:
            self._last_request = number = self._last_request + 1
            self._waiting[number] = asyncio.get_running_loop().create_future()
            self._request_now.set()
            try:
                await asyncio.wait_for(self._waiting[number], _LIST_TIMEOUT_S)
            except TimeoutError:
                raise Unreachable(f"The host did not list its nodes in {_LIST_TIMEOUT_S} s.") from None
            finally:
                del self._waiting[number]
        if self.error:
            raise copy(self.error)
        return self.nodes

    async def close(self) -> None:
        await cancel_and_wait([self._task])

    def _should_run(self) -> bool:
        return self.is_needed() or time.monotonic() - self._used_at < _IDLE_S

    async def _keep_watching(self) -> None:
        failures = 0
        while self._should_run():
            began = time.monotonic()
            try:
                await self._read_listings(self.connect())
            except ProviderError as error:
                was_steady = self.error is None and time.monotonic() - began > _BACKOFF.max_s
                failures = 0 if was_steady else failures + 1
                self._request_now.clear()
                # It may be only that connection, so those who wait for a listing get the next one's answer.
                self._publish(self.nodes, error, 0 if was_steady else self._last_request)
                if failures:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._request_now.wait(), _BACKOFF.delay_s(failures))

    async def _read_listings(self, remote: SshClient) -> None:
        channel = await remote.exec(["sh", "-c", self.script, "skyhop-watch"])
        sending = asyncio.create_task(self._send_requests(channel))
        unread = b""
        try:
            while self._should_run():
                async with asyncio.timeout(_SILENCE_TIMEOUT_S):
                    data = await channel.read()
                if not data or len(unread) > _MAX_LISTING_BYTES:
                    raise Unreachable(f"The connection to {remote.target.host} closed.")
                unread = self._parse_listings(unread + data)
        except TimeoutError:
            hint = "Check its load and its disks."
            raise Unreachable(f"{remote.target.host} has stalled.", hint=hint) from None
        finally:
            await cancel_and_wait([sending])
            await channel.close()

    async def _send_requests(self, channel: Channel) -> None:
        with suppress(ProviderError):
            while True:
                self._request_now.clear()
                await channel.write(b"%d\n" % self._last_request)
                await self._request_now.wait()

    def _parse_listings(self, data: bytes) -> bytes:
        """Publishes each whole listing, and returns the start of an unfinished one."""
        lines, start = data.split(b"\n"), 0
        for index, line in enumerate(lines[:-1]):
            if line.startswith(b". ") and line[2:].isdigit():
                listed = (read_line(each.decode(errors="replace")) for each in lines[start:index])
                self._publish(dict(filter(None, listed)), None, int(line[2:]))
                start = index + 1
        # The host polls once a second, and a container starts in less.
        if any(node.state == "pending" and not node.text for node in self.nodes.values()):
            asyncio.get_running_loop().call_later(_STARTING_S, self._request_now.set)
        return b"\n".join(lines[start:])

    def _publish(self, nodes: Nodes, error: ProviderError | None, answered: int) -> None:
        before = self.nodes if str(error) == str(self.error) else {}
        changed = nodes != self.nodes or str(error) != str(self.error)
        self.nodes, self.error, self._has_listed = nodes, error, True
        for number, future in self._waiting.items():
            if number <= answered and not future.done():
                future.set_result(None)
        if changed:
            self.on_change(before)
