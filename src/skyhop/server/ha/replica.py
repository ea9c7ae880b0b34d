"""The application of a server on PostgreSQL: the real one while it leads, and until then a relay to that."""

from __future__ import annotations

import asyncio
import logging
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, closing, suppress

from sqlalchemy.exc import DBAPIError
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from skyhop.server.accepting import Acceptor, Slot
from skyhop.server.guard import is_on_socket
from skyhop.server.ha import relay, supervisor
from skyhop.server.ha.election import NO_DATABASE, NO_LEADER, Election, View
from skyhop.server.ha.ports import Ports
from skyhop.spec.exhaustion import exhausted_resource, server_exhausted_message
from skyhop.store import pg_connect
from skyhop.store.database import Database
from skyhop.store.lease import Term
from skyhop.store.postgres import FencedDatabase
from skyhop.store.signals import Signals
from skyhop.wire.home import Home

Lead = Callable[[Database], AbstractAsyncContextManager[ASGIApp]]

_log = logging.getLogger(__name__)
_POLL_S = 0.5
_RENEW_S = 1.0
_HOLD_S = 10  # how long a call waits for a leader, which covers a takeover
_HUNG_S = 30  # a leader whose event loop stands still for this long stops renewing
_RELAY_SHARE = 1 / 4  # of the open-file limit
_UNREACHABLE = "this replica cannot reach the one that leads"


class Replica:
    def __init__(self, home: Home, worker: supervisor.Worker, lead: Lead, stop: Callable[[], None]) -> None:
        self._worker, self._lead, self._stop = worker, lead, stop
        self._election = Election(home, worker)
        self._ports = Ports(home)
        self._view = View(trouble=NO_DATABASE)
        self._viewed_at = time.monotonic()
        self._changes = Signals()
        self._app: ASGIApp | None = None
        self._lines: dict[relay.Line, Term] = {}
        self._failure: BaseException | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[ASGIApp]:
        # The first look is awaited, so that whoever starts the server is told what is wrong.
        self._see(await asyncio.to_thread(self._election.step))
        threading.Thread(target=self._watch, args=(asyncio.get_running_loop(),), daemon=True).start()
        async with AsyncExitStack() as stack:
            if self._view.is_own:
                await self._take_office(stack)
            else:
                waiting = asyncio.create_task(self._await_office(stack))
                stack.callback(waiting.cancel)
            yield self
        if self._failure:
            raise self._failure

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if own := self._own_answer(scope):
            await own(scope, receive, send)
            return
        deadline, trouble = time.monotonic() + _HOLD_S, ""
        with self._changes.watch("") as changed:
            while time.monotonic() < deadline and (trouble := self._trouble()) != NO_DATABASE:
                if self._app:
                    break
                if not trouble and (term := self._view.term):
                    if await self._relay(term, scope, receive, send):
                        return
                    trouble = _UNREACHABLE
                await changed.wait(_POLL_S)
        await (_unavailable(trouble) if trouble or not self._app else self._app)(scope, receive, send)

    def _own_answer(self, scope: Scope) -> Response | None:
        """What is asked of this very replica."""
        call = scope.get("method"), scope["path"]
        if call == ("GET", "/api/v1/live"):
            return JSONResponse({"status": "live"})
        if call == ("GET", "/api/v1/ready"):
            ready = {"status": "ready", "role": "leader" if self._app else "follower"}
            return _unavailable(trouble) if (trouble := self._trouble()) else JSONResponse(ready)
        if call == ("POST", "/api/v1/server/stop") and is_on_socket(scope):
            self._stop()
            return JSONResponse(None)
        return None

    def _trouble(self) -> str:
        if time.monotonic() - self._viewed_at > _HOLD_S:  # the database hangs
            return NO_DATABASE
        return self._view.trouble or (NO_LEADER if self._view.is_own and not self._app else "")

    async def _relay(self, term: Term, scope: Scope, receive: Receive, send: Send) -> bool:
        """False if the leader was not reached, and the call is untouched."""
        try:
            line = await relay.dial(term)
        except relay.BROKEN as error:
            if not (lacking := exhausted_resource(error)):
                return False
            _log.warning("Cannot relay a call", exc_info=error)
            await _unavailable(server_exhausted_message(lacking))(scope, receive, send)
            return True
        has_begun = False

        async def pass_on(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        self._lines[line] = term
        try:
            await relay.forward(line, scope, receive, pass_on)
        except relay.BROKEN:
            if not has_begun:
                await _unavailable("the connection to the replica that leads was lost")(scope, receive, send)
        finally:
            del self._lines[line]
            line.close()
        return True

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(RuntimeError):  # the loop has closed
            try:
                while True:
                    time.sleep(_RENEW_S if self._view.is_own and not self._view.trouble else _POLL_S)
                    if self._view.is_own and time.monotonic() - self._viewed_at > _HUNG_S:
                        supervisor.abdicate()
                    loop.call_soon_threadsafe(self._see, self._election.step())
            except Exception as error:
                loop.call_soon_threadsafe(self._fail, error)

    def _see(self, view: View) -> None:
        before, self._view, self._viewed_at = self._view, view, time.monotonic()
        if view == before:
            return
        if view.term and not view.is_own:
            _log.info("Following %s, the leader of epoch %d", view.term.holder, view.term.epoch)
        # A leader that was paused or cut off never closes these. Their clients resume.
        for line, term in self._lines.items():
            if term != view.term and view.trouble != NO_DATABASE:
                line.close()
        self._changes.notify("")

    def _fail(self, error: BaseException) -> None:
        self._failure = error
        self._stop()

    async def _await_office(self, stack: AsyncExitStack) -> None:
        try:
            with self._changes.watch("") as changed, closing(self._ports):
                while not self._view.is_own:
                    if self._view.term:
                        await self._ports.lead_to(relay.split(self._view.term.address)[0])
                    await changed.wait(_RENEW_S)
            await self._take_office(stack)
        except Exception as error:
            self._fail(error)

    async def _take_office(self, stack: AsyncExitStack) -> None:
        term = self._view.term
        assert term is not None
        try:
            db = await asyncio.to_thread(FencedDatabase, self._worker.url, term, supervisor.abdicate)
        except DBAPIError as error:
            if pg_connect.is_outage(error.orig):
                supervisor.abdicate()
            raise
        stack.callback(db.close)
        app = await stack.enter_async_context(self._lead(db))

        async def answer(connection: socket.socket, slot: Slot) -> None:
            line = relay.Line(*await asyncio.open_connection(sock=connection))
            greeting = slot.stall()
            slot.stall, slot.drop = lambda: None if line.is_trusted else greeting, line.close
            await relay.answer(app, term, line)

        assert self._election.listener is not None
        accepting = asyncio.create_task(Acceptor(self._election.listener, answer, share=_RELAY_SHARE).run())
        stack.callback(accepting.cancel)
        self._app = app
        self._changes.notify("")
        _log.info("Leading as %s, in epoch %d", term.holder, term.epoch)


def _unavailable(why: str) -> Response:
    """Not JSON, which clients take for a verdict: this they try again."""
    return PlainTextResponse(f"{why or NO_LEADER}\n", 503, {"Retry-After": "1"})
