"""The client's HTTP, against the standard library's server and against replies as proxies write them."""

import io
import socket
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler

import pytest

from skyhop.client import http_exchange

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


class Dripping:
    def __init__(self, data, step):
        self.data, self.step = io.BytesIO(data), step

    def recv(self, size):
        return self.data.read(min(size, self.step))


def read(data, step=1 << 20):
    reply = http_exchange.HttpResponse(Dripping(data, step))
    return reply.status, io.BufferedReader(reply, 2).read()


@pytest.mark.parametrize("step", [1, 7, 1 << 20])
@pytest.mark.parametrize(
    "data",
    [
        OK + b"content-length: 5\r\n\r\nhello",
        OK + b"Content-Length: 5\r\nConnection: close\r\n\r\nhello and more",
        CHUNKED + b"2\r\nhe\r\n3;note=x\r\nllo\r\n0\r\nTrailer: x\r\n\r\n",
        b"HTTP/1.0 200 OK\r\n\r\nhello",
        b"HTTP/1.1 103 Early Hints\r\nContent-Length: 0\r\n\r\n" + OK + b"\r\nhello",
    ],
)
def test_a_body_is_read_however_it_is_framed(data, step):
    assert read(data, step) == (200, b"hello")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "without a reply"),
        (OK + b"Content-Le", "without a reply"),
        (OK + b"Content-Length: 5\r\n\r\nhell", "ended early"),
        (CHUNKED + b"5\r\nhello\r\n", "ended early"),
        (CHUNKED + b"five\r\n", "not HTTP"),
        (b"SSH-2.0-OpenSSH\r\n", "not HTTP"),
        (OK + b"Again: and again\r\n" * 100_000, "do not end"),
    ],
    ids=range(7),
)
def test_a_reply_that_is_cut_or_foreign_is_a_broken_connection(data, cause):
    with pytest.raises(ConnectionError, match=cause):
        read(data)


def test_headers_are_found_in_any_case_and_may_repeat():
    reply = http_exchange.HttpResponse(Dripping(OK + b"X-Note: one\r\nx-note: two\r\n\r\n", 3))
    assert (reply.headers("X-NOTE"), reply.headers("other")) == (["one", "two"], [])


@pytest.mark.parametrize(
    ("content", "on_the_wire"),
    [(None, b""), (b"hello", b"hello"), ([b"he", b"", b"llo"], b"2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n")],
)
def test_a_request_is_understood(content, on_the_wire):
    class Echo(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_response(201)
            self.send_header("Seen", f"{self.path} {self.headers['Host']} {self.headers['Content-Length']}")
            self.end_headers()
            self.wfile.write(self.rfile.read())

    ours, theirs = socket.socketpair()
    with ours, theirs, ThreadPoolExecutor(1) as pool:
        pool.submit(Echo, theirs, ("test", 0), None).add_done_callback(lambda _: theirs.close())
        http_exchange.send(ours, "POST", "/a?b=c", {"Host": "here"}, content)
        ours.shutdown(socket.SHUT_WR)
        reply = http_exchange.HttpResponse(ours)
        length = None if isinstance(content, list) else len(on_the_wire)
        assert (reply.status, reply.headers("seen")) == (201, [f"/a?b=c here {length}"])
        assert reply.readall() == on_the_wire
