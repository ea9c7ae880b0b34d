"""Clouds, object stores and downloads behind a proxy whose old connections go silent."""

import asyncio
import random
import tempfile

import pytest
from aiohttp import web

from skyhop.control.buckets import transport
from skyhop.placement.plan import Access
from skyhop.providers.vm import rest
from skyhop.spec.errors import Unreachable
from skyhop.spec.types import Bucket
from tests.e2e.relay import Relay

pytestmark = pytest.mark.anyio

DATA = random.Random(0).randbytes(1 << 20)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def relay(tmp_path):
    """Before a server that has DATA at /file, and says of any other request how long its body was."""
    (tmp_path / "file").write_bytes(DATA)
    requests = []

    async def handle(request):
        requests.append(request)
        if request.path == "/file":
            return web.FileResponse(tmp_path / "file")
        return web.json_response({"size": len(await request.content.read())})

    runner = web.ServerRunner(web.Server(handle, handler_cancellation=True), shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    with Relay("127.0.0.1", runner.addresses[0][1]) as relay:
        relay.url, relay.requests = f"http://127.0.0.1:{relay.port}", requests
        yield relay
    await runner.cleanup()


def silence_once_past(relay, size):
    passed = 0

    def count(data, _):
        nonlocal passed
        if passed <= size < (passed := passed + len(data)):
            relay.silence()

    relay.before_passing = count


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_a_call_to_a_cloud_arrives_once(cloud, relay, monkeypatch, method):
    await asyncio.gather(*(cloud.call("GET", relay.url) for _ in range(4)))
    relay.silence()
    monkeypatch.setattr(rest, "_KEPT_TIMEOUT_S", 0.1)
    assert (await cloud.call(method, relay.url)).status == 200
    assert len(relay.requests) == 5


@pytest.fixture
async def cloud():
    yield (cloud := rest.Rest("Cloud", Access()))
    await cloud.close()


async def test_a_reply_from_a_cloud_has_a_limit(cloud, relay, monkeypatch):
    monkeypatch.setattr(rest, "_MAX_REPLY_BYTES", 1000)
    with pytest.raises(Unreachable, match="which is the limit"):
        await cloud.call("GET", f"{relay.url}/file")


async def test_an_upload_that_stalls_is_sent_again(relay, monkeypatch):
    monkeypatch.setattr(transport, "SILENCE_S", 0.5)
    silence_once_past(relay, 100_000)
    async with transport.new_session() as session:
        store = transport.StoreTransport(session, Bucket("s3", "bucket", endpoint=relay.url))
        answer = await store.request("PUT", "key", body=DATA * 16)
    assert answer.body == b'{"size": %d}' % (16 * len(DATA))
    assert relay.requests[-1].content_length == 16 * len(DATA)


async def test_a_download_that_stalls_goes_on_where_it_was(relay, monkeypatch):
    monkeypatch.setattr(transport, "SILENCE_S", 1)
    silence_once_past(relay, 300_000)
    with tempfile.TemporaryFile() as file:
        await transport.download(Bucket("http", "link", path=f"{relay.url}/file"), file)
        file.seek(0)
        assert file.read() == DATA
    assert relay.requests[-1].http_range.start > 0
