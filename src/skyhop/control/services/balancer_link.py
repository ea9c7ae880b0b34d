"""The server's side of a balancer: starting it, finding it again, talking to it and stopping it."""

from __future__ import annotations

import asyncio
import errno
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from skyhop.balancer.folder import BalancerFolder
from skyhop.balancer.messages import MAX_LINE_BYTES, BalancerReport, Orders, ReplicaProbeResult
from skyhop.spec.errors import ResourcesUnavailableError
from skyhop.spec.exhaustion import as_exhausted, raise_if_exhausted

_START_S = 30
_STOP_S = 5
_HEARTBEATS_MISSED = 2.5
_NO_ANSWER = "It does not answer. See `skyhop serve logs --load-balancer`."


class BalancerLink:
    def __init__(self, path: Path, wake: Callable[[], None]) -> None:
        self.folder = BalancerFolder(path)
        self.report: BalancerReport | None = None
        self.problem = ""  # why the balancer does not run
        self.minds_traffic = True  # a change in the traffic alone calls for a pass
        self._wake = wake
        self._orders = b""
        self._writer: asyncio.StreamWriter | None = None
        self._talk: asyncio.Task[None] | None = None

    def is_running(self) -> bool:
        if self.report is not None:
            return True
        try:
            with open(self.folder.lock, "rb+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def start(self, listener: socket.socket) -> None:
        """The lock is taken here and inherited, so there is no moment at which a second could start."""
        self.folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(self.folder.lock, "ab") as lock, open(self.folder.log, "ab") as log:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            lock.truncate(0)
            files = (listener.fileno(), lock.fileno())
            argv = [sys.executable, "-P", "-m", "skyhop.balancer", str(self.folder.path), *map(str, files)]
            # Through a shell that ends at once, so that the balancer is nobody's child here.
            subprocess.run(
                ["/bin/sh", "-c", '"$@" &', "sh", *argv],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=files,
                start_new_session=True,
                cwd="/",
                check=False,
            )
        self.problem = ""

    def tell(self, orders: Orders) -> None:
        """Now or as soon as it can be reached, and again whenever it has restarted."""
        line = msgspec.json.encode(orders) + b"\n"
        if line != self._orders and self._writer:
            self._writer.write(line)
        self._orders = line
        if self._talk is None or self._talk.done():
            self._talk = asyncio.create_task(self._converse())
            self._talk.add_done_callback(lambda _: self._wake())

    async def close(self) -> None:
        """Leaves the balancer running."""
        if self._talk:
            self._talk.cancel()
            await asyncio.wait([self._talk])

    async def stop(self) -> None:
        await self.close()
        loop = asyncio.get_running_loop()
        deadline, sent = loop.time() + _STOP_S, None
        while self.is_running() and loop.time() < deadline + _STOP_S:
            wanted = signal.SIGTERM if loop.time() < deadline else signal.SIGKILL
            # While the lock is held, the id in it is that of a live group, and so cannot be a stranger's.
            with suppress(OSError, ValueError):
                if wanted != sent and (group := int(self.folder.lock.read_text())) > 1:
                    os.killpg(group, wanted)
                    sent = wanted
            await asyncio.sleep(0.01)
        shutil.rmtree(self.folder.path, ignore_errors=True)

    async def _converse(self) -> None:
        loop = asyncio.get_running_loop()
        deadline, pause_s = loop.time() + _START_S, 0.02
        while True:
            try:
                if not self.is_running():
                    break
                reader, writer = await asyncio.open_unix_connection(self._address(), limit=MAX_LINE_BYTES)
            except OSError as error:
                if as_exhausted(error):
                    deadline, pause_s = loop.time() + _START_S, 1
                elif loop.time() > deadline:
                    self.problem, pause_s = _NO_ANSWER, 1
            else:
                await self._listen(reader, writer)
                break
            await asyncio.sleep(pause_s)
        await asyncio.sleep(0.1)  # one that dies as it starts must not be started in a tight loop

    def _address(self) -> Path:
        """As it was bound. With every link resolved, it could be too long for a socket."""
        path = self.folder.socket
        return path.readlink() if path.is_symlink() else path

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        writer.write(self._orders)
        try:
            with suppress(OSError, asyncio.IncompleteReadError, msgspec.MsgspecError):
                while line := await self._next_line(reader):
                    before, self.report = self.report, msgspec.json.decode(line, type=BalancerReport)
                    self.problem = ""
                    if before == self.report:
                        continue
                    if self.minds_traffic or before is None or _states(before) != _states(self.report):
                        self._wake()
        finally:
            self._writer = self.report = None
            writer.close()

    async def _next_line(self, reader: asyncio.StreamReader) -> bytes:
        """Stops trusting the last report if the balancer falls silent.

        Nothing lies between the two ends of a Unix socket, so a new connection would do no better.
        """
        limit_s = self.report.heartbeat_s * _HEARTBEATS_MISSED if self.report else _START_S
        with suppress(TimeoutError):
            async with asyncio.timeout(limit_s or None):
                return await reader.readuntil()
        self.report, self.problem = None, _NO_ANSWER
        self._wake()
        return await reader.readuntil()


def _states(report: BalancerReport) -> dict[int, ReplicaProbeResult]:
    return {number: replace(health, in_flight=0) for number, health in report.replicas.items()}


async def stop_all(folder: Path, *, prefix: str = "", but: Collection[str] = ()) -> None:
    """The balancers on this host, for a server that no longer reconciles them."""
    paths = [path for path in folder.glob(f"{prefix}*") if path.name not in but]
    await asyncio.gather(*(BalancerLink(path, lambda: None).stop() for path in paths))


def listen(host: str, ports: Iterable[int]) -> socket.socket:
    """On the first of `ports` that is free."""
    cause, port = "every port is in use", 0
    for port in ports:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            return socket.create_server((host, port), family=family, backlog=4096)
        except OSError as error:
            raise_if_exhausted(error)
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
            if error.errno != errno.EADDRINUSE:
                break
    where = f"{host}, port {port}" if port else host
    raise ResourcesUnavailableError(
        f"The load balancer cannot listen on {where}: {cause}. It needs an address of the server's machine "
        "and a free port, which service.load_balancer may name."
    )
