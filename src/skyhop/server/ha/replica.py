"""A server on PostgreSQL: it serves while it holds the leader's lease, and until then relays calls."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum

import psycopg
from sqlalchemy.exc import DBAPIError
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from skyhop.common.tasks import TaskSet
from skyhop.server.accepting import Acceptor, Slot
from skyhop.server.auth.gate import is_on_socket
from skyhop.server.ha import pairing, relay, supervisor
from skyhop.spec.errors import SkyhopError
from skyhop.spec.exhaustion import exhausted_resource, server_exhausted_message
from skyhop.store import pg_connect, postgres
from skyhop.store.database import HEAD_REVISION, Database
from skyhop.store.lease import DURATION_S, Lease, Term
from skyhop.store.postgres import FencedDatabase
from skyhop.store.signals import Signals
from skyhop.wire.home import Home

Lead = Callable[[Database], AbstractAsyncContextManager[ASGIApp]]

ADDRESS_VARIABLE = "SKYHOP_REPLICA_ADDRESS"

_log = logging.getLogger(__name__)
_POLL_S = 0.5
_RENEW_S = 1.0
_HOLD_S = 10  # how long a call waits for a leader, which covers a takeover
_HUNG_S = 30  # a leader whose event loop stands still for this long stops renewing
_RELAY_SHARE = 1 / 4  # of the open-file limit
# A leader ends this long before its lease does: clocks drift, and a call that it sent may be on its way.
_MARGIN_S = 1.0


class Outage(StrEnum):
    """Why a replica cannot serve a call, in the words that its caller is given."""

    NO_DATABASE = "the server cannot reach its database"
    NO_LEADER = "no replica of the server leads yet"
    TOO_OLD = "the database was written by a newer skyhop, so this replica cannot lead; upgrade it"
    LEADER_UNREACHABLE = "this replica cannot reach the one that leads"
    LEADER_LOST = "the connection to the replica that leads was lost"


@dataclass(frozen=True)
class LeaderView:
    """Who leads, or else why nobody does."""

    term: Term | None = None
    is_own: bool = False
    outage: Outage | None = None


class Election:
    """Takes and renews the lease. It runs on its own thread, so that a busy server still renews."""

    def __init__(self, home: Home, worker: supervisor.ReplicaWorker) -> None:
        self.listener: socket.socket | None = None  # for relayed calls
        self._home, self._worker = home, worker
        self._lease = Lease(worker.url)
        self._address = ""
        self._own: Term | None = None
        self._last_problem = ""

    def step(self) -> LeaderView:
        """Renews the lease or tries to take it. It blocks, and raises only what waiting cannot cure."""
        try:
            if self.listener is None:
                self._join()
            view = self._renew(self._own) if self._own else self._try_to_lead()
        except (psycopg.Error, DBAPIError) as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            problem = pg_connect.describe(cause)
            if self.listener is None and self._worker.is_first and pg_connect.is_refusal(cause):
                raise SkyhopError(f"Cannot use the database: {problem}. Check its URL.") from None
            if problem != self._last_problem:
                _log.warning("Waiting for the database: %s", problem)
            self._last_problem = problem
            return LeaderView(self._own, self._own is not None, Outage.NO_DATABASE)
        if self._last_problem:
            _log.info("The database is back")
        self._last_problem = ""
        return view

    def _join(self) -> None:
        with postgres.engine(self._worker.url).begin() as db:
            pairing.pair(self._home, db)
        given = os.environ.get(ADDRESS_VARIABLE, "").strip()
        host, port = _host_and_port(given) if given else (self._lease.local_host(), 0)
        try:
            family, *_, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self.listener = socket.create_server(place, family=family, backlog=1024)
        except (OSError, OverflowError, UnicodeError) as error:
            raise SkyhopError(
                f"Cannot listen for other replicas on {given or host}: {error}. Set {ADDRESS_VARIABLE} to "
                "HOST or HOST:PORT, an address of this machine that they can reach."
            ) from None
        self._address = "{}:{}".format(*self.listener.getsockname())

    def _try_to_lead(self) -> LeaderView:
        lease = self._lease.read()
        if not lease.expired and lease.term.holder == self._worker.predecessor:
            self._lease.release(self._worker.predecessor)
            lease = self._lease.read()
        # A take whose reply was lost is left to run out.
        if not lease.expired and lease.term.holder != self._worker.name:
            return LeaderView(lease.term)
        if lease.revision > HEAD_REVISION:
            return LeaderView(outage=Outage.TOO_OLD)
        asked_at = time.monotonic()
        if lease.expired:
            self._own = self._lease.take(lease.term, self._worker.name, self._address)
        if self._own is None:
            return LeaderView(outage=Outage.NO_LEADER)
        supervisor.set_kill_deadline(asked_at + DURATION_S - _MARGIN_S)
        return LeaderView(self._own, is_own=True)

    def _renew(self, term: Term) -> LeaderView:
        asked_at = time.monotonic()
        if not self._lease.renew(term):
            supervisor.kill_worker()
        supervisor.set_kill_deadline(asked_at + DURATION_S - _MARGIN_S)
        return LeaderView(term, is_own=True)


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    has_port = port.isdecimal() and host and (":" not in host or host.endswith("]"))
    return (host.strip("[]"), int(port)) if has_port else (address.strip("[]"), 0)


class ServerReplica:
    def __init__(
        self, home: Home, worker: supervisor.ReplicaWorker, lead: Lead, stop: Callable[[], None]
    ) -> None:
        self._worker, self._lead, self._stop = worker, lead, stop
        self._election = Election(home, worker)
        self._tasks = TaskSet()
        self._ports = relay.PortForwarder(home, self._tasks)
        self._view = LeaderView(outage=Outage.NO_DATABASE)
        self._viewed_at = time.monotonic()
        self._changes = Signals()
        self._app: ASGIApp | None = None
        self._links: dict[relay.RelayConnection, Term] = {}
        self._failure: BaseException | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[ASGIApp]:
        # The first step is awaited, so that whoever starts the server is told what is wrong.
        self._update_view(await asyncio.to_thread(self._election.step))
        threading.Thread(target=self._run_election, args=(asyncio.get_running_loop(),), daemon=True).start()
        async with self._tasks, AsyncExitStack() as stack:
            if self._view.is_own:
                await self._start_leading(stack)
            else:
                self._tasks.spawn(self._follow_until_elected(stack))
            yield self
        if self._failure:
            raise self._failure

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if own := self._local_reply(scope):
            await own(scope, receive, send)
            return
        deadline, outage = time.monotonic() + _HOLD_S, None
        with self._changes.watch("") as changed:
            while time.monotonic() < deadline and (outage := self._outage()) != Outage.NO_DATABASE:
                if self._app:
                    break
                if not outage and (term := self._view.term):
                    if await self._relay(term, scope, receive, send):
                        return
                    outage = Outage.LEADER_UNREACHABLE
                await changed.wait(_POLL_S)
        await (_unavailable(outage) if outage or not self._app else self._app)(scope, receive, send)

    def _local_reply(self, scope: Scope) -> Response | None:
        """The reply to a call that is about this replica, and so is not relayed."""
        call = scope.get("method"), scope["path"]
        if call == ("GET", "/api/v1/live"):
            return JSONResponse({"status": "live"})
        if call == ("GET", "/api/v1/ready"):
            ready = {"status": "ready", "role": "leader" if self._app else "follower"}
            return _unavailable(outage) if (outage := self._outage()) else JSONResponse(ready)
        if call == ("POST", "/api/v1/server/stop") and is_on_socket(scope):
            self._stop()
            return JSONResponse(None)
        return None

    def _outage(self) -> Outage | None:
        if time.monotonic() - self._viewed_at > _HOLD_S:  # the database hangs
            return Outage.NO_DATABASE
        return self._view.outage or (Outage.NO_LEADER if self._view.is_own and not self._app else None)

    async def _relay(self, term: Term, scope: Scope, receive: Receive, send: Send) -> bool:
        """Relays the call. False if the leader was not reached, and the call is untouched."""
        try:
            link = await relay.connect(term)
        except relay.BROKEN as error:
            if not (resource := exhausted_resource(error)):
                return False
            _log.warning("Cannot relay a call", exc_info=error)
            await _unavailable(server_exhausted_message(resource))(scope, receive, send)
            return True
        has_begun = False

        async def pass_on(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        self._links[link] = term
        try:
            await relay.forward(link, scope, receive, pass_on)
        except relay.BROKEN:
            if not has_begun:
                await _unavailable(Outage.LEADER_LOST)(scope, receive, send)
        finally:
            del self._links[link]
            link.close()
        return True

    def _run_election(self, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(RuntimeError):  # the loop has closed
            try:
                while True:
                    time.sleep(_RENEW_S if self._view.is_own and not self._view.outage else _POLL_S)
                    if self._view.is_own and time.monotonic() - self._viewed_at > _HUNG_S:
                        supervisor.kill_worker()
                    loop.call_soon_threadsafe(self._update_view, self._election.step())
            except Exception as error:
                loop.call_soon_threadsafe(self._fail, error)

    def _update_view(self, view: LeaderView) -> None:
        before, self._view, self._viewed_at = self._view, view, time.monotonic()
        if view == before:
            return
        if view.term and not view.is_own:
            _log.info("Following %s, the leader of epoch %d", view.term.holder, view.term.epoch)
        # A leader that was paused or cut off never closes these. Their clients resume.
        for link, term in self._links.items():
            if term != view.term and view.outage != Outage.NO_DATABASE:
                link.close()
        self._changes.notify("")

    def _fail(self, error: BaseException) -> None:
        self._failure = error
        self._stop()

    async def _follow_until_elected(self, stack: AsyncExitStack) -> None:
        try:
            async with aclosing(self._ports):
                with self._changes.watch("") as changed:
                    while not self._view.is_own:
                        if self._view.term:
                            await self._ports.forward_to(relay.split_address(self._view.term.address)[0])
                        await changed.wait(_RENEW_S)
            await self._start_leading(stack)
        except Exception as error:
            self._fail(error)

    async def _start_leading(self, stack: AsyncExitStack) -> None:
        term = self._view.term
        assert term is not None
        try:
            db = await asyncio.to_thread(FencedDatabase, self._worker.url, term, supervisor.kill_worker)
        except DBAPIError as error:
            if pg_connect.is_outage(error.orig):
                supervisor.kill_worker()
            raise
        stack.callback(db.close)
        app = await stack.enter_async_context(self._lead(db))

        async def serve(connection: socket.socket, slot: Slot) -> None:
            link = relay.RelayConnection(*await asyncio.open_connection(sock=connection))
            handshaking = slot.stall()
            slot.stall, slot.drop = lambda: None if link.is_trusted else handshaking, link.close
            await relay.serve(app, term, link)

        assert self._election.listener is not None
        relayed = await stack.enter_async_context(TaskSet())
        relayed.spawn(Acceptor(self._election.listener, serve, relayed, _RELAY_SHARE).run())
        self._app = app
        self._changes.notify("")
        _log.info("Leading as %s, in epoch %d", term.holder, term.epoch)


def _unavailable(why: str | None) -> Response:
    """A reply in plain text, after which a client tries again. It would take JSON as final."""
    return PlainTextResponse(f"{why or Outage.NO_LEADER}\n", 503, {"Retry-After": "1"})
