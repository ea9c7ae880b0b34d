"""The lease, the fence, and connections that break at the worst moment."""

import socket
import threading
from contextlib import closing, suppress
from urllib.parse import urlsplit

import pytest

from skyhop.spec.errors import InvalidSkyPilotConfigError, InvalidTaskError
from skyhop.store import pg_connect, postgres, rows
from skyhop.store.database import Database
from skyhop.store.lease import Lease
from skyhop.store.postgres import Deposed, FencedDatabase
from skyhop.wire.requests import Event
from tests.postgres_lab import empty_database, sql, take_lease
from tests.simulation.scenario import run_seed


def add_event(connection):
    rows.add_events(connection, "subject", [Event(0, "span", "once")])


def events(url):
    return sql(url, "SELECT count(*) FROM events")[0][0]


@pytest.mark.parametrize(
    "url",
    [
        "mysql://u:hunter2@h/d",
        "postgresql://u:hunter2@x@h/d",
        "postgresql://u:hunter2/x@h/d",
        "postgresql://u:hunter2%zz@h/d",
        "postgresql://u:hunter2@h/d?nonsense=1",
        "hunter2",
    ],
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(InvalidSkyPilotConfigError, match="percent-encoded") as refusal:
        pg_connect.parse(url)
    assert "hunter2" not in str(refusal.value)


def test_urls_as_people_have_them():
    wanted = {"user": "u", "password": "p@", "host": "a,b", "port": "1,2", "dbname": "d"}
    for scheme in ("postgres", "postgresql+psycopg2", "PostgreSQL"):
        assert pg_connect.parse(f"{scheme}://u:p%40@a:1,b:2/d\r\n") == wanted


@pytest.mark.lab
def test_a_lease_is_taken_once_and_only_when_it_has_run_out(tables_url):
    first = take_lease(tables_url, "first")
    with closing(Lease(tables_url)) as lease:
        assert not lease.read().expired
        assert lease.take(first, "second", "h:1") is None
        lease.release("first")
        assert lease.take(first, "second", "h:1").epoch == first.epoch + 1
        lease.release("first")
        assert lease.take(first, "third", "h:1") is None
        assert not lease.renew(first)
        assert not lease.read().expired


@pytest.mark.lab
@pytest.mark.parametrize("work", [add_event, rows.find_clusters])
def test_a_deposed_leader_neither_writes_nor_reads(tables_url, work):
    with closing(FencedDatabase(tables_url, take_lease(tables_url))) as old:
        sql(tables_url, "UPDATE lease SET epoch = epoch + 1")
        with pytest.raises(Deposed):
            old.run_now(work)
    assert events(tables_url) == 0


@pytest.mark.lab
def test_a_transaction_that_was_left_open_neither_blocks_nor_commits(tables_url):
    def pause_holding_locks(connection):
        add_event(connection)
        connection.exec_driver_sql("UPDATE lease SET last_commit = 99")  # as between the fence and the commit
        with closing(Lease(tables_url)) as lease:
            assert lease.take(term, "new", "h:1")

    term = take_lease(tables_url)
    sql(tables_url, "UPDATE lease SET expires_at = 0")
    with closing(FencedDatabase(tables_url, term)) as old, pytest.raises(Deposed):
        old.run_now(pause_holding_locks)
    assert events(tables_url) == 0


class Saboteur:
    """A proxy that, once armed, hangs up on the client at its next COMMIT."""

    def __init__(self, url):
        self.armed = None
        self._database = urlsplit(url).hostname, urlsplit(url).port
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        port = self._sockets[0].getsockname()[1]
        self.url = url.replace(f":{self._database[1]}/", f":{port}/")
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while client := self._sockets[0].accept()[0]:
                self._sockets += [client, server := socket.create_connection(self._database)]
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                # The database's answer to a COMMIT is a message of type C.
                if self.armed and b"COMMIT" in data and data.startswith(b"C") == (self.armed == "reply"):
                    client, self.armed = target if self.armed == "reply" else source, None
                    client.shutdown(socket.SHUT_RDWR)  # and the database is not told
                    return
                target.sendall(data)

    def close(self):
        for each in self._sockets:
            with closing(each), suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


@pytest.mark.lab
@pytest.mark.parametrize(("lost", "runs"), [("commit", 2), ("reply", 1)])
def test_a_commit_that_is_cut_off_is_applied_once(tables_url, lost, runs):
    ran = []
    with (
        closing(Saboteur(tables_url)) as proxy,
        closing(FencedDatabase(proxy.url, take_lease(tables_url))) as db,
    ):
        proxy.armed = lost
        assert db.run_now(lambda c: (add_event(c), ran.append(1), "result")[-1]) == "result"
        assert proxy.armed is None
    assert (len(ran), events(tables_url)) == (runs, 1)


@pytest.mark.lab
def test_a_value_that_postgres_cannot_hold_is_the_callers_mistake(tables_url):
    with closing(FencedDatabase(tables_url, take_lease(tables_url))) as db:
        with pytest.raises(InvalidTaskError, match="cannot hold a value"):
            db.run_now(lambda c: rows.live_cluster(c, "nul\0"))
        db.run_now(add_event)


@pytest.mark.lab
def test_the_simulation_goes_the_same_way_on_postgres(monkeypatch):
    on_sqlite = run_seed(3)
    with empty_database() as url:
        monkeypatch.setattr(Database, "open", lambda *_, **__: Database(postgres.engine(url), threaded=False))
        assert run_seed(3) == on_sqlite
