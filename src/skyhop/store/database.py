"""The database connection, and the one thread that uses it."""

from __future__ import annotations

import asyncio
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from sqlalchemy import URL, Connection, Engine, create_engine, event, inspect, text
from sqlalchemy.engine.interfaces import DBAPIConnection
from sqlalchemy.exc import DatabaseError
from sqlalchemy.pool import StaticPool

from skyhop.spec.errors import SkyhopError
from skyhop.spec.exhaustion import exhausted_resource
from skyhop.store.writes import RowRef, Writes, run_and_record

T = TypeVar("T")

HEAD_REVISION = "0008"
_WAL_BYTES = 16 << 20  # what it shrinks back to after a large transaction


class Database:
    """Runs transactions one at a time, so reading a row and writing it back cannot race."""

    def __init__(self, engine: Engine, *, threaded: bool = True) -> None:
        """Without a thread, transactions run on the caller's: a simulation then repeats exactly."""
        self.on_commit: dict[str, Callable[[Writes], None]] = {}  # by the kind of row
        self._engine = engine
        self._thread = ThreadPoolExecutor(1, "database") if threaded else None
        self._connection = engine.connect()
        self.run_now(migrate)

    @classmethod
    def open(cls, path: Path | None, *, on_network_disk: bool = False, threaded: bool = True) -> Database:
        """SQLite at `path`, or in memory."""
        if path is not None:
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        engine = create_engine(
            URL.create("sqlite", database=str(path or ":memory:")),
            poolclass=StaticPool,
            connect_args={"check_same_thread": False, "isolation_level": None},
            hide_parameters=True,
        )
        # WAL needs shared memory, which a network file system cannot give.
        journal = (
            ["locking_mode=EXCLUSIVE", "journal_mode=DELETE"] if on_network_disk else ["journal_mode=WAL"]
        )

        @event.listens_for(engine, "connect")
        def configure(connection: DBAPIConnection, _: object) -> None:
            for pragma in (
                *journal,
                "synchronous=FULL",
                "secure_delete=ON",
                f"journal_size_limit={_WAL_BYTES}",
            ):
                connection.cursor().execute(f"PRAGMA {pragma}")

        @event.listens_for(engine, "begin")
        def begin(connection: Connection) -> None:
            # The driver would leave reads and schema changes outside the transaction.
            connection.exec_driver_sql("BEGIN")

        try:
            return cls(engine, threaded=threaded)
        except DatabaseError as error:
            advice = (
                f"Free some {lacking}"
                if (lacking := exhausted_resource(error))
                else "Restore it from a backup"
            )
            raise SkyhopError(f"Cannot open {path}: {error.orig}. {advice}.") from None

    async def run(self, work: Callable[[Connection], T], *, writer: RowRef | None = None) -> T:
        """Runs `work` in one transaction, and then tells `on_commit` of the rows that it wrote.

        A pass names its own row as the `writer`, which is left out so that it does not wake itself.
        """
        loop = asyncio.get_running_loop()

        def transact() -> T:
            result, writes = self.run_now(partial(run_and_record, work))
            if writer:
                writes.pop(writer, None)
            # From here and not by the caller, which may have been cancelled during the commit.
            if writes:
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(self._announce, writes)
            return result

        return transact() if self._thread is None else await loop.run_in_executor(self._thread, transact)

    def _announce(self, writes: Writes) -> None:
        for kind, listener in self.on_commit.items():
            if of_kind := {ref: row for ref, row in writes.items() if ref.kind == kind}:
                listener(of_kind)

    def run_now(self, work: Callable[[Connection], T]) -> T:
        """Runs `work` in one transaction on this thread, and wakes nobody. For when no controller runs."""
        with self._connection.begin():
            return work(self._connection)

    async def scrub(self) -> None:
        """Overwrite now what SQLite's files still hold of rows that have changed."""
        await self._run_on_sqlite("PRAGMA wal_checkpoint(TRUNCATE)")

    async def compact(self) -> None:
        """Rewrite SQLite's file, so that its free pages and the gaps in the others hold nothing."""
        await self._run_on_sqlite("VACUUM")
        await self.scrub()

    async def _run_on_sqlite(self, statement: str) -> None:
        """Runs a statement that cannot be part of a transaction."""

        def execute() -> None:
            try:
                self._connection.connection.cursor().execute(statement)
            except sqlite3.OperationalError as error:
                raise SkyhopError(f"Cannot rewrite the database: {error}.") from None

        if self._engine.dialect.name != "sqlite":
            return
        if self._thread is None:
            execute()
        else:
            await asyncio.get_running_loop().run_in_executor(self._thread, execute)

    def close(self) -> None:
        if self._thread is not None:
            self._thread.shutdown()
        self._connection.close()
        self._engine.dispose()


def migrate(connection: Connection, revision: str = HEAD_REVISION) -> None:
    current = None
    if inspect(connection).has_table("alembic_version"):
        current = connection.execute(text("SELECT version_num FROM alembic_version")).scalar()
    if current == revision:
        return
    if current is not None and current > HEAD_REVISION:
        raise SkyhopError("The database was written by a newer skyhop. Upgrade skyhop to open it.")
    # Alembic is slow to import, and most starts do not need it.
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "skyhop.store:migrations")
    command.upgrade(config, revision)
