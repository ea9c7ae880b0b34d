"""A worker's dealings with the lease, on a thread of their own so that a busy server still renews it."""

from __future__ import annotations

import logging
import os
import socket
import time
from dataclasses import dataclass

import psycopg
from sqlalchemy.exc import DBAPIError

from skyhop.server.ha import pairing, supervisor
from skyhop.spec.errors import SkyhopError
from skyhop.store import pg_connect, postgres
from skyhop.store.database import HEAD_REVISION
from skyhop.store.lease import DURATION_S, Lease, Term
from skyhop.wire.home import Home

ADDRESS_VARIABLE = "SKYHOP_REPLICA_ADDRESS"
NO_DATABASE = "the server cannot reach its database"
NO_LEADER = "no replica of the server leads yet"
TOO_OLD = "the database was written by a newer skyhop, so this replica cannot lead; upgrade it"

_log = logging.getLogger(__name__)
# A leader ends this long before its lease does: clocks drift, and a call that it sent may be on its way.
_MARGIN_S = 1.0


@dataclass(frozen=True)
class View:
    """Who leads, or else why nobody does."""

    term: Term | None = None
    is_own: bool = False
    trouble: str = ""


class Election:
    def __init__(self, home: Home, worker: supervisor.Worker) -> None:
        self.listener: socket.socket | None = None  # for relayed calls
        self._home, self._worker = home, worker
        self._lease = Lease(worker.url)
        self._address = ""
        self._own: Term | None = None
        self._complaint = ""

    def step(self) -> View:
        """Blocks. Raises what waiting cannot cure."""
        try:
            if self.listener is None:
                self._join()
            view = self._renew(self._own) if self._own else self._contend()
        except (psycopg.Error, DBAPIError) as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            said = pg_connect.describe(cause)
            if self.listener is None and self._worker.is_first and pg_connect.is_refusal(cause):
                raise SkyhopError(f"Cannot use the database: {said}. Check its URL.") from None
            if said != self._complaint:
                _log.warning("Waiting for the database: %s", said)
            self._complaint = said
            return View(self._own, self._own is not None, NO_DATABASE)
        if self._complaint:
            _log.info("The database is back")
        self._complaint = ""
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

    def _contend(self) -> View:
        standing = self._lease.read()
        if not standing.expired and standing.term.holder == self._worker.predecessor:
            self._lease.release(self._worker.predecessor)
            standing = self._lease.read()
        # A take whose reply was lost is left to run out.
        if not standing.expired and standing.term.holder != self._worker.name:
            return View(standing.term)
        if standing.revision > HEAD_REVISION:
            return View(trouble=TOO_OLD)
        asked_at = time.monotonic()
        if standing.expired:
            self._own = self._lease.take(standing.term, self._worker.name, self._address)
        if self._own is None:
            return View(trouble=NO_LEADER)
        supervisor.live_until(asked_at + DURATION_S - _MARGIN_S)
        return View(self._own, is_own=True)

    def _renew(self, term: Term) -> View:
        asked_at = time.monotonic()
        if not self._lease.renew(term):
            supervisor.abdicate()
        supervisor.live_until(asked_at + DURATION_S - _MARGIN_S)
        return View(term, is_own=True)


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    has_port = port.isdecimal() and host and (":" not in host or host.endswith("]"))
    return (host.strip("[]"), int(port)) if has_port else (address.strip("[]"), 0)
