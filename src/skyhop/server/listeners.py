"""The sockets on which the application is served."""

from __future__ import annotations

import asyncio
import socket

import uvicorn
from starlette.types import ASGIApp

from skyhop.server.accepting import Acceptor, Slot
from skyhop.server.protocols import KEEP_ALIVE_S, Http
from skyhop.spec.exhaustion import HostResource, server_exhausted_message
from skyhop.wire.liveness import HEARTBEAT_S

# Of the open-file limit. The rest is for the database, logs and nodes, or for a replica's relayed calls.
_TCP_SHARE = 1 / 3
_SOCKET_SHARE = 1 / 4
_LOOPBACK_SHARE = 1 / 16


class Listeners:
    def __init__(self) -> None:
        self._server: uvicorn.Server | None = None
        self._is_stopped = False
        self._accepting: list[asyncio.Task[None]] = []
        self._loopback = ""

    async def serve(self, app: ASGIApp, sockets: list[socket.socket]) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="wsproto",
            ws_ping_interval=HEARTBEAT_S,
            ws_ping_timeout=None,  # a client that is suspended keeps its tunnels
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=0,  # streams never end by themselves, and their clients resume
        )
        self._server = _Server(config, self._accepting)
        self._server.should_exit = self._is_stopped
        for each in sockets:
            self._accept(each, _SOCKET_SHARE if each.family == socket.AF_UNIX else _TCP_SHARE)
        await self._server.serve(sockets=[])  # it would accept without limit

    async def open_loopback(self) -> str:
        """For a browser, which cannot reach a Unix socket. Calls there need a login like any over TCP."""
        if not self._loopback:
            tcp = socket.create_server(("127.0.0.1", 0), backlog=1024)
            self._loopback = f"http://127.0.0.1:{tcp.getsockname()[1]}"
            self._accept(tcp, _LOOPBACK_SHARE)
        return self._loopback

    def stop(self) -> None:
        self._is_stopped = True
        if self._server:
            self._server.should_exit = True

    def _accept(self, listener: socket.socket, share: float) -> None:
        acceptor = Acceptor(listener, self._converse, share=share, refusal=_refusal)
        self._accepting.append(asyncio.create_task(acceptor.run()))

    async def _converse(self, connection: socket.socket, slot: Slot) -> None:
        assert self._server is not None
        closed = asyncio.Event()
        http = Http(
            slot, closed, config=self._server.config, server_state=self._server.server_state, app_state={}
        )
        await asyncio.get_running_loop().connect_accepted_socket(lambda: http, connection)
        await closed.wait()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, accepting: list[asyncio.Task[None]]) -> None:
        super().__init__(config)
        self._accepting = accepting

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._accepting:
            task.cancel()
        await super().shutdown(sockets)


def _refusal(lacking: HostResource) -> bytes:
    said = server_exhausted_message(lacking).encode()
    head = b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\n"
    return head + b"Content-Type: text/plain\r\nContent-Length: %d\r\n\r\n%b" % (len(said), said)
