"""How a client tells a slow call from a silent connection, and goes on with the call on a new one.

A client names each call with a random id, in `CALL_HEADER`. While it hears nothing, it asks on another
connection how that call stands: a GET of `ASK_PATH` with the id in `ASK_HEADER`, which is answered with a
`CallState`. A server before 0.3 ignores these headers, and answers with its health.

A call that is repeated under its id is not run again, and gets the first one's reply. If it has
`OFFSET_HEADER`, its body starts at that byte, and the server goes on reading where the last connection ended.
`END_HEADER`, in place of `ASK_HEADER`, says that the client has given the call up.
"""

from __future__ import annotations

import msgspec

CALL_HEADER = "x-skyhop-call"
OFFSET_HEADER = "x-skyhop-offset"
ASK_HEADER = "x-skyhop-ask"
END_HEADER = "x-skyhop-end"
ASK_PATH = "/api/v1/health"

HEARTBEAT_S = 5  # a quiet stream, tunnel or relay carries something this often
SILENCE_S = 20  # and one that carries nothing for this long is taken for broken


class CallState(msgspec.Struct, frozen=True):
    is_known: bool
    received_bytes: int = 0  # of the body, over all connections
    waiting_s: float = 0  # for how long the server has been waiting for more of the body
    has_replied: bool = False
    sent_bytes: int = 0  # of the reply's body
