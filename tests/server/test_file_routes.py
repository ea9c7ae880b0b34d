"""Uploads over HTTP."""

import asyncio
import http.client
import socket
from types import SimpleNamespace

import msgspec
import pytest
import uvicorn
from fastapi import FastAPI
from fastapi.responses import PlainTextResponse

from skyhop.client.files.upload_tree import upload
from skyhop.control.principal import Principal
from skyhop.server.auth import uploads
from skyhop.server.routes import table
from skyhop.spec.errors import SkyhopError
from skyhop.wire.files import SIZE, Span
from tests.trees import fill, serving
from tests.waiting import until


class Http:
    def __init__(self, port):
        self.port = port

    def call(self, method, path, body=None, reply=None):
        return self.send(path, list, reply)

    def send(self, path, chunks, reply=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", path, iter(chunks()))
        response = connection.getresponse()
        body = response.read()
        connection.close()
        if response.status != 200:
            raise SkyhopError(f"{response.status} {body.decode()}")
        return msgspec.json.decode(body, type=reply)


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path) as server, socket.create_server(("127.0.0.1", 0)) as listener:
        app = FastAPI(exception_handlers={SkyhopError: lambda _, error: PlainTextResponse(str(error), 400)})
        app.include_router(table.api)
        app.state.context = SimpleNamespace(deps=SimpleNamespace(files=server.store))

        async def as_owner(scope, receive, send):
            await app(
                {**scope, "skyhop.principal": Principal("tester", "admin", remote=False)}, receive, send
            )

        web = uvicorn.Server(uvicorn.Config(as_owner, log_config=None, lifespan="off"))
        server.http = Http(listener.getsockname()[1])
        running = asyncio.run_coroutine_threadsafe(web.serve([listener]), server.loop)
        yield server
        web.should_exit = True
        running.result()


def test_a_folder_arrives(server, tmp_path):
    contents = {"a": b"one", "b": bytes(range(256)) * 20_000}
    source = fill(tmp_path / "source", contents)
    tree = upload(server.http, str(source), cache_dir=tmp_path / "cache", notify=print).tree
    spans = [Span(e.content, 0, e.size) for e in server.wait(server.store.manifest(tree)).entries]
    assert server.wait(server.store.read(spans)) == list(contents.values())


@pytest.mark.parametrize(("body", "message"), [(b"nonsense", "cannot be read"), (bytes(101), "the limit")])
def test_a_bad_manifest_is_a_clear_error(server, monkeypatch, body, message):
    monkeypatch.setattr(uploads, "MAX_MANIFEST_BYTES", 100)
    with pytest.raises(SkyhopError, match=f"^400 .*{message}"):
        server.http.send("/api/v1/files/trees", lambda: [body])


def test_a_client_that_leaves_leaves_no_file(server, tmp_path):
    tree = server.upload(fill(tmp_path / "source", {"a": bytes(3 << 20)})).tree
    scratch = tmp_path / "store/scratch"
    head = f"POST /api/v1/files/trees/{tree}/blobs HTTP/1.1\r\nHost: x\r\nContent-Length: 9999999\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.http.port)) as connection:
        connection.sendall(head.encode() + SIZE.pack(3 << 20) + bytes(2 << 20))
        until(lambda: any(scratch.iterdir()))
    assert until(lambda: not any(scratch.iterdir()))
