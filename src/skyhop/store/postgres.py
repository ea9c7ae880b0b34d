"""The leader's database on PostgreSQL: fenced by the lease, and unharmed by a connection that breaks."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from sqlalchemy import Connection, Engine, create_engine
from sqlalchemy.exc import DataError, DBAPIError
from sqlalchemy.pool import NullPool

from skyhop.spec.errors import ApiServerConnectionError, InvalidTaskError
from skyhop.store import pg_connect
from skyhop.store.database import Database
from skyhop.store.lease import Term

T = TypeVar("T")

_log = logging.getLogger(__name__)
_RETRY_PAUSE_S = 0.2
_MAX_TRIES = 20  # a statement that ends its connection every time must not hold up all others for ever
_SET_UP_LOCK = 0x736B79686F70
_TOO_LARGE = "54000"

# The last statement of every transaction. One that has written locks the lease until it commits, so a
# takeover is either seen here or comes after, and stores its number, which tells whether it committed.
_FENCE = """
WITH signed AS (
    UPDATE lease SET last_commit = %(serial)s
    WHERE epoch = %(epoch)s AND txid_current_if_assigned() IS NOT NULL RETURNING 1
)
SELECT CASE WHEN txid_current_if_assigned() IS NULL THEN epoch = %(epoch)s
       ELSE EXISTS (SELECT FROM signed) END
FROM lease
"""
_LAST_COMMIT = "SELECT epoch, last_commit FROM lease FOR UPDATE"


class Deposed(ApiServerConnectionError):
    """Another replica leads now."""


def engine(url: str, name: str = "skyhop") -> Engine:
    return create_engine(
        "postgresql+psycopg://",
        creator=lambda: pg_connect.connect(url, name, idle_in_transaction_session_timeout="5min"),
        poolclass=NullPool,
        hide_parameters=True,
    )


def exclude_others(connection: Connection) -> None:
    """Locks other replicas out until the transaction ends, to make the tables before there is a lease."""
    connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_SET_UP_LOCK})")


class FencedDatabase(Database):
    """A transaction is applied once, and only while `term` lasts. In an outage it waits."""

    def __init__(self, url: str, term: Term, on_deposed: Callable[[], None] = lambda: None) -> None:
        self._term = term
        self._on_deposed = on_deposed
        self._serial = 0
        super().__init__(engine(url, term.session_name))

    def run_now(self, work: Callable[[Connection], T]) -> T:
        tries = 0
        while True:
            self._serial, tries, committing = self._serial + 1, tries + 1, False
            try:
                with self._connection.begin():
                    result = work(self._connection)
                    values = {"epoch": self._term.epoch, "serial": self._serial}
                    self._check(bool(self._connection.exec_driver_sql(_FENCE, values).scalar()))
                    committing = True
                return result
            except DBAPIError as error:
                cause = pg_connect.describe(error.orig)
                if isinstance(error, DataError) or getattr(error.orig, "sqlstate", None) == _TOO_LARGE:
                    problem = f"The database cannot hold a value in the request: {cause}."
                    raise InvalidTaskError(problem) from None
                if not pg_connect.is_outage(error.orig):
                    raise
                _log.warning("The connection to the database broke: %s", cause)
                if self._reconnect() == self._serial and committing:
                    return result
                if tries == _MAX_TRIES:
                    raise

    def _reconnect(self) -> int:
        """The number of the last transaction that was committed, once no other is in doubt."""
        connection = self._connection
        while True:
            connection.invalidate()
            try:
                with connection.begin():
                    # The database may not know yet that the old session's client is gone.
                    connection.exec_driver_sql(pg_connect.END_SESSIONS, (self._term.session_name,))
                    epoch, serial = connection.exec_driver_sql(_LAST_COMMIT).one()
                self._check(epoch == self._term.epoch)
                return int(serial)
            except DBAPIError as error:
                if not pg_connect.is_outage(error.orig):
                    raise
                time.sleep(_RETRY_PAUSE_S)

    def _check(self, still_leads: bool) -> None:
        if not still_leads:
            self._on_deposed()
            raise Deposed("Another replica of the server has taken over. Try again.")
