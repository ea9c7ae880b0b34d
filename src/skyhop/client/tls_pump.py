"""Lets one thread read a TLS connection while another writes, which OpenSSL does not allow."""

from __future__ import annotations

import select
import selectors
import socket
import ssl
import threading
from contextlib import suppress

_CHUNK_BYTES = 256 << 10
_LATER = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def plain(connection: ssl.SSLSocket) -> socket.socket:
    """A socket that stands for `connection`, which only one thread then touches. Closing it closes both."""
    ours, theirs = socket.socketpair()
    threading.Thread(target=_pump, args=[connection, ours], daemon=True).start()
    return theirs


def _pump(outer: socket.socket, inner: socket.socket) -> None:
    other, unsent = {outer: inner, inner: outer}, {outer: b"", inner: b""}
    outer.setblocking(False)
    inner.setblocking(False)
    with outer, inner, suppress(OSError):
        while True:
            has_moved = False
            for source, target in other.items():
                with suppress(*_LATER):
                    unsent[target] = unsent[target] or source.recv(_CHUNK_BYTES)
                    if not unsent[target]:
                        return
                    unsent[target] = unsent[target][target.send(unsent[target]) :]
                    has_moved = True
            if not has_moved:
                with selectors.PollSelector() as selector:
                    for each in other:
                        reading = selectors.EVENT_READ * (not unsent[other[each]])
                        if events := reading | selectors.EVENT_WRITE * bool(unsent[each]):
                            selector.register(each, events)
                    selector.select(1)
                if unsent[outer] and _is_closed(inner):  # a silent connection would never take the rest
                    return


def _is_closed(inner: socket.socket) -> bool:
    poll = select.poll()
    poll.register(inner, select.POLLHUP)
    return bool(poll.poll(0))
