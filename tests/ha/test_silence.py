"""The connections inside a server on PostgreSQL, when they go silent."""

import asyncio
import os
from contextlib import closing
from urllib.parse import urlsplit

import psycopg
import pytest

from skyhop.server.ha import relay
from skyhop.store import pg_connect, rows
from skyhop.store.lease import Lease, Term
from skyhop.store.postgres import FencedDatabase
from skyhop.wire.requests import Event
from tests.e2e.relay import Relay
from tests.postgres_lab import reused_url, sql, tables_url, take_lease  # noqa: F401


@pytest.fixture
def proxied(tables_url, monkeypatch):  # noqa: F811
    """A relay to the database, and the URL through it."""
    monkeypatch.setattr(pg_connect, "_CHECK_S", 1.6)
    parts = urlsplit(tables_url)
    with Relay(parts.hostname, parts.port) as made:
        yield made, tables_url.replace(f"{parts.hostname}:{parts.port}", f"127.0.0.1:{made.port}")


@pytest.mark.lab
def test_a_transaction_goes_on_over_a_new_connection(tables_url, proxied):  # noqa: F811
    proxy, url = proxied
    with closing(FencedDatabase(url, take_lease(tables_url))) as db:
        proxy.silence()
        db.run_now(lambda connection: rows.add_events(connection, "subject", [Event(0, "span", "once")]))
    assert sql(tables_url, "SELECT count(*) FROM events") == [(1,)]


@pytest.mark.lab
def test_a_follower_reads_the_lease_again(proxied):
    proxy, url = proxied
    with closing(Lease(url)) as lease:
        before = lease.read().term
        proxy.silence()
        with pytest.raises(psycopg.OperationalError, match="silent"):
            lease.read()
        assert lease.read().term == before


@pytest.mark.lab
def test_a_long_statement_is_not_silence(proxied):
    with pg_connect.connect(proxied[1], "a long statement") as connection:
        assert connection.execute("SELECT 1 FROM pg_sleep(7)").fetchall() == [(1,)]


@pytest.mark.lab
def test_nor_is_it_when_the_database_has_no_room_for_the_check(tables_url, monkeypatch):  # noqa: F811
    monkeypatch.setattr(pg_connect, "_CHECK_S", 0.1)
    role = f"one_{os.urandom(4).hex()}"
    sql(tables_url, f"CREATE ROLE {role} LOGIN PASSWORD 'one' CONNECTION LIMIT 1")
    url = f"postgresql://{role}:one@{tables_url.rpartition('@')[2]}"
    try:
        with pg_connect.connect(url, "a long statement") as connection:
            assert connection.execute("SELECT 1 FROM pg_sleep(2)").fetchall() == [(1,)]
    finally:
        sql(tables_url, f"DROP ROLE {role}")


def test_both_replicas_end_a_relayed_call_whose_line_is_silent(monkeypatch):
    monkeypatch.setattr(relay, "HEARTBEAT_S", 0.05)
    monkeypatch.setattr(relay, "SILENCE_S", 2)

    async def scenario():
        heard, has_begun = asyncio.Queue(), asyncio.Event()

        async def stream(scope, receive, send):
            await send({"type": "http.response.start"})
            heard.put_nowait((await receive())["type"])

        async def begin(message):
            has_begun.set()

        leader = await asyncio.start_server(
            lambda *ends: relay.serve(stream, term, relay.RelayConnection(*ends)), "127.0.0.1", 0
        )
        with closing(leader), Relay(*leader.sockets[0].getsockname()) as proxy:
            term = Term(1, "leader", f"127.0.0.1:{proxy.port}", "secret")
            line, scope = await relay.connect(term), {"type": "http", "headers": [], "path": "/"}
            call = asyncio.create_task(relay.forward(line, scope, asyncio.Event().wait, begin))
            await has_begun.wait()
            proxy.silence()
            with pytest.raises(TimeoutError):
                await call
            assert await heard.get() == "http.disconnect"

    asyncio.run(scenario())
