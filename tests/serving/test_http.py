"""HTTP's corners, between raw sockets and a replica that says exactly what the test gives it."""

import asyncio
import socket
import ssl
from contextlib import AsyncExitStack, closing, suppress

import pytest
from msgspec.structs import replace

from skyhop.balancer.downstream import Downstream
from skyhop.balancer.tls import context_for
from skyhop.wire.services import Certificate
from tests.serving.bench import HAS_TABLE, Bench
from tests.serving.driving import write_certificate

pytestmark = pytest.mark.anyio

GET = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"
LAST = b"GET /last HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\n"
EMPTY = OK + b"Content-Length: 0\r\n\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n"
UPGRADE = b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Scripted(Bench):
    """One replica. It answers /health and /last by itself, and leaves the rest to the test."""

    async def start(self, stack, address):
        await super().start(stack, address)
        self.stack, self.asked = stack, asyncio.Queue()
        server = await asyncio.start_server(self._attend, "127.0.0.1", 0)
        stack.callback(server.close)
        port = server.sockets[0].getsockname()[1]
        self.order(targets=(replace(self.router.orders.targets[0], number=9, port=port),))
        await self.until(lambda: all(h.is_ready and h.is_direct == bool(address) for h in self.health()))
        return self

    async def _attend(self, reader, writer):
        self.stack.callback(writer.close)
        with suppress(OSError, asyncio.IncompleteReadError):
            while (head := await reader.readuntil(b"\r\n\r\n")).split()[1] in (b"/health", b"/last"):
                writer.write(EMPTY)
            self.asked.put_nowait((head, reader, writer))

    async def connect(self, port=None, **options):
        reader, writer = await asyncio.open_connection("127.0.0.1", port or self.port, **options)
        self.stack.callback(writer.transport.abort)
        return reader, writer


@pytest.fixture
async def wire():
    async with AsyncExitStack() as stack:
        yield await Scripted().start(stack, "127.0.0.1" * HAS_TABLE)


@pytest.fixture
async def tls(wire, tmp_path):
    files = write_certificate(tmp_path, "own")
    chain, key = ((tmp_path / name).read_text("utf-8-sig") for name in files.values())
    front = await asyncio.get_running_loop().create_server(
        lambda: Downstream(wire.router, wire.clients),
        "127.0.0.1",
        0,
        ssl=context_for(Certificate(chain, key)),
    )
    with closing(front):
        context = ssl.create_default_context(cadata=chain)
        yield await wire.connect(front.sockets[0].getsockname()[1], ssl=context, server_hostname="localhost")


async def ask(wire, request, response):
    """The head that the replica read, and all that the client did. The replica then closes."""
    answer = asyncio.create_task(wire.raw(request))
    head, _, writer = await wire.asked.get()
    writer.write(response)
    writer.close()
    return head, await answer


@pytest.mark.parametrize(
    ("method", "response", "passed"),
    [
        (b"HEAD", OK + b"Content-Length: 9\r\n\r\n", None),
        (b"HEAD", OK + CHUNKED + b"\r\n", OK + b"\r\n"),
        (b"GET", b"HTTP/1.1 204 No Content\r\n\r\n", None),
        (b"GET", b"HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n", None),
        (b"GET", b"HTTP/1.1 103 Early Hints\r\n\r\n" + EMPTY, EMPTY),
        (
            b"GET",
            OK + CHUNKED + b"\r\n1;a=b\r\nx\r\n0\r\nSum: 1\r\n\r\n",
            OK + CHUNKED + b"\r\n1\r\nx\r\n0\r\n\r\n",
        ),
        (b"GET", OK + b"Connection: Hop\r\nhop: 1\r\nContent-Length: 0\r\n\r\n", EMPTY),
    ],
)
async def test_a_response_ends_where_it_should_and_the_next_follows(wire, method, response, passed):
    answer = asyncio.create_task(wire.raw(GET.replace(b"GET", method) + LAST))
    _, reader, writer = await wire.asked.get()
    writer.write(response)
    assert await reader.readuntil(b"\r\n\r\n")  # on the same connection
    writer.write(EMPTY)
    assert await answer == (passed or response) + EMPTY[:-2] + b"Connection: close\r\n\r\n"


@pytest.mark.parametrize("framing", [b"Content-Length: 5\r\n" + CHUNKED, b"Content-Length: 1, 5\r\n"])
async def test_a_response_with_two_lengths_is_not_passed_on(wire, framing):
    _, answer = await ask(wire, GET, OK + framing + b"\r\n0\r\n\r\n")
    assert answer.startswith(b"HTTP/1.1 502")


async def test_headers_that_connection_names_stop_here_but_never_the_framing(wire):
    request = b"POST / HTTP/1.1\r\nHost: x\r\nConnection: close, Hop, Content-Length, Host\r\nHop: 1\r\n"
    head, _ = await ask(wire, request + b"Content-Length: 1\r\n\r\n!", EMPTY)
    assert head.startswith(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 1\r\nX-")


async def test_an_offer_of_h2c_loses_nothing_else(wire):
    offer = b"Connection: Upgrade, close\r\nUpgrade: h2c\r\nX-Forwarded-For: 10.0.0.1\r\n\r\n"
    head, answer = await ask(wire, GET[:-2] + offer, EMPTY)
    assert b"For: 10.0.0.1, 127.0.0.1\r\n" in head and b"Connection: close" in answer


async def test_a_connection_that_the_replica_closed_without_a_word_is_not_used_again(wire):
    answer = asyncio.create_task(wire.raw(GET + LAST))
    _, _, writer = await wire.asked.get()
    writer.write(EMPTY)
    writer.write_eof()
    assert (await answer).count(OK) == 2


async def test_what_a_websocket_sent_before_it_closed_arrives(wire):
    reader, writer = await wire.connect()
    writer.write(GET[:-2] + UPGRADE)
    _, from_client, to_client = await wire.asked.get()
    to_client.write(b"HTTP/1.1 101 Switching Protocols\r\n" + UPGRADE)
    await reader.readuntil(b"\r\n\r\n")
    [client] = wire.clients
    sent, onward = 0, client._queue[0].upstream.transport
    while not onward.get_write_buffer_size():  # until the kernel holds no more for the replica
        writer.write(bytes(16 << 10))
        sent += 16 << 10
        await asyncio.sleep(0.001)
    onward.set_write_buffer_limits(64 << 20)
    writer.write(bytes(1 << 20))
    writer.close()
    await wire.until(lambda: not wire.clients)
    assert len(await from_client.read()) == sent + (1 << 20)


async def test_a_refusal_reaches_a_client_that_is_still_sending_over_tls(wire, tls):
    reader, writer = tls
    wire.order(token="s3cret")
    writer.write(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % (16 << 20))
    writer.transport.pause_reading()  # as a client that reads only once it has sent everything
    for _ in range(16):
        writer.write(bytes(1 << 20))
        await writer.drain()
    writer.transport.resume_reading()
    assert await reader.readline() == b"HTTP/1.1 401 Unauthorized\r\n"


async def test_a_slow_reader_gets_the_end_of_its_last_response_over_tls(wire, tls):
    (reader, writer), size = tls, 8 << 20
    [client] = wire.clients
    client.transport.set_write_buffer_limits(2 * size)
    client.transport._ssl_protocol._transport.set_write_buffer_limits(2 * size)
    writer.write(LAST.replace(b"/last", b"/"))
    _, _, replica = await wire.asked.get()
    replica.write(OK + b"Content-Length: %d\r\n\r\n" % size + bytes(size))
    await wire.until(lambda: not wire.health()[0].in_flight)
    wire.skip(10)
    await reader.readuntil(b"\r\n\r\n")
    assert len(await reader.readexactly(size)) == size


async def test_events_are_not_delayed_and_a_client_that_vanishes_is_noticed(wire):
    """asyncio leaves Nagle on where a socket names no protocol, like an inherited one on macOS."""
    listener = socket.create_server(("127.0.0.1", 0))
    loop = asyncio.get_running_loop()
    with closing(await loop.create_server(lambda: Downstream(wire.router, wire.clients), sock=listener)):
        await wire.connect(listener.getsockname()[1])
        await wire.until(lambda: wire.clients)
    [accepted] = (client.transport.get_extra_info("socket") for client in wire.clients)
    assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
    assert accepted.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
