"""Connections to PostgreSQL that soon notice a dead or silent peer, and errors that show no password."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict

from skyhop.spec.errors import InvalidSkyPilotConfigError
from skyhop.spec.exhaustion import exhausted_resource

T = TypeVar("T")

# Ends the other sessions of one name. An account may do that to its own.
END_SESSIONS = (
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = %s "
    "AND datname = current_database() AND usename = session_user AND pid <> pg_backend_pid()"
)

# The URL may say otherwise.
_DEFAULTS: dict[str, Any] = {
    "connect_timeout": 2,
    "keepalives_idle": 2,
    "keepalives_interval": 1,
    "keepalives_count": 2,
    "tcp_user_timeout": 4000,
    "target_session_attrs": "read-write",
    "client_encoding": "utf8",
}
_CHECK_S = 5
# Whether a session of one name has been running a statement for a while, and not waiting for its client.
_IS_WORKING = (
    "SELECT FROM pg_stat_activity WHERE application_name = %s AND datname = current_database() "
    "AND state = 'active' AND wait_event_type IS DISTINCT FROM 'Client' "
    "AND query_start < now() - interval '3 s'"
)
_NO_ROOM = re.compile(r"[Tt]oo many|slots")  # a failure to connect has no code
_PASSING = re.compile(r"starting up|shutting down|recovery|too many|slots|not yet accepting|not accepting")


def parse(url: str) -> dict[str, Any]:
    scheme, _, rest = url.strip().partition("://")
    if re.fullmatch(r"postgres(ql)?(\+\w+)?", scheme.lower()) and rest.partition("?")[0].count("@") < 2:
        try:
            found = conninfo_to_dict(f"postgresql://{rest}")
            # A password with a slash in it is read as a port, which errors would then quote.
            if re.fullmatch(r"[\d,]*", str(found.get("port", ""))) and "@" not in str(found.get("dbname")):
                return found
        except (psycopg.Error, UnicodeError):
            pass
    raise InvalidSkyPilotConfigError(
        "The database's URL is not valid. Write postgresql:// and then USER:PASSWORD@HOST:PORT/DATABASE, "
        "with @ / : ? and % in the password percent-encoded."
    )


class _WatchedConnection(psycopg.Connection[Any]):
    """Breaks when a reply is overdue and the database is not working on it.

    TCP's keepalive does not notice a stuck proxy, which answers it.
    """

    is_working: Callable[[], bool] = staticmethod(lambda: False)

    def wait(self, gen: PQGen[T], *args: Any, **options: Any) -> T:
        return super().wait(self._watching(gen), *args, **options)

    def _watching(self, gen: PQGen[T]) -> PQGen[T]:
        """Times a wait. psycopg resumes it with the socket's state, or with none several times a second."""
        quiet_since, misses = time.monotonic(), 0
        try:
            wanted = next(gen)
            while True:
                if ready := (yield wanted):
                    quiet_since, misses = time.monotonic(), 0
                elif time.monotonic() - quiet_since > _CHECK_S:
                    # Twice, because the statement may have ended just now.
                    misses, quiet_since = 0 if self.is_working() else misses + 1, time.monotonic()
                    if misses == 2:
                        self.close()
                        raise psycopg.OperationalError("the connection went silent")
                wanted = gen.send(ready)
        except StopIteration as end:
            result: T = end.value
            return result


def _is_working(url: str, name: str) -> bool:
    try:
        with _open(url, "skyhop check") as other:
            return other.execute(_IS_WORKING, (name,)).fetchone() is not None
    except (psycopg.Error, OSError) as error:
        # With no room for this connection, here or there, nothing is known against the other one.
        return bool(exhausted_resource(error) or _NO_ROOM.search(str(error)))


def _open(url: str, name: str) -> _WatchedConnection:
    return _WatchedConnection.connect(**{**_DEFAULTS, **parse(url), "application_name": name})


def connect(url: str, name: str, **settings: str) -> psycopg.Connection[Any]:
    connection = _open(url, name)
    connection.is_working = partial(_is_working, url, name)
    for setting, value in settings.items():
        connection.execute("SELECT set_config(%s, %s, false)", (setting, value))
    connection.commit()
    return connection


def is_outage(error: BaseException | None) -> bool:
    """Whether the connection is at fault, and not the statement."""
    if not isinstance(error, psycopg.Error):
        return False
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError | psycopg.InterfaceError)
    # Connection errors, a shutdown, a primary that has become a standby, and a session that idled too long.
    return error.sqlstate.startswith(("08", "57P", "25006", "25P03"))


def is_refusal(error: BaseException | None) -> bool:
    """Whether the database answered, and waiting will not change the answer."""
    message = str(error)
    return not is_outage(error) or (
        ("FATAL" in message or "fe_sendauth" in message) and not _PASSING.search(message)
    )


def describe(error: BaseException | None) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return " ".join(lines[0].removeprefix("connection failed: ").split()).rstrip(".")
