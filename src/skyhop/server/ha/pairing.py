"""Which database goes with a state folder. Half of the state is in each, so a mismatch is refused."""

from __future__ import annotations

import fcntl
import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from skyhop.common.files import exists
from skyhop.server.instance_lock import is_on_network_disk
from skyhop.spec.errors import InvalidSkyPilotConfigError, NotSupportedError, SkyhopError
from skyhop.wire.home import Home

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from skyhop.store.database import Database

URL_VARIABLES = ("SKYHOP_DB_URL", "SKYPILOT_DB_CONNECTION_URI")

_log = logging.getLogger(__name__)
_HANDOVER_S = 60


def database_url(home: Home) -> str | None:
    """None for SQLite. A config that cannot be read is no reason to stay down: `open_sqlite` would notice."""
    from importlib.util import find_spec

    from skyhop.spec.config import client_layers, merge, server_layer

    # Settings that are shared with SkyPilot may name its database, and must not hide state that is here.
    is_open_to_any = not exists(sqlite_file(home))
    url = next(
        filter(None, map(os.environ.get, URL_VARIABLES if is_open_to_any else URL_VARIABLES[:1])), None
    )
    with suppress(InvalidSkyPilotConfigError):
        url = url or server_layer(os.environ).data.get("db")
        own = (layer.data for layer in client_layers(os.environ, home.path) if layer.kind == "user")
        url = url or (merge(*own).get("db") if is_open_to_any else None)
    if not url and not is_open_to_any and os.environ.get(URL_VARIABLES[1]):
        _log.warning("%s is ignored, because %s holds a SQLite database", URL_VARIABLES[1], home.path)
    if url and find_spec("psycopg") is None:
        raise NotSupportedError("PostgreSQL needs a driver. Install skyhop with its extra `postgres`.")
    return url


def sqlite_file(home: Home) -> Path:
    return home.path / "state.db"


def marker(home: Home) -> Path:
    """Holds the id of the installation, in a folder whose database is PostgreSQL."""
    return home.path / "postgres-installation"


def open_sqlite(home: Home) -> Database:
    from skyhop.store.database import Database

    if exists(marker(home)):
        raise SkyhopError(
            f"{home.path} belongs to a server on PostgreSQL. Give its URL in {URL_VARIABLES[0]}, or as `db` "
            "in a config file that `skyhop config show` can read. To move to SQLite, run `skyhop api backup` "
            "with the URL, then `skyhop api restore` with a new SKYHOP_HOME."
        )
    lock_folder(home, _HANDOVER_S)
    return Database.open(sqlite_file(home), on_network_disk=is_on_network_disk(home.path))


def lock_folder(home: Home, patience_s: float) -> None:
    """For good. With a run folder apart, as in a pod, the server's own lock does not cover the state."""
    shared = Home(home.path)
    if shared.run == home.run:
        return None
    shared.make()
    lock, deadline = os.open(shared.server_lock, os.O_CREAT | os.O_RDWR, 0o600), time.monotonic() + patience_s
    told = False
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if time.monotonic() > deadline:
            raise SkyhopError(
                f"Another server is using {home.path}. SQLite admits one; replicas need {URL_VARIABLES[0]}."
            )
        if not told:
            _log.info("Waiting for the server that is using %s to end", home.path)
        told = True
        time.sleep(0.1)


def pair(home: Home, db: Connection) -> None:
    """Makes the tables in an empty PostgreSQL database. Later migrations are the leader's to run."""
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
    with open(marker(home), "w") as file:
        print(installation, file=file, flush=True)
        os.fsync(file)
