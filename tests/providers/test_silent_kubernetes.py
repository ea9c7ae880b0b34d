"""Connections that go silent while new ones work, and replies that are too large."""

import asyncio
from functools import partial
from urllib.parse import urlsplit

import pytest
from aiohttp import web

from skyhop.net import http, paging
from skyhop.providers.kubernetes.client import api, informer, kubeconfig, streams
from skyhop.spec.errors import Unreachable
from tests.e2e.relay import Relay
from tests.providers.kubernetes.stand_ins import ApiServer, node, write_kubeconfig
from tests.providers.kubernetes.test_api import holds

pytestmark = pytest.mark.anyio

NODES = "/api/v1/nodes"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def server(tmp_path):
    async with (server := ApiServer(tmp_path)):
        yield server


@pytest.fixture
def relay(server):
    with Relay("127.0.0.1", urlsplit(server.url).port) as relay:
        yield relay


@pytest.fixture
async def client(relay, tmp_path):
    path = write_kubeconfig(tmp_path / "relayed", {"mock": f"http://127.0.0.1:{relay.port}"})
    client = api.KubeApi(partial(kubeconfig.resolve, {"KUBECONFIG": str(path)}, "mock"))
    yield client
    await client.close()


async def test_one_silent_connection_condemns_the_kept_ones(client, relay, monkeypatch):
    await asyncio.gather(*(client.items(NODES) for _ in range(5)))
    relay.silence()
    monkeypatch.setattr(api, "KEPT_REPLY_TIMEOUT_S", 0.1)
    assert len(await client.items(NODES)) == 1
    monkeypatch.setattr(api, "KEPT_REPLY_TIMEOUT_S", 600)  # so a sibling that is tried fails the request
    assert all(await asyncio.gather(*(client.items(NODES) for _ in range(5))))


async def test_a_reply_that_stalls_is_asked_for_again(client, server, monkeypatch):
    async def stall(request):
        server.intercept = None
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b'{"items": [')
        await asyncio.Future()

    server.intercept = stall
    monkeypatch.setattr(http, "SILENCE_S", 0.5)
    assert len(await client.items(NODES)) == 1


async def test_a_silent_watch_resumes_without_an_error_or_a_list(client, server, relay, monkeypatch):
    monkeypatch.setattr(informer, "_WATCH_S", (0, 0))
    monkeypatch.setattr(informer, "_LATE_END_S", 0.5)
    seen, health = [], []
    watch = informer.Informer(
        client,
        NODES,
        {},
        transform=lambda item: item,
        on_change=lambda item, _: seen.append(item["metadata"]["name"]),
        on_health=lambda: health.append(watch.error),
    )
    server.objects["nodes"] = []
    running = asyncio.create_task(watch.run())
    await watch.wait_synced()
    relay.silence()
    server.objects["nodes"] = [{"metadata": {"name": "late", "resourceVersion": "2"}}]
    await holds(lambda: seen == ["late"])
    running.cancel()
    assert not health
    assert sum("limit" in request.query for request in server.requests) == 1


@pytest.fixture
async def echo(server, monkeypatch):
    """A pod that sends its input back, once the event is set."""
    reading = asyncio.Event()

    async def serve(request):
        peer = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
        await peer.prepare(request)
        await reading.wait()
        async for message in peer:
            await peer.send_bytes(b"\x01" + message.data[1:])
        return peer

    server.intercept = serve
    monkeypatch.setattr(streams, "_PING_S", 0.1)
    return reading


@pytest.mark.parametrize("kind", ["exec", "forward"])
async def test_a_silent_websocket_breaks(client, relay, echo, kind):
    echo.set()
    opening = (
        streams.execute(client, "ns", "pod", "c", ["cat"], tty=False)
        if kind == "exec"
        else streams.forward(client, "ns", "pod", 80)
    )
    stream = await opening
    relay.silence()
    with pytest.raises(Unreachable, match="went silent"):
        await stream.read()
    await stream.close()


async def test_input_that_waits_for_the_pod_is_not_silence(client, echo):
    process = await streams.execute(client, "ns", "pod", "c", ["cat"], tty=False)
    await process.write(bytes(40_000))
    await holds(lambda: process._quiet_ticks > streams._PINGS_MISSED + 2)
    echo.set()
    assert len(await process.read()) == 40_000
    await process.close()


async def test_a_slow_reply_is_no_sign_that_other_connections_are_silent(client, server, monkeypatch):
    async def slow(_):
        await asyncio.sleep(2 * api.KEPT_REPLY_TIMEOUT_S)
        return web.json_response({"items": []})

    await client.items(NODES)
    before, server.intercept = client.pool.silent_at, slow
    monkeypatch.setattr(api, "KEPT_REPLY_TIMEOUT_S", 0.05)
    assert await client.items(NODES) == []
    assert client.pool.silent_at == before


async def test_a_blocked_writer_is_freed_once_another_connection_proves_silent(client, relay, echo):
    process = await streams.execute(client, "ns", "pod", "c", ["cat"], tty=False)
    relay.silence()
    client.pool.note_silence()
    with pytest.raises(Unreachable, match="went silent"):
        while True:
            await process.write(bytes(1 << 20))
            await asyncio.sleep(0)
    await process.close()


async def test_pages_shrink_until_they_fit(client, server, monkeypatch):
    server.objects["nodes"] = [node(f"n{number}") for number in range(100)]
    monkeypatch.setattr(api, "MAX_REPLY_BYTES", 5000)
    assert await client.items(NODES) == server.objects["nodes"]
    monkeypatch.setattr(api, "MAX_REPLY_BYTES", 50)
    with pytest.raises(Unreachable, match="too large"):
        await client.items(NODES)


async def test_a_list_with_no_end_is_an_error(client, server, monkeypatch):
    server.objects["nodes"] = [node(f"n{number}") for number in range(600)]
    monkeypatch.setattr(paging, "MAX_ROWS", 300)
    with pytest.raises(Unreachable, match="over 300 entries"):
        await client.items(NODES)

    async def circle(_):
        return web.json_response({"metadata": {"continue": "same"}, "items": []})

    server.intercept = circle
    with pytest.raises(Unreachable, match="same page"):
        await client.items(NODES)
