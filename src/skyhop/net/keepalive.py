"""Notices, by TCP alone, a connection whose packets no longer get through.

The peer's kernel answers however busy its program is, so a slow peer is never taken for a silent one.
"""

from __future__ import annotations

import socket
import struct
import sys
from contextlib import suppress

_TCP_INFO = struct.Struct("2xBB52xI")  # Linux's tcpi_retransmits, tcpi_probes and tcpi_last_ack_recv
_TRIES = 3


def enable_keepalive(sock: socket.socket, *, idle_s: int, interval_s: int, count: int) -> None:
    """Has the kernel probe an idle connection, and end it once `count` probes have had no answer."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (
        ("TCP_KEEPIDLE", idle_s),
        ("TCP_KEEPALIVE", idle_s),  # macOS's name for it
        ("TCP_KEEPINTVL", interval_s),
        ("TCP_KEEPCNT", count),
    ):
        if hasattr(socket, name):
            with suppress(OSError):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def is_unanswered(sock: socket.socket, for_s: float) -> bool:
    """Whether the peer has acknowledged neither data nor probes for that long. Only Linux tells.

    Keepalive is off while data is unacknowledged, and the kernel resends that for 15 minutes.
    `TCP_USER_TIMEOUT` would shorten this, but it also ends a connection whose peer is only slow to read.
    """
    if sys.platform == "linux" and sock.family != socket.AF_UNIX:
        with suppress(OSError):  # it has closed already
            info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            resends, probes, quiet_ms = _TCP_INFO.unpack(info)
            return bool(resends + probes >= _TRIES and quiet_ms > for_s * 1000)
    return False
