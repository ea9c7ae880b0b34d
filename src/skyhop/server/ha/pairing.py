"""Which database goes with a state folder. Half of the state is in each, so a mismatch is refused."""

from __future__ import annotations

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from skyhop.common.files import exists, write_atomic
from skyhop.server.instance_lock import is_on_network_disk, try_lock
from skyhop.spec.errors import InvalidSkyPilotConfigError, NotSupportedError, SkyhopError
from skyhop.wire.home import Home

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from skyhop.store.database import Database

URL_VARIABLES = ("SKYHOP_DB_URL", "SKYPILOT_DB_CONNECTION_URI")

_log = logging.getLogger(__name__)
_HANDOVER_S = 60


def database_url(home: Home) -> str | None:
    """PostgreSQL's URL, or None for SQLite.

    A config that cannot be read is no reason to stay down: `open_sqlite` notices if it held the URL.
    """
    from importlib.util import find_spec

    from skyhop.spec.config import client_layers, merge, server_layer

    # Settings that are shared with SkyPilot may name its database, and must not hide state that is here.
    has_no_sqlite = not exists(sqlite_file(home))
    url = next(filter(None, map(os.environ.get, URL_VARIABLES if has_no_sqlite else URL_VARIABLES[:1])), None)
    with suppress(InvalidSkyPilotConfigError):
        url = url or server_layer(os.environ).data.get("db")
        own = (layer.data for layer in client_layers(os.environ, home.path) if layer.kind == "user")
        url = url or (merge(*own).get("db") if has_no_sqlite else None)
    if not url and not has_no_sqlite and os.environ.get(URL_VARIABLES[1]):
        _log.warning("%s is ignored, because %s holds a SQLite database", URL_VARIABLES[1], home.path)
    if url and find_spec("psycopg") is None:
        raise NotSupportedError("PostgreSQL needs a driver. Install skyhop with its extra `postgres`.")
    return url


def sqlite_file(home: Home) -> Path:
    return home.path / "state.db"


def marker(home: Home) -> Path:
    """The file with the installation's id, in a folder whose database is PostgreSQL."""
    return home.path / "postgres-installation"


def open_sqlite(home: Home) -> Database:
    from skyhop.store.database import Database

    if exists(marker(home)):
        raise SkyhopError(
            f"{home.path} belongs to a server on PostgreSQL. Give its URL in {URL_VARIABLES[0]}, or as `db` "
            "in a config file that `skyhop config show` can read. To move to SQLite, run `skyhop api backup` "
            "with the URL, then `skyhop api restore` with a new SKYHOP_HOME."
        )
    _lock_state_folder(home)
    return Database.open(sqlite_file(home), on_network_disk=is_on_network_disk(home.path))


def _lock_state_folder(home: Home) -> None:
    """Locks the state folder if the run folder is apart, as in a pod: the server's own lock misses it."""
    shared = Home(home.path)
    if shared.run == home.run:
        return
    shared.make()
    if not try_lock(shared.server_lock):
        _log.info("Waiting for the server that is using %s to end", home.path)
        if not try_lock(shared.server_lock, _HANDOVER_S):
            raise SkyhopError(
                f"Another server is using {home.path}. SQLite admits one; replicas need {URL_VARIABLES[0]}."
            )


def pair(home: Home, db: Connection) -> None:
    """Checks that the database goes with the folder, or makes its tables. The leader runs migrations."""
    from sqlalchemy import inspect

    from skyhop.store import postgres, rows
    from skyhop.store.database import migrate

    if not inspect(db).has_table("lease"):
        postgres.exclude_others(db)
    marked = marker(home).read_text().strip() if exists(marker(home)) else None
    if inspect(db).has_table("lease"):
        if marked != (installation := rows.installation(db)):
            raise SkyhopError(
                f"{home.path} is not the state folder of this database's server. Every replica needs the "
                "same SKYHOP_HOME, on a shared disk, because logs, uploads and keys are there. If that "
                f"folder is lost for good, write {installation} into {marker(home)} to go on without it."
            )
    elif exists(sqlite_file(home)):
        raise SkyhopError(
            f"{home.path} belongs to a server on SQLite, and the PostgreSQL database is empty. To move, run "
            "`skyhop api backup FILE` without the URL, then `skyhop api restore FILE` with the URL and a new "
            "SKYHOP_HOME."
        )
    elif marked and exists(home.path / "files"):
        raise SkyhopError(
            f"The database is empty, but {home.path} has been used with another. Correct the URL, or set "
            "SKYHOP_HOME to a new folder, in which `skyhop api restore` can also bring a backup back."
        )
    elif inspect(db).has_table("alembic_version"):
        raise SkyhopError("The database holds another program's tables. Give skyhop a database of its own.")
    else:
        migrate(db)
        mark(home, rows.installation(db))


def mark(home: Home, installation: str) -> None:
    write_atomic(marker(home), f"{installation}\n".encode(), mode=0o644)
