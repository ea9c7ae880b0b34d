"""Services' load balancers run beside the leader. A replica that follows passes their ports on to it."""

from __future__ import annotations

import asyncio
import os
import re
import socket
from contextlib import closing, suppress
from functools import partial

from skyhop.common.tasks import TaskSet, cancel_and_wait
from skyhop.control.services import balancer_link
from skyhop.server.accepting import Acceptor, Slot
from skyhop.spec.errors import InvalidSkyPilotConfigError
from skyhop.wire.home import Home

VARIABLE = "SKYHOP_REPLICA_PORTS"

_MAX_PORTS = 1000
_CONNECT_LIMIT_S = 2
_SHARE = 1 / 8  # of the open-file limit, for all the ports together; each connection takes two files


class PortForwarder:
    def __init__(self, home: Home, connections: TaskSet) -> None:
        self._connections = connections
        self._balancers = home.run / "services"
        self._port_range = _port_range(os.environ.get(VARIABLE, "").strip())
        self._listeners: dict[int, asyncio.Task[None]] = {}
        self._slots: set[Slot] = set()
        self._leader = ""

    async def forward_to(self, host: str) -> None:
        """Forwards the ports to `host`. One that is taken is tried again at the next call."""
        if not self._leader:  # those of an earlier term here would go on with old routes
            await balancer_link.stop_all(self._balancers)
        self._leader = host
        listen = os.environ.get("SKYHOP_SERVE_LISTEN") or "127.0.0.1"
        family = socket.AF_INET6 if ":" in listen else socket.AF_INET
        for port in self._port_range:
            if port not in self._listeners:
                with suppress(OSError):
                    listener = socket.create_server((listen, port), family=family, backlog=1024)
                    acceptor = Acceptor(
                        listener, partial(self._forward, port), self._connections, _SHARE, slots=self._slots
                    )
                    self._listeners[port] = asyncio.create_task(acceptor.run())

    async def aclose(self) -> None:
        await cancel_and_wait(self._listeners.values())

    async def _forward(self, port: int, connection: socket.socket, slot: Slot) -> None:
        reader, writer = await asyncio.open_connection(sock=connection)
        slot.drop = writer.transport.abort
        with closing(writer), suppress(OSError, asyncio.CancelledError):
            if writer.get_extra_info("sockname")[0] == self._leader:  # one host: it would come back here
                return
            if not (first := await reader.read(1 << 16)):
                return
            slot.stall = lambda: None  # from here on, the balancer times it out
            async with asyncio.timeout(_CONNECT_LIMIT_S):
                replies, onward = await asyncio.open_connection(self._leader, port)
            with closing(onward):
                onward.write(first)
                async with TaskSet() as tasks:
                    tasks.spawn(_copy(reader, onward))
                    await _copy(replies, writer)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
        writer.write_eof()
    except OSError:
        writer.close()


def _port_range(text: str) -> range:
    if not text:
        return range(0)
    found = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text)
    numbers = range(int(found[1]), int(found[2]) + 1) if found else range(0)
    if not 0 < len(numbers) <= _MAX_PORTS or numbers[0] < 1 or numbers[-1] > 65535:
        raise InvalidSkyPilotConfigError(
            f"{VARIABLE} is {text!r}. Give up to {_MAX_PORTS} ports, as 30001-30020."
        )
    return numbers
