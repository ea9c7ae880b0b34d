"""One request, from its arrival to the end of its response."""

from __future__ import annotations

import asyncio
import logging
import time
from typing import TYPE_CHECKING

from skyhop.balancer import http1
from skyhop.balancer.probe import explain
from skyhop.balancer.router import Endpoint, Router
from skyhop.balancer.upstream import Upstream
from skyhop.common.log_limit import warn_once
from skyhop.spec.exhaustion import as_exhausted

if TYPE_CHECKING:
    from skyhop.balancer.downstream import Downstream

_log = logging.getLogger(__name__)

MAX_HELD = 1000
_MAX_TRIES = 8
_EXHAUSTED_PAUSES_S = (0.05, 0.2, 0.75, 2)
_BUFFER_BYTES = 256 << 10
_REPLAY_BYTES = 1 << 20


class ProxiedRequest:
    # Of the request.
    is_head = is_chunked = is_tunnel = is_modern = may_keep = awaits_leave = False
    is_whole = False
    has_answer = False  # the client has been sent the head of a response
    upstream: Upstream | None = None
    _replica: Endpoint | None = None
    _dialling: asyncio.Task[None] | None = None
    _tried: tuple[Endpoint, ...] = ()
    _began_at = 0.0
    _is_over = False
    _exhausted_tries = 0
    _sent = 0  # how many of `_pieces` the replica has been sent

    def __init__(self, fleet: Router, client: Downstream, head: bytes) -> None:
        self.client = client
        self.active_at = 0.0
        self._fleet = fleet
        # Kept after they are sent, while they are few: a forward may yet say that it never connected.
        self._pieces = [head]
        self._size = len(head)
        self._can_replay = True

    @property
    def is_full(self) -> bool:
        return self.upstream.is_congested if self.upstream else self._size > _BUFFER_BYTES

    @property
    def waits_for_client(self) -> bool:
        """Whether it is the client that holds it up, by not reading or by not sending the rest."""
        if self.upstream is None:
            return False
        is_sending = not (self.is_whole or self.is_tunnel or self.has_answer or self.upstream.is_congested)
        return is_sending or self.client.is_congested

    def feed(self, data: bytes) -> None:
        self._pieces.append(data)
        self._size += len(data)

    def end_request(self) -> None:
        self.is_whole = True
        if self.is_chunked:
            self.feed(http1.LAST_CHUNK)

    def advance(self) -> None:
        """It is its turn, or more of the request has come."""
        if not self._began_at:
            self._began_at = time.monotonic()
            self._fleet.meter.now.requests += 1
            self.route()
        elif self.upstream:
            self._send(self.upstream)

    def route(self) -> None:
        fleet = self._fleet
        if self._is_over:
            return
        if replica := fleet.choose(self._tried):
            self._replica = replica
            replica.exchanges.add(self)
            if upstream := replica.take_idle():
                self._attach(upstream)
            else:
                self._dialling = asyncio.create_task(self._dial(replica))
        elif not fleet.orders.hold_s:
            self.fail(503, fleet.orders.absence)
        elif len(fleet.held) >= MAX_HELD:
            self.fail(503, f"No replica is ready, and {MAX_HELD} requests are waiting already.")
        else:
            if not fleet.held:
                fleet.news.set()
            fleet.held[self] = None
            self.active_at = time.monotonic()

    def answer(self, status: int) -> None:
        self.has_answer, self._can_replay = True, False
        self._fleet.meter.answered(self.active_at - self._began_at)
        self._fleet.meter.now.errors += status >= 500

    def finish(self, *, keep: bool) -> None:
        self.abandon()
        self.client.finished(keep=keep)

    def broke(self, *, never_connected: bool) -> None:
        """The connection to the replica ended before the response did."""
        replica = self._replica
        assert replica is not None
        if never_connected:
            replica.fail(explain(ConnectionRefusedError(), replica.target.port))
        replica.suspect()
        if never_connected and self._can_replay:
            self._retry(replica)
        else:
            self.fail(502, "The replica closed the connection. It may have begun the request.")

    def fail(self, status: int, message: str) -> None:
        if self._replica:
            _log.warning("A request failed on replica %d. %s", self._replica.target.number, message)
        self._fleet.meter.now.errors += 1
        if self.has_answer:  # only a reset can say that the response is not whole
            self.client.reset()
        else:
            self.client.transport.write(http1.refusal(status, message, with_body=not self.is_head))
            self.finish(keep=False)

    def abandon(self) -> None:
        """Closing the connection is how a replica learns that its client has left."""
        self._is_over = True
        self._fleet.held.pop(self, None)
        if self._dialling:
            self._dialling.cancel()
        self._detach()

    def tick(self, now: float) -> None:
        orders, quiet_s = self._fleet.orders, now - self.active_at
        if self in self._fleet.held:
            if quiet_s > orders.hold_s:
                self.fail(503, f"No replica became ready in {orders.hold_s:g} s.")
        elif self.upstream and self.upstream.is_silent():
            assert self._replica is not None
            self._replica.close_idle()
            self._replica.suspect()
            self.fail(502, "The connection to the replica went silent. It may have begun the request.")
        elif self.upstream and 0 < orders.stream_timeout_s < quiet_s and not self.upstream.is_tunnel:
            assert self._replica is not None
            self._replica.close_idle()  # if it was the connection that went silent, so have they
            self.fail(504, f"Nothing moved for {orders.stream_timeout_s:g} s (stream_timeout_seconds).")

    async def _dial(self, replica: Endpoint) -> None:
        try:
            upstream = await replica.reach.connect(lambda: Upstream(replica))
        except Exception as error:  # a provider's bug too, or the request would wait for ever
            if exhausted := as_exhausted(error):
                warn_once(exhausted)
                await self._wait_for_room()
                return
            self._dialling = None
            replica.fail(explain(error, replica.target.port))
            self._retry(replica)
            return
        self._dialling = None
        if upstream.transport.is_closing():
            replica.suspect()
            self._retry(replica)
        else:
            self._attach(upstream)

    async def _wait_for_room(self) -> None:
        """The balancer itself has run out of something, so the replica is not at fault."""
        self._detach()
        self._fleet.close_idle()
        if self._exhausted_tries == len(_EXHAUSTED_PAUSES_S):
            self._dialling = None
            self.fail(503, "The load balancer is overloaded. Try again.")
            return
        await asyncio.sleep(_EXHAUSTED_PAUSES_S[self._exhausted_tries])
        self._exhausted_tries += 1
        self._dialling = None
        self.route()

    def _retry(self, replica: Endpoint) -> None:
        self._tried, self._sent = (*self._tried, replica), 0
        if len(self._tried) >= _MAX_TRIES:
            self.fail(502, f"No replica could be reached in {_MAX_TRIES} tries.")
        else:
            self._detach()
            self.route()

    def _attach(self, upstream: Upstream) -> None:
        self.upstream, upstream.exchange = upstream, self
        if self.awaits_leave and not self.is_whole:
            self.client.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self.awaits_leave = False
        self._send(upstream)
        self.client.regulate()

    def _send(self, upstream: Upstream) -> None:
        # What follows an offer to upgrade would pass for an unchecked request, were the offer declined.
        end = 1 if self.is_tunnel and not upstream.is_tunnel else len(self._pieces)
        if self._sent < end:
            self.active_at = time.monotonic()
            upstream.transport.write(b"".join(self._pieces[self._sent : end]))
            self._sent = end
        if upstream.is_tunnel or (self._size > _REPLAY_BYTES and not self.is_tunnel):
            self._pieces.clear()
            self._sent, self._can_replay = 0, False
        elif self._size > _REPLAY_BYTES:
            self.fail(400, "Wait for the answer to an upgrade before sending more.")

    def _detach(self) -> None:
        if self.upstream:
            self.upstream.exchange = None
            # A websocket's last messages may still be on their way to the replica.
            (self.upstream.transport.close if self.upstream.is_tunnel else self.upstream.transport.abort)()
            self.upstream = None
        if self._replica:
            self._replica.release(self)
            self._replica = None
