"""The real client and listener around an application that answers when the test lets it."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import uvicorn
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from uvicorn.server import ServerState
from wsproto.events import Pong

from skyhop.client import retries
from skyhop.client.remote import RemoteServer
from skyhop.client.transport import Transport
from skyhop.server import listeners
from skyhop.server.calls import reply
from skyhop.server.listeners import Listeners
from skyhop.server.resuming import Resumable
from skyhop.spec.errors import ApiServerConnectionError
from skyhop.wire.liveness import ASK_PATH
from tests.e2e.relay import Relay
from tests.waiting import until


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(retries, "_CHECK_S", 0.05)
    monkeypatch.setattr(retries, "SILENCE_S", 0.5)


@contextmanager
def serving(wrap):
    seen = SimpleNamespace(runs=0, asks=0, may_answer=threading.Event())

    async def app(scope, receive, send):
        if scope["path"] == ASK_PATH:
            return await reply({"status": "healthy"})(scope, receive, send)
        scope["skyhop.principal"] = "somebody"
        body = await Request(scope, receive).body()
        seen.runs += 1
        await asyncio.to_thread(seen.may_answer.wait)
        return await reply(len(body))(scope, receive, send)

    async def counted(scope, receive, send, wrapped=wrap(app)):  # noqa: B008
        seen.asks += scope["path"] == ASK_PATH
        await wrapped(scope, receive, send)

    web, listener = Listeners(), socket.create_server(("127.0.0.1", 0))
    with Relay(*listener.getsockname()) as seen.relay, ThreadPoolExecutor(2) as seen.pool:
        seen.client = Transport(server=RemoteServer(f"http://127.0.0.1:{seen.relay.port}", None, "a test"))
        served = seen.pool.submit(asyncio.run, web.serve_app(counted, [listener]))
        try:
            yield seen
        finally:
            seen.may_answer.set()
            web.stop()
        served.result()


@pytest.mark.parametrize("fault", ["none", "cut", "silence"])
def test_a_long_call_is_waited_for_and_runs_once(fault, impatient):
    with serving(Resumable) as server:
        answer = server.pool.submit(server.client.call, "POST", "/slow", "abc", reply=int)
        until(lambda: server.runs)
        getattr(server.relay, fault, lambda: None)()
        until(lambda: server.asks > 20)  # twice as long as a silence may last
        server.may_answer.set()
        assert (answer.result(60), server.runs) == (len('"abc"'), 1)


def test_patience_counts_from_the_last_progress(monkeypatch):
    """With none at all, two failures in a row end a call."""
    monkeypatch.setattr(retries, "_RETRY_FOR_S", 0)
    with serving(Resumable) as server:
        server.may_answer.set()
        marks = [3 << 20, 6 << 20, 9 << 20]

        def cut(data, is_up):
            if marks and server.relay.bytes_up > marks[0]:
                del marks[0]
                server.relay.cut()

        server.relay.before_passing = cut
        assert server.client.send("/upload", lambda: [bytes(1 << 20)] * 12, reply=int) == 12 << 20
        assert (marks, server.runs) == ([], 1)


def test_slow_tries_that_all_end_in_a_refusal_are_not_progress(monkeypatch, impatient):
    monkeypatch.setattr(retries, "_RETRY_FOR_S", 0)
    tries = []

    async def refuse_late(scope, receive, send):
        tries.append(asks := server.asks)
        await Request(scope, receive).body()
        await asyncio.to_thread(until, lambda: server.asks > asks + 1)
        await (PlainTextResponse("Out of files", 503) if len(tries) < 4 else reply(0))(scope, receive, send)

    with serving(lambda _: Resumable(refuse_late)) as server:
        with pytest.raises(ApiServerConnectionError, match="Out of files"):
            server.client.call("POST", "/slow", "abc", reply=int)
        assert len(tries) == 2


def test_a_server_that_cannot_tell_how_a_call_stands_is_waited_for(monkeypatch, impatient):
    """As 0.2.0, which would run a repeated call again."""
    checks, check = [], retries.Watchdog._check
    monkeypatch.setattr(retries.Watchdog, "_check", lambda self: checks.append(1) or check(self))
    with serving(lambda app: app) as server:
        answer = server.pool.submit(server.client.call, "POST", "/slow", "abc", reply=int)
        until(lambda: len(checks) > 20)
        server.may_answer.set()
        assert (answer.result(60), server.runs, server.asks) == (len('"abc"'), 1, 1)


def test_a_late_pong_does_not_hasten_the_pings():
    async def interval_after_a_late_pong():
        config = uvicorn.Config(reply(None), ws_ping_interval=5, ws_ping_timeout=None, log_config=None)
        tunnel = listeners._WebsocketProtocol(
            SimpleNamespace(), asyncio.Event(), config=config, server_state=ServerState(), app_state={}
        )
        tunnel.pending_ping_payload, tunnel.ping_sent_at = b"ping", tunnel.loop.time() - 4.99
        tunnel.handle_pong(Pong(b"ping"))
        before = tunnel.loop.time()
        tunnel.schedule_ping()
        return tunnel.ping_timer.when() - before

    assert asyncio.run(interval_after_a_late_pong()) > 4
