"""Which replica leads: the one row of `lease`, timed by PostgreSQL's clock alone.

Every call is one statement outside any transaction, so a replica that is paused here holds no lock.
"""

from __future__ import annotations

import os
import secrets
import socket
from dataclasses import dataclass, field
from typing import Any

import psycopg

from skyhop.store import pg_connect

DURATION_S = 6.0

_NOW = "extract(epoch FROM clock_timestamp())"


@dataclass(frozen=True)
class Term:
    """One replica's time as the leader."""

    epoch: int
    holder: str
    address: str  # where other replicas relay calls to
    secret: str = field(repr=False)  # by which the two ends of a relay know each other

    @property
    def session_name(self) -> str:
        """The name of the leader's database sessions, by which its successor ends them."""
        return f"skyhop leader {self.holder}"[:63]


@dataclass(frozen=True)
class LeaseState:
    term: Term
    expired: bool
    revision: str  # of the tables


class Lease:
    """Reads and writes the lease. Calls block, and after a `psycopg.Error` the next connects again."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._connection: psycopg.Connection[Any] | None = None

    def read(self) -> LeaseState:
        ((*term, expired, revision),) = self._query(
            f"SELECT epoch, holder, address, secret, expires_at < {_NOW}, version_num "
            "FROM lease, alembic_version"
        )
        return LeaseState(Term(*term), expired, revision)

    def take(self, expired: Term, holder: str, address: str) -> Term | None:
        """Takes an expired lease. None if another replica was quicker, or the old leader has renewed."""
        # A leader that was paused in a transaction would keep its locks for as long as it sleeps.
        self._query(pg_connect.END_SESSIONS, expired.session_name)
        term = Term(expired.epoch + 1, holder, address, secrets.token_hex(32))
        taken = self._query(
            "UPDATE lease SET epoch = %s, holder = %s, address = %s, secret = %s, last_commit = 0, "
            f"expires_at = {_NOW} + {DURATION_S} WHERE epoch = %s AND expires_at < {_NOW} RETURNING 1",
            *(term.epoch, term.holder, term.address, term.secret, expired.epoch),
        )
        return term if taken else None

    def renew(self, term: Term) -> bool:
        query = f"UPDATE lease SET expires_at = {_NOW} + {DURATION_S} WHERE epoch = %s AND holder = %s"
        return bool(self._query(f"{query} RETURNING 1", term.epoch, term.holder))

    def release(self, holder: str) -> None:
        """Ends the lease early. Call it only once the holder can no longer act."""
        self._query("UPDATE lease SET expires_at = 0 WHERE holder = %s RETURNING 1", holder)

    def local_host(self) -> str:
        """This machine's address on the way to the database, which other replicas can most likely reach."""
        with socket.socket(fileno=os.dup(self._connected().fileno())) as own:
            return "127.0.0.1" if own.family == socket.AF_UNIX else str(own.getsockname()[0])

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None

    def _connected(self) -> psycopg.Connection[Any]:
        if self._connection is None:
            self._connection = pg_connect.connect(self._url, "skyhop lease", statement_timeout="2s")
            self._connection.autocommit = True
        return self._connection

    def _query(self, query: str, *values: object) -> list[Any]:
        try:
            return self._connected().execute(query, values).fetchall()
        except psycopg.Error:
            self.close()
            raise
