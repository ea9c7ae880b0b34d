"""Accepts connections up to a share of the open-file limit, and drops those that stall.

At the cap, the connections that have kept the server waiting longest make way for new ones, so that a crowd
of idle ones locks nobody out.
"""

from __future__ import annotations

import asyncio
import logging
import math
import os
import resource
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from skyhop.common.log_limit import should_log
from skyhop.common.tasks import TaskSet
from skyhop.spec.exhaustion import HostResource, exhausted_resource
from skyhop.wire.liveness import SILENCE_S

_log = logging.getLogger(__name__)
_SWEEP_S = 5
_PAUSE_S = 0.05
_GRACE_S = 0.25  # for a new connection to send its request, before it can be made to give way
_UNSENT_BYTES = 128 << 10


class Stall(NamedTuple):
    """The server has been waiting for the peer `since` then, and gives up after `limit_s`."""

    since: float
    limit_s: float


@dataclass(eq=False)
class Slot:
    """One accepted connection. It counts as stalled until whoever serves it replaces `stall`."""

    acceptor: Acceptor
    stall: Callable[[], Stall | None]
    drop: Callable[[], None] = lambda: None


@dataclass(eq=False)
class Acceptor:
    listener: socket.socket
    serve: Callable[[socket.socket, Slot], Awaitable[None]]  # lasts as long as its connection
    connections: TaskSet  # owns the calls to `serve`, which outlast `run`
    share: float  # of the open-file limit
    refusal: Callable[[HostResource], bytes] | None = None  # tells a peer what the server is out of
    slots: set[Slot] = field(default_factory=set)  # acceptors that are given the same share one cap
    _sweep: asyncio.TimerHandle | None = None
    _spare: int | None = None  # a file to close, so that a peer can be told that there are no more

    @property
    def cap(self) -> int:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return max(8, int((limit if limit > 0 else 1 << 20) * self.share))

    def is_busy(self, share: float) -> bool:
        """Whether connections at work fill more than `share` of the cap."""
        most = self.cap * share
        return len(self.slots) > most and sum(slot.stall() is None for slot in self.slots) > most

    async def run(self) -> None:
        """Accepts until it is cancelled, which closes the listener and leaves the connections open."""
        self.listener.setblocking(False)
        try:
            while True:
                self._keep_spare()
                await self._readable()
                if len(self.slots) >= self.cap:
                    if should_log("connections"):
                        _log.warning(
                            "%d connections are open, the most that the open-file limit allows. Idle ones "
                            "now make way for new ones",
                            len(self.slots),
                        )
                    await self._drop_idlest()
                else:
                    await self._accept()
        finally:
            self.listener.close()
            self._drop_spare()

    async def _readable(self) -> None:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self.listener, ready.set)
        try:
            await ready.wait()
        finally:
            loop.remove_reader(self.listener)

    async def _accept(self) -> None:
        try:
            for _ in range(self.cap - len(self.slots)):
                connection, _ = self.listener.accept()
                slot = Slot(self, partial(Stall, time.monotonic(), SILENCE_S))
                self.slots.add(slot)
                self.connections.spawn(self._serve_in_slot(connection, slot))
        except (BlockingIOError, ConnectionError):
            pass
        except OSError as error:
            _log.error("Cannot accept a connection", exc_info=error)
            if not await self._drop_idlest() and (resource := exhausted_resource(error)):
                self._refuse(resource)
        if self._sweep is None:
            self._sweep = asyncio.get_running_loop().call_later(_SWEEP_S, self._drop_stalled)

    async def _serve_in_slot(self, connection: socket.socket, slot: Slot) -> None:
        try:
            if connection.family != socket.AF_UNIX:
                _set_tcp_options(connection)
            await self.serve(connection, slot)
        except OSError:  # it was reset before it could be served
            connection.close()
        finally:
            self.slots.remove(slot)

    async def _drop_idlest(self) -> bool:
        """Drops a few of the connections that have stalled longest. False if there are none."""
        now = time.monotonic()
        since = {slot: stall.since if (stall := slot.stall()) else math.inf for slot in self.slots}
        idle = sorted((slot for slot in since if now - since[slot] > _GRACE_S), key=since.__getitem__)
        for slot in idle[: self.cap // 8]:
            slot.drop()
        await asyncio.sleep(0.001 if idle else _PAUSE_S)
        return bool(idle)

    def _drop_stalled(self) -> None:
        now = time.monotonic()
        for slot in list(self.slots):
            if (stall := slot.stall()) and now - stall.since > stall.limit_s:
                slot.drop()
        loop = asyncio.get_running_loop()
        self._sweep = loop.call_later(_SWEEP_S, self._drop_stalled) if self.slots else None

    def _refuse(self, resource: HostResource) -> None:
        if self.refusal is None:
            return
        self._drop_spare()
        with suppress(OSError), self.listener.accept()[0] as connection:
            connection.setblocking(False)
            with suppress(BlockingIOError):
                connection.recv(1 << 16)  # closing on an unread request would reset the connection
            connection.send(self.refusal(resource))

    def _keep_spare(self) -> None:
        if self._spare is None and self.refusal:
            with suppress(OSError):
                self._spare = os.open(os.devnull, os.O_RDONLY)

    def _drop_spare(self) -> None:
        if self._spare is not None:
            os.close(self._spare)
            self._spare = None


def _set_tcp_options(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    # asyncio leaves this out for what `socket.create_server` accepts, and a reply could wait 40 ms.
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # With megabytes queued in the kernel, a slow reader would look like one that has stopped.
    with suppress(OSError):  # some sandboxes lack it
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
