"""Port forwarding: local ports that lead to a node's."""

from __future__ import annotations

import errno
import re
import selectors
import socket
import struct
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from skyhop.client.console import inform
from skyhop.client.transport import Transport
from skyhop.client.tunnels import Tunnel
from skyhop.spec.errors import ClusterDoesNotExist, InvalidTaskError, SkyhopError
from skyhop.spec.exhaustion import exhausted_resource
from skyhop.wire.tunnels import Hold, Kind, Port

_PAUSE_S = 1


def parse_ports(text: str) -> tuple[int, int]:
    """Parses `[LOCAL:]PORT` into the local port, where 0 is any free one, and the node's."""
    if found := re.fullmatch(r"(?:(\d{0,5}):)?(\d{1,5})", text, re.ASCII):
        remote = int(found[2])
        local = remote if found[1] is None else int(found[1] or 0)
        if local < 65536 and 0 < remote < 65536:
            return local, remote
    raise InvalidTaskError(
        f"{text!r} is not a port. Use PORT, LOCAL:REMOTE, or :REMOTE for any free local port, up to 65535."
    )


def listen(address: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return socket.create_server((address, port), family=family, backlog=128)
    except (OSError, TypeError) as error:
        if exhausted_resource(error):
            raise
        causes = {errno.EADDRINUSE: "it is in use", errno.EACCES: "that needs more rights"}
        message = f"Cannot listen on {address!r}. Give --address one of this machine's addresses."
        if cause := causes.get(getattr(error, "errno", 0)):
            message = f"Cannot listen on port {port} of {address}: {cause}. Choose another with LOCAL:REMOTE."
        raise InvalidTaskError(message) from None


class Forwarder:
    """Forwards local connections to a node. Each has its own tunnel, so new ones survive a restart."""

    def __init__(self, cluster: str, node: int) -> None:
        self._cluster, self._node = cluster, node
        self._hold = Tunnel.open(cluster, node, Hold())
        self._hold_lock = threading.Lock()
        self._reported_shortages: set[str] = set()
        self._gone: SkyhopError | None = None

    def serve(self, listeners: Mapping[socket.socket, int]) -> None:
        """Accepts connections until one finds that the cluster is gone."""
        with selectors.DefaultSelector() as selector:
            for listener, port in listeners.items():
                selector.register(listener, selectors.EVENT_READ, (listener, port))
            threading.Thread(target=self._maintain_hold, daemon=True).start()
            while self._gone is None:
                for key, _ in selector.select(timeout=1):
                    self._accept(*key.data)
        raise self._gone

    def _accept(self, listener: socket.socket, port: int) -> None:
        try:
            connection, _ = listener.accept()
        except ConnectionError:
            return
        except OSError as error:
            if not (lacking := exhausted_resource(error)):
                raise
            if lacking not in self._reported_shortages:
                self._reported_shortages.add(lacking)
                inform(f"This command is out of {lacking}. New connections wait until others end.")
            time.sleep(_PAUSE_S)
            return
        threading.Thread(target=self._forward, args=[connection, port], daemon=True).start()

    def _maintain_hold(self) -> None:
        """Reopens the tunnel that keeps autostop off. If that fails, the next connection tries."""
        tried = None
        while self._gone is None:
            time.sleep(_PAUSE_S)
            if (hold := self._hold).ended.is_set() and hold is not tried:
                tried = hold
                # A local server that was stopped is not started again for this.
                with suppress(SkyhopError, OSError):
                    if Transport().remote:
                        self._renew_hold()

    def _renew_hold(self) -> None:
        with self._hold_lock:
            if self._hold.ended.is_set():
                self._hold.close()
                self._hold = Tunnel.open(self._cluster, self._node, Hold())

    def _forward(self, connection: socket.socket, port: int) -> None:
        with connection, suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                self._renew_hold()
                with Tunnel.open(self._cluster, self._node, Port(port)) as tunnel:
                    _splice(connection, tunnel)
            except SkyhopError as error:
                if isinstance(error, ClusterDoesNotExist):
                    self._gone = error
                else:
                    inform(f"Port {port}: {error}")
                # A reset, so that the failure is not taken for the end of a reply.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def _splice(connection: socket.socket, tunnel: Tunnel) -> None:
    def feed() -> None:
        with suppress(OSError):
            tunnel.feed(connection.recv)
            return
        was_reset.set()
        tunnel.close()

    was_reset = threading.Event()
    feeder = threading.Thread(target=feed, daemon=True)
    feeder.start()
    try:
        for kind, data in tunnel.output():
            if kind == Kind.EOF:
                connection.shutdown(socket.SHUT_WR)
            else:
                connection.sendall(data)
    except SkyhopError:
        if not was_reset.is_set():
            raise
    finally:
        tunnel.close()
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RD)
        feeder.join()
