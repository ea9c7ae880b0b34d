"""What the server keeps so that a call can be repeated: only for its own caller, and within bounds."""

import asyncio

import pytest
from starlette.requests import ClientDisconnect, Request

from skyhop.server import resuming
from skyhop.server.calls import reply
from skyhop.server.resuming import Resumable
from skyhop.wire.liveness import CALL_HEADER, OFFSET_HEADER

TCP, SOCKET = ("127.0.0.1", 80), ("/run/socket", None)


class Server:
    """Its reply is how many calls have run."""

    def __init__(self):
        self.runs = 0
        self._front = Resumable(self._app)

    async def _app(self, scope, receive, send):
        if scope["path"] != "/refused":
            scope["skyhop.principal"] = "somebody"
        await Request(scope, receive).body()
        self.runs += 1
        await reply(self.runs, 200 if "skyhop.principal" in scope else 404)(scope, receive, send)

    async def call(self, id, headers=(), *, at=TCP, path="/", message="http.request"):
        pairs = [(name.encode(), value.encode()) for name, value in [(CALL_HEADER, f"{id:08}"), *headers]]
        scope = dict(type="http", method="POST", path=path, query_string=b"", headers=pairs, server=at)  # noqa: C408
        sent = asyncio.Queue()
        await self._front(scope, lambda: asyncio.sleep(0, {"type": message}), sent.put)
        await sent.get()
        return int((await sent.get())["body"])


@pytest.mark.parametrize(
    "first",
    [
        {"at": SOCKET},
        {"headers": [("authorization", "Bearer a")]},
        {"headers": [("cookie", "session=a")]},
        {"headers": [("x-skyhop-csrf", "a")]},
    ],
)
def test_a_reply_goes_only_to_the_caller_whose_it_is(first):
    async def check(server):
        assert [await server.call(1, **first), await server.call(1), await server.call(1, **first)] == [
            1,
            2,
            1,
        ]

    asyncio.run(check(Server()))


def test_a_busy_caller_pushes_out_only_its_own_replies(monkeypatch):
    monkeypatch.setattr(resuming, "_KEPT_BYTES", 50_000)

    async def check(server):
        quiet = [("authorization", "Bearer quiet")]
        await server.call(0, quiet)
        for id in range(100):
            await server.call(id)
            await server.call(id, [("authorization", f"Bearer wrong{id}")], path="/refused")
        assert [await server.call(0, quiet), await server.call(99), await server.call(0)] == [1, 200, 202]

    asyncio.run(check(Server()))


def test_a_reply_is_forgotten_in_time(monkeypatch):
    monkeypatch.setattr(resuming, "KEPT_S", -1)

    async def check(server):
        assert [await server.call(1), await server.call(1)] == [1, 2]

    asyncio.run(check(Server()))


def test_only_so_many_uploads_wait_for_their_clients(monkeypatch):
    monkeypatch.setattr(resuming, "_MAX_ABANDONED", 2)

    async def check(server):
        uploads = []
        for id in range(5):
            uploads.append(
                asyncio.create_task(server.call(id, [(OFFSET_HEADER, "0")], message="http.disconnect"))
            )
            for _ in range(5):
                await asyncio.sleep(0)
        for oldest in uploads[:2]:
            with pytest.raises(ClientDisconnect):
                await asyncio.wait_for(oldest, 60)
        assert not any(each.done() for each in uploads[2:])
        assert await server.call(4, [(OFFSET_HEADER, "0")]) == 1

    asyncio.run(check(Server()))
