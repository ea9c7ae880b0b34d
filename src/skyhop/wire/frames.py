"""The framing of a log stream, which carries any bytes and can say that it ended on purpose."""

from __future__ import annotations

import struct
from enum import IntEnum

HEADER = struct.Struct(">BQI")  # kind, the log's offset after this frame, the length of what follows


class Frame(IntEnum):
    DATA = 1  # empty, it is a heartbeat that tells where the stream stands
    NOTICE = 2  # why nothing is coming, as text
    END = 3  # the job, as JSON


def frame(kind: Frame, offset: int, body: bytes = b"") -> bytes:
    return HEADER.pack(kind, offset, len(body)) + body
