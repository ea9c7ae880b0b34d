import hashlib
import random
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from skyhop.client.forwarding import parse_ports
from skyhop.spec.errors import InvalidTaskError
from tests.ports import free_port
from tests.tunnels.clusters import fetch, receive_all, running
from tests.waiting import until


@contextmanager
def forwarding(cluster, *ports):
    with running(cluster.sky.start("port-forward", cluster.name, *ports)) as process:
        lines = [process.stdout.readline() for _ in ports]
        yield process, [int(re.match(rb"Forwarding 127\.0\.0\.1:(\d+) ", line)[1]) for line in lines]


def test_several_ports_one_of_them_closed(cluster):
    chosen, closed = free_port(), free_port()
    with (
        cluster.web_server() as port,
        forwarding(cluster, f"{chosen}:{port}", f":{closed}") as (process, (_, other)),
    ):
        until(lambda: fetch(chosen))
        assert not fetch(other)
        until(lambda: f"Nothing listens on port {closed}".encode() in process.stderr.readline())
        with ThreadPoolExecutor(6) as pool:
            assert all(pool.map(fetch, [chosen] * 6))
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0


def test_half_close_and_a_restart_of_the_server(local):
    data = random.Random(0).randbytes(6 << 20)

    def answer(listener):
        with listener.accept()[0] as connection:
            connection.sendall(hashlib.sha256(receive_all(connection)).digest())

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        ThreadPoolExecutor(1) as pool,
        forwarding(local, f":{listener.getsockname()[1]}") as (_, (port,)),
    ):
        listener.settimeout(60)
        for restart in (False, True):
            if restart:
                local.sky.run("api", "stop")
            pool.submit(answer, listener)
            with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
                connection.sendall(data)
                connection.shutdown(socket.SHUT_WR)
                assert receive_all(connection) == hashlib.sha256(data).digest()
            until(lambda: local.holds() == 1)


def test_a_slow_reader_slows_the_sender(local):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        forwarding(local, f":{listener.getsockname()[1]}") as (_, (port,)),
        socket.create_connection(("127.0.0.1", port)),
        listener.accept()[0] as sender,
    ):
        sender.settimeout(1)
        with pytest.raises(TimeoutError):
            for _ in range(200):
                sender.sendall(bytes(1 << 20))


def test_a_port_in_use_is_named(local):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "it is in use" in local.sky.run("port-forward", "here", taken.getsockname()[1], code=1).err


def test_ports_are_parsed():
    assert [parse_ports(text) for text in ("80", "8080:80", ":80")] == [(80, 80), (8080, 80), (0, 80)]
    for text in ("", "0", "80:", "65536", "65536:80", "http", "1:2:3", "-1"):
        with pytest.raises(InvalidTaskError):
            parse_ports(text)
