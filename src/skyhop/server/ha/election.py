"""Takes and renews the leader's lease. It runs on its own thread, so that a busy server still renews."""

from __future__ import annotations

import logging
import os
import socket
import time
from dataclasses import dataclass
from enum import StrEnum

import psycopg
from sqlalchemy.exc import DBAPIError

from skyhop.server.ha import pairing, supervisor
from skyhop.spec.errors import SkyhopError
from skyhop.store import pg_connect, postgres
from skyhop.store.database import HEAD_REVISION
from skyhop.store.lease import DURATION_S, Lease, Term
from skyhop.wire.home import Home

ADDRESS_VARIABLE = "SKYHOP_REPLICA_ADDRESS"

_log = logging.getLogger(__name__)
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
