"""A server at its limits sheds load, says so once, and recovers by itself."""

import errno
import resource
import socket
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from sqlalchemy.exc import OperationalError

from skyhop.server.__main__ import _was_removed
from skyhop.server.instance_lock import publish
from skyhop.spec.exhaustion import exhausted_resource
from skyhop.store import rows
from skyhop.store.database import Database
from skyhop.wire.home import Address, Home
from skyhop.wire.requests import Event
from tests.team.servers import TeamServer, fetch
from tests.waiting import until

STALLED = {
    "nothing": b"",
    "half a head": b"GET /api/v1/health HTTP/1.1\r\nHost: 127.0.0.1\r\nX-",
    "half a body": b"POST /api/v1/login/token HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 99\r\n\r\n{",
}


@pytest.fixture(scope="module")
def _server(tmp_path_factory):
    made = TeamServer(tmp_path_factory.mktemp("limits"), {"rbac": {"allow": ["local"]}})
    made.pid, made.port = made.owner.home.address().pid, urlsplit(made.url).port
    yield made
    assert made.owner.home.address().pid == made.pid
    made.close()


@pytest.fixture
def server(_server):
    before = resource.prlimit(_server.pid, resource.RLIMIT_NOFILE)
    _server.limit_files = lambda soft: resource.prlimit(
        _server.pid, resource.RLIMIT_NOFILE, (soft, before[1])
    )
    yield _server
    _server.limit_files(before[0])


def connect(server, stack, sent=b""):
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=90))
    connection.sendall(sent)
    return connection


def test_a_crowd_of_stalled_connections_locks_nobody_out(server):
    server.limit_files(128)
    with ExitStack() as stack:
        for sent in [*STALLED.values()] * 60:
            connect(server, stack, sent)
        assert "hello" in server.client("admin").run("launch", "-y", "--infra", "local", "echo hello").out
        server.owner.run("status")
    log = server.owner.home.server_log.read_text()
    assert (log.count("make way"), log.count("out of open files")) == (1, 0), log


def test_past_its_cap_of_followers_it_says_so_and_still_answers_calls(server):
    server.owner.run("launch", "-y", "-d", "-c", "busy", "--infra", "local", "sleep 1000")
    log = server.call("admin", "GET", "clusters/busy/log")[1]
    follow = (
        f"GET /api/v1/logs/{log['cluster_id']}/1?follow=true HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        f"Authorization: Bearer {server.tokens['admin']}\r\n\r\n"
    )
    server.limit_files(96)
    with ExitStack() as stack:
        statuses = [connect(server, stack, follow.encode()).recv(12)[-3:] for _ in range(40)]
        assert statuses == [b"200"] * 28 + [b"503"] * 12
        assert b"at its limit of 32 connections" in fetch(f"{server.url}/api/v1/logs/any/1").body
        assert server.call("admin", "GET", "clusters")[0] == 200  # followers leave room for short calls
        assert fetch(f"{server.url}/api/v1/live").status == 200
        assert "busy" in server.owner.statuses()
    until(lambda: fetch(f"{server.url}/api/v1/logs/any/1").status == 401)
    server.owner.run("down", "-y", "--all-users")


def test_out_of_files_it_tells_callers_why_and_its_log_once(server):
    with ExitStack() as stack:
        # Just the files that it has, with no gap between their numbers.
        def is_refused():
            taken = {int(each.name) for each in Path(f"/proc/{server.pid}/fd").iterdir()}
            server.limit_files(min(set(range(len(taken) + 1)) - taken))
            return b"out of open files" in connect(server, stack, b"GET /api/v1/live HTTP/1.1\r\n\r\n").recv(
                999
            )

        for _ in range(5):
            until(is_refused)
    server.limit_files(1024)
    assert server.call("admin", "GET", "clusters")[0] == 200
    assert server.owner.home.server_log.read_text().count("out of open files") == 1


@pytest.mark.slow
def test_stalled_connections_time_out(server):
    with ExitStack() as stack:
        for connection in [connect(server, stack, sent) for sent in STALLED.values()]:
            assert connection.recv(99) == b""


def test_only_a_file_that_is_gone_stops_the_server(tmp_path, monkeypatch):
    home, address = Home(tmp_path), Address(str(tmp_path), "host", 1, "0.3.0")
    home.make()
    publish(home, address)

    def fail(_):
        raise OSError(code, "no")

    with monkeypatch.context() as patched:
        patched.setattr(Path, "read_bytes", fail)
        for code in (errno.EMFILE, errno.ENOMEM, errno.EIO):  # noqa: B007
            assert not _was_removed(home, address)
    assert not _was_removed(home, address)
    home.address_file.unlink()
    assert _was_removed(home, address)


def test_a_full_database_is_a_shortage_and_works_again_with_room(tmp_path):
    def add(connection):
        rows.add_events(connection, "subject", [Event(0, "info", "x" * 100_000)])

    db = Database.open(tmp_path / "state.db", threaded=False)
    db.run_now(lambda connection: connection.exec_driver_sql("PRAGMA max_page_count=1").all())
    with pytest.raises(OperationalError) as full:
        db.run_now(add)
    assert exhausted_resource(full.value) == "disk space"
    db.run_now(lambda connection: connection.exec_driver_sql("PRAGMA max_page_count=99999").all())
    db.run_now(add)
    db.close()
