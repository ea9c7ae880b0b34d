"""Real PostgreSQL from `lab/postgres-lab`, which the fixtures start unless it runs."""

import secrets
import subprocess
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import psycopg
import pytest

from skyhop.store import postgres
from skyhop.store.database import Database
from skyhop.store.lease import Lease
from tests.ports import free_port

SCRIPT = Path(__file__).parent.parent / "lab" / "postgres-lab"

_EMPTY_THE_TABLES = """
DO $$ DECLARE name text; BEGIN
    FOR name IN SELECT tablename FROM pg_tables
                WHERE schemaname = 'public' AND tablename NOT IN ('alembic_version', 'lease') LOOP
        EXECUTE format('DELETE FROM %I', name);
    END LOOP;
    PERFORM setval(oid, 1, false) FROM pg_class WHERE relkind = 'S';
END $$
"""


def lab(*args):
    done = subprocess.run([SCRIPT, *map(str, args)], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, f"these tests need root and Debian's packages: {done.stderr}"
    return done.stdout.strip()


def sql(url, statement, *values):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, values or None)
        return cursor.fetchall() if cursor.description else None


@cache
def _shared():
    return lab("up")


@contextmanager
def empty_database():
    """Its URL."""
    name = f"test_{secrets.token_hex(6)}"
    sql(_shared(), f"CREATE DATABASE {name}")
    try:
        yield f"{_shared().rpartition('/')[0]}/{name}"
    finally:
        sql(_shared(), f"DROP DATABASE {name} WITH (FORCE)")


def take_lease(url, holder="a test"):
    """Whoever holds it."""
    with closing(Lease(url)) as lease:
        lease.release(lease.read().term.holder)
        return lease.take(lease.read().term, holder, "127.0.0.1:1")


class OwnServer:
    """For a test that breaks it, or that reaches it from another lab."""

    def __init__(self, host="127.0.0.1"):
        self._place = (f"test-{secrets.token_hex(4)}", host, free_port(host))
        self.url = self.start()

    def start(self):
        return lab("start", *self._place)

    def crash(self):
        lab("crash", self._place[0])

    def close(self):
        lab("remove", self._place[0])


@pytest.fixture
def postgres_url():
    with empty_database() as url:
        yield url


@pytest.fixture(scope="session")
def reused_url():
    with empty_database() as url:
        Database(postgres.engine(url)).close()
        yield url


@pytest.fixture
def tables_url(reused_url):
    """A database with empty tables, which is much quicker to get than a new one."""
    sql(reused_url, _EMPTY_THE_TABLES)
    return reused_url


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.lab)])
def db(request):
    """A server's database, of each kind."""
    url = request.getfixturevalue("tables_url") if request.param == "postgres" else None
    with closing(postgres.FencedDatabase(url, take_lease(url)) if url else Database.open(None)) as opened:
        yield opened
